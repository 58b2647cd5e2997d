//! Carries out what the core's [`Connection`] decides for each peer, from its first endpoint until its number is freed.

use super::stream::StreamState;
use super::{Counters, Driver, Subject, full};
use crate::transport::{Loss, Transports, route};
use crate::{Error, Result, sys};
use sinew_core::connection::{Connection, Event, Origin, Phase, Step};
use sinew_core::engine::{Fabric, Fault};
use sinew_core::wire::{ClosePacket, Offer};
use sinew_core::{Peer, config};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::IpAddr;

/// `SINEW_QUEUE_LIMIT`, unless it is given.
const QUEUE_LIMIT: u64 = 64 << 20;

/// What is kept for a peer only once it is needed.
#[derive(Default)]
pub(super) struct EndpointState {
    pub stream: StreamState,
    /// Its active messages that had no handler, or no room.
    pub unhandled: u64,
    /// The first error of its dropped operations that no flush has reported.
    pub unreported: Option<Error>,
    /// Whether its failure has been logged.
    pub is_logged: bool,
}

#[derive(Default)]
pub(super) struct Peers {
    pub states: BTreeMap<Peer, EndpointState>,
    /// Those whose graceful close is under way.
    closing: Vec<Peer>,
    /// Whether any is closing, or has yet to be freed.
    is_any_leaving: bool,
    /// How many losses have been acted on.
    losses_seen: usize,
    /// The first rank whose loss has failed an operation.
    pub first_lost: Cell<Option<Peer>>,
    /// The counters of those that have gone, by lane.
    pub retired: BTreeMap<&'static str, Counters>,
}

impl Peers {
    pub fn of(&mut self, peer: Peer) -> &mut EndpointState {
        self.states.entry(peer).or_default()
    }

    #[inline(always)]
    pub fn have_work(&self, lanes: &Transports) -> bool {
        self.is_any_leaving | (lanes.losses.len() != self.losses_seen)
    }
}

impl Driver {
    /// Changes the state of a peer that is not a rank. Those are the job's, and last as long as it does.
    fn update<T>(&self, peer: Peer, change: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        let is_rank = self.context.is_rank(peer);
        if is_rank { None } else { Some(change(&mut self.context.entry(peer)?.state)) }
    }

    fn phase(&self, peer: Peer) -> Option<Phase> {
        self.update(peer, |state| state.phase)
    }

    pub(super) fn queue_limit(&self) -> u64 {
        self.context.settings.size(&config::QUEUE_LIMIT).unwrap_or(QUEUE_LIMIT)
    }

    /// A number for a peer outside the job, with one endpoint. `local` is our end of its handshake.
    pub fn invite(&mut self, local: Option<IpAddr>) -> Result<Peer> {
        self.disarm();
        let peer = self.lanes().network.invite(local)?;
        self.retain(peer);
        let limited = self.engine.limit(peer, self.queue_limit());
        limited.inspect_err(|_| self.release(peer)).map_err(full)?;
        Ok(peer)
    }

    /// Takes the offer of a peer that has been invited, and starts to connect on the best lane.
    pub fn take_offer(&mut self, peer: Peer, offer: &[u8]) -> Result<()> {
        self.disarm();
        let refuse = |why: &str| Error::Connect(format!("the other side's offer {why}"));
        let offer = Offer::parse(offer)
            .map_err(|_| refuse("cannot be read; use the same version of Sinew on both"))?;
        let admitted = self.context.connections(peer).admit(peer, offer);
        // It may have come and gone already, and what it sent can still be received.
        if self.engine.fault(peer).is_none() {
            admitted.map_err(|denied| refuse(&format!("is of no use: {denied}")))?;
            self.need_lane(peer)?;
            self.lanes().expect(peer);
        }
        Ok(())
    }

    pub fn need_lane(&mut self, peer: Peer) -> Result<()> {
        if self.lanes().route(peer)?.is_none() {
            let why = route::explain(&self.context, peer, None);
            return Err(Error::Connect(format!("no lane leads to the other side: {why}")));
        }
        Ok(())
    }

    /// There is one more endpoint to `peer`.
    pub fn retain(&mut self, peer: Peer) {
        self.update(peer, |state| state.endpoints += 1);
    }

    pub fn release(&mut self, peer: Peer) {
        if self.update(peer, |state| state.release() || state.is_closed()) == Some(true) {
            self.close([peer]);
        }
    }

    /// Begins a graceful close of those that are open.
    pub fn close(&mut self, peers: impl IntoIterator<Item = Peer>) {
        for peer in peers {
            if self.phase(peer) == Some(Phase::Open) {
                self.handle(peer, Event::Close(sys::now() + self.context.settings.timeout()));
                self.peers.closing.push(peer);
            }
        }
        self.advance_connections();
    }

    /// Closes the connection to every peer that is not a rank, which the time-out bounds.
    pub(super) fn close_peers(&mut self) {
        let others = self.context.connections(Peer::UNKNOWN).others();
        self.close(others);
        self.wait_until(Subject::Nothing, |it| it.peers.closing.is_empty().then_some(()), |_| None);
    }

    /// Ends the connection now, and fails whatever involves it.
    pub fn abort(&mut self, peer: Peer) {
        self.handle(peer, Event::Lost(Fault::Closed));
    }

    /// The same, as the peer's fault.
    pub fn abort_for(&mut self, loss @ Loss { peer, fault, .. }: Loss) {
        self.engine.disconnect(peer, fault);
        self.lanes().losses.push(loss);
        self.handle(peer, Event::Lost(fault));
    }

