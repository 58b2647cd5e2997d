//! Connections to workers of which only the address is known, made on first use.
//!
//! A port's address has its door and the secret to that. Two that call each other at once keep the call
//! of the one with the higher id. A connection then serves both, and lasts as long as they do
//! unless it is cut. The next use of the address then makes a new link.

use super::book::{Job, Waiter};
use super::port::{Outcome, Port};
use crate::launch::foreign_rank;
use crate::runtime::Driver;
use crate::transport::devices;
use crate::{Error, Result};
use sinew_core::Peer;
use sinew_core::engine::{End, Fault};
use sinew_core::route::Lane;
use sinew_core::wire::{self, Address};
use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What comes in front of the worker's own address.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Plate {
    magic: [u8; 4],
    /// Of the whole address.
    length: U32,
    door: U16,
    /// Its rank in the other library's job, or all ones.
    rank: U32,
}

const MAGIC: [u8; 4] = [b'S', b'N', b'P', wire::VERSION];

/// Another port, as this one knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link(pub(super) usize);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Idle,
    Calling(u32),
    Open(Peer),
    Unreachable,
}

pub(super) struct Line {
    pub state: State,
    pub id: u64,
    /// Where its door may be, and the secret. It has none if it has called us first.
    door: (Vec<SocketAddr>, [u8; 8]),
    rank: Option<u32>,
    /// Whether its lane is shared memory.
    pub is_near: bool,
    /// Its call, which waits for the outcome of ours, or for the end of the old connection.
    held: Option<u32>,
    pub waiting: VecDeque<(Job<'static>, Waiter)>,
    /// How many accesses have gone through the engine, and how many of them a flush has covered.
    pub asked: u64,
    pub flushed: u64,
    /// Whether operations wait for a fence.
    pub is_fenced: bool,
    /// The refusal that a fence has met, which is for the next flush.
    pub unreported: Option<End>,
    /// Whether its loss has been logged.
    pub is_failure_logged: bool,
}

#[derive(Default)]
pub(super) struct Links {
    pub lines: Vec<Line>,
    by_id: HashMap<u64, Link>,
    pub by_peer: HashMap<Peer, Link>,
    calling: Vec<Link>,
    /// Those that have called again while they were connected.
    redialling: Vec<Link>,
}

impl Links {
    pub fn of(&mut self, id: u64) -> Link {
        *self.by_id.entry(id).or_insert_with(|| {
            let (door, held, waiting) = Default::default();
            self.lines.push(Line {
                state: State::Idle,
                id,
                door,
                held,
                waiting,
                asked: 0,
                flushed: 0,
                unreported: None,
                rank: None,
                is_near: false,
                is_fenced: false,
                is_failure_logged: false,
            });
            Link(self.lines.len() - 1)
        })
    }

    /// The same, but a new one in place of one that has failed.
    fn fresh(&mut self, driver: &Driver, id: u64) -> Link {
        let link = self.of(id);
        if self.fault(driver, link).is_none() {
            return link;
        }
        self.by_id.remove(&id);
        let fresh = self.of(id);
        self.lines[fresh.0].rank = self.lines[link.0].rank;
        fresh
    }

    fn fault(&self, driver: &Driver, link: Link) -> Option<Fault> {
        match self.lines[link.0].state {
            State::Open(peer) => driver.engine.fault(peer),
            State::Unreachable => Some(Fault::Unreachable),
            _ => None,
        }
    }

    /// The ports that are being called, for a message.
    pub fn being_called(&self) -> impl Iterator<Item = String> {
        let name = |rank| format!("rank {rank}");
        let called = self.lines.iter().filter(|line| matches!(line.state, State::Calling(_)));
        called.map(move |line| line.rank.map_or("a peer".into(), name))
    }

    pub fn open(&mut self, driver: &mut Driver, link: Link, peer: Peer) {
        let line = &mut self.lines[link.0];
        line.state = State::Open(peer);
        line.is_near = driver.engine.fabric().routes[peer.index()] == Some(Lane::Shm);
        driver.companion(peer).rank = line.rank;
        self.by_peer.insert(peer, link);
    }

