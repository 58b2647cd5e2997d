//! Settings. Each is declared once, in [`ALL`]; the parser, `sinew info config` and the reference
//! page all read that table.

mod digest;
mod providers;
mod tune;
mod value;

use crate::coll::Provider;
pub use crate::lane::Lanes;
pub use crate::lane_names::{List, skipped_lanes};
pub use crate::text::parse_size;
use crate::text::{one_of, range, size_range, unless_inf};
pub use digest::digest;
pub use providers::{Layers, Providers};
pub(crate) use tune::Entry;
pub use tune::{Mistake, Tune};
pub use value::*;

/// One setting.
#[derive(Debug, PartialEq, Eq)]
pub struct Setting {
    /// The environment variable.
    pub name: &'static str,
    /// UCX's or UCC's variables of the same meaning. If ours is not set, the first that is counts.
    pub aliases: &'static [&'static str],
    /// What values it takes.
    pub kind: Kind,
    /// The value when nothing sets it, as a user would write it.
    pub default: &'static str,
    /// Who may have a value of their own.
    pub scope: Scope,
    /// What it does.
    pub help: &'static str,
}

/// Who may have a value of their own for a setting.
#[derive(Debug, PartialEq, Eq)]
pub enum Scope {
    /// It differs from one process to the next, or leads to the file of settings, and so is not in that file.
    Process,
    /// Ranks may differ.
    Rank,
    /// All ranks must agree.
    Job,
}

macro_rules! settings {
    ($($id:ident: $kind:ident $(($($bound:expr),*))? = $default:literal, [$($alias:literal),*], $scope:ident, $help:expr;)*) => {
        $(
            #[doc = $help]
            pub static $id: Setting = Setting {
                name: concat!("SINEW_", stringify!($id)),
                aliases: &[$($alias),*],
                kind: value::$kind $(($($bound),*))?,
                default: $default,
                scope: Scope::$scope,
                help: $help,
            };
        )*
        /// Every setting.
        pub static ALL: &[&Setting] = &[$(&$id),*];
    };
}

