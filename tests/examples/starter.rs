//! A rank that starts, talks and stops, with one of its allocations refused if a number is given.
//!
//! Its calls of `getppid` mark where that begins and ends, for whoever traces it.

use sinew::{Job, Op};
use sinew_tests::heap::{CALLS, Counting, REFUSED};
use std::sync::atomic::Ordering::Relaxed;

#[global_allocator]
static HEAP: Counting = Counting;

fn talk() -> sinew::Result<()> {
    let (world, mut sums) = (Job::join()?.world(), [0; 100]);
    world.allreduce(&[1; 100], &mut sums, Op::Sum)?;
    assert_eq!(sums, [world.size(); 100]);
    Ok(())
}

fn main() {
    // Rust seeds its hash tables once for each thread, and keeps a file open if it must read one for that.
    let _ = std::hash::RandomState::new();
    println!("loaded");
    let (refused, descriptors) =
        (std::env::args().nth(1).map(|number| number.parse().unwrap()), sinew_tests::holdings()[0]);
    REFUSED.store(refused.unwrap_or(usize::MAX), Relaxed);
    CALLS.store(0, Relaxed);
    let _ = std::os::unix::process::parent_id();
    let (outcome, _) = (talk(), std::os::unix::process::parent_id());
    REFUSED.store(usize::MAX, Relaxed);
    match outcome {
        Ok(()) => println!("done in {} allocations", CALLS.load(Relaxed)),
        Err(error) => println!("failed: {error}"),
    }
    assert_eq!(sinew_tests::holdings()[0], descriptors);
}
