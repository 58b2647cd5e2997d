//! The secret that ranks prove to each other where their launcher gives them no private channel.

use rustix::process::geteuid;
use sinew_base::settings::{Settings, decode};
use sinew_base::{Error, Result, sys};
use sinew_core::config;
use sinew_core::wire::{self, Nonce, Purpose, SEALED};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// How much of a key file is read.
const LONGEST: u64 = 4096;
/// The id under which a user namespace shows every user that it does not map.
const UNMAPPED: u32 = 65_534;

/// The nonce that was drawn, and the message for [`wire::unseal`].
type Sealed = (Nonce, Vec<u8>);

#[derive(Clone)]
pub struct Key {
    pub secret: Vec<u8>,
    file: Option<PathBuf>,
    /// Whether no other job can have it.
    pub is_for_one_job: bool,
}

impl Key {
    /// `job` tells this job from the user's others. A Unix socket needs no key file, since the kernel
    /// tells each end the other's user.
    pub fn find(settings: &Settings, job: &str, is_unix: bool) -> Result<Key> {
        let key = |text: &str, file| {
            Ok(Key { secret: [text, job].join("\0").into(), file, is_for_one_job: false })
        };
        match settings.text(&config::JOB_KEY) {
            Some(text) => key(text, None),
            None if is_unix && geteuid().as_raw() != UNMAPPED => key("", None),
            None => {
                let (path, file) = open(settings)?;
                let unusable =
                    |why| format!("the key file {} cannot be used: {why}", path.display());
                key(&read(file).map_err(|why| Error::Join(unusable(why)))?, Some(path))
            }
        }
    }

    /// From a random secret, which the launcher has passed round.
    pub fn for_one_job(secret: &[u8]) -> Key {
        Key { secret: secret.into(), file: None, is_for_one_job: true }
    }

    /// What to do when ranks turn out to have different keys.
    pub fn advice(&self) -> String {
        let same = "give every rank the same SINEW_JOB_KEY";
        let Some(path) = &self.file else { return same.into() };
        format!("copy {} from rank 0's host to the others, or {same}", path.display())
    }

    /// A name for `thing` that nobody can work out without the key.
    pub fn name(&self, thing: &str) -> String {
        hex::encode(&wire::secret_name(&self.secret, thing.as_bytes())[..16])
    }

    pub fn seal(&self, kind: Purpose, challenge: Nonce, body: &[u8]) -> io::Result<Sealed> {
        let (nonce, mut message) = (sys::nonce()?, [&[0; SEALED], body].concat());
        wire::seal(&self.secret, kind, challenge, nonce, &mut message);
        Ok((nonce, message))
    }
}

/// The file that the setting names, or else the one in the home folder, or else in the temporary one.
fn open(settings: &Settings) -> Result<(PathBuf, File)> {
    let entry = settings.entry(&config::JOB_KEY_FILE);
    if !entry.text.is_empty() && !entry.text.eq_ignore_ascii_case("auto") {
        let file = open_or_make(entry.text.as_ref(), 0).map_err(|error| {
            entry.refuse(format!("it can be neither read nor made: {error}; name another file"))
        })?;
        return Ok((entry.text.clone().into(), file));
    }
    let home = std::env::home_dir().filter(|home| home.is_absolute());
    let own = home.map(|home| (home.join(".sinew/job.key"), 0));
    // Anyone may have put a link there.
    let spare = (std::env::temp_dir().join(format!("sinew-{}.key", geteuid())), libc::O_NOFOLLOW);
    let mut problems = Vec::new();
    for (path, flags) in own.into_iter().chain([spare]) {
        let error = match open_or_make(&path, flags) {
            Ok(file) => return Ok((path, file)),
            Err(error) => error,
        };
        // Other ranks may get past a passing failure, and would then have a different key.
        if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) {
            return Err(Error::system(format!("open the key file {}", path.display()), error));
        }
        problems.push(format!("{}: {error}", path.display()));
    }
    Err(Error::Join(format!(
        "no key file can be read or made ({}); give every rank the same SINEW_JOB_KEY",
        problems.join("; ")
    )))
}

fn open_or_make(path: &Path, flags: i32) -> io::Result<File> {
    // A pipe in its place must not block us.
    let open = || File::options().read(true).custom_flags(flags | libc::O_NONBLOCK).open(path);
    match open() {
        // If another rank has made it first, that one counts.
        Err(error) if error.kind() == ErrorKind::NotFound => match make(path) {
            Ok(()) => open(),
            Err(error) => open().or(Err(error)),
        },
        opened => opened,
    }
}

/// The file appears whole or not at all, and never replaces another. That holds on NFS too.
fn make(path: &Path) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        // If it is neither there nor made, the next step says why.
        let _ = DirBuilder::new().mode(0o700).create(folder);
    }
    let text = format!("{}\n", hex::encode([sys::nonce()?, sys::nonce()?].concat()));
    let draft = path.with_extension(format!("{:016x}", sys::random()?));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
    let made = written.and_then(|()| fs::hard_link(&draft, path));
    let _ = fs::remove_file(&draft);
    made
}

fn read(file: File) -> Result<String, String> {
    let facts = file.metadata().map_err(|error| error.to_string())?;
    let (user, mode) = (facts.uid(), facts.mode() & 0o777);
    if user != geteuid().as_raw() {
        let advice = "name one of your own in SINEW_JOB_KEY_FILE, or set SINEW_JOB_KEY";
        return Err(format!("it belongs to user {user}; {advice}"));
    }
    if mode & 0o077 != 0 {
        let advice = "delete it to get a new key, or run chmod 600 on it";
        return Err(format!("other users have access to it (mode {mode:o}); {advice}"));
    }
    let mut bytes = Vec::new();
    file.take(LONGEST).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    match decode(&bytes).trim() {
        "" => Err("it is empty; delete it to get a new key".into()),
        // Random bytes are not text, and decoding would make many of them alike.
        text if text.contains(char::REPLACEMENT_CHARACTER) => Ok(hex::encode(&bytes)),
        text => Ok(text.into()),
    }
}