    pub fn call(&mut self, driver: &mut Driver, link: Link) {
        let Line { state, door: (addresses, secret), .. } = &mut self.lines[link.0];
        *state = State::Calling(driver.call(addresses.clone(), secret));
        self.calling.push(link);
        super::notes::record_use();
        driver.doors.has_news = true;
    }
}

/// The bytes that others reach a port by.
pub(super) fn address(driver: &Driver, door: u16) -> Vec<u8> {
    let mut own = Vec::new();
    driver.context().own().write(&mut own);
    let plate = Plate {
        magic: MAGIC,
        length: ((size_of::<Plate>() + own.len()) as u32).into(),
        door: door.into(),
        rank: foreign_rank().unwrap_or(u32::MAX).into(),
    };
    [plate.as_bytes(), &own].concat()
}

impl Port {
    /// The link to the port that has this address. Nothing is sent yet.
    ///
    /// # Safety
    /// `address` must be valid for four bytes, and if they are Sinew's, for all of an address.
    pub unsafe fn link(&self, address: *const u8) -> Result<Link> {
        let alien = || {
            Error::Connect("the address is not of this version of Sinew; start every rank under the same `sinew exec`".into())
        };
        // SAFETY: the caller's contract.
        let (plate, bytes) = unsafe {
            (address.cast::<[u8; 4]>().read() == MAGIC).then_some(()).ok_or_else(alien)?;
            let plate = address.cast::<Plate>().read();
            let bytes = std::slice::from_raw_parts(address, plate.length.get() as usize);
            (plate, bytes)
        };
        let theirs = bytes
            .get(size_of::<Plate>()..)
            .and_then(|rest| Address::parse(rest).ok())
            .ok_or_else(alien)?;
        let (mut driver, links) = (self.hold.enter(), &mut self.book.borrow_mut().links);
        super::listen::expect_peer(driver.context(), theirs.header.network.get());
        let (link, ways) = (
            links.fresh(&driver, theirs.header.id.get()),
            devices::candidates_among(
                driver.context(),
                theirs.header.network.get(),
                theirs.interfaces,
            ),
        );
        let line = &mut links.lines[link.0];
        if ways.is_empty() && line.state == State::Idle {
            return Err(Error::Connect(format!(
                "{} offers no address that leads there from here; bring up an interface there, and allow it in SINEW_NET_DEVICES",
                theirs.host
            )));
        }
        line.rank = Some(plate.rank.get()).filter(|&rank| rank != u32::MAX);
        if let State::Open(peer) = line.state {
            driver.companion(peer).rank = line.rank;
        }
        line.door = (
            ways.iter().map(|way| SocketAddr::new(way.ip, plate.door.get())).collect(),
            theirs.header.key.to_bytes(),
        );
        Ok(link)
    }

    /// The peer of a link that is connected.
    #[inline]
    pub fn peer(&self, link: Link) -> Option<Peer> {
        if let State::Open(peer) = self.book.borrow().links.lines[link.0].state {
            Some(peer)
        } else {
            None
        }
    }

    /// The lane of a link, or `none` until it is connected.
    pub fn lane(&self, link: Link) -> &'static str {
        self.peer(link).map_or("none", |peer| self.hold.enter().engine.fabric().name(peer))
    }

    /// Why a link has failed, if it has.
    pub fn fault(&self, link: Link) -> Option<Fault> {
        self.book.borrow().links.fault(&self.hold.enter(), link)
    }

    /// Answers callers, and starts what waited for a connection.
    #[cold]
    pub(super) fn tend(&self, driver: &mut Driver) {
        let book = &mut *self.book.borrow_mut();
        let mut settled = Vec::new();
        for link in std::mem::take(&mut book.links.calling) {
            let State::Calling(call) = book.links.lines[link.0].state else { continue };
            let Some(outcome) = driver.take_call(call) else {
                book.links.calling.push(link);
                continue;
            };
            let held = book.links.lines[link.0].held.take();
            let outcome = outcome
                .or_else(|error| held.and_then(|talk| driver.welcome(talk).ok()).ok_or(error));
            held.inspect(|&talk| driver.refuse(talk, "the two are connected already"));
            match outcome {
                Ok(peer) => book.links.open(driver, link, peer),
                Err(error) => {
                    driver.context().log.warn(format_args!("a peer cannot be reached: {error}"));
                    book.links.lines[link.0].state = State::Unreachable;
                }
            }
            settled.push(link);
        }
        let redialling = std::mem::take(&mut book.links.redialling).into_iter();
        let mut talks =
            Vec::from_iter(redialling.filter_map(|link| book.links.lines[link.0].held.take()));
        talks.extend(std::iter::from_fn(|| Some(driver.next_caller(self.door)?.0)));
        for talk in talks {
            let Some(id) = driver.doors.caller_id(talk) else { continue };
            let link = book.links.fresh(driver, id);
            let line = &mut book.links.lines[link.0];
            match line.state {
                // Either it is about to hang up, having taken our call, or we are about to hear that it has cut us off.
                State::Open(_) => {
                    line.held = Some(talk);
                    book.links.redialling.push(link);
                }
                State::Calling(_) if line.id < self.id => line.held = Some(talk),
                before => match driver.welcome(talk) {
                    Ok(peer) => {
                        if let State::Calling(call) = before {
                            driver.give_up_call(call);
                        }
                        super::notes::record_use();
                        book.links.open(driver, link, peer);
                        settled.push(link);
                    }
                    Err(error) => {
                        driver.context().log.info(format_args!("a caller was lost: {error}"))
                    }
                },
            }
        }
        driver.doors.has_news = false;
        self.may_have_losses.set(true);
        settled.into_iter().for_each(|link| book.resume(driver, link));
    }
}

pub(super) const UNREACHABLE: Outcome = Outcome::lost(Fault::Unreachable);
