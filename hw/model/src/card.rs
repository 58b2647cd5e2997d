//! All that one process holds of the cards, and one turn of their work.

use crate::adaptive::Straggler;
use crate::fabric::{Credentials, End, Fabric, Frame};
use crate::groups::Groups;
use crate::guesser::{GUESSER, Guesser};
use crate::keys::Keys;
use crate::options::{self, OPTIONS};
use crate::queues::{Completions, Receives, Segment};
use crate::requester::Flight;
use crate::uverbs::Region;
use std::collections::BTreeMap;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

/// The error syndromes of completion entries.
pub mod syndrome {
    pub const LOCAL_LENGTH: u8 = 0x01;
    pub const LOCAL_OPERATION: u8 = 0x02;
    pub const LOCAL_PROTECTION: u8 = 0x04;
    pub const FLUSHED: u8 = 0x05;
    pub const REMOTE_REQUEST: u8 = 0x12;
    pub const REMOTE_ACCESS: u8 = 0x13;
    pub const REMOTE_OPERATION: u8 = 0x14;
    pub const RETRY_EXCEEDED: u8 = 0x15;
    pub const NOT_READY: u8 = 0x16;
    pub const REMOTE_ABORTED: u8 = 0x22;
}

pub mod right {
    pub const LOCAL_WRITE: u32 = 1;
    pub const WRITE: u32 = 2;
    pub const READ: u32 = 4;
    pub const ATOMIC: u32 = 8;
}

#[derive(Default)]
pub struct Context {
    pub card: u8,
    pub events: Option<OwnedFd>,
    /// The addresses of its pages of registers, by index.
    pub pages: BTreeMap<usize, usize>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Ud,
    Rc,
    Initiator,
    Target(u64),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    Reset,
    Init,
    Receiving,
    Sending,
    Error,
}

/// What `modify` sets.
#[derive(Default)]
pub struct Attributes {
    pub qkey: u32,
    pub pkey: u16,
    pub rights: u32,
    pub peer: u32,
    /// The card that its path leads to, if any.
    pub peer_card: Option<u8>,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub mtu: u8,
    pub reads: u8,
    pub peer_reads: u8,
    pub retries: u8,
    pub not_ready_retries: u8,
}

#[derive(Default)]
pub struct Pair {
    pub number: u32,
    pub kind: Kind,
    pub state: State,
    pub context: i32,
    pub card: u8,
    pub domain: u32,
    /// The library's own number for it, which goes in its completions.
    pub index: u32,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub shared: Option<u32>,
    pub own: Option<Receives>,
    pub scatters: bool,
    pub sends: usize,
    pub blocks: usize,
    pub record: usize,
    /// The number and address of a register that no other uses.
    pub register: Option<(usize, usize)>,
    /// The block at which the oldest entry that has not ended begins.
    pub consumed: u16,
    pub flight: Flight,
    pub attributes: Attributes,
}

impl Pair {
    /// What its requests to `to` show.
    pub fn credentials(&self, to: End, key: Option<u64>) -> Credentials {
        let Attributes { pkey, send_psn: psn, mtu, .. } = self.attributes;
        Credentials { from: End { card: self.card, qp: self.number }, to, pkey, psn, mtu, key }
    }

    pub fn is_listening(&self) -> bool {
        matches!(self.state, State::Receiving | State::Sending)
    }
}

#[derive(Default)]
pub struct Model {
    pub fabric: Fabric,
    pub contexts: BTreeMap<i32, Context>,
    /// The writing ends of completion channels, by their reading ends.
    pub channels: BTreeMap<i32, OwnedFd>,
    /// Each domain's context, and each address handle's domain.
    pub domains: BTreeMap<u32, i32>,
    pub handles: BTreeMap<u32, u32>,
    pub regions: BTreeMap<u32, Region>,
    pub completions: BTreeMap<u32, Completions>,
    pub shared: BTreeMap<u32, Receives>,
    pub pairs: BTreeMap<u32, Pair>,
    pub groups: Groups,
    pub keys: Keys,
    pub serial: u32,
    pub last_pair: u32,
    pub commands: u32,
    pub datagrams: u32,
    /// A datagram that waits for the next to overtake it.
    pub delayed: Option<(Instant, u32, Frame)>,
    pub stragglers: Vec<Straggler>,
    pub guesser: Guesser,
    pub up: Vec<bool>,
    checked: Option<Instant>,
    ledger: BTreeMap<String, u64>,
}

/// Adds to a file that all processes of the fabric share.
pub fn append(name: &str, text: &str) {
    let file =
        std::fs::File::options().create(true).append(true).open(options::folder().join(name));
    let _ = file.and_then(|mut file| file.write_all(text.as_bytes()));
}

