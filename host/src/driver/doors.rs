//! Listeners and the calls to them. A TCP connection carries only the exchange of offers; the two
//! workers then meet on their best lane.

use super::Driver;
use crate::sys::poller::{Source, Token};
use crate::{Error, Result, sys};
use sinew_core::wire::{Letter, MAX_LETTER, Nonce, Offer, Purpose, Seal};
use sinew_core::{Nanos, Peer, config};
use socket2::{Domain, Socket, Type};
use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;

/// How many callers may have yet to show the secret. The oldest makes way for the next.
const STRANGERS: usize = 1024;
/// How soon a listener that had no descriptor for a caller tries again.
const RETRY: Nanos = Nanos::millis(100);
/// How long a patient caller waits for a connection while it has other addresses to try.
const DIAL: Nanos = Nanos::millis(3500);

#[derive(Default)]
pub(crate) struct Doors {
    doors: BTreeMap<u32, Door>,
    /// By age.
    talks: BTreeMap<u32, Talk>,
    /// How our own calls ended.
    outcomes: BTreeMap<u32, Result<Peer>>,
    last_id: u32,
    /// Callers that were dropped for a wrong secret, nonsense or silence.
    pub turned_away: u64,
    /// Whether a talk that has its connection may last for ever, as the other side may be computing.
    pub is_patient: bool,
    /// Whether a caller or an outcome may have come since this was cleared.
    pub has_news: bool,
}

struct Door {
    socket: Socket,
    secret: Vec<u8>,
    /// Callers that have shown the secret, and that nobody has been told of.
    admitted: VecDeque<u32>,
    starved: bool,
}

struct Talk {
    socket: Socket,
    address: SocketAddr,
    heard: Vec<u8>,
    deadline: Nanos,
    role: Role,
}

enum Role {
    Challenged {
        door: u32,
        nonce: Nonce,
    },
    Admitted {
        seal: Seal,
        offer: Vec<u8>,
    },
    /// With the addresses that are left to try.
    Calling {
        secret: Vec<u8>,
        others: Vec<SocketAddr>,
    },
    Knocked {
        seal: Seal,
        guest: Peer,
    },
}

impl Doors {
    #[inline]
    pub fn is_talking(&self) -> bool {
        !self.talks.is_empty()
    }

    /// The id of the worker behind a caller that has been admitted.
    pub fn caller_id(&self, talk: u32) -> Option<u64> {
        let Role::Admitted { offer, .. } = &self.talks.get(&talk)?.role else { return None };
        Offer::parse(offer).ok().map(|offer| offer.address.header.id.get())
    }
}

fn nonce() -> io::Result<Nonce> {
    Ok(zerocopy::transmute!([sys::random()?, sys::random()?]))
}

