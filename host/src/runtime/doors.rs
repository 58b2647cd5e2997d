//! Listeners and the calls to them. A TCP connection carries only the exchange of offers; the two
//! workers then meet on their best lane.

use super::Driver;
use crate::sys::accept::{self, Acceptor, Step};
use crate::sys::poller::{Source, Token};
use crate::{Error, Result, sys};
use sinew_core::accept::GRACE;
use sinew_core::wire::{Letter, MAX_LETTER, Nonce, Offer, Purpose, Seal};
use sinew_core::{Nanos, Peer, config};
use socket2::{Domain, Socket, Type};
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

/// How soon a listener that was not ready for us is called again.
const REDIAL: Nanos = Nanos::millis(20);
/// How long a patient caller waits for a connection while it has other addresses to try.
const DIAL: Nanos = Nanos::millis(3500);

#[derive(Default)]
pub(crate) struct Doors {
    doors: BTreeMap<u32, Door>,
    /// By age.
    talks: BTreeMap<u32, Talk>,
    /// Our calls that are to be made again, and when.
    redials: BTreeMap<u32, (Nanos, Call)>,
    /// How our own calls ended.
    outcomes: BTreeMap<u32, Result<Peer>>,
    last_id: u32,
    /// Callers that were dropped for a wrong secret, nonsense or silence.
    pub turned_away: u64,
    /// Whether a call that has its connection may last for ever, as the other side may be computing. So
    /// may a caller once it has shown the secret.
    pub is_patient: bool,
    /// Whether a listener on another host that refuses our connection may be about to listen there.
    pub may_be_early: bool,
    /// Whether a caller or an outcome may have come since this was cleared.
    pub has_news: bool,
}

struct Door {
    sockets: Vec<Arc<Socket>>,
    /// Has the talks whose callers have been challenged.
    acceptor: Acceptor<u32>,
    secret: Vec<u8>,
    /// Callers that have shown the secret, and that nobody has been told of.
    admitted: VecDeque<u32>,
    /// Whether callers are left in the kernel's queue until some of those are taken.
    is_full: bool,
}

#[derive(Clone)]
struct Call {
    secret: Vec<u8>,
    addresses: Vec<SocketAddr>,
    /// How many of them have been tried.
    tried: usize,
    /// Whether one of those may answer later.
    is_early: bool,
    deadline: Nanos,
}

struct Talk {
    socket: Socket,
    address: SocketAddr,
    heard: Vec<u8>,
    deadline: Nanos,
    role: Role,
}

enum Role {
    Challenged { door: u32, nonce: Nonce },
    Admitted { seal: Seal, offer: Vec<u8> },
    Calling(Call),
    Knocked { seal: Seal, guest: Peer, call: Call },
}

impl Doors {
    #[inline]
    pub fn is_talking(&self) -> bool {
        !self.talks.is_empty()
    }

    fn ids_where(&self, test: impl Fn(&Door) -> bool) -> Vec<u32> {
        self.doors.iter().filter(|door| test(door.1)).map(|door| *door.0).collect()
    }

    /// The id of the worker behind a caller that has been admitted.
    pub fn caller_id(&self, talk: u32) -> Option<u64> {
        let Role::Admitted { offer, .. } = &self.talks.get(&talk)?.role else { return None };
        Offer::parse(offer).ok().map(|offer| offer.address.header.id.get())
    }
}

impl Talk {
    fn local_ip(&self) -> Option<IpAddr> {
        accept::local_address(&self.socket).map(|address| address.ip().to_canonical())
    }

