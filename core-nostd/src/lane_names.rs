//! Lists of names in UCX's style, and what the names of lanes mean.

use crate::lane::{Lane, Lanes};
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

/// The names that stand for something other than one lane.
const GROUPS: &[(Lanes, &[&str])] = &[
    (Lanes::all(), &["all"]),
    (Lanes::empty(), &["self"]),
    (Lanes::SHM.union(Lanes::CMA), &["shm", "sm"]),
    (Lanes::SHM, &["mm"]),
    (Lanes::POSIX, &["posix"]),
    (Lanes::SYSV, &["sysv"]),
    (Lanes::CMA, &["cma"]),
    (Lanes::CARD, &["ib"]),
    (Lanes::UD, &["ud"]),
    (Lanes::RC, &["rc"]),
];

/// Whether it is a transport of UCX that Sinew does not have.
fn is_foreign(name: &str) -> bool {
    let all = "gga gga_mlx5 rc_gda srd rdmacm sockcm cm knem xpmem cuda cuda_copy cuda_ipc gdr_copy \
               rocm rocm_copy rocm_ipc rocm_gdr ze ze_copy ze_ipc ze_gdr gaudi gaudi_gdr \
               ugni ugni_smsg ugni_udt ugni_rdma";
    all.split(' ').any(|known| one_of(name, &[known]))
}

/// UCX writes `\name` to bypass its aliases, and `name:aux` for set-up traffic only.
fn plain(name: &str) -> (&str, bool) {
    let name = name.trim_start_matches('\\');
    name.rsplit_once(':')
        .filter(|parts| one_of(parts.1, &["aux"]))
        .map_or((name, false), |parts| (parts.0, true))
}

impl Lanes {
    /// What a value of `SINEW_TLS` allows. `None` if the list is empty, or has a name that nobody uses.
    pub fn parse(text: &str) -> Option<Lanes> {
        let (list, mut named) = (List::new(text), Lanes::empty());
        list.names().next()?;
        for (name, auxiliary) in list.names().map(plain) {
            let lanes = Lane::ALL.map(|lane| (lane.flags(), lane.facts().names));
            match GROUPS.iter().chain(&lanes).find(|known| one_of(name, known.1)) {
                Some((lanes, _)) if !auxiliary => named |= *lanes,
                None if !is_foreign(name) => return None,
                _ => {}
            }
        }
        // Attach is of no use without a ring to arrange it through.
        if !list.excludes && named.contains(Lanes::CMA) {
            named |= Lanes::SHM;
        }
        Some(if list.excludes { named.complement() } else { named })
    }
}

/// The names that a value of `SINEW_TLS` asks for and that Sinew does not have.
pub fn skipped_lanes(text: &str) -> impl Iterator<Item = &str> {
    let list = List::new(text);
    list.names().filter(move |name| !list.excludes && is_foreign(plain(name).0))
}
