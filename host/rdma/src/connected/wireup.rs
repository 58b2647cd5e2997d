//! Makes and connects the queue pairs that the messages of a wire-up call for.

use super::flows::Owner;
use super::{Connected, Connection};
use crate::rail::{explain, random};
use sinew_core::Peer;
use sinew_core::engine::Fault;
use sinew_core::rc::PathState;
use sinew_core::route::Lane;
use sinew_core::wire::{Gate, Malformed, WireUp};
use sinew_hw::verbs::{Access, Error};

/// A correct peer never has this many of our wire-up messages waiting behind its window.
const MOST_WIRE_UPS: usize = 64;

impl Connected {
    /// Makes the connection to a peer that has none, and says hello.
    #[cold]
    pub(super) fn begin(&mut self, peer: Peer) {
        let mut new = Connection {
            rails: usize::from(self.context.contact(peer).header.card.rails)
                .clamp(1, self.rails.len()),
            is_of_job: self.context.is_of_job(peer),
            early: Some(Default::default()),
            ..Connection::default()
        };
        let said = random().and_then(|ticket| {
            let (flow, gate) =
                self.rails[0].open(Owner::Packets(peer), Some(&self.incoming.receives))?;
            (new.flow, new.wire_up.our_ticket) = (Some(flow), Some(ticket as u32));
            new.wire_up.our_qp = (self.lane != Lane::DcMlx5).then_some(gate.qp.get());
            self.wire_ups.push_back((peer, WireUp::Hello(gate, ticket as u32)));
            Ok(())
        });
        self.admit(peer);
        self.connections.0[peer.index()] = Some(Some(Box::new(new)));
        self.starting.push(peer);
        said.unwrap_or_else(|error| self.cannot_connect(peer, error));
    }

    fn cannot_connect(&mut self, peer: Peer, error: Error) {
        let (name, why) = (&self.rails[0].rail.name, explain(error));
        let detail = format!("on {name}, {why}. The dc and ud lanes need less for each peer");
        self.fail(peer, Fault::Unreachable, Some(detail));
    }

    pub fn hear(&mut self, peer: Peer, bytes: &[u8]) -> Result<(), Malformed> {
        let message = WireUp::parse(bytes)?;
        if self.connections.get(peer).is_none() {
            self.begin(peer);
        }
        let Some(state) = self.connections.get(peer).filter(|state| !state.has_failed) else {
            return Ok(());
        };
        let waiting = self.wire_ups.iter().filter(|wire_up| wire_up.0 == peer);
        if !state.is_of_job && waiting.count() > MOST_WIRE_UPS {
            return Err(Malformed);
        }
        if let WireUp::Hello(..) = message {
            let remote = self.context.state(peer).and_then(|state| state.remote);
            state.our_number = remote.ok_or(Malformed)?.0.0;
        }
        state.wire_up.accept(message)?;
        let can_reach = |rail: u8, gate: &Gate| {
            let ours = self.rails.get(usize::from(rail)).map(|queues| &queues.rail.address);
            ours.is_some_and(|ours| self.lane.joins(ours, &gate.port).is_ok())
        };
        match message {
            WireUp::Hello(gate, _) => {
                let flow = state.flow.as_mut().ok_or(Malformed)?;
                // A rank probes with an empty write.
                let rights = if state.is_of_job { Access::WRITE } else { Access::empty() };
                let no_room = |_| Error { step: "keep another peer's credits", code: libc::ENOMEM };
                let connected = self.rails[0].connect(flow, &gate, rights);
                let opened = connected.and_then(|()| self.credits.open(peer).map_err(no_room));
                opened.unwrap_or_else(|error| self.cannot_connect(peer, error));
            }
            WireUp::CreditUpdate(update) => {
                let post = |to, update| self.wire_ups.push_back((to, WireUp::CreditUpdate(update)));
                self.credits.hear(peer, update, post)?;
            }
            WireUp::Open(rail, theirs) => {
                let queues = self.rails.get(usize::from(rail)).filter(|_| can_reach(rail, &theirs));
                let answer = queues.and_then(|queues| {
                    let domain = self.memory.domain(peer, rail.into()).ok()?;
                    queues.respond(&theirs, domain.as_ref()).ok()
                });
                let (responder, gate) = answer.unzip();
                state.responders[usize::from(rail)] = responder.flatten();
                self.wire_ups.push_back((peer, WireUp::Opened(rail, gate)));
            }
            WireUp::Opened(rail, gate) => {
                let (gate, rail) = (gate.filter(|gate| can_reach(rail, gate)), usize::from(rail));
                if let Some((gate, flow)) = gate.zip(state.paths[rail].flow.as_mut())
                    && self.rails[rail].connect(flow, &gate, Access::empty()).is_ok()
                {
                    state.wire_up.paths[rail] = PathState::Open;
                } else {
                    self.close_path(peer, rail, PathState::Unusable);
                }
                self.post_all_pieces();
            }
        }
        Ok(())
    }

    /// Asks the peer for a path for reads and writes, on a rail where ours is closed.
    pub(super) fn open_path(&mut self, peer: Peer, rail: usize) {
        let Some(state) = self.connections.get(peer) else { return };
        let Ok((flow, gate)) = self.rails[rail].open(Owner::Transfers(peer), None) else {
            return self.close_path(peer, rail, PathState::Unusable);
        };
        (state.paths[rail].flow, state.wire_up.paths[rail]) = (Some(flow), PathState::Opening);
        self.wire_ups.push_back((peer, WireUp::Open(rail as u8, gate)));
    }
}
