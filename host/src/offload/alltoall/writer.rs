//! A leader's queues, which write its node's blocks into the shared memory of every node.

use super::transposer::{CHUNK, CHUNKS, Transposer};
use crate::settings::Settings;
use crate::sys;
use crate::sys::mapping::Mapping;
use crate::transport::card::{Rail, Survey, explain};
use sinew_core::coll::tiles::{BAND, Tiles};
use sinew_core::config;
use sinew_core::wire::PortAddress;
use sinew_hw::mlx5::Job;
use sinew_hw::verbs::{
    Access, Completions, Error, Mode, QpAttributes, QueuePair, Receives, Registration, Transport,
};
use sinew_hw::{Data, Destination, Operation, Remote, Slice, Work};
use std::sync::Arc;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most tiles in one write.
const TILES: usize = 15;
/// The most writes in flight when the processor transposes.
const WRITES: usize = 32;
const DEPTH: u16 = (CHUNKS * (TILES + 1)) as u16;

/// What a leader tells the others.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Card {
    port: PortAddress,
    address: U64,
    key: U32,
    /// For DC, its target.
    target: U32,
    /// On DC the key to that, and on RC the sequence number that its queue pairs expect first.
    secret: U64,
}

/// What one call has done.
#[derive(Clone, Copy, Default)]
pub(super) struct Done {
    pub writes: u64,
    pub bytes: u64,
    pub tiles: u64,
    pub copied: u64,
}

/// Its fields are dropped in order: nothing that a queue pair uses goes before it.
pub(crate) struct Writer {
    /// One for each node on RC, and one for all on DC.
    lines: Vec<QueuePair>,
    target: Option<(QueuePair, Receives)>,
    /// Or why the processor transposes.
    transposer: Result<Transposer, String>,
    nodes: Vec<(Card, Option<Destination>)>,
    completions: Completions,
    registration: Registration,
    base: *mut u8,
    pub card: Card,
    rail: Arc<Rail>,
    node: usize,
    /// How many nodes, and tiles of the next, this call has posted.
    cursor: (usize, usize),
    /// The queue pair and the mark of each write in flight. Its place is that of its chunk.
    flights: [Option<(u32, u16)>; WRITES],
    done: Done,
}

impl Writer {
    /// For a node of `ranks`. With `wants_dc` it has a target, if the card can.
    ///
    /// # Safety
    /// It must be dropped before `memory`.
    pub unsafe fn new(
        settings: &Settings,
        memory: &Mapping,
        node: u32,
        ranks: usize,
        wants_dc: bool,
    ) -> Result<Writer, String> {
        let (rail, base) = (Survey::rail(settings, &[&config::MLX5_NET_DEVICES])?, memory.base());
        // SAFETY: the caller's contract, and no reference is ever made to shared memory.
        let registration =
            unsafe { Registration::new(&rail.device, base, memory.len(), Access::WRITE) }
                .map_err(explain)?;
        let mode = if rail.device.allows_direct().is_ok() { Mode::Direct } else { Mode::Verbs };
        let completions = Completions::new(&rail.device, 2 * DEPTH, mode).map_err(explain)?;
        let secret = sys::random().map_err(|error| format!("cannot draw a random key: {error}"))?;
        let transposer = match settings.is_on(&config::MLX5_DM_HOST) {
            true => Err(settings.entry(&config::MLX5_DM_HOST).to_string()),
            false => {
                Transposer::new(&rail, (base, &registration), ranks.div_ceil(BAND), secret as u32)
            }
        };
        let target = || {
            let receives = Receives::shared(&completions, 1)?;
            let mut qp =
                QueuePair::new(&completions, Transport::Target(secret), 0, Some(&receives))?;
            qp.start(&QpAttributes { rights: Access::WRITE, ..rail.own_link() })
                .map(|_| (qp, receives))
        };
        let target = wants_dc.then(target).and_then(Result::ok);
        let card = Card {
            port: rail.address,
            address: (base.addr() as u64).into(),
            key: registration.remote_key.into(),
            target: target.as_ref().map_or(0, |target| target.0.number()).into(),
            secret: secret.into(),
        };
        let (lines, nodes, cursor, flights, done) = Default::default();
        Ok(Writer {
            lines,
            target,
            transposer,
            nodes,
            completions,
            registration,
            base,
            card,
            rail,
            node: node as usize,
            cursor,
            flights,
            done,
        })
    }

    /// Makes the queue pairs, on DC if every node has a target. Returns the number of the one for each node.
    pub fn prepare(&mut self, cards: &[Card]) -> Result<Vec<u32>, String> {
        for (card, node) in cards.iter().zip(0..) {
            self.card.port.reaches(&card.port).map_err(|why| {
                format!("cannot reach node {node} through {}: {why}", self.rail.name)
            })?;
        }
        // A DC initiator has one MTU for all its peers.
        let is_dc =
            cards.iter().all(|card| card.target != 0 && card.port.mtu == self.card.port.mtu);
        self.target.take_if(|_| !is_dc);
        let (transport, count) =
            if is_dc { (Transport::Initiator, 1) } else { (Transport::Reliable, cards.len()) };
        let lines = (0..count).map(|_| QueuePair::new(&self.completions, transport, DEPTH, None));
        self.lines = lines.collect::<Result<_, _>>().map_err(explain)?;
        let way = |card: &Card| {
            self.rail.way(&card.port).map(|way| way.to_target(card.target.get(), card.secret.get()))
        };
        let nodes = cards.iter().map(|card| Ok((*card, is_dc.then(|| way(card)).transpose()?)));
        self.nodes = nodes.collect::<Result<_, Error>>().map_err(explain)?;
        Ok((0..cards.len()).map(|node| self.lines[node % count].number()).collect())
    }