impl Model {
    pub fn new() -> Model {
        let up = vec![!OPTIONS.down; OPTIONS.cards.into()];
        Model { up, checked: Some(Instant::now()), ..Model::default() }
    }

    pub fn pair(&mut self, qp: u32) -> &mut Pair {
        self.pairs.get_mut(&qp).expect("the queue pair exists")
    }

    /// Counts something for the ledger, which is written as each context closes.
    pub fn count(&mut self, what: impl ToString, amount: usize) {
        *self.ledger.entry(what.to_string()).or_default() += amount as u64;
    }

    pub fn open(&mut self, file: i32, card: u8) {
        self.contexts.insert(file, Context { card, ..Context::default() });
        self.check_ports();
        self.count("opened", 1);
    }

    /// As the kernel does, frees whatever the context still has. That counts as a leak.
    pub fn close(&mut self, file: i32) {
        self.channels.remove(&file);
        self.close_manager(file);
        if self.contexts.remove(&file).is_none() {
            return;
        }
        let objects = |all: &Model| {
            let queues = all.completions.len() + all.shared.len() + all.pairs.len();
            queues + all.domains.len() + all.handles.len() + all.regions.len() + all.keys.len()
        };
        let before = objects(self);
        self.domains.retain(|_, context| *context != file);
        self.handles.retain(|_, domain| self.domains.contains_key(domain));
        self.regions.retain(|_, region| self.domains.contains_key(&{ region.domain }));
        self.shared.retain(|_, queue| self.domains.contains_key(&queue.domain));
        self.completions.retain(|_, queue| queue.context != file);
        self.pairs.retain(|_, pair| pair.context != file);
        self.keys.close(file);
        let channels = if self.contexts.is_empty() { self.channels.len() } else { 0 };
        self.count("leaked", before - objects(self) + channels);
        self.count("closed", 1);
        self.write_ledger();
    }

    pub fn write_ledger(&mut self) {
        let ledger = std::mem::take(&mut self.ledger);
        let lines = ledger.iter().map(|(what, count)| format!("{what} {count}\n"));
        append("ledger", &String::from_iter(lines));
    }

    /// The address of registered bytes, if the key gives these rights to them.
    pub fn reach(&self, domain: u32, segment: Segment, rights: u32) -> Option<*mut u8> {
        let region = self.regions.get(&segment.key)?;
        let offset = segment.address.checked_sub(region.alias)?;
        let fits = offset.checked_add(segment.length as u64)? <= region.length;
        let is_allowed = region.domain == domain && region.rights & rights == rights;
        (fits && is_allowed).then(|| (region.start + offset) as *mut u8)
    }

    pub fn raise(&self, context: i32, element: u64, event: u64) {
        if let Some(Context { events: Some(file), .. }) = self.contexts.get(&context) {
            let _ = rustix::io::write(file, zerocopy::IntoBytes::as_bytes(&[element, event]));
        }
    }

    pub fn check_ports(&mut self) {
        self.checked = Some(Instant::now());
        for card in 0..OPTIONS.cards {
            let file = options::folder().join(options::state_file(card));
            let state = std::fs::read(file).unwrap_or_default();
            let Some(up) = state.first().map(|&digit| digit == b'4') else { continue };
            if std::mem::replace(&mut self.up[usize::from(card)], up) != up {
                for (&context, _) in self.contexts.iter().filter(|open| open.1.card == card) {
                    self.raise(context, 1, if up { 9 } else { 10 });
                }
            }
        }
    }

    /// Does all that can be done now, and returns whether there was anything.
    pub fn step(&mut self) -> bool {
        if self.checked.is_some_and(|then| then.elapsed() > Duration::from_millis(100)) {
            self.check_ports();
            self.guess_if_asked();
        }
        let (frames, broken) = self.fabric.receive();
        let mut busy = !frames.is_empty();
        for (socket, frame) in frames {
            match frame {
                Frame::Datagram(datagram) => self.take_datagram(datagram),
                Frame::Request(request) => self.take_request(socket, request),
                Frame::Reply(reply) if reply.qp == GUESSER => self.take_guess(reply),
                Frame::Reply(reply) => self.take_reply(reply),
            }
        }
        busy |= self.place_stragglers();
        broken.into_iter().for_each(|slot| self.lose_slot(slot));
        let mut next = 0;
        while let Some((&number, _)) = self.pairs.range(next..).next() {
            (busy, next) = (busy | self.work(number), number + 1);
        }
        let overdue = self.delayed.take_if(|held| held.0.elapsed() > Duration::from_millis(1));
        if let Some((_, slot, frame)) = overdue {
            self.fabric.send(slot, &frame);
        }
        self.completions.values_mut().for_each(|queue| queue.notify(self.serial));
        self.fabric.flush() | busy
    }
}
