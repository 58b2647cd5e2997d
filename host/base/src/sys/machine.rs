//! Facts about where this process runs.

use rustix::thread::{CpuSet, sched_getaffinity};
use sinew_core::proto::Make;

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The running kernel's major and minor version.
pub fn kernel_version() -> [u32; 2] {
    let names = rustix::system::uname();
    let release = names.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    [(); 2].map(|()| numbers.next().and_then(|number| number.parse().ok()).unwrap_or(0))
}

/// The lowest processor that this thread may run on, and how many it may.
pub fn processors() -> (u16, u16) {
    let Ok(set) = sched_getaffinity(None) else { return (0, u16::MAX) };
    let first = (0..CpuSet::MAX_CPU).find(|&cpu| set.is_set(cpu)).unwrap_or(0);
    (first as u16, set.count() as u16)
}

/// A hash that is the same in every build, unlike the standard library's. It keeps no secret.
pub fn digest(parts: &[&[u8]]) -> u64 {
    parts.iter().fold(0, |seed, part| xxhash_rust::xxh3::xxh3_64_with_seed(part, seed))
}

/// Names the running kernel. A host's name does not: containers change it and clones share it.
pub fn machine() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id");
    digest(&[&boot.unwrap_or_else(|_| host_name().into_bytes())])
}

/// Names the network namespace, which is how far an abstract socket reaches.
pub fn network() -> u64 {
    let namespace = rustix::fs::stat("/proc/thread-self/ns/net").map_or(0, |file| file.st_ino);
    digest(&[&machine().to_le_bytes(), &namespace.to_le_bytes()])
}

/// How many processors the machine has, whichever of them this process is bound to.
pub fn online() -> usize {
    // SAFETY: it takes no pointers.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize
}

pub fn make() -> Make {
    #[cfg(target_arch = "x86_64")]
    {
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 processor has these leaves.
        let [vendor, version] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
        let family = (version.eax >> 8 & 0xf) + (version.eax >> 20 & 0xff);
        let model = (version.eax >> 4 & 0xf) | (version.eax >> 12 & 0xf0);
        let is_rapids = matches!((family, model), (6, 0x8f | 0xcf | 0xad | 0xae) | (19, _));
        match &vendor.ebx.to_le_bytes() {
            b"Genu" if is_rapids => return Make::Rapids,
            b"Genu" => return Make::Intel,
            b"Auth" if family >= 26 => return Make::Zen5,
            b"Auth" if family == 23 => return Make::EarlyZen,
            _ => {}
        }
    }
    Make::Other
}

/// The make, the model and the cache of the first processor. Saved profiles are matched by this text.
pub fn processor() -> String {
    use std::io::BufRead;
    const FACTS: [&str; 6] =
        ["model name", "cpu family", "model", "cache size", "CPU implementer", "CPU part"];
    let file = std::fs::File::open("/proc/cpuinfo").map(std::io::BufReader::new);
    let lines = file.into_iter().flat_map(|file| file.lines().map_while(Result::ok));
    let mut facts = vec![std::env::consts::ARCH.to_owned()];
    for line in lines.take_while(|line| !line.is_empty()) {
        if let Some((name, value)) =
            line.split_once(':').filter(|fact| FACTS.contains(&fact.0.trim()))
        {
            let name = name.trim().trim_start_matches("model name");
            facts.push(format!("{name} {}", value.trim()).trim().into());
        }
    }
    facts.join(", ").replace(['"', '\\'], "")
}
