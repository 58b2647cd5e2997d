//! Settings. Each is declared once, in [`ALL`]; the parser, `sinew info config` and the reference
//! page all read that table.

mod lanes;
mod value;

pub use lanes::{Lanes, List, Selection};
pub use value::{Invalid, Kind, Level, Value, parse_size};

/// One setting.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// The environment variable.
    pub name: &'static str,
    /// UCX's or UCC's variable of the same meaning, read when ours is not set.
    pub alias: Option<&'static str>,
    /// What values it takes.
    pub kind: Kind,
    /// The value when nothing sets it, as a user would write it.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
}

macro_rules! settings {
    ($($id:ident: $kind:ident = $default:literal, $alias:expr, $help:literal;)*) => {
        $(
            #[doc = $help]
            pub static $id: Setting = Setting {
                name: concat!("SINEW_", stringify!($id)),
                alias: $alias,
                kind: Kind::$kind,
                default: $default,
                help: $help,
            };
        )*
        /// Every setting.
        pub static ALL: &[&Setting] = &[$(&$id),*];
    };
}

settings! {
    TLS: Lanes = "all", Some("UCX_TLS"),
        "The lanes that may be used, or after ^ those that may not: shm, tcp, udp, or UCX's names for them. A rank can always reach itself.";
    NET_DEVICES: Text = "all", Some("UCX_NET_DEVICES"),
        "The network interfaces that peers may reach this rank on, or after ^ those that they may not.";
    BCOPY_THRESH: Threshold = "auto", Some("UCX_BCOPY_THRESH"),
        "Messages from this size on are copied through the lane's buffer, not sent as eager-short.";
    ZCOPY_THRESH: Threshold = "auto", Some("UCX_ZCOPY_THRESH"),
        "Messages from this size on are copied straight between buffers where the lane can, which makes them wait for their receives; smaller ones never are.";
    RNDV_THRESH: Threshold = "auto", Some("UCX_RNDV_THRESH"),
        "Messages from this size on wait at the sender until they are matched; smaller ones go at once. It overrides the other two thresholds.";
    PROTO_INFO: Switch = "n", Some("UCX_PROTO_INFO"),
        "Rank 0 prints each size range, its protocol and its lane when it joins the job.";
    PROTO_INFO_DIR: Text = "", Some("UCX_PROTO_INFO_DIR"),
        "A folder in which each rank writes its whole protocol decision as a Graphviz file.";
    LOG_LEVEL: Level = "warn", Some("UCX_LOG_LEVEL"),
        "How much is logged.";
    LOG_FILE: Text = "", Some("UCX_LOG_FILE"),
        "Where the log goes: a path, stdout, or stderr (the default). %h stands for the host's name and %p for the process id.";
    TIMEOUT: Duration = "60s", None,
        "How long to wait for the other ranks at start-up, and for any sign of a peer on the network. A peer that is only busy still gives signs.";
    RANK: Count = "", None,
        "This process's rank. A launcher sets it.";
    SIZE: Count = "", None,
        "The number of ranks in the job. A launcher sets it.";
    ROOT: Text = "", None,
        "Where rank 0 listens for the others at start-up: host:port, or @name for a socket on this machine. A launcher sets it.";
    NODE: Text = "", None,
        "Ranks on one machine share memory only if this is the same for both. `sinew run --nodes` sets it.";
    JOB_KEY: Text = "", None,
        "A secret that every rank must show at start-up. `sinew run` makes a random one.";
}

/// The setting called `name`, in any letter case, with or without `SINEW_`.
pub fn find(name: &str) -> Option<&'static Setting> {
    let name = name.trim();
    let is = |known: &str| known.eq_ignore_ascii_case(name);
    ALL.iter().copied().find(|setting| is(setting.name) || is(&setting.name["SINEW_".len()..]))
}
