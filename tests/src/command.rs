//! Builds and runs the project's programs.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// Longer than any test needs, on a loaded machine too. It turns a hang into a failure.
pub(crate) const PATIENCE: Duration = Duration::from_secs(240);

/// Cargo, for the whole workspace, with its programs going to `folder`.
pub(crate) fn cargo(action: &str, folder: &Path) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([action, "--quiet", "--workspace"]).current_dir(env!("CARGO_MANIFEST_DIR"));
    // With a named target, its folder comes between.
    let depth = 1 + usize::from(std::env::var_os("CARGO_BUILD_TARGET").is_some());
    cargo.arg("--target-dir").arg(folder.ancestors().nth(depth).unwrap());
    cargo.args(folder.ends_with("release").then_some("--release"));
    cargo
}

/// The folder with the command and the examples, built as this test was.
fn programs() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
        // Inside a test bed, whoever started it has built them.
        if crate::card_lane().is_some() {
            return folder;
        }
        assert!(
            cargo("build", &folder)
                .args(["--lib", "--bins", "--examples"])
                .status()
                .unwrap()
                .success()
        );
        folder
    })
}

/// The path of the `sinew` command.
pub fn program() -> PathBuf {
    programs().join("sinew")
}

/// The path of an example.
pub fn example(name: &str) -> PathBuf {
    programs().join("examples").join(name)
}

/// The `sinew` command with these arguments, which are split at spaces.
pub fn sinew(arguments: &str) -> Command {
    let mut command = Command::new(program());
    command.args(arguments.split_whitespace()).stdin(Stdio::null());
    command
}

/// What a command did.
#[derive(Debug)]
pub struct Finished {
    /// Its exit code, unless a signal killed it.
    pub code: Option<i32>,
    /// Its standard output.
    pub out: String,
    /// Its standard error.
    pub err: String,
}

impl Finished {
    /// Fails the test unless the exit code is `code`.
    #[track_caller]
    pub fn expect(self, code: i32) -> Finished {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.out, self.err);
        self
    }

    /// Fails the test unless the output or the errors have `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Finished {
        assert!(
            self.out.contains(text) || self.err.contains(text),
            "no {text:?} in:\n{}\n{}",
            self.out,
            self.err
        );
        self
    }
}

/// Runs a command to its end, or kills it for hanging.
pub fn finish(command: &mut Command) -> Finished {
    finish_within(PATIENCE, command)
}

/// As [`finish`], for a command that takes long.
pub fn finish_within(patience: Duration, command: &mut Command) -> Finished {
    let mut files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let mut child = command
        .stdout(files[0].try_clone().unwrap())
        .stderr(files[1].try_clone().unwrap())
        .spawn()
        .unwrap();
    let start = Instant::now();
    while child.try_wait().unwrap().is_none() && start.elapsed() < patience {
        std::thread::sleep(Duration::from_millis(5));
    }
    let _ = child.kill();
    let code = child.wait().unwrap().code();
    let [out, err] = files.each_mut().map(|file| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    });
    Finished { code, out, err }
}
