//! The machine's sockets, NUMA domains, last-level caches and cores, as sysfs lists them.
//!
//! Only lists of processors are read, as the ids beside them may be missing, -1 or sparse. One list describes a whole
//! socket or cache, so the work grows with those and not with the cores.

use super::processors::Processors;
use sinew_core::wire::Locality;
use std::path::{Path, PathBuf};

/// Where sysfs is. The variable is that of `libibverbs`.
pub(super) fn sysfs() -> PathBuf {
    std::env::var_os("SYSFS_PATH").map_or("/sys".into(), PathBuf::from)
}

pub(super) fn read(path: PathBuf) -> Option<String> {
    std::fs::read_to_string(path).ok().map(|text| text.trim().into())
}

fn list(path: PathBuf) -> Option<Processors> {
    read(path).map(|text| Processors::parse(&text)).filter(|list| !list.is_empty())
}

/// The parts of a machine. With no sysfs it has one socket, one cache and no NUMA domain.
#[derive(Debug)]
pub struct Machine {
    /// In the order of their lowest processors.
    pub sockets: Vec<Processors>,
    /// The last-level caches, socket by socket. A socket whose cores share none counts as one.
    pub caches: Vec<Processors>,
    /// Each NUMA node that has processors, by the kernel's number.
    pub domains: Vec<(u16, Processors)>,
    folder: PathBuf,
    /// Which of a processor's caches is that of the last level.
    cache_index: Option<usize>,
}

impl Machine {
    /// This machine, in which `allowed` are known to be online.
    pub fn find(allowed: &Processors) -> Machine {
        Machine::read(&sysfs(), allowed)
    }

    /// The machine that a sysfs at `root` describes.
    pub fn read(root: &Path, allowed: &Processors) -> Machine {
        let folder = root.join("devices/system/cpu");
        // A container may be shown a list that lacks its own processors.
        let mut online = list(folder.join("online")).unwrap_or_default();
        online.0.extend(allowed.iter());
        let (sockets, caches, domains) = (Vec::new(), Vec::new(), domains(root));
        let mut machine = Machine { sockets, caches, domains, folder, cache_index: None };
        machine.cache_index = online.iter().next().and_then(|cpu| machine.last_level(cpu));
        // The newer names, `package_cpus_list` and `core_cpus_list`, are missing before Linux 5.3.
        machine.sockets =
            divide(&online, |cpu| list(machine.of(cpu, "topology/core_siblings_list")));
        let caches = |socket| divide(socket, |cpu| list(machine.of_cache(cpu, "shared_cpu_list")?));
        machine.caches = machine.sockets.iter().flat_map(caches).collect();
        machine
    }

    fn of(&self, cpu: u16, name: &str) -> PathBuf {
        self.folder.join(format!("cpu{cpu}/{name}"))
    }

    fn of_cache(&self, cpu: u16, name: &str) -> Option<PathBuf> {
        Some(self.of(cpu, &format!("cache/index{}/{name}", self.cache_index?)))
    }

    fn core(&self, cpu: u16) -> Processors {
        list(self.of(cpu, "topology/thread_siblings_list")).unwrap_or(Processors::from_iter([cpu]))
    }

    /// The highest unified cache, unless it is the core's own: some processors list nothing beyond their L2.
    fn last_level(&self, cpu: u16) -> Option<usize> {
        let path = |index, name| self.of(cpu, &format!("cache/index{index}/{name}"));
        let levels = (0..).map_while(|index| Some((read(path(index, "level"))?, index)));
        let unified =
            levels.filter(|it| read(path(it.1, "type")).is_some_and(|it| it == "Unified"));
        let (_, index) = unified.max()?;
        (list(path(index, "shared_cpu_list"))?.len() > self.core(cpu).len()).then_some(index)
    }

    /// The cores that `processors` are on, each with those of its threads. It reads a file for each.
    pub fn cores(&self, processors: &Processors) -> Vec<Processors> {
        divide(processors, |cpu| Some(self.core(cpu)))
    }

    /// The bytes of one of [`caches`](Self::caches), if sysfs says.
    pub fn cache_size(&self, cache: &Processors) -> Option<u64> {
        sinew_core::config::parse_size(&read(self.of_cache(cache.iter().next()?, "size")?)?)
    }

    /// The parts that hold all of `processors`. One whose number an address has no room for counts as several.
    pub fn locality(&self, processors: &Processors) -> Locality {
        let holds = |part: &Processors| !processors.is_empty() && processors.0.is_subset(&part.0);
        let number =
            |index: Option<usize>| index.and_then(|it| u8::try_from(it + 1).ok()).unwrap_or(0);
        Locality {
            socket: number(self.sockets.iter().position(holds)),
            domain: number(self.domains.iter().find(|it| holds(&it.1)).map(|it| it.0.into())),
            cache: number(self.caches.iter().position(holds)),
        }
    }
}

/// Each NUMA node that has processors, by the kernel's number.
pub(super) fn domains(root: &Path) -> Vec<(u16, Processors)> {
    let entries = std::fs::read_dir(root.join("devices/system/node")).into_iter().flatten();
    let mut domains = Vec::from_iter(entries.flatten().filter_map(|entry| {
        let number = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
        Some((number, list(entry.path().join("cpulist"))?))
    }));
    domains.sort_by_key(|domain| domain.0);
    domains
}

/// Splits `whole` into parts, by asking the lowest processor that is left for its own. If it has none, the rest are one.
fn divide(whole: &Processors, part_of: impl Fn(u16) -> Option<Processors>) -> Vec<Processors> {
    let (mut left, mut parts) = (whole.clone(), Vec::new());
    while let Some(&cpu) = left.0.first() {
        let mut part = part_of(cpu).map_or_else(|| left.clone(), |part| part.within(&left));
        part.0.insert(cpu);
        left.0.retain(|cpu| !part.0.contains(cpu));
        parts.push(part);
    }
    parts
}
