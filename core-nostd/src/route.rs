//! Which lane leads to a peer, and why the others do not. Both ends work from the same two addresses,
//! so they agree.

use crate::config::Lanes;
use crate::wire::{AddressHeader, Mismatch, PortAddress};

/// The most ranks for which RC is the default. Each peer costs queue pairs there, in memory and in the
/// card's cache, and on DC and UD none does.
pub const MOST_ON_RC: usize = 64;

/// In a larger job a connection and its kernel buffers for every peer cost too much.
pub const MOST_ON_TCP: usize = 128;

/// What two workers must share for a lane to join them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Medium {
    /// A node and a user.
    Node,
    /// A network with IP.
    Ip,
    /// A network of RDMA cards.
    Card,
}

struct Facts {
    name: &'static str,
    /// What stands for it in `SINEW_TLS`, and in an address.
    flags: Lanes,
    medium: Medium,
    /// Its place in the order of preference, lowest first: in a job of up to so many ranks, and in a larger one.
    places: (usize, u8, u8),
}

macro_rules! lanes {
    ($($lane:ident: $name:literal, $flags:expr, $medium:ident, $places:expr;)*) => {
        /// A way to a peer.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "each is the lane of its name")]
        pub enum Lane {
            $($lane,)*
        }

        impl Lane {
            /// How many there are.
            pub const COUNT: usize = [$($name),*].len();
            /// Every lane, each at the place of its number.
            pub const ALL: [Lane; Lane::COUNT] = [$(Lane::$lane),*];

            #[inline]
            const fn facts(self) -> Facts {
                match self {
                    $(Lane::$lane => Facts { name: $name, flags: $flags, medium: Medium::$medium, places: $places },)*
                }
            }
        }
    };
}

lanes! {
    Shm: "shm", Lanes::SHM, Node, (usize::MAX, 0, 0);
    Tcp: "tcp", Lanes::TCP, Ip, (MOST_ON_TCP, 80, 100);
    Udp: "udp", Lanes::UDP, Ip, (usize::MAX, 90, 90);
    UdVerbs: "ud_verbs", Lanes::UD_VERBS, Card, (usize::MAX, 50, 50);
    RcVerbs: "rc_verbs", Lanes::RC_VERBS, Card, (MOST_ON_RC, 20, 70);
    UdMlx5: "ud_mlx5", Lanes::UD_MLX5, Card, (usize::MAX, 40, 40);
    RcMlx5: "rc_mlx5", Lanes::RC_MLX5, Card, (MOST_ON_RC, 10, 60);
    DcMlx5: "dc_mlx5", Lanes::DC, Card, (usize::MAX, 30, 30);
}

impl Lane {
    /// As reports and settings have it.
    pub fn name(self) -> &'static str {
        self.facts().name
    }

    /// It alone, as a set.
    #[inline]
    pub fn flags(self) -> Lanes {
        self.facts().flags
    }

    /// Whether it runs on an RDMA card.
    #[inline]
    pub fn is_card(self) -> bool {
        self.facts().medium == Medium::Card
    }

    /// Whether it is on RC or DC.
    #[inline]
    pub fn is_connected(self) -> bool {
        matches!(self, Lane::RcVerbs | Lane::RcMlx5 | Lane::DcMlx5)
    }

    /// Whether it writes an mlx5 card's queues itself.
    pub fn is_direct(self) -> bool {
        matches!(self, Lane::UdMlx5 | Lane::RcMlx5 | Lane::DcMlx5)
    }

    /// The lanes of a card that this one talks to.
    fn partners(self) -> Lanes {
        let both = [Lanes::UD, Lanes::RC].into_iter().find(|both| both.contains(self.flags()));
        both.unwrap_or(self.flags())
    }

    /// Whether it can run between two ports. A DC initiator has one MTU for all its peers.
    pub fn joins(self, ours: &PortAddress, theirs: &PortAddress) -> Result<(), Mismatch> {
        ours.reaches(theirs)?;
        if self == Lane::DcMlx5 && ours.mtu != theirs.mtu { Err(Mismatch::Mtu) } else { Ok(()) }
    }

    /// Every lane, the best for a job of this size first.
    pub fn by_preference(ranks: usize) -> [Lane; Lane::COUNT] {
        let mut lanes = Lane::ALL;
        lanes.sort_unstable_by_key(|lane| {
            let (most, small, large) = lane.facts().places;
            if ranks <= most { small } else { large }
        });
        lanes
    }
}

