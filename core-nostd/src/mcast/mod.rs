//! Allgather and bcast by multicast.
//!
//! - [`Schedule`] says which packets each step sends, and which receives it posts.
//! - [`Receiver`] aims receives at a buffer, and puts right what loss and disorder do to them.
//! - [`Exchange`] is one node's part in a team's collectives: the steps, and then the repairs.
//! - [`Probe`] finds out whether a network delivers multicast at all.
//!
//! To run them on a network, implement [`Medium`].

mod address;
mod exchange;
mod options;
mod probe;
mod receiver;
mod repair;
mod schedule;

pub use address::group_address;
pub use exchange::{Channel, Exchange};
pub use options::Options;
pub use probe::Probe;
pub use receiver::Receiver;
pub use schedule::{Burst, Limits, Nonsense, Schedule};

use crate::Nanos;
use crate::memory::Segment;
use crate::wire::Label;

/// The most groups that a team joins.
pub const MAX_GROUPS: u32 = 64;

/// Unreliable multicast on a few groups, each with a queue of receives that packets fill in order.
///
/// A sender hears its own packets. There are [`Limits::depth`] slots, each with room for a [`Label`]
/// and [`Limits::packet`] bytes after it.
pub trait Medium {
    /// Says what the team has settled on, before any other use.
    fn set_limits(&mut self, _: Limits) {}

    /// The time.
    fn now(&self) -> Nanos;

    /// Starts a call. With a `buffer`, places and payloads lie in it and are not copied. Without,
    /// places are empty, and payloads may be copied.
    ///
    /// # Safety
    /// `buffer` must be valid until [`Medium::end`].
    unsafe fn begin(&mut self, buffer: Option<Segment>);

    /// Posts a receive. The start of its payload goes to `place`, and every other byte to where it
    /// would be in the slot.
    ///
    /// # Safety
    /// `place` must be left to the medium until the receive has been polled, or [`Medium::end`].
    unsafe fn post(&mut self, group: u32, slot: u32, place: Segment);

    /// Queues a packet. Returns `false` if there is no room for now.
    ///
    /// # Safety
    /// `payload` must not change until [`Medium::flush`] has returned `true`, or [`Medium::end`].
    unsafe fn send(&mut self, group: u32, label: &Label, payload: Segment) -> bool;

    /// Sends what is queued, and returns whether all has left.
    fn flush(&mut self) -> bool;

    /// Ends the group's oldest receive if it has been filled, and returns its slot, as far as the packet goes.
    fn poll(&mut self, group: u32) -> Option<&[u8]>;

    /// Takes back every receive and send. No memory of the call is touched after this.
    fn end(&mut self);

    /// Why it has failed for good. It must then still take every call, and [`Medium::flush`] must return `true`.
    fn failure(&self) -> Option<&str>;
}

/// What has become of the packets of one call, or of several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Calls that were staged.
    pub staged: u64,
    /// Calls that took the zero-copy path.
    pub zero_copy: u64,
    /// Packets that were multicast.
    pub sent: u64,
    /// Their payload.
    pub bytes_sent: u64,
    /// Packets of other nodes that came, and were new.
    pub received: u64,
    /// Their payload that landed in its place.
    pub bytes_in_place: u64,
    /// Their payload that the processor copied there.
    pub bytes_copied: u64,
    /// One-sided reads of what did not come.
    pub repairs: u64,
    /// Their bytes.
    pub bytes_repaired: u64,
    /// Packets that came again.
    pub duplicates: u64,
    /// Packets of another team or call, or that were malformed.
    pub foreign: u64,
}

impl core::ops::AddAssign for Counts {
    fn add_assign(&mut self, more: Counts) {
        macro_rules! add {
            ($($field:ident)*) => { $(self.$field += more.$field;)* };
        }
        add!(staged zero_copy sent bytes_sent received bytes_in_place bytes_copied repairs bytes_repaired duplicates foreign);
    }
}

/// A place of no bytes.
const NOWHERE: Segment = Segment { base: core::ptr::dangling_mut(), length: 0 };
