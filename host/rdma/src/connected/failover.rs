//! Takes a peer's packets and accesses off the first ports, when those fail. The core's `WireUpState` has the steps.

use super::{Connected, Connection};
use crate::ud::routes;
use sinew_base::sys;
use sinew_core::engine::{Fault, Intake};
use sinew_core::memory::SendBuffer;
use sinew_core::rc::Failover;
use sinew_core::wire::{Malformed, WireUp};
use sinew_core::{Nanos, Peer};
use sinew_hw::Failure;
use std::collections::VecDeque;

/// How long a peer that the card has given up on has to answer on another route, at most.
const PATIENCE: Nanos = Nanos::millis(5000);

impl Connected {
    /// A rail has gone down, or come up.
    pub fn follow_health(&mut self) {
        let down = self.health.down();
        for peer in (0..self.connections.0.len() as u32).map(Peer) {
            if self.connections.get(peer).is_some() {
                self.wire_ups.push_back((peer, WireUp::PortsDown(down)));
                self.follow_ports(peer);
            }
        }
    }

    /// A port has gone down or come up, at either end. Where there is no other route, the card may ride that out.
    pub(super) fn follow_ports(&mut self, peer: Peer) {
        let Some(state) = self.connections.get(peer) else { return };
        let is_first_down = (self.health.down() | state.wire_up.their_down) & 1 == 1;
        if is_first_down && !routes(&self.context, peer).has_spare() {
            return;
        } else if is_first_down {
            self.stop(peer);
        }
        self.aim_paths(peer);
    }

    /// The card has failed an entry between the first ports. That may be the peer's end, or only a port's.
    #[cold]
    pub(super) fn break_first_ports(&mut self, peer: Peer, failure: Failure) {
        let is_silence = matches!(failure, Failure::RetryExceeded | Failure::Flushed);
        let Some(state) = self.connections.get(peer).filter(|it| !it.has_failed) else { return };
        if !is_silence || !routes(&self.context, peer).has_spare() {
            self.give_up(peer, failure);
        } else if state.wire_up.sending == Failover::None {
            state.suspicion = Some(failure);
            self.stop(peer);
        }
    }

    /// Posts no more of the peer's packets and accesses, and keeps the packets that it may lack.
    pub(super) fn stop(&mut self, peer: Peer) {
        let is_running = |state: &&mut Connection| state.wire_up.sending == Failover::None;
        let Some(state) = self.connections.get(peer).filter(is_running) else { return };
        let mut kept = VecDeque::new();
        if let Some(flow) = state.flow.take() {
            kept = self.rails[0].unacknowledged(&flow, &mut self.outgoing);
            self.rails[0].cancel_packets(&flow, &mut self.outgoing);
        }
        state.kept_from = state.sent.wrapping_sub(kept.len() as u32);
        kept.extend(state.early.take().unwrap_or_default());
        (state.early, state.wire_up.sending) = (Some(kept), Failover::Stopping);
        self.leaving.push(peer);
        self.stop_first_path(peer);
    }

    /// Takes each failover as far as it can go. The completion queues have just been emptied, so all that a peer had
    /// sent before it stopped has been counted. `send` offers a packet to `ud`.
    #[cold]
    pub fn tend_failovers(&mut self, mut send: impl FnMut(Peer, &[u8], SendBuffer) -> bool) {
        for peer in std::mem::take(&mut self.leaving) {
            let is_quiet = self.is_first_path_quiet(peer);
            let Some(state) = self.connections.get(peer) else { continue };
            let Connection { wire_up, early: Some(early), has_failed: false, .. } = state else {
                continue;
            };
            if wire_up.sending == Failover::Stopping && is_quiet {
                wire_up.sending = Failover::Stopped;
                self.wire_ups.push_back((peer, WireUp::Stopped));
            }
            if wire_up.receiving == Failover::Stopped {
                (wire_up.receiving, wire_up.our_ticket) = (Failover::Resumed, None);
                self.credits.close(peer);
                let psn = state.responders.first_mut().and_then(Option::take).and_then(
                    |mut responder| {
                        responder.halt();
                        responder.expected_psn().ok()
                    },
                );
                let psn = if self.access_target.is_some() { Some(state.puts_landed) } else { psn };
                self.wire_ups.push_back((peer, WireUp::Resume { packets: state.received, psn }));
            }
            while wire_up.sending == Failover::Resumed
                && early
                    .front()
                    .is_some_and(|it| it.offer(|header, payload| send(peer, header, payload)))
            {
                early.pop_front();
            }
            let is_over = [wire_up.sending, wire_up.receiving] == [Failover::Resumed; 2];
            let (now, timeout) = (sys::now(), self.context.settings.timeout());
            let patience = if state.suspicion.is_some() {
                PATIENCE.min(Nanos(timeout.0 / 2))
            } else {
                timeout
            };
            // Its time starts once it can have heard from us.
            let is_late = wire_up.sending > Failover::Stopping
                && now >= *state.answer_by.get_or_insert(now + patience);
            match state.suspicion {
                _ if is_over && early.is_empty() => {}
                _ if is_over || !is_late => self.leaving.push(peer),
                Some(failure) => self.give_up(peer, failure),
                None => {
                    let detail = "its traffic had to leave a port, and it answered on no other route; check the ports at both ends";
                    self.fail(peer, Fault::Silent, Some(detail.into()));
                }
            }
        }
    }

    /// The peer has had so many `packets`, and its card would have carried out `psn` next.
    pub(super) fn resume(
        &mut self,
        peer: Peer,
        packets: u32,
        psn: Option<u32>,
    ) -> Result<(), Malformed> {
        let state = self.connections.get(peer).ok_or(Malformed)?;
        let (had, posted) =
            (packets.wrapping_sub(state.kept_from), state.sent.wrapping_sub(state.kept_from));
        let early = state.early.as_mut().filter(|_| had <= posted).ok_or(Malformed)?;
        early.drain(..had as usize);
        (state.suspicion, state.answer_by) = (None, None);
        let (name, port) = (self.context.name(peer), &self.rails[0].rail.name);
        match state.wire_up.their_down & 1 {
            0 => self.health.warn(format_args!("{port} does not reach the first port of {name}, so their traffic takes another route; check both")),
            _ => self.context.log.info(format_args!("the first port of {name} is down, so its traffic takes another route")),
        }
        self.settle_first_path(peer, psn);
        Ok(())
    }

    /// Whether the peer's packets have gone over `ud`.
    pub fn is_on_ud(&mut self, peer: Peer) -> bool {
        self.connections.get(peer).is_some_and(|state| state.wire_up.sending == Failover::Resumed)
    }

    /// Has a packet that has come over `ud` delivered, behind those that came before the failover.
    pub fn take_from_ud(&mut self, from: Peer, deliver: impl FnOnce() -> Intake) -> Intake {
        if self.connections.get(from).is_none_or(|it| it.wire_up.receiving != Failover::Resumed) {
            return Intake::Broken;
        } else if self.backlog.iter().any(|packet| packet.0 == from) {
            return Intake::Later;
        }
        self.polls = 0;
        let intake = deliver();
        if intake == Intake::Broken {
            self.drop_broken(from);
        }
        intake
    }
}
