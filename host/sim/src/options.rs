//! What can be simulated. These are the arguments of `sinew sim`, with its defaults.

use crate::node::Sabotage;
use clap::{Args, FromArgMatches, ValueEnum, value_parser};
use sinew_core::coll::{Algorithm, Collective, Provider};
use sinew_core::config;
use sinew_core::{Nanos, Peer, mcast, ud};
use std::ops::Range;

/// What the ranks do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// Everyone connects to everyone at once, and they exchange messages
    Wireup,
    /// Everyone sends to rank 0 at once
    Incast,
    /// Everyone exchanges messages with rank 0, which restarts part-way through
    Restart,
    /// Rounds of alltoall
    Alltoall,
    /// Rounds of allreduce
    Allreduce,
    /// Rounds of allgather by multicast, each begun by all ranks at once
    McastAllgather,
    /// The same of bcast
    McastBcast,
}

impl Scenario {
    /// The collective that it runs, if any.
    pub const fn collective(self) -> Option<Collective> {
        match self {
            Scenario::Alltoall => Some(Collective::Alltoall),
            Scenario::Allreduce => Some(Collective::Allreduce),
            Scenario::McastAllgather => Some(Collective::Allgather),
            Scenario::McastBcast => Some(Collective::Bcast),
            _ => None,
        }
    }

    /// Whether it is about multicast.
    pub const fn is_multicast(self) -> bool {
        matches!(self, Scenario::McastAllgather | Scenario::McastBcast)
    }
}

/// One simulation.
#[derive(Clone, Debug, Args)]
#[group(skip)]
pub struct Options {
    /// What the ranks do.
    #[arg(skip = Scenario::Wireup)]
    pub scenario: Scenario,
    /// What runs the collective, if not the default of `p2p`.
    #[arg(skip)]
    pub algorithm: Option<&'static Algorithm>,
    /// How many datagrams a receiver takes from one peer before it has delivered them.
    #[arg(skip = 256u16)]
    pub window: u16,
    /// How many ranks there are; `node` has --cores-used in its place
    #[arg(short = 'n', long, default_value = "16", value_name = "N", value_parser = value_parser!(u32).range(2..=1 << 20))]
    pub ranks: u32,
    /// Messages from one rank to another, or rounds of a collective [default: by scenario]
    #[arg(long, value_parser = value_parser!(u32).range(1..=1 << 24))]
    pub messages: Option<u32>,
    /// Bytes in each [default: by scenario]
    #[arg(long, value_parser = size)]
    pub size: Option<usize>,
    /// Keep rank 0 computing for this long at the start
    #[arg(long, value_name = "TIME", value_parser = finite)]
    pub busy: Option<Nanos>,
    /// How long a peer may be silent
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = finite)]
    pub timeout: Nanos,
    /// Break the fifth packet for rank 0, to see that the checks notice
    #[arg(long)]
    pub sabotage: Option<Sabotage>,
    /// Decides every chance
    #[arg(long, default_value = "1", value_name = "S")]
    pub seed: u64,
    /// What joins the ranks.
    #[command(flatten)]
    pub network: Network,
    /// The settings of multicast.
    #[command(flatten)]
    pub multicast: Multicast,
}

/// What the network is like. By default it is 100 Gbit/s Ethernet with no faults.
#[derive(Clone, Debug, Args)]
pub struct Network {
    /// The chance that a datagram vanishes
    #[arg(long, default_value = "0", value_name = "P", value_parser = chance)]
    pub loss: f64,
    /// The chance that it arrives twice
    #[arg(long, default_value = "0", value_name = "P", value_parser = chance)]
    pub duplicate: f64,
    /// The chance that it is overtaken
    #[arg(long, default_value = "0", value_name = "P", value_parser = chance)]
    pub reorder: f64,
    /// The chance that it is damaged
    #[arg(long, default_value = "0", value_name = "P", value_parser = chance)]
    pub corrupt: f64,
    /// Cut the ranks into two halves for this time, such as 50us:2s or 1ms:inf
    #[arg(long, value_name = "FROM:TO", value_parser = period)]
    pub partition: Option<Range<Nanos>>,
    /// From one rank to another
    #[arg(long, default_value = "2us", value_name = "TIME", value_parser = finite)]
    pub latency: Nanos,
    /// Of each link, in MB/s
    #[arg(long, default_value = "12500", value_parser = value_parser!(u64).range(1..))]
    pub bandwidth: u64,
    /// The least time that a link takes over a datagram [default: 0, or 100ns for `algorithms` and multicast]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub gap: Option<Nanos>,
    /// The bytes that may wait at the switch for one rank
    #[arg(long, default_value = "256K", value_parser = size)]
    pub queue: usize,
    /// The chance that a multicast packet misses one receiver [default: that of --loss]
    #[arg(long = "mcast-loss", value_name = "P", value_parser = chance)]
    pub multicast_loss: Option<f64>,
}

