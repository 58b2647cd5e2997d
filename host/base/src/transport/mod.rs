//! What a transport is, and what it is given to work with.
//!
//! A transport carries packets reliably and in order on one or more *lanes*, such as `tcp`, or `rc_verbs` and
//! `ud_verbs`. It decides nothing about messages: the core's engine does. `docs/architecture.md` says how to add one.

pub mod bindings;
mod context;
pub mod datagram;
mod description;
pub mod devices;
mod loss;
pub mod route;
pub mod sockets;

pub use context::{Contact, JobSize, WorkerContext};
pub use description::Description;
pub use loss::Loss;

use crate::Result;
use sinew_core::access::{Key, Rights, Window};
use sinew_core::config::Lanes;
use sinew_core::engine::{Carry, Inbox, Transfer};
use sinew_core::memory::{Kind, Segment, SendBuffer};
use sinew_core::proto::Table;
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::wire::{AddressHeader, ClosePacket, Header, Region};
use sinew_core::{Nanos, Peer};
use std::any::Any;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

/// From where peers may call a worker. Nothing listens any further than that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Nobody,
    /// From where each peer's handshake with a listener comes.
    OnDemand,
    /// From this network namespace.
    Loopback,
    /// The same, until the process has a reason to expect a caller from elsewhere.
    LoopbackFirst,
    Anywhere,
}

/// The interfaces at which the holders of an address are told to call.
pub struct Listen<'a> {
    pub ips: &'a [IpAddr],
    pub reach: Reach,
    /// Whether one socket on every address may stand for them.
    pub allows_wildcard: bool,
}

/// The arguments of [`Fabric::send`](sinew_core::engine::Fabric::send).
pub struct Packet<'a, H, Payload = SendBuffer> {
    pub to: Peer,
    pub header: &'a H,
    pub payload: Payload,
    pub carry: Carry,
}

/// Memory that Sinew allocated, and so sees freed. A card may keep it registered until then.
pub struct Block {
    pub memory: Segment,
    /// One that only our own card can use, and one that peers can read by.
    pub registration: Mutex<[Option<Arc<dyn Any + Send + Sync>>; 2]>,
}

// SAFETY: the segment is only ever given to a card, as an address.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

/// The block that has a buffer, if any does.
pub type Holder = Option<Arc<Block>>;

/// How a transport of the worker's list is made.
pub trait Open: Transport + Send + Sized {
    /// It is called even if `SINEW_TLS` excludes its lanes, so that `sinew info` can say so. No address is known yet, not
    /// even our own. `None` if this machine cannot have the transport, which must then [say why](Open::describe_unopened).
    fn open(context: &Arc<WorkerContext>, reach: Reach) -> Result<Option<Self>>;

    /// Stands in for [`Transport::describe`] where `open` gave `None`. It says why, or what it would find.
    fn describe_unopened(_description: &mut Description<'_>) {}
}

/// Carries packets between workers. No method may block.
///
/// It is [opened](Open), and then [advertises](Transport::advertise) itself: once, and again for each invitation. After that
/// it connects, sends and is polled. A connection ends by `close` or `abort`, and then `forget`. Polls stop soon after a
/// transport was last of use, so it must have `context.poller` watch its descriptors, as `Token(Source::of(lane), number)`.
///
/// # Safety
/// As [`Fabric`](sinew_core::engine::Fabric): it keeps no buffer beyond a call, except as `expose`, `share` and
/// `transfer` say.
pub unsafe trait Transport: Any {
    /// The lanes that it carries.
    fn lanes(&self) -> Lanes;

    /// The protocols of one of its lanes, for one kind of memory. See [`WorkerContext::table`].
    fn table(&self, lane: Lane, kind: Kind) -> Table;

    /// Makes sure of a connection to `peer`, so that its loss is noticed.
    fn connect(&mut self, lane: Lane, peer: Peer);

