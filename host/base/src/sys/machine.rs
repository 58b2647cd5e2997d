//! Facts about where this process runs.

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

/// Names the PID namespace, within which a process id means the same to all, or is 0.
pub fn processes() -> u32 {
    rustix::fs::stat("/proc/self/ns/pid").map_or(0, |file| file.st_ino as u32)
}

/// How many processors the machine has, whichever of them this process is bound to.
pub fn online() -> usize {
    // SAFETY: it takes no pointers.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize
}

/// The bytes of the machine's memory.
pub fn memory() -> u64 {
    let found = rustix::system::sysinfo();
    found.totalram * u64::from(found.mem_unit)
}

/// How many bytes this process may pin, if there is a limit.
pub fn pinnable() -> Option<u64> {
    use rustix::process::{Resource, getrlimit};
    use rustix::thread::{CapabilitySet, capabilities};
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt)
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