    /// Counts `bytes` against a peer's limit. If they pass it, it ends the connection and returns `false`.
    pub(super) fn charge(&mut self, peer: Peer, bytes: u64) -> bool {
        let fits = self.engine.hold(peer, bytes);
        if !fits {
            self.abort_for(Loss::new(peer, Fault::Overrun, ""));
        }
        fits
    }

    fn handle(&mut self, peer: Peer, event: Event) {
        self.disarm();
        if self.update(peer, |state| state.handle(event)) != Some(true) {
            return;
        }
        if self.engine.fault(peer).is_none() {
            self.abort_for(Loss::new(peer, Fault::Closed, ""));
        }
        if self.lanes().lane(peer).is_some() {
            self.revoke_regions(peer);
        }
        self.lanes().abort(peer);
        self.has_new_losses = true;
    }

    /// After this no store of the peer's lands in a region that it has mapped.
    fn revoke_regions(&mut self, peer: Peer) {
        let lanes = self.lanes();
        let Some(key) = lanes.shm.revoke(peer) else { return };
        // A card would go on using the old memory.
        lanes.network.each(|transport| transport.withdraw(key));
        if let Err(error) = lanes.shm.relocate(key) {
            let name = self.context.name(peer);
            let why = "which is stopped in the middle of a write to it";
            let action = format!("move a region away from {name}, {why}");
            self.context.log.warn(Error::system(action, error));
        }
    }

    /// Whether new operations are refused.
    #[inline(always)]
    pub fn check_open(&self, peer: Peer) -> Result<()> {
        let is_in_doubt = self.peers.is_any_leaving || self.engine.fault(peer).is_some();
        if is_in_doubt { self.check_closely(peer) } else { Ok(()) }
    }

    #[cold]
    fn check_closely(&self, peer: Peer) -> Result<()> {
        let closing = self.peers.closing.contains(&peer).then_some(Fault::Closed);
        self.engine.fault(peer).or(closing).map_or(Ok(()), |fault| Err(self.lost(peer, fault)))
    }

    /// Makes sure that the peer's end is noticed, even with nothing in flight.
    pub fn watch(&mut self, peer: Peer) {
        if self.check_open(peer).is_ok() {
            self.disarm();
            self.lanes().expect(peer);
        }
    }

    /// How a close has ended, if it has.
    pub fn closed(&mut self, peer: Peer) -> Option<Result<()>> {
        match self.phase(peer) {
            None => Some(Ok(())),
            Some(Phase::Closed { is_clean: true }) => Some(self.take_error(peer)),
            Some(Phase::Closed { .. }) => Some(Err(self.lost(peer, self.engine.fault(peer)?))),
            Some(_) => None,
        }
    }

    /// Goes on with the connections that are closing or lost. Returns whether any has moved on.
    #[cold]
    pub(crate) fn advance_connections(&mut self) -> bool {
        let mut peers = Vec::from_iter(self.lanes().losses.iter().map(|loss| loss.peer));
        peers.extend(&self.peers.closing);
        self.peers.is_any_leaving = false;
        let progressed = peers.into_iter().fold(false, |any, peer| self.advance(peer) | any);
        let Driver { peers, engine, context, .. } = self;
        peers.closing.retain(|&peer| engine.fault(peer).is_none() && context.state(peer).is_some());
        peers.is_any_leaving |= !peers.closing.is_empty();
        let lanes = engine.fabric_mut();
        (lanes.is_closing, peers.losses_seen) = (peers.is_any_leaving, lanes.losses.len());
        progressed
    }

    fn advance(&mut self, peer: Peer) -> bool {
        let Some(before) = self.update(peer, |state| *state) else { return false };
        match self.engine.fault(peer).filter(|_| !before.is_closed()) {
            Some(Fault::Overrun) => {
                // To a transport, any packet that the engine refuses is a malformed one.
                self.lanes().losses.retain(|loss| loss.peer != peer);
                self.abort_for(Loss::new(peer, Fault::Overrun, ""));
            }
            Some(fault) => self.handle(peer, Event::Lost(fault)),
            None => {}
        }
        let close = |lanes: &mut Transports| {
            lanes.with(peer, |lane| lane.close(peer, ClosePacket::default())) != Some(false)
        };
        while let Some(step) = self.update(peer, |state| state.step(sys::now())) {
            match step {
                Step::Drain if !self.engine.turn_away(peer) => self.handle(peer, Event::Drained),
                Step::SendClose if close(self.lanes()) => self.handle(peer, Event::Delivered),
                Step::TimeOut => {
                    let why =
                        "it did not take what was sent to it within SINEW_TIMEOUT of the close";
                    self.abort_for(Loss::new(peer, Fault::Silent, why).with_undelivered(true));
                }
                Step::Free if self.free(peer, before.origin) => return true,
                _ => break,
            }
        }
        self.phase(peer) != Some(before.phase)
    }

    /// Drops all that is kept for a peer. Returns `false` if that has to wait.
    fn free(&mut self, peer: Peer, origin: Origin) -> bool {
        // No endpoint ever stood for the messages of such a peer, so they wait for their receives.
        if origin == Origin::Address && self.engine.has_messages_from(peer) {
            return false;
        }
        let counters = self.counters(peer);
        if self.actives.involve(peer) || !self.engine.forget(peer) {
            self.peers.is_any_leaving = true;
            return false;
        }
        // Nothing of its dropped operations may fall to the next that has its number.
        self.settle_ended();
        self.warn_of_unreported(peer);
        if counters.lane != "none" {
            counters.add_to(&mut self.peers.retired);
        }
        if let Some(receive) = self.peers.states.remove(&peer).and_then(|it| it.stream.receive) {
            self.engine.detach(receive);
        }
        self.lanes().forget(peer);
        true
    }
}
