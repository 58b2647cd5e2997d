//! Which processors each rank gets.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// Splits the processors that we may use evenly among the ranks. Empty if they cannot be listed.
pub fn shares(ranks: usize) -> Vec<CpuSet> {
    let Ok(allowed) = sched_getaffinity(Pid::from_raw(0)) else { return Vec::new() };
    let mut cpus: Vec<_> =
        (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
    // The threads of one core come together, so that ranks get whole cores while there are enough.
    let fact = |cpu: usize, name: &str| -> Option<i64> {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}");
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    };
    cpus.sort_by_cached_key(|&cpu| (fact(cpu, "physical_package_id"), fact(cpu, "core_id"), cpu));
    let mut sets = vec![CpuSet::new(); ranks];
    for (rank, set) in sets.iter_mut().enumerate() {
        for &cpu in share(&cpus, rank, ranks) {
            let _ = set.set(cpu);
        }
    }
    sets
}

fn share(cpus: &[usize], rank: usize, ranks: usize) -> &[usize] {
    let first = rank * cpus.len() / ranks;
    &cpus[first..((rank + 1) * cpus.len() / ranks).max(first + 1)]
}

#[test]
fn shares_are_disjoint_until_ranks_outnumber_processors() {
    let all = |ranks| {
        (0..ranks).map(|rank| share(&[0, 4, 1, 5], rank, ranks).to_vec()).collect::<Vec<_>>()
    };
    assert_eq!(all(1), [[0, 4, 1, 5]]);
    assert_eq!(all(2), [[0, 4], [1, 5]]);
    assert_eq!(all(8), [[0], [0], [4], [4], [1], [1], [5], [5]]);
}
