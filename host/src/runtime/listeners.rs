//! Listeners and the calls to them. A TCP connection carries only the handshake, which is one more way to learn an
//! address; the two workers then meet on their best lane.

use super::Driver;
use crate::sys::accept;
use crate::sys::poller::Token;
use crate::transport::tcp::handshakes::{Conversation, Handshakes, Outcome, is_turned_down};
use crate::{Error, Result, sys};
use sinew_core::connection::Handshake;
use sinew_core::{Nanos, Peer};
use socket2::Type;
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

/// How soon a listener that had no room for us is called again, and how soon one of ours that is full tries again.
const RETRY: Nanos = Nanos::millis(20);

#[derive(Default)]
pub(crate) struct Listeners {
    all: BTreeMap<u64, Listener>,
    calls: Option<Handshakes<Call>>,
    /// Our calls that are to be made again, and when.
    retries: Vec<(Nanos, Call)>,
    /// How our calls have ended.
    outcomes: BTreeMap<u64, Result<Peer>>,
    /// Listeners and calls are numbered together.
    last_id: u64,
    /// Callers that were dropped for a wrong secret, nonsense or silence.
    pub turned_away: u64,
}

struct Listener {
    handshakes: Handshakes<()>,
    secret: Vec<u8>,
    admitted: VecDeque<ConnectRequest>,
}

/// A caller that has proved the secret, and its offer.
pub(crate) struct ConnectRequest(pub Conversation, Vec<u8>);

#[derive(Clone)]
struct Call {
    id: u64,
    secret: Vec<u8>,
    /// Those that are left to try, the next one last.
    addresses: Vec<SocketAddr>,
    deadline: Nanos,
    /// The number that we have offered the listener.
    peer: Option<Peer>,
}

impl Driver {
    fn next_id(&mut self) -> u64 {
        self.disarm();
        self.listeners.last_id += 1;
        self.listeners.last_id
    }

    pub fn listen(&mut self, address: SocketAddr, secret: &[u8]) -> io::Result<(u64, SocketAddr)> {
        // The last server's connections may linger, and must not keep the port from this one.
        let socket = accept::bind(address, Type::STREAM, true)?;
        socket.listen(i32::MAX)?;
        let (id, bound) = (self.next_id(), accept::local_address(&socket).unwrap_or(address));
        let mut handshakes = Handshakes::new(&self.context, &self.context.poller);
        handshakes.listen(&socket.into())?;
        let listener = Listener { handshakes, secret: secret.into(), admitted: VecDeque::new() };
        self.listeners.all.insert(id, listener);
        Ok((id, bound))
    }

    /// Closes a listener, or gives up a call whose outcome has not been taken.
    pub fn hang_up(&mut self, id: u64) {
        let Some(listener) = self.listeners.all.remove(&id) else { return self.give_up_call(id) };
        listener.handshakes.close("it has stopped listening");
        for request in listener.admitted {
            request.0.refuse("it has stopped listening");
        }
    }

    /// The next caller that has proved the secret.
    pub fn next_caller(&mut self, id: u64) -> Option<ConnectRequest> {
        let admitted = &mut self.listeners.all.get_mut(&id)?.admitted;
        std::iter::from_fn(|| admitted.pop_front()).find(|request| !request.0.has_hung_up())
    }

    pub fn accept(&mut self, ConnectRequest(mut caller, offer): ConnectRequest) -> Result<Peer> {
        let why = "the caller has hung up, or has waited for longer than SINEW_TIMEOUT";
        let gone = || Error::Connect(why.into());
        if caller.has_hung_up() {
            return Err(gone());
        }
        let invited = self.invite(caller.local_ip());
        let peer = invited.inspect_err(|error| caller.refuse(&error.to_string()))?;
        let taken = self.take_offer(peer, &offer);
        let accepted = taken.and_then(|()| caller.offer(&self.context, peer).map_err(|_| gone()));
        if let Err(error) = &accepted {
            caller.refuse(&error.to_string());
            self.withdraw_invitation(peer);
        }
        accepted.map(|()| peer)
    }

    fn withdraw_invitation(&mut self, peer: Peer) {
        self.abort(peer);
        self.release(peer);
    }

    /// Calls the addresses in turn. The outcome is had from [`Driver::take_call`].
    pub fn call(&mut self, mut addresses: Vec<SocketAddr>, secret: &[u8]) -> u64 {
        let (id, deadline) = (self.next_id(), sys::now() + self.context.settings.timeout());
        addresses.reverse();
        let call = Call { id, secret: secret.into(), addresses, deadline, peer: None };
        self.dial(call, Error::Connect("the name has no address".into()));
        id
    }

