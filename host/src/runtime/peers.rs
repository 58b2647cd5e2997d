//! Carries out what the core's [`Connection`] decides for each peer, from its first endpoint until its number is freed.

use super::stream::Flow;
use super::{Driver, Subject};
use crate::transport::{Loss, route};
use crate::{Error, Result, sys};
use sinew_core::connection::{Connection, Event, Origin, Phase, Step};
use sinew_core::engine::{Completion, End, Fabric, Fault};
use sinew_core::wire::{ClosePacket, Offer};
use sinew_core::{Bytes, Peer, config};
use std::net::IpAddr;

/// `SINEW_QUEUE_LIMIT`, unless it is given.
const QUEUE_LIMIT: u64 = 64 << 20;

/// What is kept for a peer only once it is needed.
#[derive(Default)]
pub(crate) struct EndpointState {
    pub flow: Flow,
    /// Its active messages that had no handler, or no room.
    pub unhandled: u64,
    /// The first error of its dropped operations that no flush has reported.
    pub unreported: Option<Error>,
    is_failure_logged: bool,
}

impl Driver {
    pub fn endpoint_state(&mut self, peer: Peer) -> &mut EndpointState {
        self.endpoint_states.entry(peer).or_default()
    }

    /// Changes the state of a peer that is not a rank. Those are the job's, and last as long as it does.
    fn update<T>(&self, peer: Peer, change: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        if self.context().is_rank(peer) {
            None
        } else {
            Some(change(&mut self.context().entry(peer)?.state))
        }
    }

    fn queue_limit(&self) -> u64 {
        self.context().settings.size(&config::QUEUE_LIMIT).unwrap_or(QUEUE_LIMIT)
    }

    /// A number for a peer outside the job, with one endpoint. `local` is our end of its handshake.
    pub fn invite(&mut self, local: Option<IpAddr>) -> Result<Peer> {
        self.disarm();
        let peer = self.engine.fabric_mut().invite(local)?;
        self.retain(peer);
        let limited = self.engine.limit(peer, self.queue_limit());
        limited.map(|()| peer).map_err(|_| (self.release(peer), Error::out_of_memory()).1)
    }

    /// Takes the offer of a peer that has been invited, and starts to connect on the best lane.
    pub fn take_offer(&mut self, peer: Peer, offer: &[u8]) -> Result<()> {
        self.disarm();
        let refuse = |why: String| Error::Connect(why);
        let offer = Offer::parse(offer).map_err(|_| {
            refuse(
                "the other side's offer cannot be read; use the same version of Sinew on both"
                    .into(),
            )
        })?;
        let admitted = self.context().connections(peer).admit(peer, offer);
        // It may have come and gone already, and what it sent can still be received.
        if self.engine.fault(peer).is_some() {
            return Ok(());
        }
        admitted
            .map_err(|denied| refuse(format!("the other side's offer is of no use: {denied}")))?;
        self.need_lane(peer)?;
        self.engine.fabric_mut().expect(peer);
        Ok(())
    }

    pub fn need_lane(&mut self, peer: Peer) -> Result<()> {
        let none = |driver: &Driver| {
            format!(
                "no lane leads to the other side: {}",
                route::explain(driver.context(), peer, None)
            )
        };
        self.engine.fabric_mut().route(peer)?.map(drop).ok_or_else(|| Error::Connect(none(self)))
    }

    /// There is one more endpoint to `peer`.
    pub fn retain(&mut self, peer: Peer) {
        self.update(peer, |state| state.endpoints += 1);
    }

    pub fn release(&mut self, peer: Peer) {
        match self.update(peer, |state| (state.release(), state.is_closed())) {
            Some((true, false)) => self.close(peer),
            Some((_, true)) => _ = self.tend_peers(),
            _ => {}
        }
    }

    /// Begins a graceful close.
    pub fn close(&mut self, peer: Peer) {
        self.begin_closing(peer);
        self.tend_peers();
    }

    fn begin_closing(&mut self, peer: Peer) {
        if self.update(peer, |state| state.phase) == Some(Phase::Open) {
            self.handle(peer, Event::Close(sys::now() + self.context().settings.timeout()));
            self.closing.push(peer);
        }
    }

