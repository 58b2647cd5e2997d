//! Makes and connects the queue pairs that the messages of a wire-up call for.

use super::flows::Owner;
use super::{Connected, Connection};
use crate::rail::{explain, random};
use sinew_core::Peer;
use sinew_core::engine::Fault;
use sinew_core::rc::{Failover, RAILS};
use sinew_core::route::Lane;
use sinew_core::wire::{Gate, Malformed, WireUp};
use sinew_hw::verbs::{Access, Error};

/// A correct peer never has this many of our answers waiting behind its window.
const MOST_WIRE_UPS: usize = 64;

impl Connected {
    /// Makes the connection to a peer that has none, and says hello.
    #[cold]
    pub(super) fn begin(&mut self, peer: Peer) {
        let rails = self.context.contact(peer).rails;
        let ours = &self.rails[0].rail.address;
        let is_joined = rails.first().is_some_and(|it| self.lane.joins(ours, &it.address).is_ok());
        let mut new = Connection {
            rails,
            is_of_job: self.context.is_of_job(peer),
            early: Some(Default::default()),
            ..Connection::default()
        };
        if self.health.down() != 0 {
            self.wire_ups.push_back((peer, WireUp::PortsDown(self.health.down())));
        }
        let mut said = Ok(());
        if is_joined && self.health.down() & 1 == 0 {
            said = self.say_hello(peer, &mut new);
            self.starting.push(peer);
        } else {
            new.wire_up.sending = Failover::Stopped;
            self.wire_ups.push_back((peer, WireUp::Stopped));
            self.leaving.push(peer);
        }
        self.admit(peer);
        self.connections.0[peer.index()] = Some(Some(Box::new(new)));
        self.aim_paths(peer);
        said.unwrap_or_else(|error| self.cannot_connect(peer, error));
    }

    fn say_hello(&mut self, peer: Peer, new: &mut Connection) -> Result<(), Error> {
        let ticket = random()? as u32;
        let (flow, gate) =
            self.rails[0].open(Owner::Packets(peer), Some(&self.incoming.receives))?;
        (new.flow, new.wire_up.our_ticket) = (Some(flow), Some(ticket));
        new.wire_up.our_qp = (self.lane != Lane::DcMlx5).then_some(gate.qp.get());
        self.wire_ups.push_back((peer, WireUp::Hello(gate, ticket)));
        Ok(())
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
        let is_answer = |message: &WireUp| match message {
            WireUp::Opened(..) | WireUp::CreditUpdate(_) => true,
            WireUp::Part(_, part) => part.end == 0,
            _ => false,
        };
        let waiting = self.wire_ups.iter().filter(|it| it.0 == peer && is_answer(&it.1));
        if !state.is_of_job && waiting.count() > MOST_WIRE_UPS {
            return Err(Malformed);
        }
        if let WireUp::Hello(..) = message {
            let remote = self.context.state(peer).and_then(|state| state.remote);
            state.our_number = remote.ok_or(Malformed)?.0.0;
        }
        if !state.wire_up.accept(message)? {
            return Ok(());
        }
        let can_reach = |rail: usize, gate: &Gate| {
            let ours = self.rails.get(rail).map(|queues| &queues.rail.address);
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
            WireUp::Open { path, rail, gate: theirs } => {
                let (place, rail) = (usize::from(path), usize::from(rail));
                let queues = self.rails.get(rail).filter(|_| can_reach(rail, &theirs));
                let answer = queues.and_then(|queues| {
                    if let Some(target) = self.access_target.as_ref().filter(|_| place + rail == 0)
                    {
                        return Some((None, target.gate()));
                    }
                    let domain = self.memory.domain(peer, rail).ok()?;
                    queues.respond(&theirs, domain.as_ref()).ok()
                });
                let (responder, gate) = answer.unzip();
                state.responders.resize_with(state.responders.len().max(place + 1), || None);
                state.responders[place] = responder.flatten();
                self.wire_ups.push_back((peer, WireUp::Opened(path, gate)));
            }
            WireUp::Opened(path, gate) => {
                let gate = gate.filter(|gate| can_reach(usize::from(path) % RAILS, gate));
                self.connect_path(peer, path.into(), gate);
            }
            WireUp::PortsDown(_) => self.follow_ports(peer),
            WireUp::Stopped => self.stop(peer),
            WireUp::Resume { packets, psn } => self.resume(peer, packets, psn)?,
            WireUp::WantParts(message) => {
                self.wire_ups.extend(self.memory.want_parts(peer, message))
            }
            WireUp::Part(message, part) => self.take_part(peer, message, part),
        }
        Ok(())
    }
}