    /// Calls the next address. `failure` is what the last one led to.
    fn dial(&mut self, mut call: Call, mut failure: Error) {
        let new = || Handshakes::new(&self.context, &self.context.poller);
        let calls = self.listeners.calls.get_or_insert_with(new);
        while let Some(address) = call.addresses.pop() {
            match calls.call(address, &call.secret, call.clone()) {
                Ok(()) => return self.engine.fabric_mut().remind_at(calls.deadline()),
                Err(error) => failure = Error::system(format!("connect to {address}"), error),
            }
        }
        self.listeners.outcomes.insert(call.id, Err(failure));
    }

    pub fn take_call(&mut self, id: u64) -> Option<Result<Peer>> {
        self.listeners.outcomes.remove(&id)
    }

    fn give_up_call(&mut self, id: u64) {
        let calls = self.listeners.calls.as_mut();
        let cancelled = calls.and_then(|calls| calls.cancel(|call| call.id == id).pop());
        self.listeners.retries.retain(|retry| retry.1.id != id);
        if let Some(peer) = cancelled.and_then(|call| call.peer) {
            self.withdraw_invitation(peer);
        } else if let Some(Ok(peer)) = self.take_call(id) {
            self.release(peer);
        }
    }

    fn fail_call(&mut self, mut call: Call, link: &Conversation, why: io::Error) {
        if let Some(peer) = call.peer.take() {
            self.withdraw_invitation(peer);
        }
        let (address, has_requested) = (link.address, link.state != Handshake::Calling);
        // A listener that has challenged us and then hangs up without a word has evicted us.
        if has_requested && is_turned_down(&why) && sys::now() < call.deadline {
            call.addresses.push(address);
            return self.listeners.retries.push((sys::now() + RETRY, call));
        }
        if has_requested {
            call.addresses.clear();
        }
        let failure = match why.kind() {
            ErrorKind::PermissionDenied if has_requested => {
                Error::rejected(address, why.to_string())
            }
            _ => Error::system(format!("connect to {address}"), why),
        };
        self.dial(call, failure);
    }

    fn advance_call(&mut self, outcome: Outcome<Call>) {
        match outcome {
            Outcome::Challenged(call, link) => {
                match (self.invite(link.local_ip()), &mut self.listeners.calls) {
                    (Ok(peer), Some(all)) => {
                        all.request(Call { peer: Some(peer), ..call }, link, peer)
                    }
                    (failure, _) => _ = self.listeners.outcomes.insert(call.id, failure),
                }
            }
            Outcome::Accepted(call @ Call { id, peer: Some(peer), .. }, link, offer) => {
                match self.take_offer(peer, &offer) {
                    Ok(()) => _ = self.listeners.outcomes.insert(id, Ok(peer)),
                    Err(error) => self.fail_call(call, &link, io::Error::other(error)),
                }
            }
            Outcome::Failed(call, link, error) => self.fail_call(call, &link, error),
            Outcome::Accepted(..) | Outcome::Request(..) => {}
        }
    }

    /// Acts on the events that the lanes have kept for it.
    #[cold]
    pub(super) fn advance_handshakes(&mut self, events: &[Token]) {
        let (now, lanes) = (sys::now(), self.engine.fabric_mut());
        for Listener { handshakes, secret, admitted } in self.listeners.all.values_mut() {
            for &event in events {
                handshakes.event(event);
            }
            // Without a secret anyone is admitted, so those count against the limit too.
            let (capacity, secret) = (handshakes.table.capacity(), |_| secret.clone());
            if admitted.len() >= capacity {
                admitted.retain(|request| !request.0.has_hung_up());
            }
            while admitted.len() < capacity
                && let Some(Outcome::Request(caller, _, offer)) = handshakes.next(&secret)
            {
                admitted.push_back(ConnectRequest(caller, offer));
            }
            self.listeners.turned_away += std::mem::take(&mut handshakes.turned_away);
            let is_full = admitted.len() >= capacity;
            lanes.remind_at(if is_full { now + RETRY } else { handshakes.deadline() });
        }
        let Some(calls) = &mut self.listeners.calls else { return };
        for &event in events {
            calls.event(event);
        }
        while let Some(next) = self.listeners.calls.as_mut().and_then(|it| it.next(&|_| vec![])) {
            self.advance_call(next);
        }
        for (_, call) in Vec::from_iter(self.listeners.retries.extract_if(.., |it| it.0 <= now)) {
            self.dial(call, Error::Cancelled);
        }
        let Listeners { calls, retries, .. } = &self.listeners;
        for time in calls.iter().map(Handshakes::deadline).chain(retries.iter().map(|it| it.0)) {
            self.engine.fabric_mut().remind_at(time);
        }
    }
}