    /// Ends the connection now, and fails whatever involves it.
    pub fn abort(&mut self, peer: Peer) {
        self.handle(peer, Event::Lost(Fault::Closed));
    }

    /// The same, as the peer's fault.
    pub fn abort_for(&mut self, loss: Loss) {
        let (peer, fault) = (loss.peer, loss.fault);
        self.engine.disconnect(peer, fault);
        self.engine.fabric_mut().losses.push(loss);
        self.handle(peer, Event::Lost(fault));
    }

    /// The same, as it has passed its limit.
    pub fn cut_overrun(&mut self, peer: Peer) {
        self.abort_for(Loss::new(peer, Fault::Overrun, ""));
    }

    /// Returns whether that has ended the connection.
    fn handle(&mut self, peer: Peer, event: Event) -> bool {
        self.disarm();
        if self.update(peer, |state| state.handle(event)) != Some(true) {
            return false;
        }
        if self.engine.fault(peer).is_none() {
            self.engine.disconnect(peer, Fault::Closed);
            self.engine.fabric_mut().losses.push(Loss::new(peer, Fault::Closed, ""));
        }
        if self.engine.fabric().lane(peer).is_some() {
            self.revoke_regions(peer);
        }
        self.engine.fabric_mut().abort(peer);
        self.has_new_losses = true;
        true
    }

    /// After this no store of the peer's lands in a region that it has mapped.
    fn revoke_regions(&mut self, peer: Peer) {
        let lanes = self.engine.fabric_mut();
        lanes.shm.add(peer, false);
        if let Some(key) = lanes.shm.revoke(peer) {
            // A card would go on using the old memory.
            lanes.network.each(|transport| transport.withdraw(key));
            if let Err(error) = lanes.shm.relocate(key) {
                let name = lanes.context.name(peer);
                let action = format!(
                    "move a region away from {name}, which is stopped in the middle of a write to it"
                );
                lanes.context.log.warn(Error::system(action, error));
            }
        }
    }

