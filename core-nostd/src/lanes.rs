//! Lists of names in UCX's style, and what the names of lanes mean.

use crate::text::one_of;

/// Names between commas. A `^` in front makes it a list of what is ruled out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct List<'a> {
    /// Whether it began with `^`.
    pub excludes: bool,
    text: &'a str,
}

impl<'a> List<'a> {
    /// Any text is a list.
    pub fn new(text: &'a str) -> List<'a> {
        let rest = text.trim().strip_prefix('^');
        List { excludes: rest.is_some(), text: rest.unwrap_or(text) }
    }

    /// The names, without the spaces around them.
    pub fn names(self) -> impl Iterator<Item = &'a str> {
        self.text.split(',').map(str::trim).filter(|name| !name.is_empty())
    }

    /// Whether the list lets `name` be used.
    pub fn allows(self, name: &str) -> bool {
        self.names().any(|listed| one_of(listed, &["all", name])) != self.excludes
    }
}

bitflags::bitflags! {
    /// What a worker may use to reach others.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Lanes: u16 {
        /// Shared memory, under the first of UCX's two names for it.
        const POSIX = 1;
        /// Shared memory, under the second. Either will do, as in UCX.
        const SYSV = 2;
        /// Cross-memory attach.
        const CMA = 4;
        /// The `udp` lane.
        const UDP = 8;
        /// The `tcp` lane.
        const TCP = 16;
        /// The `ud_verbs` lane.
        const UD_VERBS = 1 << 8;
        /// The `rc_verbs` lane.
        const RC_VERBS = 1 << 9;
        /// The `ud_mlx5` lane.
        const UD_MLX5 = 1 << 10;
        /// The `rc_mlx5` lane.
        const RC_MLX5 = 1 << 11;
        /// The `dc_mlx5` lane.
        const DC = 1 << 12;
        /// Either lane on UD. One talks to the other.
        const UD = Self::UD_VERBS.bits() | Self::UD_MLX5.bits();
        /// Either lane on RC. One talks to the other.
        const RC = Self::RC_VERBS.bits() | Self::RC_MLX5.bits();
        /// Every lane of an RDMA card.
        const CARD = Self::UD.bits() | Self::RC.bits() | Self::DC.bits();
        /// The `shm` lane.
        const SHM = Self::POSIX.bits() | Self::SYSV.bits();
    }
}

const HERE: &[(Lanes, &[&str])] = &[
    (Lanes::all(), &["all"]),
    (Lanes::empty(), &["self"]),
    (Lanes::SHM.union(Lanes::CMA), &["shm", "sm"]),
    (Lanes::SHM, &["mm"]),
    (Lanes::POSIX, &["posix"]),
    (Lanes::SYSV, &["sysv"]),
    (Lanes::CMA, &["cma"]),
    (Lanes::UDP, &["udp"]),
    (Lanes::TCP, &["tcp"]),
    (Lanes::CARD, &["ib"]),
    (Lanes::UD, &["ud"]),
    (Lanes::UD_VERBS, &["ud_verbs", "ud_v"]),
    (Lanes::UD_MLX5, &["ud_mlx5", "ud_x"]),
    (Lanes::RC, &["rc"]),
    (Lanes::RC_VERBS, &["rc_verbs", "rc_v"]),
    (Lanes::RC_MLX5, &["rc_mlx5", "rc_x"]),
    (Lanes::DC, &["dc_mlx5", "dc", "dc_x"]),
];

/// Transports of UCX that Sinew does not have.
const ELSEWHERE: &[&str] = &[
    "gga",
    "gga_mlx5",
    "rc_gda",
    "srd",
    "rdmacm",
    "sockcm",
    "cm",
    "knem",
    "xpmem",
    "cuda",
    "cuda_copy",
    "cuda_ipc",
    "gdr_copy",
    "rocm",
    "rocm_copy",
    "rocm_ipc",
    "rocm_gdr",
    "ze",
    "ze_copy",
    "ze_ipc",
    "ze_gdr",
    "gaudi",
    "gaudi_gdr",
    "ugni",
    "ugni_smsg",
    "ugni_udt",
    "ugni_rdma",
];

/// The value of `SINEW_TLS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection<'a> {
    /// What it allows.
    pub lanes: Lanes,
    list: List<'a>,
}

/// UCX writes `\name` to bypass its aliases, and `name:aux` for set-up traffic only.
fn plain(name: &str) -> (&str, bool) {
    let name = name.trim_start_matches('\\');
    name.rsplit_once(':')
        .filter(|parts| one_of(parts.1, &["aux"]))
        .map_or((name, false), |parts| (parts.0, true))
}

impl<'a> Selection<'a> {
    /// `None` if the list is empty, or has a name that nobody uses.
    pub fn parse(text: &'a str) -> Option<Selection<'a>> {
        let (list, mut named) = (List::new(text), Lanes::empty());
        list.names().next()?;
        for (name, auxiliary) in list.names().map(plain) {
            match HERE.iter().find(|known| one_of(name, known.1)) {
                Some((lanes, _)) if !auxiliary => named |= *lanes,
                None if !one_of(name, ELSEWHERE) => return None,
                _ => {}
            }
        }
        // Attach is of no use without a ring to arrange it through.
        if !list.excludes && named.contains(Lanes::CMA) {
            named |= Lanes::SHM;
        }
        Some(Selection { lanes: if list.excludes { named.complement() } else { named }, list })
    }

    /// The names that were asked for and that Sinew does not have.
    pub fn skipped(self) -> impl Iterator<Item = &'a str> {
        self.list
            .names()
            .filter(move |name| !self.list.excludes && one_of(plain(name).0, ELSEWHERE))
    }
}
