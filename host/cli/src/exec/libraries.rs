//! Where the stand-ins are, as files that every node of a job can load.

use crate::failure::{Failure, Result};
use nix::unistd::geteuid;
use std::borrow::Cow;
use std::env::var_os;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Their sonames.
pub const NAMES: [&str; 2] = ["libucp.so.0", "libucc.so.1"];

/// An optimised command holds them.
const EMBEDDED: Option<[&[u8]; 2]> = {
    #[cfg(embedded)]
    let bytes: Option<[&[u8]; 2]> = Some([
        include_bytes!(concat!(env!("STAND_INS"), "/libsinew_ucp.so")),
        include_bytes!(concat!(env!("STAND_INS"), "/libsinew_ucc.so")),
    ]);
    #[cfg(not(embedded))]
    let bytes = None;
    bytes
};

/// Any other uses those that Cargo has built with it.
fn built() -> Result<[PathBuf; 2]> {
    let folder = std::env::current_exe().unwrap_or_default().with_file_name("deps");
    let files = ["libsinew_ucp.so", "libsinew_ucc.so"].map(|name| folder.join(name));
    files.iter().all(|file| file.exists()).then_some(files).ok_or_else(|| {
        Failure::Failed("this `sinew` is a debug or static build, and holds no stand-ins; install one with `cargo install`".into())
    })
}

pub fn contents() -> Result<[Cow<'static, [u8]>; 2]> {
    let Some(embedded) = EMBEDDED else {
        let [ucp, ucc] = built()?.map(|file| fs::read(&file).map_err(cannot("read", &file)));
        return Ok([ucp?.into(), ucc?.into()]);
    };
    Ok(embedded.map(Cow::from))
}

/// The files to load: those of the prefix that this command is installed in, or else copies in the cache.
pub fn find() -> Result<[PathBuf; 2]> {
    let Some(embedded) = EMBEDDED else { return built() };
    let holds = |file: &PathBuf, bytes: &[u8]| fs::read(file).is_ok_and(|found| found == bytes);
    let command = std::env::current_exe().unwrap_or_default();
    let installed =
        command.ancestors().nth(2).map(|prefix| NAMES.map(|name| prefix.join("lib").join(name)));
    if let Some(files) =
        installed.filter(|[ucp, ucc]| holds(ucp, embedded[0]) && holds(ucc, embedded[1]))
    {
        return Ok(files);
    }
    let [first, second] = embedded.map(xxhash_rust::xxh3::xxh3_64);
    let folder = cache()?.join(format!("{}-{:016x}", env!("CARGO_PKG_VERSION"), first ^ second));
    let files = NAMES.map(|name| folder.join(name));
    for (file, bytes) in files.iter().zip(embedded).filter(|(file, bytes)| !holds(file, bytes)) {
        replace(file, bytes, 0o755)?;
    }
    Ok(files)
}

/// A folder that only this user can write in. A cluster's nodes usually share the first choice.
pub fn cache() -> Result<PathBuf> {
    let given = |name| var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let own = given("XDG_CACHE_HOME").or_else(|| Some(given("HOME")?.join(".cache")));
    let spare = std::env::temp_dir().join(format!("sinew-{}", geteuid()));
    let is_usable = |folder: &PathBuf| {
        // The loader splits its list at these.
        !folder.to_string_lossy().contains([' ', ':'])
            && DirBuilder::new().recursive(true).mode(0o700).create(folder).is_ok()
            && fs::symlink_metadata(folder).is_ok_and(|found| {
                found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0
            })
            && tempfile::tempfile_in(folder).is_ok()
    };
    own.map(|own| own.join("sinew")).into_iter().chain([spare]).find(is_usable).ok_or_else(|| {
        Failure::Failed("there is no folder to work in; set XDG_CACHE_HOME to a writable one of your own, with no space or colon in its path".into())
    })
}

/// Puts a whole file in place at once: a running job may have the old one mapped.
pub fn replace(file: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let write = || {
        let folder = file.parent().unwrap_or(file);
        fs::create_dir_all(folder)?;
        let mut new = tempfile::NamedTempFile::new_in(folder)?;
        new.write_all(bytes)?;
        new.as_file().set_permissions(Permissions::from_mode(mode))?;
        Ok(new.persist(file).map(drop)?)
    };
    write().map_err(cannot("write", file))
}

pub fn cannot(verb: &str, file: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::Failed(format!("cannot {verb} {}: {error}", file.display()))
}
