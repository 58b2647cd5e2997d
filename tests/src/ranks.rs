//! A test starts copies of its own program under `sinew run`, and each copy runs that one test.

use crate::{finish_within, shared_file, sinew};
use sinew::{Builder, Job, Team};

pub(crate) const FOLDER: &str = "TEST_RANKS_FOLDER";

/// A job to run a test's body in.
#[must_use]
pub struct Ranks {
    count: usize,
    variants: Vec<&'static str>,
    victims: Vec<usize>,
    patience: Option<std::time::Duration>,
}

/// A job of `count` ranks.
pub fn ranks(count: usize) -> Ranks {
    Ranks { count, variants: vec![""], victims: Vec::new(), patience: None }
}

impl Ranks {
    /// Runs the job once for each of these lists of `NAME=value` words.
    pub fn under(self, variants: &[&'static str]) -> Ranks {
        Ranks { variants: variants.into(), ..self }
    }

    /// Lets it take this long, and shows what the ranks have said.
    pub fn within(self, patience: std::time::Duration) -> Ranks {
        Ranks { patience: Some(patience), ..self }
    }

    /// Expects this rank to die before the end of the body.
    pub fn losing(mut self, victim: usize) -> Ranks {
        self.victims.push(victim);
        self
    }

    /// Runs `body` in every rank, and fails unless all reach its end. Call it once in a test.
    pub fn run(self, body: impl FnOnce(&Job, &Team) -> sinew::Result<()>) {
        self.run_with(Job::builder, body);
    }

    /// As [`Ranks::run`], with settings that each rank works out for itself.
    pub fn run_with(
        self,
        settings: impl FnOnce() -> Builder,
        body: impl FnOnce(&Job, &Team) -> sinew::Result<()>,
    ) {
        if std::env::var_os(FOLDER).is_some() {
            let job = settings().join().unwrap();
            let rank = job.world().rank();
            body(&job, &job.world()).unwrap_or_else(|error| panic!("rank {rank}: {error}"));
            drop(job);
            return std::fs::write(shared_file(&format!("finished-{rank}")), "").unwrap();
        }
        let test = std::thread::current().name().unwrap().to_owned();
        for variant in self.variants {
            let (folder, mut command) =
                (tempfile::tempdir().unwrap(), sinew(&format!("run -n {}", self.count)));
            command
                .args((!self.victims.is_empty()).then_some("--keep-going"))
                .arg(std::env::current_exe().unwrap());
            command
                .args(["--exact", &test, "--include-ignored", "--nocapture", "--quiet"])
                .env(FOLDER, folder.path());
            command.envs(variant.split_whitespace().filter_map(|word| word.split_once('=')));
            let finished =
                finish_within(self.patience.unwrap_or(crate::command::PATIENCE), &mut command);
            // So that a test which runs itself on a card sees what its ranks logged.
            (crate::is_on_model() || self.patience.is_some()).then(|| eprint!("{}", finished.err));
            for rank in 0..self.count {
                let ended = folder.path().join(format!("finished-{rank}")).exists();
                assert_eq!(
                    ended,
                    !self.victims.contains(&rank),
                    "rank {rank} under {variant:?}:\n{}",
                    finished.err
                );
            }
        }
    }
}
