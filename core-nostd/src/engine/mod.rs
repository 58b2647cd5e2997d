//! Messages and one-sided access between peers: matching, protocols and flow control, joined over
//! a [`Fabric`].
//!
//! Start an operation with [`Engine::send`], [`Engine::receive`] or [`Engine::ask`], call [`Engine::progress`]
//! until [`Engine::take`] gives its [`Completion`]. Nothing blocks, and nothing happens between
//! calls.

mod active;
mod announce;
mod fabric;
mod flow;
mod inbox;
mod inspect;
mod lifecycle;
mod offload;
mod order;
mod origin;
mod outbox;
mod receive;
mod rendezvous;
mod report;
mod request;
mod restore;
mod send;
mod state;
mod target;
mod watch;

pub use active::Active;
pub use fabric::{Carry, Fabric, Fault, Inbox, Intake, Part, Transfer};
pub use inspect::{Traffic, Waiting};
pub use order::Flush;
pub use origin::Ask;
pub use receive::Probed;
pub use request::{Completion, End};
pub use restore::GivenUp;
pub use send::Mode;

use crate::Peer;
use crate::memory::SendBuffer;
use crate::table::{CHUNK, Handle, Stash, Storage, TooSmall};
use request::{Marks, Stage};
use state::State;

/// The default for [`Engine::new`]'s window.
pub const WINDOW: u32 = 1 << 20;

/// A window with which all of `peers` together may have about 32 MiB waiting at one receiver.
pub fn window_for(peers: usize) -> u32 {
    (((32 << 20) / peers.max(1)) as u32).clamp(32 << 10, WINDOW)
}

/// The bytes that an engine holds for each peer that it has talked to.
pub const BYTES_PER_PEER: usize = size_of::<state::PeerState>() + 4;

/// One peer's messaging state, and the fabric that it drives.
pub struct Engine<F, S: Storage> {
    fabric: F,
    state: State<S>,
}

impl<F: Fabric, S: Storage> Engine<F, S> {
    /// The engine of peer `me`.
    ///
    /// `window` is how many bytes one peer may send another before they are received, counting
    /// 256 for each message besides its payload. Past that a sender only announces its messages
    /// and keeps their data, unless its receiver [lends](Engine::lend) it more. Each sender goes by its own window.
    /// With [`Fixed`](crate::table::Fixed) storage, have chunks for twice the window of every peer, or a
    /// message that nobody receives can hold back those behind it.
    ///
    /// # Panics
    /// Where [`Engine::try_new`] gives an error.
    #[track_caller]
    pub fn new(me: Peer, fabric: F, window: u32) -> Self {
        match Self::try_new(me, fabric, window) {
            Ok(engine) => engine,
            Err(error) => panic!("{error}"),
        }
    }

    /// As [`Engine::new`]. The chunks of `S` must hold the longest eager message of the fabric's table for
    /// `me`, since an active message is offered only once it is whole.
    pub fn try_new(me: Peer, mut fabric: F, window: u32) -> Result<Self, TooSmall> {
        if Stash::<S>::IS_BOUNDED {
            let table = fabric.table(me, &SendBuffer::EMPTY);
            let eager = table.ranges().iter().rfind(|range| !range.protocol.is_rendezvous());
            let most = table.profile().max_eager.max(table.profile().max_whole);
            let longest = eager.map_or(0, |range| range.last.min(most as u64) as usize);
            // Room for a fragment is reserved in whole chunks, though it may start inside one.
            let chunks = (Stash::<S>::LIMIT, longest.div_ceil(CHUNK) + 1);
            TooSmall::check("chunks", chunks, (longest, "bytes in an eager message"))?;
        }
        let mut state = State::default();
        (state.me, state.window) = (me, window);
        Ok(Engine { fabric, state })
    }

    /// Which peer this is.
    #[inline]
    pub fn me(&self) -> Peer {
        self.state.me
    }

    /// What carries the packets.
    #[inline]
    pub fn fabric(&self) -> &F {
        &self.fabric
    }

    /// What carries the packets.
    #[inline]
    pub fn fabric_mut(&mut self) -> &mut F {
        &mut self.fabric
    }

    /// Takes in what has arrived, and sends and copies what it can. Returns whether anything
    /// happened; if not, nothing will until the fabric has news.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        self.state.progressed = false;
        self.fabric.poll(&mut self.state);
        if self.state.has_work() {
            self.work();
        }
        self.state.progressed
    }

    /// Whether it has anything left to send or to copy.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.state.has_work()
    }

    fn work(&mut self) {
        if self.state.queues.copying != 0 {
            self.copy();
        }
        self.flush_busy();
    }

    /// Whether the operation has yet to end. A stale handle's has not.
    #[inline]
    pub fn is_pending(&self, handle: Handle) -> bool {
        self.state.requests.get(handle).is_some_and(|request| request.stage != Stage::Ended)
    }

    /// Whether the handle names an operation whose completion has not been taken.
    #[inline]
    pub fn holds(&self, handle: Handle) -> bool {
        self.state.requests.get(handle).is_some()
    }

    /// How the operation ended, if it has. The handle is then stale.
    #[inline]
    pub fn take(&mut self, handle: Handle) -> Option<Completion> {
        let request = self.state.requests.get(handle)?;
        let has_ended = request.stage == Stage::Ended && !request.marks.contains(Marks::REPORTED);
        has_ended.then(|| self.state.requests.free(handle.index()).completion())
    }

    /// Why `peer` was lost, if it has been.
    #[inline]
    pub fn fault(&self, peer: Peer) -> Option<Fault> {
        self.state.peers.get(peer)?.fault
    }
}
