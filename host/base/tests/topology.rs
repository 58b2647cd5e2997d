//! Reading machines of real shapes from sysfs, and placing ranks on them.

use sinew_base::placement::{Spread, place};
use sinew_base::sys::processors::Processors;
use sinew_base::sys::topology::Machine;
use std::collections::HashMap;
use std::path::Path;
use tempfile::TempDir;

/// How many cores each part has. The second threads are numbered after all the first, as on x86-64.
#[derive(Clone, Copy)]
struct Shape {
    cores: u16,
    threads: u16,
    socket: u16,
    domain: u16,
    /// The cores of an L3, if there is one.
    cache: Option<u16>,
    /// Whether the sockets take turns in the numbering, as some firmware has it.
    is_interleaved: bool,
    offline: &'static str,
}

/// Two of EPYC 9654, with NPS4.
const EPYC: Shape = Shape {
    cores: 192,
    threads: 2,
    socket: 96,
    domain: 24,
    cache: Some(8),
    is_interleaved: false,
    offline: "",
};
/// Two of Xeon 8480, with two sub-NUMA clusters in each.
const XEON: Shape = Shape { cores: 112, socket: 56, domain: 28, cache: Some(56), ..EPYC };
const GRAVITON: Shape =
    Shape { cores: 64, threads: 1, socket: 64, domain: 64, cache: Some(64), ..EPYC };
/// Two of Altra Max, whose system-level cache is not listed.
const ALTRA: Shape = Shape { cores: 256, socket: 128, domain: 128, cache: None, ..GRAVITON };

fn write(path: &Path, text: impl std::fmt::Display) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, format!("{text}\n")).unwrap();
}

impl Shape {
    fn online(self) -> Processors {
        let offline = Processors::parse(self.offline);
        (0..self.cores * self.threads).filter(|cpu| !offline.0.contains(cpu)).collect()
    }

    /// The tree has no ids but the package's, which is -1.
    fn machine(self) -> (Machine, TempDir) {
        let (root, online) = (tempfile::tempdir().unwrap(), self.online());
        let system = root.path().join("devices/system");
        let core = |cpu: u16| match (cpu % self.cores, self.is_interleaved) {
            (core, true) => core % 2 * self.socket + core / 2,
            (core, false) => core,
        };
        write(&system.join("cpu/online"), &online);
        let mut lists = HashMap::new();
        for cpu in online.iter() {
            let mut with = |cores: u16| {
                let part = core(cpu) / cores;
                let members = online.iter().filter(|&it| core(it) / cores == part);
                lists
                    .entry((cores, part))
                    .or_insert_with(|| Processors::from_iter(members).to_string())
                    .clone()
            };
            let file = |name: &str| system.join(format!("cpu/cpu{cpu}/{name}"));
            write(&file("topology/physical_package_id"), -1);
            write(&file("topology/core_siblings_list"), with(self.socket));
            write(&file("topology/thread_siblings_list"), with(1));
            let private = [(1, "Data", 1), (1, "Instruction", 1), (2, "Unified", 1)];
            let caches = private.into_iter().chain(self.cache.map(|cores| (3, "Unified", cores)));
            for (index, (level, kind, cores)) in caches.enumerate() {
                let file = |name| file(&format!("cache/index{index}/{name}"));
                write(&file("level"), level);
                write(&file("type"), kind);
                write(&file("shared_cpu_list"), with(cores));
            }
            write(
                &system.join(format!("node/node{}/cpulist", core(cpu) / self.domain)),
                with(self.domain),
            );
        }
        // Memory with no processors, as a CXL expander or a GPU has.
        write(&system.join("node/node20/cpulist"), "");
        (Machine::read(root.path(), &Processors::default()), root)
    }
}

fn at(machine: &Machine, list: &str) -> [u8; 3] {
    let found = machine.locality(&Processors::parse(list));
    [found.socket, found.domain, found.cache]
}

fn placed(machine: &Machine, allowed: &str, ranks: usize, spread: Option<Spread>) -> Vec<String> {
    place(machine, &Processors::parse(allowed), ranks, spread)
        .iter()
        .map(Processors::to_string)
        .collect()
}

/// What holds for any count of ranks, with the default placement and with each spread.
fn check_placements(machine: &Machine, allowed: &Processors) {
    let (cores, threads) = (machine.cores(allowed), allowed.len());
    let counts =
        [2, 3, 5, 23, 49, cores.len() - 1, cores.len(), cores.len() + 1, threads, 2 * threads + 1];
    let core_of: HashMap<_, _> =
        cores.iter().flat_map(|core| core.iter().map(move |cpu| (cpu, core))).collect();
    let spreads = || [None].into_iter().chain(Spread::ALL.iter().copied().map(Some));
    for (ranks, spread) in counts.into_iter().flat_map(|ranks| spreads().map(move |it| (ranks, it)))
    {
        let (shares, case) =
            (place(machine, allowed, ranks, spread), format!("{ranks} ranks, {spread:?}"));
        assert_eq!(shares.len(), ranks, "{case}");
        assert!(
            shares.iter().all(|share| !share.is_empty() && share.0.is_subset(&allowed.0)),
            "{case}"
        );
        let mut users = [0; 512];
        for cpu in shares.iter().flat_map(Processors::iter) {
            users[usize::from(cpu)] += 1;
        }
        assert!(users.iter().all(|&count| count <= ranks.div_ceil(threads)), "{case}");
        if ranks <= cores.len() {
            let is_whole = |share: &Processors| {
                &Processors::from_iter(share.iter().flat_map(|cpu| core_of[&cpu].iter())) == share
            };
            assert!(shares.iter().all(is_whole), "{case}");
        }
        if ranks >= cores.len() {
            assert!(
                cores.iter().all(|core| core.iter().any(|cpu| users[usize::from(cpu)] > 0)),
                "{case}"
            );
        }
        let places = Vec::from_iter(shares.iter().map(|share| machine.locality(share)));
        assert!(places.iter().all(|it| it.socket != 0), "{case}");
        if spread.is_none() {
            assert!(places.iter().all(|it| it.domain != 0 && it.cache != 0), "{case}");
            assert!(places.is_sorted_by_key(|it| it.cache), "{case}");
        }
    }
}