impl Talk {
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
        let (id, socket) = (
            self.next_id(),
            Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?,
        );
        // The last server's connections may linger, and must not keep the port from this one.
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        let bound = socket.local_addr()?.as_socket().unwrap_or(address);
        self.site().poller.watch_changes(&socket, Token(Source::Door, id))?;
        self.doors.doors.insert(
            id,
            Door { socket, secret: secret.into(), admitted: VecDeque::new(), starved: false },
        );
        Ok((id, bound))
    }

    pub fn close_door(&mut self, id: u32) {
        let Some(door) = self.doors.doors.remove(&id) else { return };
        self.site().poller.forget(&door.socket);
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
        let is_hasty = self.doors.is_patient
            && matches!(&role, Role::Calling { others, .. } if !others.is_empty());
        let deadline = sys::now()
            + self.site().settings.timeout().min(if is_hasty { DIAL } else { Nanos::NEVER });
        self.site().poller.watch_changes(&socket, Token(Source::Talk, id))?;
        self.doors.talks.insert(id, Talk { socket, address, heard: Vec::new(), deadline, role });
        self.engine.fabric_mut().remind_at(deadline);
        Ok(())
    }

    fn end_talk(&mut self, id: u32) -> Option<Talk> {
        self.doors.talks.remove(&id).inspect(|talk| self.site().poller.forget(&talk.socket))
    }

    pub fn refuse(&mut self, id: u32, reason: &str) {
        self.end_talk(id).inspect(|talk| _ = talk.say(Letter::Refusal(reason)));
    }

    /// Turns away the oldest, if there are more than `beyond`. Returns whether it did.
    fn evict_stranger(&mut self, beyond: usize) -> bool {
        let strangers =
            self.doors.talks.iter().filter(|talk| matches!(talk.1.role, Role::Challenged { .. }));
        let oldest =
            strangers.clone().next().filter(|_| strangers.count() > beyond).map(|talk| *talk.0);
        oldest
            .inspect(|&id| {
                self.fail_talk(id, io::Error::other("too many callers have yet to show the secret"))
            })
            .is_some()
    }

    fn take_callers(&mut self, id: u32) {
        while let Some(door) = self.doors.doors.get_mut(&id) {
            door.starved = false;
            match door.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                Ok((socket, address)) => {
                    let (talk, Some(address), Ok(nonce)) =
                        (self.next_id(), address.as_socket(), nonce())
                    else {
                        continue;
                    };
                    if self
                        .begin_talk(talk, socket, address, Role::Challenged { door: id, nonce })
                        .is_ok()
                    {
                        let _ = self.doors.talks[&talk].say(Letter::Challenge(nonce));
                    }
                    if self.doors.talks.len() > STRANGERS {
                        self.evict_stranger(STRANGERS);
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::Interrupted | ErrorKind::ConnectionAborted
                    ) => {}
                Err(error) => {
                    door.starved = true;
                    self.site().log.info(Error::system("accept a caller", error));
                    self.evict_stranger(0);
                    return self.engine.fabric_mut().remind_at(sys::now() + RETRY);
                }
            }
        }
    }

    /// The next caller that has shown the secret, and where it calls from.
    pub fn next_caller(&mut self, door: u32) -> Option<(u32, SocketAddr)> {
        let Doors { doors, talks, .. } = &mut self.doors;
        std::iter::from_fn(|| doors.get_mut(&door)?.admitted.pop_front())
            .find_map(|id| Some((id, talks.get(&id)?.address)))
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
        let (guest, ours) = self.reserve_guest().inspect_err(tell)?;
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
    pub fn call(&mut self, mut addresses: Vec<SocketAddr>, secret: &[u8]) -> u32 {
        let id = self.next_id();
        addresses.reverse();
        self.dial(id, addresses, secret.into(), Error::Connect("the name has no address".into()));
        id
    }

    fn dial(
        &mut self,
        id: u32,
        mut others: Vec<SocketAddr>,
        secret: Vec<u8>,
        mut last_error: Error,
    ) {
        while let Some(address) = others.pop() {
            let dialled =
                Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
                    .and_then(|socket| match socket.connect(&address.into()) {
                        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
                        _ => self.begin_talk(
                            id,
                            socket,
                            address,
                            Role::Calling { secret: secret.clone(), others: others.clone() },
                        ),
                    });
            let Err(error) = dialled else { return };
            last_error = Error::system(format!("connect to {address}"), error);
        }
        self.doors.outcomes.insert(id, Err(last_error));
    }

    pub fn take_call(&mut self, id: u32) -> Option<Result<Peer>> {
        self.doors.outcomes.remove(&id)
    }

    pub fn give_up_call(&mut self, id: u32) {
        self.fail_talk(id, io::Error::other("given up"));
        self.end_talk(id);
        self.take_call(id).and_then(Result::ok).inspect(|&guest| self.release(guest));
    }

    fn fail_talk(&mut self, id: u32, why: io::Error) {
        let Some(talk) = self.end_talk(id) else { return };
        let address = talk.address;
        match &talk.role {
            Role::Challenged { .. } | Role::Admitted { .. } => {
                self.doors.turned_away += 1;
                self.site().log.info(format_args!("turned away a caller from {address}: {why}"));
                let _ = talk.say(Letter::Refusal(&why.to_string()));
            }
            Role::Calling { secret, others } => self.dial(
                id,
                others.clone(),
                secret.clone(),
                Error::system(format!("connect to {address}"), why),
            ),
            Role::Knocked { guest, .. } => {
                self.cut(*guest, false);
                self.release(*guest);
                let rejected = why.kind() == ErrorKind::PermissionDenied;
                let error = if rejected {
                    Error::Rejected { address, reason: why.to_string() }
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
                    door.admitted.push_back(id);
                    Role::Admitted { seal, offer: offer.into() }
                }
                (Some(Letter::Challenge(theirs)), Role::Calling { secret, .. }) => {
                    let ours = nonce()?;
                    let seal = Seal::new(secret, theirs, ours);
                    let (guest, offer) = self.reserve_guest().map_err(io::Error::other)?;
                    // If this fails, so does the next read.
                    let _ = self.doors.talks[&id].say(Letter::Knock(
                        ours,
                        seal.code(Purpose::Knock, &offer),
                        &offer,
                    ));
                    Role::Knocked { seal, guest }
                }
                (Some(Letter::Welcome(code, offer)), &Role::Knocked { ref seal, guest }) => {
                    if !seal.verifies(Purpose::Welcome, offer, &code) {
                        return Err(io::Error::other("the listener does not know the secret"));
                    }
                    self.introduce_guest(guest, offer).map_err(io::Error::other)?;
                    self.end_talk(id);
                    self.doors.outcomes.insert(id, Ok(guest));
                    break;
                }
                (Some(Letter::Refusal(reason)), Role::Calling { .. } | Role::Knocked { .. }) => {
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
    }

    fn check_deadlines(&mut self) {
        let (now, timeout) = (sys::now(), self.site().settings.entry(&config::TIMEOUT).to_string());
        for talk in self
            .doors
            .talks
            .values_mut()
            .filter(|talk| self.doors.is_patient && talk.socket.peer_addr().is_ok())
        {
            talk.deadline = Nanos::NEVER;
        }
        for id in Vec::from_iter(
            self.doors.talks.iter().filter(|talk| talk.1.deadline <= now).map(|talk| *talk.0),
        ) {
            self.fail_talk(
                id,
                io::Error::new(
                    ErrorKind::TimedOut,
                    format!("there was no answer within {timeout}"),
                ),
            );
        }
        for id in Vec::from_iter(
            self.doors.doors.iter().filter(|door| door.1.starved).map(|door| *door.0),
        ) {
            self.take_callers(id);
        }
        let next = self.doors.talks.values().map(|talk| talk.deadline).min();
        self.engine.fabric_mut().remind_at(next.unwrap_or(Nanos::NEVER));
    }
}