/// Why a lane does not lead to a peer. "There" is at the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the host has a sentence for each")]
pub enum Obstacle {
    Excluded,
    ExcludedThere,
    OutsideJob,
    OtherHost,
    OtherNode,
    OtherUser,
    NoSocket,
    NoAddress,
    NotOpen,
    NotOpenThere,
    Ports(Mismatch),
}

/// What the choice between two workers goes by.
#[derive(Clone, Copy, Debug)]
pub struct Pair {
    /// What our settings allow.
    pub allowed: Lanes,
    /// Our address, as the peer has it.
    pub ours: AddressHeader,
    /// The peer's.
    pub theirs: AddressHeader,
    /// Whether the peer offers an IP address that leads there from here.
    pub has_address: bool,
    /// Whether it may be able to call us, even if we cannot call it.
    pub is_callable: bool,
}

impl Pair {
    fn is_one_job(&self) -> bool {
        self.ours.ranks != 0 && self.theirs.ranks != 0
    }

    /// Every lane, the best first. Where an MPI has joined two jobs, the larger counts.
    pub fn preference(&self) -> [Lane; Lane::COUNT] {
        let ranks = self.ours.ranks.get().max(self.theirs.ranks.get());
        Lane::by_preference(if self.is_one_job() { ranks as usize } else { 2 })
    }

    /// The best lane, or the best of those that the peer has called by.
    pub fn choose(&self, called_by: Option<Lanes>) -> Option<Lane> {
        self.preference().into_iter().find(|&lane| match (called_by, self.obstacle(lane)) {
            (None, obstacle) => obstacle.is_none(),
            (Some(lanes), None | Some(Obstacle::NoAddress)) => lanes.intersects(lane.flags()),
            (Some(_), Some(_)) => false,
        })
    }

    /// The lanes of its card that a worker has for the other. One DC target serves a whole job under one key, so
    /// outside the job the UD queue pair that every card has stands in for it.
    fn opened(&self, header: AddressHeader) -> Lanes {
        let lanes = Lanes::from_bits_truncate(header.card.lanes.get());
        let needs_ud =
            !self.is_one_job() && lanes.contains(Lanes::DC) && !lanes.intersects(Lanes::UD);
        if needs_ud { lanes | Lanes::UD_MLX5 } else { lanes }
    }

    /// What keeps `lane` from joining the two.
    pub fn obstacle(&self, lane: Lane) -> Option<Obstacle> {
        let Pair { ours, theirs, .. } = *self;
        let port = |header: AddressHeader| {
            if lane == Lane::Tcp { header.tcp_port } else { header.udp_port }
        };
        Some(match lane.facts().medium {
            _ if !(self.allowed | self.opened(ours)).intersects(lane.flags()) => Obstacle::Excluded,
            Medium::Card if lane == Lane::DcMlx5 && !self.is_one_job() => Obstacle::OutsideJob,
            Medium::Card if !self.opened(ours).contains(lane.flags()) => Obstacle::NotOpen,
            Medium::Card if !self.opened(theirs).intersects(lane.partners()) => {
                Obstacle::NotOpenThere
            }
            Medium::Card => Obstacle::Ports(lane.joins(&ours.card.port, &theirs.card.port).err()?),
            _ if u16::from(theirs.lanes) & lane.flags().bits() == 0 => Obstacle::ExcludedThere,
            Medium::Node if ours.machine != theirs.machine => Obstacle::OtherHost,
            Medium::Node if ours.node != theirs.node => Obstacle::OtherNode,
            Medium::Node if ours.user != theirs.user => Obstacle::OtherUser,
            Medium::Ip if port(ours) == 0 || port(theirs) == 0 => Obstacle::NoSocket,
            Medium::Ip if !(self.has_address || self.is_callable && lane == Lane::Tcp) => {
                Obstacle::NoAddress
            }
            Medium::Node | Medium::Ip => return None,
        })
    }
}