    /// A fresh socket's buffer holds any letter.
    fn say(&self, letter: Letter<'_>) -> io::Result<()> {
        let mut bytes = Vec::new();
        letter.write(&mut bytes);
        let sent = self.socket.send_with_flags(&bytes, libc::MSG_NOSIGNAL)?;
        if sent == bytes.len() { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    /// The bytes of a whole letter, once they have come.
    fn listen(&mut self) -> io::Result<Option<Vec<u8>>> {
        let nonsense =
            |_| io::Error::new(ErrorKind::InvalidData, "it does not speak this version of Sinew");
        while Letter::parse(&self.heard).map_err(nonsense)?.is_none() {
            let mut room = [0; MAX_LETTER];
            match (&self.socket).read(&mut room) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
                Ok(length) => self.heard.extend(&room[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        Ok(Some(std::mem::take(&mut self.heard)))
    }
}

impl Driver {
    fn next_id(&mut self) -> u32 {
        self.touch();
        self.doors.last_id = self.doors.last_id.wrapping_add(1);
        self.doors.last_id
    }

    pub fn open_door(
        &mut self,
        address: SocketAddr,
        secret: &[u8],
    ) -> io::Result<(u32, SocketAddr)> {
        // The last server's connections may linger, and must not keep the port from this one.
        let socket = accept::bind(address, Type::STREAM, true)?;
        socket.listen(i32::MAX)?;
        let bound = accept::local_address(&socket).unwrap_or(address);
        self.adopt_listeners(vec![socket.into()], secret).map(|id| (id, bound))
    }

    /// Makes one listener of bound sockets. Each may start to listen at any time.
    pub fn adopt_listeners(&mut self, sockets: Vec<Arc<Socket>>, secret: &[u8]) -> io::Result<u32> {
        let id = self.next_id();
        for socket in &sockets {
            self.context().poller.watch_changes(socket, Token(Source::Door, id))?;
        }
        let (acceptor, admitted) = (Acceptor::new(GRACE), VecDeque::new());
        let door = Door { sockets, acceptor, secret: secret.into(), admitted, is_full: false };
        self.doors.doors.insert(id, door);
        Ok(id)
    }

    pub fn close_door(&mut self, id: u32) {
        let Some(door) = self.doors.doors.remove(&id) else { return };
        door.sockets.iter().for_each(|socket| self.context().poller.forget(socket));
        let at_door = |(&talk, state): (&u32, &Talk)| {
            matches!(state.role, Role::Challenged { door, .. } if door == id).then_some(talk)
        };
        let waiting =
            Vec::from_iter(self.doors.talks.iter().filter_map(at_door).chain(door.admitted));
        waiting.into_iter().for_each(|talk| self.refuse(talk, "it has stopped listening"));
    }

    fn begin_talk(
        &mut self,
        id: u32,
        socket: Socket,
        address: SocketAddr,
        role: Role,
    ) -> io::Result<()> {
        let timeout = self.context().settings.timeout();
        let deadline = match &role {
            Role::Calling(call) if call.tried < call.addresses.len() && self.doors.is_patient => {
                sys::now() + timeout.min(DIAL)
            }
            _ => sys::now() + timeout,
        };
        self.context().poller.watch_changes(&socket, Token(Source::Talk, id))?;
        self.doors.talks.insert(id, Talk { socket, address, heard: Vec::new(), deadline, role });
        self.engine.fabric_mut().remind_at(deadline);
        Ok(())
    }

    fn end_talk(&mut self, id: u32) -> Option<Talk> {
        let talk = self.doors.talks.remove(&id)?;
        self.context().poller.forget(&talk.socket);
        if let Role::Challenged { door, .. } = talk.role
            && let Some(door) = self.doors.doors.get_mut(&door)
        {
            door.acceptor.release(id);
        }
        Some(talk)
    }

    pub fn refuse(&mut self, id: u32, reason: &str) {
        self.end_talk(id).inspect(|talk| _ = talk.say(Letter::Refusal(reason)));
    }

    fn take_callers(&mut self, id: u32) {
        while let Some(door) = self.doors.doors.get_mut(&id) {
            // Without a secret anyone is admitted, so those count against the limit too.
            let capacity = door.acceptor.capacity();
            if door.admitted.len() >= capacity {
                door.admitted.retain(|talk| self.doors.talks.contains_key(talk));
            }
            door.is_full = door.admitted.len() >= capacity;
            if door.is_full {
                return;
            }
            let (step, deadline) = (door.acceptor.next(&door.sockets), door.acceptor.deadline());
            match step {
                Some(Step::Accepted(socket)) => _ = self.challenge(id, socket),
                Some(Step::Evict(talk)) => self.evict(talk, "too many have yet to show the secret"),
                Some(Step::Failed(error)) => {
                    self.context().log.info(Error::system("accept a caller", error));
                    return self.engine.fabric_mut().remind_at(deadline);
                }
                None => return self.engine.fabric_mut().remind_at(deadline),
            }
        }
    }

    fn challenge(&mut self, door: u32, socket: Socket) -> io::Result<()> {
        let address = socket.peer_addr()?.as_socket().ok_or(ErrorKind::InvalidData)?;
        let (id, nonce) = (self.next_id(), sys::nonce()?);
        self.begin_talk(id, socket, address, Role::Challenged { door, nonce })?;
        self.doors.doors.entry(door).and_modify(|door| door.acceptor.hold(id));
        self.doors.talks[&id].say(Letter::Challenge(nonce))
    }

    /// Hangs up on a caller that has still not shown the secret. It gets no refusal, so an honest one calls again.
    fn evict(&mut self, id: u32, why: &str) {
        self.converse(id).unwrap_or_else(|why| self.fail_talk(id, why));
        let role = self.doors.talks.get(&id).map(|talk| &talk.role);
        if matches!(role, Some(Role::Challenged { .. }))
            && let Some(talk) = self.end_talk(id)
        {
            self.count_turned_away(talk.address, why);
        }
    }

    fn count_turned_away(&mut self, address: SocketAddr, why: impl std::fmt::Display) {
        self.doors.turned_away += 1;
        self.context().log.info(format_args!("turned away a caller from {address}: {why}"));
    }

    /// The next caller that has shown the secret, and where it calls from.
    pub fn next_caller(&mut self, door: u32) -> Option<(u32, SocketAddr)> {
        let Doors { doors, talks, .. } = &mut self.doors;
        let state = doors.get_mut(&door)?;
        let caller = std::iter::from_fn(|| state.admitted.pop_front())
            .find_map(|id| Some((id, talks.get(&id)?.address)));
        if state.is_full {
            self.take_callers(door);
        }
        caller
    }

    pub fn welcome(&mut self, id: u32) -> Result<Peer> {
        let gone = || {
            Error::Connect(
                "the caller has hung up, or has waited for longer than SINEW_TIMEOUT".into(),
            )
        };
        let talk = self.end_talk(id).ok_or_else(gone)?;
        let Role::Admitted { seal, offer: theirs } = &talk.role else { return Err(gone()) };
        let tell = |error: &Error| _ = talk.say(Letter::Refusal(&error.to_string()));
        let (guest, ours) = self.reserve_guest(talk.local_ip()).inspect_err(tell)?;
        let welcome = || {
            talk.say(Letter::Welcome(seal.code(Purpose::Welcome, &ours), &ours)).map_err(|_| gone())
        };
        self.introduce_guest(guest, theirs)
            .inspect_err(tell)
            .and_then(|()| welcome())
            .map(|()| guest)
            .inspect_err(|_| {
                self.cut(guest, false);
                self.release(guest);
            })
    }

    /// Calls the addresses in turn. The outcome is had from [`Driver::take_call`].
    pub fn call(&mut self, addresses: Vec<SocketAddr>, secret: &[u8]) -> u32 {
        let (id, deadline) = (self.next_id(), sys::now() + self.context().settings.timeout());
        let call = Call { secret: secret.into(), addresses, tried: 0, is_early: false, deadline };
        self.dial(id, call, None);
        id
    }

    /// Calls the next address. `failure` is what the last one led to.
    fn dial(&mut self, id: u32, mut call: Call, mut failure: Option<(SocketAddr, io::Error)>) {
        loop {
            call.is_early |= failure.as_ref().is_some_and(|(address, error)| {
                self.doors.may_be_early
                    && error.kind() == ErrorKind::ConnectionRefused
                    && !address.ip().is_loopback()
            });
            let Some(&address) = call.addresses.get(call.tried) else { break };
            call.tried += 1;
            let dialled =
                Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
                    .and_then(|socket| match socket.connect(&address.into()) {
                        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
                        _ => self.begin_talk(id, socket, address, Role::Calling(call.clone())),
                    });
            let Err(error) = dialled else { return };
            failure = Some((address, error));
        }
        if call.is_early && sys::now() < call.deadline {
            return self.redial(id, Call { tried: 0, is_early: false, ..call });
        }
        let error = match failure {
            Some((address, error)) => Error::system(format!("connect to {address}"), error),
            None => Error::Connect("the name has no address".into()),
        };
        self.doors.outcomes.insert(id, Err(error));
    }

    fn redial(&mut self, id: u32, call: Call) {
        let due = sys::now() + REDIAL;
        self.doors.redials.insert(id, (due, call));
        self.engine.fabric_mut().remind_at(due);
    }

    pub fn take_call(&mut self, id: u32) -> Option<Result<Peer>> {
        self.doors.outcomes.remove(&id)
    }

    pub fn give_up_call(&mut self, id: u32) {
        self.fail_talk(id, io::Error::other("given up"));
        self.end_talk(id);
        self.doors.redials.remove(&id);
        self.take_call(id).and_then(Result::ok).inspect(|&guest| self.release(guest));
    }

    fn fail_talk(&mut self, id: u32, why: io::Error) {
        let Some(talk) = self.end_talk(id) else { return };
        let address = talk.address;
        match talk.role {
            Role::Challenged { .. } | Role::Admitted { .. } => {
                self.count_turned_away(address, &why);
                let _ = talk.say(Letter::Refusal(&why.to_string()));
            }
            Role::Calling(call) => self.dial(id, call, Some((address, why))),
            Role::Knocked { guest, call, .. } => {
                self.cut(guest, false);
                self.release(guest);
                // A listener that has challenged us and then hangs up without a word has evicted us.
                let is_evicted = matches!(
                    why.kind(),
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
                );
                if is_evicted && (self.doors.is_patient || sys::now() < call.deadline) {
                    return self.redial(id, Call { tried: call.tried - 1, ..call });
                }
                let rejected = why.kind() == ErrorKind::PermissionDenied;
                let error = if rejected {
                    Error::rejected(address, why.to_string())
                } else {
                    Error::system(format!("connect to {address}"), why)
                };
                self.doors.outcomes.insert(id, Err(error));
            }
        }
    }

    fn converse(&mut self, id: u32) -> io::Result<()> {
        while let Some(talk) = self.doors.talks.get_mut(&id) {
            let Some(bytes) = talk.listen()? else { break };
            let role = match (Letter::parse(&bytes).ok().flatten(), &talk.role) {
                (Some(Letter::Knock(theirs, code, offer)), &Role::Challenged { door, nonce }) => {
                    let door = self.doors.doors.get_mut(&door).ok_or(ErrorKind::NotConnected)?;
                    let seal = Seal::new(&door.secret, nonce, theirs);
                    if !seal.verifies(Purpose::Knock, offer, &code) {
                        return Err(io::Error::other(
                            "the secret is not the listener's; both sides must give the same, or none",
                        ));
                    }
                    door.acceptor.release(id);
                    door.admitted.push_back(id);
                    Role::Admitted { seal, offer: offer.into() }
                }
                (Some(Letter::Challenge(theirs)), Role::Calling(call)) => {
                    let (ours, call, local) = (sys::nonce()?, call.clone(), talk.local_ip());
                    let seal = Seal::new(&call.secret, theirs, ours);
                    let (guest, offer) = self.reserve_guest(local).map_err(io::Error::other)?;
                    // If this fails, so does the next read.
                    let _ = self.doors.talks[&id].say(Letter::Knock(
                        ours,
                        seal.code(Purpose::Knock, &offer),
                        &offer,
                    ));
                    Role::Knocked { seal, guest, call }
                }
                (Some(Letter::Welcome(code, offer)), &Role::Knocked { ref seal, guest, .. }) => {
                    if !seal.verifies(Purpose::Welcome, offer, &code) {
                        return Err(io::Error::other("the listener does not know the secret"));
                    }
                    self.introduce_guest(guest, offer).map_err(io::Error::other)?;
                    self.end_talk(id);
                    self.doors.outcomes.insert(id, Ok(guest));
                    break;
                }
                (Some(Letter::Refusal(reason)), Role::Calling(_) | Role::Knocked { .. }) => {
                    return Err(io::Error::new(
                        ErrorKind::PermissionDenied,
                        reason.replace(char::is_control, " "),
                    ));
                }
                _ => return Err(io::Error::other("it spoke out of turn")),
            };
            self.doors.talks.entry(id).and_modify(|talk| talk.role = role);
        }
        Ok(())
    }

    /// Acts on the events and the reminder that the lanes have kept for it.
    #[cold]
    pub(super) fn tend_doors(&mut self) {
        self.doors.has_news = true;
        for Token(source, id) in std::mem::take(&mut self.engine.fabric_mut().knocks) {
            match source {
                Source::Door => self.take_callers(id),
                Source::Talk => self.converse(id).unwrap_or_else(|why| self.fail_talk(id, why)),
                _ => self.check_deadlines(),
            }
        }
        let can_resume = |door: &Door| door.is_full || door.acceptor.can_resume();
        for id in self.doors.ids_where(can_resume) {
            self.take_callers(id);
        }
    }

    fn check_deadlines(&mut self) {
        let (now, timeout) =
            (sys::now(), self.context().settings.entry(&config::TIMEOUT).to_string());
        let why = format!("there was no answer within {timeout}");
        let overdue = self.doors.talks.iter().filter(|talk| talk.1.deadline <= now);
        for id in Vec::from_iter(overdue.map(|talk| *talk.0)) {
            let Some(talk) = self.doors.talks.get_mut(&id) else { continue };
            match talk.role {
                // It may be a rank that has been computing.
                Role::Challenged { .. } if self.doors.is_patient => self.evict(id, &why),
                _ if self.doors.is_patient && talk.socket.peer_addr().is_ok() => {
                    talk.deadline = Nanos::NEVER
                }
                _ => self.fail_talk(id, io::Error::new(ErrorKind::TimedOut, why.clone())),
            }
        }
        for (id, (due, call)) in std::mem::take(&mut self.doors.redials) {
            if due <= now {
                self.dial(id, call, None);
            } else {
                self.doors.redials.insert(id, (due, call));
            }
        }
        for id in self.doors.ids_where(|door| door.acceptor.deadline() != Nanos::NEVER) {
            self.take_callers(id);
        }
        let talks = self.doors.talks.values().map(|talk| talk.deadline);
        let next = talks.chain(self.doors.redials.values().map(|redial| redial.0)).min();
        self.engine.fabric_mut().remind_at(next.unwrap_or(Nanos::NEVER));
    }
}
