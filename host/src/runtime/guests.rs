//! The life of a connection to a guest, and what is kept for any peer that has an endpoint.

use super::Driver;
use super::stream::Flow;
use crate::transport::Loss;
use crate::{Error, Result, sys};
use sinew_core::engine::{Fabric, Fault};
use sinew_core::{Nanos, Peer, config};

/// `SINEW_QUEUE_LIMIT`, unless it is given.
const QUEUE_LIMIT: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Open,
    /// Its operations are ending, and then its close packet is going.
    Closing { deadline: Nanos, drained: bool },
    /// The connection is gone. `clean` says that all we sent had been delivered.
    Over { clean: bool },
}

#[derive(Default)]
pub(crate) struct Companion {
    /// How many endpoints there are for it. A guest's number is freed only when none is left.
    handles: u32,
    phase: Phase,
    pub flow: Flow,
    /// How many of our accesses a flush has covered.
    pub flushed: u64,
    /// Its active messages that had no handler, or no room.
    pub unhandled: u64,
    /// The first error of its dropped operations that no flush has reported.
    pub unreported: Option<Error>,
    /// Its rank in another library's job, if that is known.
    pub rank: Option<u32>,
}

impl Driver {
    pub fn companion(&mut self, peer: Peer) -> &mut Companion {
        self.companions.entry(peer).or_default()
    }

    /// A number for a guest, with one handle, and our offer to it.
    pub fn reserve_guest(&mut self, local: Option<std::net::IpAddr>) -> Result<(Peer, Vec<u8>)> {
        self.touch();
        self.engine.fabric_mut().reserve(local).inspect(|(guest, _)| self.retain(*guest))
    }

    fn queue_limit(&self) -> u64 {
        self.context().settings.size(&config::QUEUE_LIMIT).unwrap_or(QUEUE_LIMIT)
    }

    pub fn introduce_guest(&mut self, guest: Peer, offer: &[u8]) -> Result<()> {
        self.touch();
        let limit = self.queue_limit();
        let limited =
            if self.context().is_of_job(guest) { Ok(()) } else { self.engine.limit(guest, limit) };
        limited
            .map_err(|_| Error::out_of_memory())
            .and_then(|()| self.engine.fabric_mut().introduce(guest, offer))
            .inspect_err(|_| self.cut(guest, false))
    }

    pub fn retain(&mut self, peer: Peer) {
        self.companion(peer).handles += 1;
    }

    pub fn release(&mut self, peer: Peer) {
        let companion = self.companion(peer);
        companion.handles -= 1;
        if companion.handles == 0 {
            self.begin_closing(peer);
        }
    }

    /// A rank is the job's to close.
    pub fn begin_closing(&mut self, guest: Peer) {
        if self.context().is_rank(guest) {
            return;
        }
        self.touch();
        let deadline = sys::now() + self.context().settings.timeout();
        if self.context().find(guest).is_none() {
            self.cut(guest, false);
        } else if self.companion(guest).phase == Phase::Open {
            self.companion(guest).phase = Phase::Closing { deadline, drained: false };
        }
        self.tend_guests();
    }

    /// Ends the connection now, and fails whatever involves it.
    pub fn cut(&mut self, guest: Peer, clean: bool) {
        if self.context().is_rank(guest)
            || matches!(self.companion(guest).phase, Phase::Over { .. })
        {
            return;
        }
        self.touch();
        self.companion(guest).phase = Phase::Over { clean };
        if self.engine.fault(guest).is_none() {
            self.engine.disconnect(guest, Fault::Closed);
            self.engine.fabric_mut().losses.push(Loss::new(guest, Fault::Closed, ""));
        }
        self.revoke_regions(guest);
        self.engine.fabric_mut().hang_up(guest);
    }

    /// The same, as the guest's fault.
    fn cut_for(&mut self, loss: Loss) {
        let guest = loss.peer;
        self.engine.disconnect(guest, loss.fault);
        self.engine.fabric_mut().losses.push(loss);
        self.cut(guest, false);
    }

    /// The same, as it has passed its limit.
    pub fn cut_overrun(&mut self, guest: Peer) {
        self.cut_for(Loss::new(guest, Fault::Overrun, ""));
    }

    /// After this no store of the guest's lands in a region that it has mapped.
    fn revoke_regions(&mut self, guest: Peer) {
        let lanes = self.engine.fabric_mut();
        if let Some(key) = lanes.shm.revoke(guest) {
            // A card would go on using the old memory.
            lanes.pins.withdraw(key);
            if let Err(error) = lanes.shm.relocate(key) {
                let action = format!(
                    "move a region away from {}, which is stopped in the middle of a write to it",
                    lanes.context.name(guest)
                );
                lanes.context.log.warn(Error::system(action, error));
            }
        }
    }

    /// Such as `rank 3`, or `endpoint 7`.
    pub fn name(&self, peer: Peer) -> String {
        match self.companions.get(&peer).and_then(|companion| companion.rank) {
            Some(rank) => format!("rank {rank}"),
            None => self.context().name(peer),
        }
    }