/// How a multicast is paced.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Multicast")]
pub struct Multicast {
    /// As SINEW_MCAST_CONCURRENCY
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=64))]
    #[arg(default_value_t = mcast::Options::default().concurrency)]
    pub concurrency: u32,
    /// As SINEW_MCAST_BUCKET
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub bucket: Option<u32>,
    /// As SINEW_MCAST_DEPTH
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..=16384))]
    #[arg(default_value_t = mcast::Options::default().depth)]
    pub depth: u32,
    /// The shortest block that takes the zero-copy path.
    #[arg(skip = mcast::Options::default().zero_copy_from)]
    pub zero_copy_from: u64,
}

impl Options {
    /// A faultless network, and the scenario's usual messages.
    pub fn new(scenario: Scenario, ranks: u32) -> Options {
        let none = Options::augment_args(clap::Command::new("sim")).get_matches_from(["sim"]);
        let usual = Options::from_arg_matches(&none).expect("no argument is required");
        Options { ranks, ..usual }.with(scenario)
    }

    /// The same options for another scenario.
    pub fn with(self, scenario: Scenario) -> Options {
        let multicast = |collective: Collective| collective.algorithm(Provider::Mcast, "multicast");
        Options { scenario, algorithm: scenario.collective().and_then(multicast), ..self }
    }

    /// The settings of a rank that starts at `now`.
    pub(crate) fn transport(&self, rank: u32, now: Nanos) -> ud::Options {
        // Sequence numbers start from the incarnation, so these wrap around almost at once.
        let incarnation = (1 << 32) - 1 - u64::from(rank % 4) + (now.0 << 8);
        let mut settings = ud::Options::new(Peer(rank), self.ranks, self.seed, incarnation);
        (settings.timeout, settings.window) = (self.timeout, self.window);
        settings
    }

    /// The number of messages or rounds, and the bytes in each.
    pub fn workload(&self) -> (u32, usize) {
        let (messages, size) = match self.scenario {
            Scenario::Wireup => (1, 32),
            Scenario::Incast => (16, 32 << 10),
            Scenario::Restart => (30, 3000),
            Scenario::Alltoall => (2, 8),
            Scenario::Allreduce => (2, 64 << 10),
            Scenario::McastAllgather => (2, 32 << 10),
            Scenario::McastBcast => (2, 1 << 20),
        };
        (self.messages.unwrap_or(messages), self.size.unwrap_or(size))
    }
}

/// Reads a size in bytes from an argument.
pub fn size(text: &str) -> Result<usize, &'static str> {
    let size = config::parse_size(text);
    size.map(|size| size as usize).ok_or("expected a size such as 8, 1K or 4MiB")
}

fn chance(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().strip_suffix('%').map(|number| (number, 100.0));
    let (number, scale) = percent.unwrap_or((text, 1.0));
    match number.trim().parse::<f64>().map(|value| value / scale) {
        Ok(chance @ 0.0..=1.0) => Ok(chance),
        _ => Err("expected a chance from 0 to 1, such as 0.05 or 5%"),
    }
}

fn time(text: &str) -> Result<Nanos, &'static str> {
    match config::duration(text) {
        Some(time) => Ok(time),
        _ if text.trim() == "0" => Ok(Nanos(0)),
        _ => Err("expected a time such as 50us, 20ms or 3s"),
    }
}

fn finite(text: &str) -> Result<Nanos, &'static str> {
    let time = Some(time(text)?).filter(|time| (1..=86_400_000_000_000).contains(&time.0));
    time.ok_or("expected a time above 0, and of a day at most")
}

fn period(text: &str) -> Result<Range<Nanos>, &'static str> {
    let (from, to) = text.split_once(':').ok_or("expected FROM:TO, such as 50us:2s")?;
    Some(time(from)?..time(to)?).filter(|range| !range.is_empty()).ok_or("FROM must be before TO")
}
