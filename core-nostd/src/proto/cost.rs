//! What each protocol costs on a lane.

use super::Protocol;

/// A lane's limits and speeds. Times are in nanoseconds, speeds in megabytes per second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// The longest payload that is written as one unit with its header.
    pub max_short: usize,
    /// The longest message that goes as one packet.
    pub max_whole: usize,
    /// The longest payload of one packet, whatever its header.
    pub max_packet: usize,
    /// The shortest piece that a message is cut into.
    pub min_fragment: usize,
    /// The longest message that the lane takes whole while its receiver is away.
    pub max_eager: usize,
    /// One way, for a short packet.
    pub latency: u32,
    /// What a packet that is not short adds.
    pub packet_overhead: u32,
    /// From buffer to buffer, when the receiver starts only after the sender has finished.
    pub packet_bandwidth: u32,
    /// From buffer to buffer, when both work at once.
    pub stream_bandwidth: u32,
    /// Copies straight between the two sides' buffers, if the lane can make them.
    pub zero_copy: Option<ZeroCopy>,
    /// Whether it can write packets with stores that bypass the cache.
    pub streams: bool,
    /// Whether each pair [measures](crate::measure) its own protocols, where no setting fixes them.
    pub measures: bool,
}

/// The price of copying straight between two processes' buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ZeroCopy {
    /// Per copy, in nanoseconds: the system call, the registration.
    pub setup: u32,
    /// Of one side copying, in megabytes per second.
    pub bandwidth: u32,
    /// Whether two sides that each copy half are faster than one.
    pub parallel: bool,
}

/// The time of a message of `n` bytes is `overhead + n / bandwidth`, up to `longest` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cost {
    /// Nanoseconds.
    pub overhead: u64,
    /// Megabytes per second.
    pub bandwidth: u64,
    /// The longest message that the protocol carries.
    pub longest: u64,
}

impl Cost {
    /// The time of a message, in picoseconds.
    pub fn picoseconds(&self, bytes: u64) -> u128 {
        u128::from(self.overhead) * 1_000
            + u128::from(bytes) * 1_000_000 / u128::from(self.bandwidth.max(1))
    }
}

/// Why a lane cannot run a protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    /// The profile has no [`ZeroCopy`].
    #[error("the lane cannot copy straight between buffers")]
    NoZeroCopy,
    /// Its [`ZeroCopy`] is not `parallel`.
    #[error("the two sides cannot copy at the same time")]
    NotParallel,
    /// It does not [stream](Profile::streams).
    #[error("the lane has no stores that bypass the cache")]
    NoStreaming,
}

impl Profile {
    /// A lane that only carries packets of up to `max_packet` bytes of payload, with a latency in ns and a bandwidth in MB/s.
    pub const fn packets(max_packet: usize, latency: u32, bandwidth: u32) -> Profile {
        Profile {
            max_short: if max_packet < 40 { max_packet } else { 40 },
            max_whole: max_packet,
            max_packet,
            min_fragment: max_packet,
            max_eager: max_packet * 4,
            latency,
            packet_overhead: 0,
            packet_bandwidth: bandwidth,
            stream_bandwidth: bandwidth,
            zero_copy: None,
            streams: false,
            measures: false,
        }
    }

    /// What `protocol` costs here, from the send's start to the receive's end.
    pub fn cost(&self, protocol: Protocol) -> Result<Cost, Unavailable> {
        let latency = u64::from(self.latency);
        let packet = latency + u64::from(self.packet_overhead);
        let (serial, streamed): (u64, u64) =
            (self.packet_bandwidth.max(1).into(), self.stream_bandwidth.max(1).into());
        // A pipeline runs at its full speed only after its first fragment has gone through.
        let first = self.min_fragment as u64 * 1_000;
        let filled = packet + (first / serial).saturating_sub(first / streamed);
        let direct = self.zero_copy.ok_or(Unavailable::NoZeroCopy);
        let (overhead, bandwidth, longest) = match protocol {
            Protocol::EagerShort => (latency, serial, self.max_short as u64),
            Protocol::EagerCopy => (packet, serial, self.max_whole as u64),
            Protocol::EagerMulti => (filled + 1, streamed, self.max_eager as u64),
            Protocol::RndvPipeline => (2 * latency + filled, streamed, u64::MAX),
            _ if protocol.is_streamed() && !self.streams => return Err(Unavailable::NoStreaming),
            // Only a measurement shows where the trip through memory pays.
            Protocol::EagerStreamed => {
                (filled + 2 * packet, serial.min(streamed), self.max_eager as u64)
            }
            Protocol::RndvStreamed => {
                (2 * latency + filled + 2 * packet, serial.min(streamed), u64::MAX)
            }
            Protocol::RndvGet => {
                (2 * latency + u64::from(direct?.setup), direct?.bandwidth.into(), u64::MAX)
            }
            Protocol::RndvSplit if !direct?.parallel => return Err(Unavailable::NotParallel),
            Protocol::RndvSplit => {
                (4 * latency + u64::from(direct?.setup), 2 * u64::from(direct?.bandwidth), u64::MAX)
            }
        };
        Ok(Cost { overhead, bandwidth, longest })
    }
}