    /// Whether new operations are refused.
    #[inline(always)]
    pub fn check_open(&self, peer: Peer) -> Result<()> {
        if self.is_tending || self.engine.fault(peer).is_some() {
            self.check_closely(peer)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn check_closely(&self, peer: Peer) -> Result<()> {
        let fault =
            self.engine.fault(peer).or(self.closing.contains(&peer).then_some(Fault::Closed));
        fault.map_or(Ok(()), |fault| Err(self.lost(peer, fault)))
    }

    /// Makes sure that the peer's end is noticed, even with nothing in flight.
    pub fn watch(&mut self, peer: Peer) {
        if self.check_open(peer).is_ok() {
            self.disarm();
            self.engine.fabric_mut().expect(peer);
        }
    }

    /// How a close has ended, if it has.
    pub fn closed(&mut self, peer: Peer) -> Option<Result<()>> {
        match self.update(peer, |state| state.phase) {
            None => Some(Ok(())),
            Some(Phase::Closed { is_clean: true }) => Some(self.take_error(peer)),
            Some(Phase::Closed { is_clean: false }) => {
                Some(Err(self.lost(peer, self.engine.fault(peer)?)))
            }
            Some(_) => None,
        }
    }

    /// Goes on with the connections that are closing or lost. Returns whether any has moved on.
    #[cold]
    pub(super) fn tend_peers(&mut self) -> bool {
        let lost = self.engine.fabric().losses.iter().map(|loss| loss.peer);
        let peers = Vec::from_iter(lost.chain(self.closing.iter().copied()));
        self.is_tending = false;
        let progressed = peers.into_iter().fold(false, |any, peer| self.tend(peer) | any);
        self.closing.retain(|&peer| {
            self.engine.fault(peer).is_none() && self.engine.fabric().context.state(peer).is_some()
        });
        self.is_tending |= !self.closing.is_empty();
        let lanes = self.engine.fabric_mut();
        (lanes.is_closing, self.losses_seen) = (self.is_tending, lanes.losses.len());
        progressed
    }

    fn tend(&mut self, peer: Peer) -> bool {
        let Some(before) = self.update(peer, |state| *state) else { return false };
        match self.engine.fault(peer).filter(|_| !before.is_closed()) {
            Some(Fault::Overrun) => {
                // To a transport, any packet that the engine refuses is a malformed one.
                self.engine.fabric_mut().losses.retain(|loss| loss.peer != peer);
                self.cut_overrun(peer);
            }
            Some(fault) => _ = self.handle(peer, Event::Lost(fault)),
            None => {}
        }
        while let Some(step) = self.update(peer, |state| state.step(sys::now())) {
            let close = |lanes: &mut crate::transport::Lanes| {
                lanes.with(peer, |lane| lane.close(peer, ClosePacket::default()))
            };
            match step {
                Step::Drain if !self.engine.turn_away(peer) => {
                    _ = self.handle(peer, Event::Drained)
                }
                Step::SendClose if close(self.engine.fabric_mut()) != Some(false) => {
                    _ = self.handle(peer, Event::Delivered)
                }
                Step::TimeOut => {
                    let why =
                        "it did not take what was sent to it within SINEW_TIMEOUT of the close";
                    self.abort_for(Loss::new(peer, Fault::Silent, why).with_undelivered(true));
                }
                // No endpoint ever stood for the messages of such a peer, so they wait for their receives.
                Step::Free
                    if before.origin == Origin::Address && self.engine.has_messages_from(peer) =>
                {
                    break;
                }
                Step::Free if self.free(peer) => return true,
                Step::Free => {
                    self.is_tending = true;
                    break;
                }
                _ => break,
            }
        }
        self.update(peer, |state| state.phase) != Some(before.phase)
    }

    fn free(&mut self, peer: Peer) -> bool {
        let counters = self.counters(peer);
        if self.actives.involve(peer)
            || self.actives.delivering == Some(peer)
            || !self.engine.forget(peer)
        {
            return false;
        }
        // Nothing of its dropped operations may fall to the next that has its number.
        self.settle_ended();
        self.warn_of_unreported(peer);
        self.retire_counters(counters);
        if let Some(state) = self.endpoint_states.remove(&peer) {
            state.flow.forget(&mut self.engine);
        }
        self.engine.fabric_mut().forget(peer);
        true
    }

    /// Closes the connection to every peer that is not a rank, which the time-out bounds.
    pub(super) fn close_peers(&mut self) {
        let others = self.context().connections(Peer::UNKNOWN).others();
        others.for_each(|peer| self.begin_closing(peer));
        self.tend_peers();
        self.wait_until(
            Subject::Nothing,
            |driver| driver.closing.is_empty().then_some(()),
            |_| None,
        );
    }

    /// Logs each peer's failure once, since C callers see only a status code.
    #[inline(always)]
    pub fn log_failure(&mut self, ended: &Completion) {
        if let End::Lost(fault) = ended.end {
            self.log_loss(ended.peer, fault);
        }
    }

    #[cold]
    fn log_loss(&mut self, peer: Peer, fault: Fault) {
        if self.engine.fault(peer).is_none()
            || std::mem::replace(&mut self.endpoint_state(peer).is_failure_logged, true)
        {
            return;
        }
        let story = match self.lost(peer, fault) {
            Error::Disconnected { host, lane, story, .. } => {
                format!(
                    "the connection to {} ({host}, lane {lane}) {story}",
                    self.context().name(peer)
                )
            }
            other => other.to_string(),
        };
        let log = &self.context().log;
        if matches!(fault, Fault::Left | Fault::Closed) { log.info(story) } else { log.warn(story) }
    }

    #[cold]
    pub(super) fn disconnected(&self, peer: Peer, fault: Fault, detail: Option<&str>) -> Error {
        let lanes = self.engine.fabric();
        let story = match fault {
            Fault::Left => "was closed by the other side".into(),
            Fault::Closed => "has been closed".into(),
            Fault::Died | Fault::Restarted | Fault::Gone => {
                "was cut: the other side ended, or closed it by force".into()
            }
            Fault::Overrun => format!(
                "{fault}; have each side receive sooner, wait for sends in place of dropping them, or raise SINEW_QUEUE_LIMIT={}",
                Bytes(self.queue_limit())
            ),
            _ => format!("{fault}: {}", detail.unwrap_or_default()),
        };
        Error::disconnected(
            peer.index(),
            lanes.context.contact(peer).host,
            lanes.name(peer),
            fault,
            story,
        )
    }
}