#[test]
fn an_epyc_has_several_caches_in_a_domain() {
    let (machine, _root) = EPYC.machine();
    assert_eq!([machine.sockets.len(), machine.domains.len(), machine.caches.len()], [2, 8, 24]);
    assert_eq!(at(&machine, "0,192"), [1, 1, 1]);
    assert_eq!(at(&machine, "96-103"), [2, 5, 13]);
    assert_eq!(at(&machine, "383"), [2, 8, 24]);
    assert_eq!(
        ["7-8", "23-24", "0-383"].map(|it| at(&machine, it)),
        [[1, 1, 0], [1, 0, 0], [0; 3]]
    );

    let all = |ranks, spread| placed(&machine, "0-383", ranks, spread);
    assert_eq!(all(1, None), ["0-383"]);
    assert_eq!(all(2, None), ["0-3,192-195", "4-7,196-199"]);
    assert_eq!(all(2, Some(Spread::Socket)), ["0-95,192-287", "96-191,288-383"]);
    assert_eq!(all(4, Some(Spread::Socket))[1], "48-95,240-287");
    assert_eq!(all(8, Some(Spread::Numa))[1], "24-47,216-239");
    assert_eq!(all(2, Some(Spread::Cache)), ["0-7,192-199", "96-103,288-295"]);
    assert_eq!(all(384, None)[..3], ["0", "192", "1"]);
    check_placements(&machine, &EPYC.online());

    // A cpuset with one core of the first cache, and only some threads of others.
    let cpuset = "7-12,100-101,199-202";
    assert_eq!(placed(&machine, cpuset, 2, None), ["8-9,200-201", "10-12,202"]);
    check_placements(&machine, &Processors::parse(cpuset));
}

#[test]
fn a_xeon_has_several_domains_in_a_cache() {
    let (machine, _root) = XEON.machine();
    assert_eq!(
        ["28,140", "27-28", "111"].map(|it| at(&machine, it)),
        [[1, 2, 1], [1, 0, 1], [2, 4, 2]]
    );
    assert_eq!(placed(&machine, "0-223", 2, None), ["0-13,112-125", "14-27,126-139"]);
    assert_eq!(
        placed(&machine, "0-223", 2, Some(Spread::Cache)),
        ["0-55,112-167", "56-111,168-223"]
    );
    check_placements(&machine, &XEON.online());
}

#[test]
fn processors_may_be_offline_and_numbered_in_turn() {
    let shape = Shape { is_interleaved: true, offline: "0,3,112-150", ..XEON };
    let (machine, _root) = shape.machine();
    assert_eq!(
        ["1,5", "2,4", "1-2", "0"].map(|it| at(&machine, it)),
        [[1, 3, 1], [2, 1, 2], [0; 3], [0; 3]]
    );
    check_placements(&machine, &shape.online());
}

#[test]
fn a_graviton_is_one_of_each() {
    let (machine, _root) = GRAVITON.machine();
    assert_eq!(at(&machine, "0-63"), [1, 1, 1]);
    assert_eq!(placed(&machine, "0-63", 2, None), ["0-31", "32-63"]);
}

#[test]
fn a_socket_whose_cores_share_no_cache_counts_as_one() {
    let (machine, _root) = ALTRA.machine();
    assert_eq!(["0-127", "255"].map(|it| at(&machine, it)), [[1, 1, 1], [2, 2, 2]]);
}

#[test]
fn parts_that_an_address_cannot_number_count_as_several() {
    let (machine, _root) = Shape { socket: 1, ..ALTRA }.machine();
    assert_eq!(["254", "255"].map(|it| at(&machine, it)), [[255, 2, 255], [0, 2, 0]]);
}

#[test]
fn without_sysfs_the_allowed_processors_are_shared_evenly() {
    let machine = Machine::read("/nonexistent".as_ref(), &Processors::parse("4-7"));
    assert_eq!(at(&machine, "4-5"), [1, 0, 1]);
    assert_eq!(placed(&machine, "4-7", 2, None), ["4-5", "6-7"]);
    assert_eq!(placed(&machine, "4-7", 6, None), ["4", "4", "5", "5", "6", "7"]);
    assert_eq!(placed(&machine, "", 2, None), ["", ""]);
}
