//! The table of lanes. A new transport adds a row for each of its own.

/// In a larger job a connection and its kernel buffers for every peer cost too much.
pub const MOST_ON_TCP: usize = 128;
/// The most ranks for which RC is the default. Each peer costs queue pairs there, in memory and in the
/// card's cache, and on DC and UD none does.
pub const MOST_ON_RC: usize = 64;

/// What two workers must share for a lane to join them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    /// A node and a user.
    Node,
    /// A network with IP.
    Ip,
    /// A network of RDMA cards.
    Card,
}

pub(crate) struct Facts {
    /// What stands for it in an address.
    flags: Lanes,
    /// What `SINEW_TLS` may call it. Reports use the first.
    pub names: &'static [&'static str],
    pub medium: Medium,
    places: (usize, u8, u8),
}

macro_rules! lanes {
    ($($lane:ident: $flag:ident = $bits:expr, [$name:literal $(, $alias:literal)*], $medium:ident, $places:expr;)*) => {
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
                $(#[doc = concat!("The `", $name, "` lane.")] const $flag = $bits;)*
                /// Either lane on UD. One talks to the other.
                const UD = Self::UD_VERBS.bits() | Self::UD_MLX5.bits();
                /// Either lane on RC. One talks to the other.
                const RC = Self::RC_VERBS.bits() | Self::RC_MLX5.bits();
                /// Every lane of an RDMA card.
                const CARD = Self::UD.bits() | Self::RC.bits() | Self::DC.bits();
            }
        }

        const _: () = {
            assert!(4 $(+ ($bits))* == 4 $(| ($bits))*, "two lanes share a bit, or one has CMA's");
            $(assert!(matches!(Medium::$medium, Medium::Card) == (Lanes::$flag.bits() > 255), "only a card's bit is above 7");)*
        };

        /// Their names, as text for users.
        macro_rules! lane_names { () => { concat!($($name, ", "),*) } }
        pub(crate) use lane_names as names;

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
            pub(crate) const fn facts(self) -> Facts {
                match self {
                    $(Lane::$lane => Facts { flags: Lanes::$flag, names: &[$name $(, $alias)*], medium: Medium::$medium, places: $places },)*
                }
            }
        }
    };
}

// A row has a lane's bit, its names in `SINEW_TLS`, its medium, and (N, its place in jobs of up to N ranks, its place in
// larger ones). The lowest place is preferred, and every lane is allowed by default. Bits 5 to 7 are free.
lanes! {
    Shm: SHM = 1 | 2, ["shm"], Node, (usize::MAX, 0, 0);
    Tcp: TCP = 1 << 4, ["tcp"], Ip, (MOST_ON_TCP, 80, 100);
    Udp: UDP = 1 << 3, ["udp"], Ip, (usize::MAX, 90, 90);
    UdVerbs: UD_VERBS = 1 << 8, ["ud_verbs", "ud_v"], Card, (usize::MAX, 50, 50);
    RcVerbs: RC_VERBS = 1 << 9, ["rc_verbs", "rc_v"], Card, (MOST_ON_RC, 20, 70);
    UdMlx5: UD_MLX5 = 1 << 10, ["ud_mlx5", "ud_x"], Card, (usize::MAX, 40, 40);
    RcMlx5: RC_MLX5 = 1 << 11, ["rc_mlx5", "rc_x"], Card, (MOST_ON_RC, 10, 60);
    DcMlx5: DC = 1 << 12, ["dc_mlx5", "dc", "dc_x"], Card, (usize::MAX, 30, 30);
}

impl Lane {
    /// As reports and settings have it.
    pub fn name(self) -> &'static str {
        self.facts().names[0]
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
