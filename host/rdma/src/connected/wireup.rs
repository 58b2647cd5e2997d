//! The wire-up messages that connect two peers when they first need it.
//!
//! Each side says hello once, with the end that it has made for packets. Credits follow only when that end
//! is ready, so neither side sends too soon, whichever began.

use super::super::explain;
use super::outlet::{Flow, Outlet, random};
use super::transfers::Standing;
use super::{Connected, Connection, connection};
use sinew_base::transport::WorkerContext;
use sinew_core::Peer;
use sinew_core::engine::Fault;
use sinew_core::wire::{Gate, Malformed, WireUp};
use sinew_hw::verbs::{Access, Error};

/// A correct peer never has this many of our wire-up messages waiting behind its window.
const MOST_WIRE_UPS: usize = 64;

impl Connected {
    /// Says hello, unless that has been done.
    #[inline]
    pub fn greet(&mut self, context: &WorkerContext, peer: Peer) {
        if !matches!(self.connections.get(peer.index()), Some(Some(Some(_)))) {
            self.begin(context, peer);
        }
    }

    #[cold]
    fn begin(&mut self, context: &WorkerContext, peer: Peer) {
        self.admit(peer);
        let contact = context.contact(peer);
        let rails = usize::from(contact.header.card.rails).clamp(1, self.outlets.len());
        let mut new = Connection {
            rails,
            is_of_job: context.is_of_job(peer),
            early: Some(Default::default()),
            ..Connection::default()
        };
        let said = random().and_then(|ticket| {
            let (outlet, flow) = (&mut self.outlets[0], Flow { peer, transfers: false });
            let (route, gate) = outlet.prepare(flow, Some(&self.inlet.receives))?;
            // It gives us no right to write, so no empty write can ask for a completion later.
            if let Some(route) = route.as_ref().filter(|_| !new.is_of_job) {
                outlet.signal_every_entry(route);
            }
            (new.ours, new.qp) = (Some(ticket as u32), route.is_some().then_some(gate.qp));
            new.route = route;
            self.wire_ups.push_back((peer, WireUp::Hello(gate, ticket as u32)));
            Ok(())
        });
        self.connections[peer.index()] = Some(Some(Box::new(new)));
        self.starting.push(peer);
        said.unwrap_or_else(|error| self.cannot_connect(peer, error));
    }

    fn cannot_connect(&mut self, peer: Peer, error: Error) {
        let detail = format!(
            "on {}, {}. The dc and ud lanes need less for each peer",
            self.outlets[0].rail.name,
            explain(error)
        );
        self.fail(peer, Fault::Unreachable, detail);
    }

    /// Whether a rail of ours can talk to that gate.
    fn faces(&self, rail: usize, gate: &Gate) -> bool {
        self.outlets
            .get(rail)
            .is_some_and(|outlet| self.lane.joins(&outlet.rail.address, &gate.port).is_ok())
    }

    pub fn hear(
        &mut self,
        context: &WorkerContext,
        peer: Peer,
        wire_up: WireUp,
    ) -> Result<(), Malformed> {
        self.greet(context, peer);
        let usable = match wire_up {
            WireUp::Open(rail, gate) | WireUp::Opened(rail, Some(gate)) => {
                self.faces(rail.into(), &gate)
            }
            _ => false,
        };
        let Some(state) = connection(&mut self.connections, peer).filter(|state| !state.has_failed)
        else {
            return Ok(());
        };
        if !state.is_of_job
            && self.wire_ups.iter().filter(|wire_up| wire_up.0 == peer).count() > MOST_WIRE_UPS
        {
            return Err(Malformed);
        }
        match (wire_up, state.theirs) {
            (WireUp::Hello(gate, ticket), None) => {
                let remote = context.state(peer).and_then(|state| state.remote).ok_or(Malformed)?;
                (state.theirs, state.alias) = (Some(ticket), remote.0.0);
                let no_room = |_| Error { step: "keep another peer's credits", code: libc::ENOMEM };
                // A rank probes with an empty write.
                let rights = if state.is_of_job { Access::WRITE } else { Access::empty() };
                let connected = self.outlets[0]
                    .connect(&mut state.route, &gate, rights)
                    .and_then(|()| self.credits.open(peer).map_err(no_room));
                connected.unwrap_or_else(|error| self.cannot_connect(peer, error));
            }
            (WireUp::CreditUpdate(update), Some(_)) => {
                self.credits.hear(peer, update, |to, update| {
                    self.wire_ups.push_back((to, WireUp::CreditUpdate(update)))
                })?
            }
            (WireUp::Open(rail, theirs), Some(_)) => {
                let outlet = self.outlets.get(usize::from(rail)).filter(|_| usable);
                let answer = |outlet: &Outlet| {
                    outlet.answer(&theirs, outlet.rail.domain(context, peer).ok()?.as_ref()).ok()
                };
                let (end, gate) = outlet.and_then(answer).unzip();
                state.ends[usize::from(rail)] = end.flatten();
                self.wire_ups.push_back((peer, WireUp::Opened(rail, gate)));
            }
            (WireUp::Opened(rail, gate), Some(_))
                if state.lines[usize::from(rail)].standing == Standing::Opening =>
            {
                let (rail, line) = (usize::from(rail), &mut state.lines[usize::from(rail)]);
                match gate.filter(|_| usable).is_some_and(|gate| {
                    self.outlets[rail].connect(&mut line.route, &gate, Access::empty()).is_ok()
                }) {
                    true => line.standing = Standing::Open,
                    false => self.close_line(peer, rail, Standing::Useless),
                }
                self.pump_all();
            }
            _ => return Err(Malformed),
        }
        Ok(())
    }

    /// Asks for a line, if there is none.
    pub(super) fn open_line(&mut self, peer: Peer, rail: usize) {
        let Some(line) = connection(&mut self.connections, peer)
            .map(|state| &mut state.lines[rail])
            .filter(|line| line.standing == Standing::Closed)
        else {
            return;
        };
        match self.outlets[rail].prepare(Flow { peer, transfers: true }, None) {
            Ok((route, gate)) => {
                (line.route, line.standing) = (route, Standing::Opening);
                self.wire_ups.push_back((peer, WireUp::Open(rail as u8, gate)));
            }
            Err(_) => self.close_line(peer, rail, Standing::Useless),
        }
    }
}