    /// Sends one packet, connecting first if need be. After `false` the engine polls, and offers it again. If it
    /// `may_delay`, it can wait for [`Transport::flush`], so that several share a system call. The header has at most
    /// `MAX_HEADER` bytes, and the payload, which [`SendBuffer::read`] copies, at most the table's `max_packet`.
    fn send<H: Header>(&mut self, lane: Lane, packet: Packet<'_, H>, may_delay: bool) -> bool
    where
        Self: Sized;

    /// Gives `inbox` the packets that have come. A peer that is lost goes to [`Inbox::lost`] after its last
    /// packet, and into `losses`. A packet that [`Inbox::packet`] leaves for `Later` must be kept, and offered again.
    fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>)
    where
        Self: Sized;

    /// Sends `peer` the close packet, behind all its others. Returns whether the peer's kernel has them, or there is
    /// no connection. It is called again, between polls, until then. The peer reports the packet with [`Loss::ended`].
    fn close(&mut self, peer: Peer, packet: ClosePacket) -> bool;

    /// Ends the connection at once, and reports nothing more of it. Its number may then go to another peer.
    fn abort(&mut self, peer: Peer);

    /// Whether `peer` has answered. Implement it if `send` takes packets before that.
    fn has_answered(&self, _peer: Peer) -> bool {
        true
    }

    /// The engine has forgotten a peer that was aborted, and asks nothing more about it.
    fn forget(&mut self, _peer: Peer) {}

    /// Listens as asked, if `SINEW_TLS` allows it, and calls [`AddressHeader::set_port`]. Without that no peer chooses the lane.
    fn advertise(&mut self, _listen: &Listen<'_>, _header: &mut AddressHeader) {}

    /// A quicker [`Transport::send`]. It may refuse for any reason.
    fn send_inline<H: Header>(&mut self, _lane: Lane, _packet: Packet<'_, H, &[u8]>) -> bool
    where
        Self: Sized,
    {
        false
    }

    /// Sends the packets that were delayed.
    fn flush(&mut self) {}

    /// One of its descriptors is ready. A poll follows.
    fn event(&mut self, _number: u32) {}

    /// Whether a poll finds only what [`Transport::event`] has been told of.
    fn needs_events(&self) -> bool {
        false
    }

    /// Whether a poll makes no system call. It is then polled at every turn, and not just while it is of use.
    fn bypasses_kernel(&self) -> bool {
        false
    }

    /// The worker is about to sleep, so any news must make a descriptor ready. Returns how long it may sleep.
    fn arm(&mut self) -> Nanos {
        Nanos::NEVER
    }

    /// When a poll is next needed if no event comes.
    fn deadline(&self) -> Nanos {
        Nanos::NEVER
    }

    /// On the progress thread, while the application computes: accepts and acknowledges. Returns whether a poll has work.
    fn serve(&mut self) -> bool {
        false
    }

    /// What that thread sleeps on. They must stay open until the transport is dropped.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Says which devices and protocols its lanes have.
    fn describe(&self, description: &mut Description<'_>) {
        for lane in Lane::ALL.into_iter().filter(|lane| self.lanes().intersects(lane.flags())) {
            description.lane(lane, "-", Ok("open".into()));
            description.protocols(lane, |kind| self.table(lane, kind));
        }
    }

    /// How many packets have gone to `peer` again.
    fn retransmitted(&self, _peer: Peer) -> u64 {
        0
    }

    /// What has been dropped before it was known whose it was, by reason.
    fn drops(&self) -> Vec<(Lane, &'static str, u64)> {
        Vec::new()
    }

    /// What each lane has done, in words.
    fn summary(&self) -> Vec<(Lane, String)> {
        Vec::new()
    }

    /// The address at which a peer has answered, if one has.
    fn ip_of(&self, _peer: Peer) -> Option<IpAddr> {
        None
    }

    // Access to a peer's memory. Each is the method of `Fabric` that has its name.

    fn share(&mut self, _: Peer, _: Key, _: Segment, _: Rights) -> Option<Window> {
        None
    }

    /// No peer may reach a region that was shared.
    fn withdraw(&mut self, _key: Key) {}

    fn expose(&mut self, _: Peer, _: Handle, _: &SendBuffer, _: Holder) -> Option<Region> {
        None
    }

    fn transfer(&mut self, _: Peer, _: Handle, _: Transfer, _: Holder) -> bool {
        false
    }
}
