//! Loom's atomics, any one of whose orderings can be weakened, to show that some model needs it.
#![allow(missing_docs, dead_code, reason = "they are those of the standard library")]

extern crate std;

pub use loom::sync::atomic::Ordering;
use loom::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::collections::{BTreeMap, BTreeSet};
use std::string::String;
use std::sync::{LazyLock, Mutex};
use std::vec::Vec;
use std::{format, println};

/// A line that `list` has printed, or `list`.
static WEAKEN: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("WEAKEN").ok());

std::thread_local! {
    /// Whether sleepers issue the process-wide barrier, which makes a compiler fence a full one.
    pub static LIGHT: core::cell::Cell<bool> = const { core::cell::Cell::new(false) };
}

#[track_caller]
fn weakened(ordering: Ordering, is_fence: bool) -> Ordering {
    static LISTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let Some(wanted) = WEAKEN.as_deref() else { return ordering };
    let weaker: &[_] = match ordering {
        SeqCst if is_fence => &[AcqRel],
        SeqCst | AcqRel => &[Acquire, Release],
        Acquire | Release => &[Relaxed],
        _ => &[],
    };
    for &weaker in weaker {
        let name = format!("{} {ordering:?} to {weaker:?}", core::panic::Location::caller());
        let line =
            format!("weaken: {name} in {}", std::thread::current().name().unwrap_or_default());
        if name == wanted {
            return weaker;
        } else if wanted == "list" && LISTED.lock().unwrap().insert(line.clone()) {
            println!("\n{line}");
        }
    }
    ordering
}

/// Runs this program's other tests again for each ordering that they use, with that one weakened. It
/// returns all of them, each with the test that then failed.
pub fn weaken_each(this_test: &str) -> BTreeMap<String, Option<String>> {
    let run = |weaken: &str, arguments: &[&str]| {
        let mut tests = std::process::Command::new(std::env::current_exe().unwrap());
        tests.args(arguments).env("WEAKEN", weaken);
        tests.envs([("RUST_BACKTRACE", "0"), ("LOOM_MAX_PREEMPTIONS", "3")]).output().unwrap()
    };
    let listed = run("list", &["--nocapture", "--skip", this_test, "--skip", "the_model_catches"]);
    assert!(listed.status.success());
    let mut users = BTreeMap::<_, Vec<_>>::new();
    let lines = std::str::from_utf8(&listed.stdout).unwrap().lines();
    for (name, test) in lines.filter_map(|line| line.strip_prefix("weaken: ")?.split_once(" in ")) {
        users.entry(name).or_default().push(test);
    }
    let judge = |(name, tests): (&str, Vec<&str>)| {
        let failed = tests.into_iter().find(|test| !run(name, &["--exact", test]).status.success());
        println!("{name}: {}", failed.unwrap_or("NOTHING FAILS"));
        (name.into(), failed.map(String::from))
    };
    users.into_iter().map(judge).collect()
}

#[track_caller]
pub fn fence(ordering: Ordering) {
    let ordering = weakened(ordering, true);
    if ordering != Relaxed {
        loom::sync::atomic::fence(ordering);
    }
}

#[track_caller]
pub fn compiler_fence(ordering: Ordering) {
    if LIGHT.get() {
        fence(ordering);
    }
}

macro_rules! atomics {
    (@update $word:ty: $($method:ident)*) => {$(
        #[track_caller]
        pub fn $method(&self, value: $word, ordering: Ordering) -> $word {
            self.0.$method(value, weakened(ordering, false))
        }
    )*};
    ($($name:ident: $word:ty),*) => {$(
        #[derive(Default)]
        pub struct $name(loom::sync::atomic::$name);

        impl $name {
            pub fn new(value: $word) -> Self {
                Self(loom::sync::atomic::$name::new(value))
            }

            #[track_caller]
            pub fn load(&self, ordering: Ordering) -> $word {
                self.0.load(weakened(ordering, false))
            }

            #[track_caller]
            pub fn store(&self, value: $word, ordering: Ordering) {
                self.0.store(value, weakened(ordering, false))
            }

            atomics!(@update $word: fetch_add fetch_sub fetch_or swap);

            #[track_caller]
            pub fn compare_exchange(&self, old: $word, new: $word, done: Ordering, failed: Ordering) -> Result<$word, $word> {
                assert_eq!(failed, Relaxed);
                self.0.compare_exchange(old, new, weakened(done, false), failed)
            }
        }
    )*};
}

atomics!(AtomicU32: u32, AtomicU64: u64);