    /// `theirs` has the number of each node's queue pair for this one.
    pub fn connect(&mut self, theirs: &[u32]) -> Result<(), String> {
        for ((line, (card, to)), &qp) in self.lines.iter_mut().zip(&self.nodes).zip(theirs) {
            line.start(&if to.is_some() {
                self.rail.own_link()
            } else {
                let first_psns = [card.secret, self.card.secret].map(|secret| secret.get() as u32);
                QpAttributes { first_psns, rights: Access::WRITE, ..self.rail.link(&card.port, qp) }
            })
            .map_err(explain)?;
        }
        Ok(())
    }

    pub(super) fn describe(&self) -> String {
        let how = match &self.transposer {
            Ok(_) => "transposed by the card in device memory".into(),
            Err(why) => format!("transposed by the processor in host memory ({why})"),
        };
        format!(
            "{} through {}, {how}",
            if self.target.is_some() { "DC" } else { "RC" },
            self.rail.name
        )
    }

    /// Posts what it can of a call, and returns the outcome once every write has landed.
    pub(super) fn advance(
        &mut self,
        tiles: &Tiles<'_>,

        moves: &mut usize,
    ) -> Option<Result<Done, String>> {
        let has_landed =
            self.work(tiles, moves).map_err(|why| format!("had {} fail: {why}", self.rail.name));
        let outcome = has_landed.map(|has_landed| has_landed.then_some(self.done)).transpose()?;
        (self.cursor, self.done) = Default::default();
        Some(outcome)
    }

    fn work(&mut self, tiles: &Tiles<'_>, moves: &mut usize) -> Result<bool, String> {
        while let Some((completion, _)) = self.completions.poll() {
            completion.outcome.map_err(|failure| failure.to_string())?;
            self.flights.iter_mut().for_each(|flight| {
                _ = flight.take_if(|flight| *flight == (completion.qp, completion.mark))
            });
            let line = self.lines.iter_mut().find(|line| line.number() == completion.qp);
            // SAFETY: a queue pair's completions come in order.
            line.into_iter().for_each(|line| unsafe { line.retire(completion.mark) });
            *moves += 1;
        }
        let start =
            Slice { address: self.card.address.get(), length: 0, key: self.registration.local_key };
        if tiles.block() == 0 {
            return Ok(true);
        }
        let (is_ready, slots) = match &mut self.transposer {
            Ok(transposer) => (transposer.prepare(tiles, start)?, CHUNKS),
            Err(_) => (true, WRITES),
        };
        while is_ready
            && self.cursor.0 < self.nodes.len()
            && let Some(slot) = self.flights[..slots].iter().position(Option::is_none)
        {
            // Each leader starts with the next node, so that they do not all write to the same.
            let to = (self.node + 1 + self.cursor.0) % self.nodes.len();
            self.flights[slot] =
                Some(self.write(tiles, start, to, slot).ok_or("it refused a work entry")?);
            *moves += 1;
        }
        Ok(self.cursor.0 == self.nodes.len() && self.flights.iter().all(Option::is_none))
    }

    /// Posts the next write to a node, after the work that makes its bytes.
    fn write(
        &mut self,
        tiles: &Tiles<'_>,
        start: Slice,
        node: usize,
        slot: usize,
    ) -> Option<(u32, u16)> {
        let (count, (card, to)) = (self.lines.len(), &self.nodes[node]);
        let (line, to, landing) = (
            &mut self.lines[node % count],
            to.as_ref(),
            tiles.landing(self.node as u32, node as u32),
        );
        let remote = |offset: usize| Remote {
            address: card.address.get().wrapping_add((landing + offset) as u64),
            key: card.key.get(),
        };
        let (data, mark) = match &self.transposer {
            Ok(transposer) => {
                let mut rest = tiles.tiles(node as u32).skip(self.cursor.1).peekable();
                let (remote, mut length, mut taken) = (remote(rest.peek()?.offset), 0, 0);
                while let Some(tile) =
                    rest.next_if(|tile| taken < TILES && length + tile.gathered.len() <= CHUNK)
                {
                    // SAFETY: all that it names outlives the queue pair, and the device is this provider's alone.
                    unsafe {
                        line.post_job(&transposer.job(tiles, &tile, slot * CHUNK + length), false)
                    }?;
                    (length, taken) = (length + tile.gathered.len(), taken + 1);
                }
                self.cursor = if rest.peek().is_some() {
                    (self.cursor.0, self.cursor.1 + taken)
                } else {
                    (self.cursor.0 + 1, 0)
                };
                self.done.tiles += taken as u64;
                let data = transposer.chunk(slot * CHUNK, length);
                // SAFETY: as above.
                (data, unsafe { line.post_job(&Job::Forward { data, remote, to }, true) }?)
            }
            Err(_) => {
                let (base, outgoing) = (self.base, tiles.outgoing(node as u32));
                // SAFETY: both lie in the shared memory, in parts that are this rank's until the call ends.
                tiles.transpose(node as u32, |from, to| unsafe {
                    base.add(to).copy_from_nonoverlapping(base.add(from), tiles.block())
                });
                (self.cursor.0, self.done.copied) =
                    (self.cursor.0 + 1, self.done.copied + outgoing.len() as u64);
                let data = Slice {
                    address: start.address + outgoing.start as u64,
                    length: outgoing.len() as u32,
                    ..start
                };
                let work = Work {
                    to,
                    signal: true,
                    ..Work::new(Operation::Write(remote(0)), Data::Registered(data))
                };
                // SAFETY: as above.
                (data, unsafe { line.post(&work) }?)
            }
        };
        (self.done.writes, self.done.bytes) =
            (self.done.writes + 1, self.done.bytes + u64::from(data.length));
        Some((line.number(), mark))
    }
}
