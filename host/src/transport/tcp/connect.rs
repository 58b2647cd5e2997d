//! Finding the one connection that a pair of workers will use. Either may call, on several addresses at once.

use super::connection::{Connection, Stage};
use super::handshakes::{Conversation, Outcome, is_turned_down};
use super::{Tcp, kernel};
use crate::sys;
use crate::sys::poller::{Source, Token};
use sinew_base::transport::{Loss, devices};
use sinew_core::config::Lanes;
use sinew_core::connection::{Attempts, Handshake, Silence, accepts_call};
use sinew_core::engine::Fault;
use sinew_core::route::Lane;
use sinew_core::{Nanos, Peer};
use std::io::{self, ErrorKind};

/// One of our calls: its peer, and the place of its address among the candidates.
pub(super) type Call = (Peer, usize);

impl Tcp {
    fn calls_to(&self, peer: Peer) -> impl Iterator<Item = (usize, Handshake)> {
        let calls = self.handshakes.calls().filter(move |(call, _)| call.0 == peer);
        calls.map(|(call, conversation)| (call.1, conversation.state))
    }

    fn attempts(&mut self, peer: Peer) -> Option<&mut Attempts> {
        let stage = &mut self.connections.get_mut(&peer)?.stage;
        if let Stage::Dialling(attempts) = stage { Some(attempts) } else { None }
    }

    /// Calls each of the peer's addresses whose turn has come, or gives the peer up.
    pub(super) fn dial(&mut self, peer: Peer) {
        let Some(&mut attempts) = self.attempts(peer) else { return };
        let (now, timeout) = (sys::now(), self.context.settings.timeout());
        let candidates = devices::candidates(&self.context, peer);
        let (ours, theirs) = (self.context.own().header, self.context.contact(peer).header);
        let is_answering = self.calls_to(peer).any(|call| call.1 != Handshake::Calling);
        // A rank of a job on one node listens for other hosts only once it has a reason to.
        let may_be_early = theirs.is_local != 0 && theirs.network != ours.network;
        if attempts.is_gone(candidates.len(), now, timeout) && !is_answering && !may_be_early {
            return self.lose(Loss::on_network(&self.context, peer, Fault::Gone));
        } else if now - attempts.since >= timeout {
            let tried = devices::tried(&self.context, peer, theirs.port(Lane::Tcp));
            return self.lose(Loss::unanswered(&self.context, peer, &tried));
        }
        self.due = self.due.min(attempts.next_turn(now));
        for (place, candidate) in candidates.iter().enumerate() {
            let is_under_way = self.calls_to(peer).any(|call| call.0 == place);
            if is_under_way || !attempts.is_due(place, candidate, now) {
                continue;
            }
            let (address, call) = ((candidate.ip, theirs.port(Lane::Tcp)).into(), (peer, place));
            let Err(error) = self.handshakes.call(address, &theirs.key.to_bytes(), call) else {
                continue;
            };
            if error.raw_os_error() != Some(libc::EMFILE) {
                self.note_failure(call, &error);
            } else if !self.handshakes.evict_one() {
                return self.lose(Loss::system(peer, "open a connection", error));
            }
        }
    }

    fn note_failure(&mut self, (peer, place): Call, error: &io::Error) {
        if let Some(attempts) = self.attempts(peer).filter(|_| !is_turned_down(error)) {
            attempts.fail(place, error.kind() == ErrorKind::ConnectionRefused);
        }
    }

    /// Accepts callers, and goes on with the handshakes. Returns whether there was any event.
    pub(super) fn do_chores(&mut self) -> bool {
        let any = self.chores.wait(Nanos(0), |token| self.handshakes.event(token));
        let context = self.context.clone();
        let secret = |number| context.connections(number).key_for(number).to_vec();
        while let Some(outcome) = self.handshakes.next(&secret) {
            match outcome {
                Outcome::Challenged(call, callee) => self.handshakes.request(call, callee, call.0),
                Outcome::Request(caller, number, offer) => self.answer(caller, number, &offer),
                Outcome::Accepted(call @ (peer, _), callee, offer) => {
                    match context.admit(Lanes::TCP, peer, &offer) {
                        Ok(_) => self.establish(peer, callee),
                        Err(denied) => self.note_failure(call, &io::Error::other(denied)),
                    }
                }
                Outcome::Failed(call, _, error) => self.note_failure(call, &error),
            }
        }
        self.due = self.due.min(self.handshakes.deadline());
        any
    }

    /// A caller that is turned down sees a hang-up, and calls again unless it has another connection by then.
    fn answer(&mut self, mut caller: Conversation, number: Peer, offer: &[u8]) {
        let peer = match self.context.admit(Lanes::TCP, number, offer) {
            Ok(peer) => peer,
            Err(denied) => return caller.refuse(&denied.to_string()),
        };
        let has_stream = self.connections.contains_key(&peer) && self.attempts(peer).is_none();
        let leads = self.context.entry(peer).is_some_and(|entry| entry.leads());
        if accepts_call(has_stream, leads, self.calls_to(peer).map(|call| call.1)) {
            // If this fails, so does the first read.
            let _ = caller.offer(&self.context, peer);
            self.establish(peer, caller);
        }
    }

    fn establish(&mut self, peer: Peer, Conversation { socket, address, .. }: Conversation) {
        self.handshakes.cancel(|call| call.0 == peer);
        let connection = self.connections.entry(peer).or_insert_with(Connection::dialling);
        let (context, ip) = (&self.context, address.ip().to_canonical());
        let (timeout, token) = (context.settings.timeout(), Token(Source::of(Lane::Tcp), peer.0));
        let configured = kernel::configure(&socket, timeout, ip.is_loopback());
        match configured.and_then(|()| context.poller.watch_input(&socket, token)) {
            Ok(stream) => connection.stage = Stage::Open(stream, Silence::default()),
            Err(error) => return self.lose(Loss::system(peer, "set up the connection", error)),
        }
        context.log.debug(format_args!("tcp: {} is at {ip}", context.name(peer)));
        self.due = self.due.min(sys::now() + Nanos::millis(20));
    }
}