    /// Whether new operations are refused.
    #[inline(always)]
    pub fn check_open(&self, peer: Peer) -> Result<()> {
        if self.parting || self.engine.fault(peer).is_some() {
            self.check_closely(peer)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn check_closely(&self, peer: Peer) -> Result<()> {
        let closing =
            || self.companions.get(&peer).is_some_and(|companion| companion.phase != Phase::Open);
        match self.engine.fault(peer) {
            Some(fault) => Err(self.lost(peer, fault)),
            None if self.parting && closing() => Err(self.lost(peer, Fault::Closed)),
            None => Ok(()),
        }
    }

    /// Makes sure that the peer's end is noticed, even with nothing in flight.
    pub fn watch(&mut self, peer: Peer) {
        if self.check_open(peer).is_ok() {
            self.touch();
            self.engine.fabric_mut().expect(peer);
        }
        if self.engine.fabric().are_events_due() {
            self.poll();
        }
    }

    /// How a close has ended, if it has.
    pub fn closed(&mut self, guest: Peer) -> Option<Result<()>> {
        let phase = self.companion(guest).phase;
        match phase {
            _ if self.context().is_rank(guest) => Some(Ok(())),
            Phase::Over { clean: true } => Some(self.take_error(guest)),
            Phase::Over { clean: false } => Some(Err(self.lost(guest, self.engine.fault(guest)?))),
            _ => None,
        }
    }

    /// Returns whether any has moved on.
    #[cold]
    pub(super) fn tend_guests(&mut self) -> bool {
        let (now, first) = (sys::now(), Peer(self.context().address_table.len() as u32));
        let engine = &self.engine;
        let due = |(&guest, companion): (&Peer, &Companion)| match companion.phase {
            Phase::Open => engine.fault(guest).map(|_| guest),
            Phase::Closing { .. } => Some(guest),
            Phase::Over { .. } => (companion.handles == 0).then_some(guest),
        };
        let (mut progressed, mut parting) = (false, false);
        for guest in Vec::from_iter(self.companions.range(first..).filter_map(due)) {
            let before = self.companion(guest).phase;
            match (before, self.engine.fault(guest)) {
                (Phase::Over { .. }, _) => {}
                (_, Some(Fault::Overrun)) => {
                    // To a lane, any packet that the engine refuses is a malformed one.
                    self.engine.fabric_mut().losses.retain(|loss| loss.peer != guest);
                    self.cut_overrun(guest);
                }
                (_, Some(fault)) => self.cut(guest, fault == Fault::Left),
                (Phase::Closing { deadline, .. }, None) if now >= deadline => {
                    let why =
                        "it did not take what was sent to it within SINEW_TIMEOUT of the close";
                    self.cut_for(Loss::new(guest, Fault::Silent, why).with_undelivered(true));
                }
                (Phase::Closing { deadline, drained }, None)
                    if drained || !self.engine.turn_away(guest) =>
                {
                    self.companion(guest).phase = Phase::Closing { deadline, drained: true };
                    if self.engine.fabric_mut().part_with(guest) {
                        self.cut(guest, true);
                    }
                }
                _ => {}
            }
            let Companion { phase, handles, .. } = *self.companion(guest);
            let unused = matches!(phase, Phase::Over { .. }) && handles == 0;
            let freed = unused && self.vacate(guest);
            progressed |= freed || phase != before;
            parting |= matches!(phase, Phase::Closing { .. }) || (unused && !freed);
        }
        let lanes = self.engine.fabric_mut();
        (self.parting, lanes.parting, self.losses_seen) = (parting, parting, lanes.losses.len());
        progressed
    }

    fn vacate(&mut self, guest: Peer) -> bool {
        let counters = self.counters(guest);
        if self.actives.involve(guest) || !self.engine.forget(guest) {
            return false;
        }
        // Nothing of its dropped operations may fall to the next that has its number.
        self.settle_ended();
        self.warn_of_unreported(guest);
        self.retire_counters(counters);
        self.companions.remove(&guest).inspect(|companion| companion.flow.forget(&mut self.engine));
        self.engine.fabric_mut().vacate(guest);
        true
    }

    /// Closes every connection to a guest, which the time-out bounds.
    pub(super) fn dismiss_guests(&mut self) {
        let first = Peer(self.context().address_table.len() as u32);
        Vec::from_iter(self.companions.range(first..).map(|guest| *guest.0))
            .into_iter()
            .for_each(|guest| self.begin_closing(guest));
        let over = |driver: &mut Driver| {
            driver
                .companions
                .range(first..)
                .all(|guest| matches!(guest.1.phase, Phase::Over { .. }))
        };
        self.wait_until(super::Subject::Nothing, |driver| over(driver).then_some(()), |_| None);
    }

    #[cold]
    pub(super) fn disconnected(&self, guest: Peer, fault: Fault, detail: Option<&str>) -> Error {
        let lanes = self.engine.fabric();
        let story = match (fault, detail) {
            (Fault::Left, _) => "was closed by the other side".into(),
            (Fault::Closed, _) => "has been closed".into(),
            (Fault::Died | Fault::Restarted | Fault::Gone, _) => {
                "was cut: the other side ended, or closed it by force".into()
            }
            (Fault::Overrun, _) => format!(
                "{fault}; have each side receive sooner, wait for sends in place of dropping them, or raise SINEW_QUEUE_LIMIT={}",
                sinew_core::Bytes(self.queue_limit())
            ),
            (_, detail) => format!("{fault}: {}", detail.unwrap_or_default()),
        };
        let (host, lane) = (lanes.context.contact(guest).host, lanes.name(guest));
        Error::disconnected(guest.index(), host, lane, fault, story)
    }
}