settings! {
    TLS: LANES = "all", ["UCX_TLS"], Rank,
        concat!("The lanes that may be used, or after ^ those that may not: ", crate::lane::names!(), "or UCX's names for them. A rank can always reach itself.");
    NET_DEVICES: TEXT = "all", ["UCX_NET_DEVICES"], Rank,
        "The network interfaces and RDMA ports (such as mlx5_0:1) that peers may reach this rank on, or after ^ those that they may not.";
    IB_RAILS: Between(1, 64) = "auto", ["UCX_MAX_RNDV_RAILS"], Rank,
        "The most RDMA ports that a large message is striped over. With auto they are the nearest, at least 2 and at most 4. Over 4 counts as 4.";
    IB_QUEUE_LEN: Between(4, 16384) = "auto", [], Rank,
        "How many receive buffers each RDMA lane pins for all its peers together. With auto it is 256, which RC and DC raise to 4096 as peers and traffic grow.";
    IB_REG_METHOD: REG_METHOD = "auto", [], Rank,
        "How ordinary memory is registered with a card: odp by implicit on-demand paging, cache once for as long as it stays mapped, and direct for each message. Where one cannot be had the next is used, and auto is odp.";
    IB_REG_CACHE: SIZE = "auto", [], Rank,
        "The most memory that a worker keeps registered between messages. With auto it is its share of a quarter of the machine's, within half of `ulimit -l`.";
    IB_RELAXED_ORDERING: SWITCH = "y", [], Rank,
        "Whether a card's writes to the buffers of messages may pass each other on PCIe. Those to regions never do.";
    IB_GID_INDEX: Between(0, 255) = "auto", ["UCX_IB_GID_INDEX"], Rank,
        "Which of an RDMA port's addresses to use. With auto, RoCE v2 is preferred, and IPv4.";
    IB_PKEY: Between(1, 65535) = "auto", ["UCX_IB_PKEY"], Rank,
        "The InfiniBand partition to use. With auto it is the first that the port is a full member of.";
    IB_SL: Between(0, 15) = "auto", ["UCX_IB_SL"], Rank,
        "The service level of RDMA packets. With auto it is 0.";
    IB_TRAFFIC_CLASS: Between(0, 255) = "auto", ["UCX_IB_TRAFFIC_CLASS"], Rank,
        "The traffic class of RDMA packets, which chooses the lossless class of a RoCE network. With auto it is 0, but on RoCE v2 the port's global class in sysfs, or else 106.";
    BCOPY_THRESH: THRESHOLD = "auto", ["UCX_BCOPY_THRESH"], Rank,
        "Messages from this size on are copied through the lane's buffer, not sent as eager-short.";
    ZCOPY_THRESH: THRESHOLD = "auto", ["UCX_ZCOPY_THRESH"], Rank,
        "Messages from this size on are copied straight between buffers where the lane can, which makes them wait for their receives; smaller ones never are.";
    RNDV_THRESH: THRESHOLD = "auto", ["UCX_RNDV_THRESH"], Rank,
        "Messages from this size on wait at the sender until they are matched; smaller ones go at once. It overrides the other two thresholds.";
    PROTO_TUNE: Protocols = "", [], Rank,
        "Protocols for ranges of sizes, such as shm:16K-128K:@eager-multi#tcp:1M-inf:@rndv-pipeline. An entry may also say heap or buffer. It overrides the thresholds wherever the lane can carry those sizes so.";
    MEASURE: SWITCH = "y", [], Job,
        "Pairs and teams on a node time their own traffic, and keep the fastest protocol or algorithm for each class of size. With n they keep the one that they start with.";
    PROTO_INFO: SWITCH = "n", ["UCX_PROTO_INFO"], Rank,
        "Rank 0 prints each size range, its protocol and its lane when it joins the job.";
    PROTO_INFO_DIR: TEXT = "", ["UCX_PROTO_INFO_DIR"], Rank,
        "A folder in which each rank writes its whole protocol decision as a Graphviz file.";
    COLL_PROVIDERS: PROVIDERS = "all", ["UCC_CL_BASIC_TLS", "UCC_TLS"], Job,
        "The providers that collectives may use, or after ^ those that they may not: shm, p2p (or ucp), mcast, and mlx5, which as in UCC covers mcast too. If mcast or mlx5 is listed, p2p still takes the calls that no other can. Making a team never depends on it.";
    COLL_LAYERS: LAYERS = "auto", ["UCC_CLS"], Job,
        "When collectives work by levels, through caches, sockets and nodes: with hier wherever they can, with basic alone never, and with auto where they should be faster.";
    COLL_TUNE: Scores(Provider::ALL) = "", [], Job,
        "Scores and algorithms for collectives, in UCC's grammar, such as allreduce:0-4k:@ring#shm:alltoall:0. An entry may name a provider.";
    COLL_P2P_TUNE: Scores(&[Provider::P2p]) = "", ["UCC_TL_UCP_TUNE"], Job,
        "The same for the p2p provider alone. SINEW_COLL_TUNE overrides it.";
    COLL_MLX5_TUNE: Scores(&[Provider::Mlx5, Provider::Mcast]) = "", ["UCC_TL_MLX5_TUNE"], Job,
        "The same for the mlx5 provider, and for mcast too if SINEW_MCAST is y.";
    COLL_RADIX: Between(2, crate::coll::MAX_RADIX) = "auto", [], Job,
        "The radix of every algorithm that has one.";
    COLL_SEGMENT: SIZE = "auto", [], Job,
        "The bytes in one piece of a pipelined algorithm.";
    COLL_CHECK: SWITCH = "n", [], Job,
        "Before each collective the ranks compare their calls, and fail if they differ. It costs an exchange among all.";
    COLL_TRACE: TRACE = "n", ["UCC_COLL_TRACE"], Rank,
        "Prints each collective's provider and algorithm, and why any with a higher score was passed over: from rank 0 of the team with y or info, and from every rank with debug.";
    MLX5_NET_DEVICES: TEXT = "", ["UCC_TL_MLX5_NET_DEVICES"], Rank,
        "The RDMA ports that the mlx5 provider may use, if not those of SINEW_NET_DEVICES.";
    MLX5_DC_THRESHOLD: Between(1, 4294967295) = "auto", ["UCC_TL_MLX5_DC_THRESHOLD"], Rank,
        "From this many nodes on, the mlx5 provider writes over DC and not RC, if every card has DC. With auto it is 128.";
    MLX5_DM_HOST: SWITCH = "n", ["UCC_TL_MLX5_DM_HOST"], Rank,
        "The mlx5 provider takes no device memory, and transposes on the processor.";
    MCAST: WISH = "auto", ["UCC_TL_MLX5_MCAST_ENABLE"], Job,
        "Whether allgather and bcast between nodes use multicast: with y or try at every size, with n never, and with auto only where a tuning entry gives it a score.";
    MCAST_ALLGATHER: SWITCH = "y", ["UCC_TL_MLX5_MCAST_ALLGATHER_ENABLE"], Job,
        "Whether allgather may.";
    MCAST_BCAST: SWITCH = "y", ["UCC_TL_MLX5_MCAST_BCAST_ENABLE"], Job,
        "Whether bcast may.";
    MCAST_ZCOPY_ALLGATHER: SWITCH = "y", ["UCC_TL_MLX5_MCAST_ZERO_COPY_ALLGATHER_ENABLE"], Job,
        "Whether a multicast allgather may receive straight into the user's buffer.";
    MCAST_ZCOPY_BCAST: SWITCH = "y", ["UCC_TL_MLX5_MCAST_ZERO_COPY_BCAST_ENABLE"], Job,
        "Whether a multicast bcast may.";
    MCAST_ZCOPY_THRESH: THRESHOLD = "auto", ["UCC_TL_MLX5_MCAST_ZERO_COPY_COLL_MIN_MSG"], Job,
        "Blocks from this size on do so, and smaller ones are staged. With auto it is 16K.";
    MCAST_CONCURRENCY: Between(1, 64) = "auto", ["UCC_TL_MLX5_MCAST_GROUP_COUNT"], Job,
        "How many ranks multicast in one step, each on a group of its own. With auto it is 4.";
    MCAST_BUCKET: Between(1, 4294967295) = "auto", ["UCC_TL_MLX5_MCAST_ZERO_COPY_PREPOST_BUCKET_SIZE"], Job,
        "How many packets each of them sends in a step. It is shrunk until two steps fit the depth, and auto is the most that do.";
    MCAST_DEPTH: Between(2, 16384) = "auto", ["UCC_TL_MLX5_MCAST_RX_DEPTH"], Job,
        "How many multicast receives a node has posted at most. With auto it is 384.";
    MCAST_SEND_DEPTH: Between(2, 16384) = "auto", ["UCC_TL_MLX5_MCAST_SX_DEPTH"], Rank,
        "How many multicast packets a card has been given and not yet sent. With auto it is 128.";
    MCAST_PATIENCE_US: Between(1, 60000000) = "auto", ["UCC_TL_MLX5_MCAST_TIMEOUT"], Rank,
        "For how many microseconds nothing must come before a multicast packet that is due counts as lost. With auto it is 1000.";
    MCAST_NET_DEVICE: TEXT = "", ["UCC_TL_MLX5_MCAST_NET_DEVICE"], Rank,
        "The RDMA port or the network interface to multicast on, if not the one that messages use.";
    MCAST_ADDRESS: ADDRESS = "auto", [], Rank,
        "The first of a team's multicast groups. The others count up from it. With auto each team draws its own, in 239.192.0.0/14 or ff15::/16.";
    MPI_COLLECTIVES: SWITCH = "y", [], Rank,
        "Under `sinew exec`, MPI's collectives run on Sinew. If any rank of a communicator has n, they are left to the MPI.";
    LOG_LEVEL: LEVEL = "warn", ["UCX_LOG_LEVEL"], Rank,
        "How much is logged.";
    LOG_FILE: TEXT = "", ["UCX_LOG_FILE"], Rank,
        "Where the log goes: a path, stdout, or stderr (the default). %h stands for the host's name and %p for the process id.";
    TIMEOUT: DURATION = "60s", [], Rank,
        "How long to wait for the other ranks at start-up, for a connection to be made or closed, and for any sign of a peer on the network. A peer that is only busy still gives signs.";
    QUEUE_LIMIT: SIZE = "auto", [], Rank,
        "The most that is queued by or for one peer outside the job: its messages that have no receive, and what it has not read of sends that nobody waits for. Passing it ends that connection. With auto it is 64M.";
    STALL_WARN: DURATION = "5m", [], Rank,
        "A wait that has lasted this long logs once what it waits for, and the unexpected messages that nearly match.";
    STATS: SWITCH = "n", [], Rank,
        "Each worker prints its counters when it closes.";
    PROFILE: TEXT = "auto", [], Rank,
        "The file that `sinew tune` writes and jobs read, or none. With auto it is sinew/profile.toml in the XDG folder, or else in /etc.";
    CONFIG_FILE: TEXT = "auto", [], Process,
        "The file of settings, or none. With auto it is sinew/settings.toml in the XDG folder, or else in /etc.";
    RANK: COUNT = "", [], Process,
        "This process's rank. A launcher sets it.";
    SIZE: COUNT = "", [], Process,
        "The number of ranks in the job. A launcher sets it.";
    ROOT: TEXT = "", [], Process,
        "Where rank 0 listens for the others at start-up: host:port, or @name for a socket on this machine. A launcher sets it.";
    NODE: TEXT = "", [], Rank,
        "Ranks on one machine share memory only if this is the same for both. `sinew run --nodes` sets it.";
    TOPOLOGY: SHAPE = "auto", [], Rank,
        "A pretend shape for the node, as SOCKETSxCACHESxCORES such as 2x8x8, whose cores the node's ranks fill in order. It changes how collectives group ranks, and never where they or their memory are. With auto each rank finds its real place.";
    LOCAL_RANK: COUNT = "", [], Process,
        "This process's index among the ranks of its node, for SINEW_TOPOLOGY. `sinew run` sets it. Without it the launcher's own variable counts, or else the rank.";
    EXEC_REPORT: TEXT = "", [], Process,
        "A file to which the stand-ins for libucp and libucc add a line when they are opened or used. `sinew exec` sets it.";
    JOB_KEY: TEXT = "", [], Rank,
        "A secret that every rank must prove that it knows at start-up, in place of the key file's. `sinew run` makes a random one.";
    JOB_KEY_FILE: TEXT = "auto", [], Rank,
        "The file that holds that secret, which only its user may read. It is made on first use. With auto it is ~/.sinew/job.key, or without a writable home sinew-UID.key in the temporary folder.";
}

/// The setting called `name`, in any letter case, with or without `SINEW_`.
pub fn find(name: &str) -> Option<&'static Setting> {
    let name = name.trim();
    let is = |known: &str| known.eq_ignore_ascii_case(name);
    ALL.iter().copied().find(|setting| is(setting.name) || is(&setting.name["SINEW_".len()..]))
}

/// The setting that UCX or UCC calls `name`, in any letter case.
pub fn find_alias(name: &str) -> Option<&'static Setting> {
    ALL.iter().copied().find(|setting| one_of(name, setting.aliases))
}

/// Where a setting is in [`ALL`].
pub fn index(setting: &Setting) -> usize {
    ALL.iter().position(|&known| core::ptr::eq(known, setting)).expect("only ALL has settings")
}

/// The settings that every rank of a job must agree on.
pub fn shared() -> impl Iterator<Item = &'static Setting> {
    ALL.iter().copied().filter(|setting| setting.scope == Scope::Job)
}
