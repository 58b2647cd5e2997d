//! A leader's queues, which write its node's blocks into the shared memory of every node.

use super::transposer::{CHUNK, CHUNKS, Transposer};
use crate::devices::open_rail;
use crate::offload::step::Writes;
use crate::rail::{Rail, explain, mode, random};
use sinew_base::settings::Settings;
use sinew_base::sys::mapping::Mapping;
use sinew_core::coll::tiles::{BAND, Tiles};
use sinew_core::config;
use sinew_core::wire::{Gate, PortAddress};
use sinew_hw::mlx5::Job;
use sinew_hw::verbs::{Access, Completions, QueuePair, Receives, Registration, Transport};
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
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LeaderAddress {
    port: PortAddress,
    /// Its node's shared memory.
    base: U64,
    key: U32,
    /// Its DC target, or 0.
    target: U32,
    /// On DC the key to that, and on RC the sequence number that its queue pairs expect first.
    secret: U64,
}

impl LeaderAddress {
    /// A DC initiator has one MTU for all its peers.
    pub fn allow_dc(all: &[LeaderAddress]) -> bool {
        all.iter().all(|leader| leader.target != 0 && leader.port.mtu == all[0].port.mtu)
    }
}

/// Its fields are dropped in order: nothing that a queue pair uses goes before it.
pub struct Writer {
    /// One for each node on RC, and one for all on DC.
    qps: Vec<QueuePair>,
    target: Option<QueuePair>,
    /// Or why the processor transposes.
    transposer: Result<Transposer, String>,
    nodes: Vec<(LeaderAddress, Option<Destination>)>,
    completions: Completions,
    registration: Registration,
    base: *mut u8,
    pub address: LeaderAddress,
    pub rail: Arc<Rail>,
    node: usize,
    /// How many nodes, and tiles of the next, this call has posted.
    cursor: (usize, usize),
    /// The queue pair and the mark of each write in flight. Its place is that of its chunk.
    in_flight: [Option<(u32, u16)>; WRITES],
}

impl Writer {
    /// For a node of `ranks`. With `wants_dc` it has a target, if the card can.
    ///
    /// # Safety
    /// It must be dropped before `memory`, which nobody uses yet.
    pub unsafe fn new(
        settings: &Settings,
        memory: &Mapping,
        node: u32,
        ranks: usize,
        wants_dc: bool,
    ) -> Result<Writer, String> {
        let rail = open_rail(settings, &[&config::MLX5_NET_DEVICES])?;
        let (device, base, node) = (&rail.device, memory.base(), node as usize);
        // SAFETY: the caller's contract, and no reference is ever made to shared memory.
        let registered = unsafe { Registration::new(device, base, memory.len(), Access::WRITE) };
        let (registration, mode) =
            (registered.map_err(explain)?, mode(device.allows_direct().is_ok()));
        let completions = Completions::new(device, 2 * DEPTH, mode).map_err(explain)?;
        let secret = random().map_err(explain)?;
        let transposer = match settings.is_on(&config::MLX5_DM_HOST) {
            true => Err(settings.entry(&config::MLX5_DM_HOST).to_string()),
            false => Transposer::new(&rail, ranks.div_ceil(BAND), secret).and_then(|untested| {
                // SAFETY: the caller's contract, and the memory has room for a row of the longest blocks.
                unsafe { untested.test(base, [registration.local_key, registration.remote_key]) }
                    .map_err(|why| format!("the card does not transpose: {why}"))
            }),
        };
        let receives = wants_dc.then(|| Receives::shared(&completions, 1).ok()).flatten();
        let target =
            receives.and_then(|it| rail.dc_target(&completions, &it, secret, Access::WRITE).ok());
        let address = LeaderAddress {
            port: rail.address,
            base: (base.addr() as u64).into(),
            key: registration.remote_key.into(),
            target: target.as_ref().map_or(0, QueuePair::number).into(),
            secret: secret.into(),
        };
        let (qps, nodes, cursor, in_flight) = Default::default();
        Ok(Writer {
            qps,
            target,
            transposer,
            nodes,
            completions,
            registration,
            base,
            address,
            rail,
            node,
            cursor,
            in_flight,
        })
    }

    /// Returns their numbers. On RC they have yet to be connected.
    pub fn make_queue_pairs(&mut self, all: &[LeaderAddress]) -> Result<Vec<u32>, String> {
        let (rail, is_dc) = (&self.rail, LeaderAddress::allow_dc(all));
        for (node, &leader) in all.iter().enumerate() {
            let unreachable =
                |why| format!("cannot reach node {node} through {}: {why}", rail.name);
            rail.address.reaches(&leader.port).map_err(unreachable)?;
            if is_dc {
                let handle = rail.address_handle(&leader.port).map_err(explain)?;
                let target = handle.to_target(leader.target.get(), leader.secret.get());
                self.nodes.push((leader, Some(target)));
            } else {
                let qp = QueuePair::new(&self.completions, Transport::Reliable, DEPTH, None);
                self.qps.push(qp.map_err(explain)?);
                self.nodes.push((leader, None));
            }
        }
        match is_dc {
            true => self.qps.push(rail.dc_initiator(&self.completions, DEPTH).map_err(explain)?),
            false => self.target = None,
        }
        Ok(self.qps.iter().map(QueuePair::number).collect())
    }

    /// `theirs` is the number of each node's RC queue pair for this one.
    pub fn connect(&mut self, theirs: impl Iterator<Item = u32>) -> Result<(), String> {
        for ((ours, (leader, _)), qp) in self.qps.iter_mut().zip(&self.nodes).zip(theirs) {
            let gate = Gate { qp, key: leader.secret.get(), port: leader.port };
            let psn = self.address.secret.get();
            self.rail.start_rc(ours, &gate, psn, Access::WRITE).map_err(explain)?;
        }
        Ok(())
    }

    pub fn describe(&self) -> String {
        let transport = if self.target.is_some() { "DC" } else { "RC" };
        let how = match &self.transposer {
            Ok(_) => "the card in device memory".into(),
            Err(why) => format!("the processor in host memory ({why})"),
        };
        format!("{transport} through {}, transposed by {how}", self.rail.name)
    }

    /// Posts what it can of a call, and returns whether every write has landed.
    pub fn advance(
        &mut self,
        tiles: &Tiles<'_>,
        sums: &mut Writes,
        moves: &mut usize,
    ) -> Result<bool, String> {
        while let Some((completion, _)) = self.completions.poll() {
            completion.outcome.map_err(|failure| failure.to_string())?;
            for write in &mut self.in_flight {
                write.take_if(|write| *write == (completion.qp, completion.mark));
            }
            if let Some(qp) = self.qps.iter_mut().find(|qp| qp.number() == completion.qp) {
                // SAFETY: a queue pair's completions come in order.
                unsafe { qp.retire(completion.mark) };
            }
            *moves += 1;
        }
        let key = self.registration.local_key;
        let start = Slice { address: self.address.base.get(), length: 0, key };
        let slots = match &mut self.transposer {
            _ if tiles.block == 0 => return Ok(true),
            Ok(transposer) => CHUNKS * usize::from(transposer.prepare(tiles, start)?),
            Err(_) => WRITES,
        };
        while self.cursor.0 < self.nodes.len()
            && let Some(slot) = self.in_flight[..slots].iter().position(Option::is_none)
        {
            let posted = self.write(tiles, start, slot, sums).ok_or("it refused a work entry")?;
            (self.in_flight[slot], *moves) = (Some(posted), *moves + 1);
        }
        let is_over = self.cursor.0 == self.nodes.len() && self.in_flight == [None; WRITES];
        if is_over {
            self.cursor = (0, 0);
        }
        Ok(is_over)
    }

    /// Posts the next write, after the work that makes its bytes.
    fn write(
        &mut self,
        tiles: &Tiles<'_>,
        start: Slice,
        slot: usize,
        sums: &mut Writes,
    ) -> Option<(u32, u16)> {
        // Each leader starts with the next node, so that they do not all write to the same.
        let node = (self.node + 1 + self.cursor.0) % self.nodes.len();
        let (leader, to) = (self.nodes[node].0, self.nodes[node].1.as_ref());
        let (qp, node) = (&mut self.qps[if to.is_some() { 0 } else { node }], node as u32);
        let landing = leader.base.get().wrapping_add(tiles.landing(self.node as u32, node) as u64);
        let mut remote = Remote { address: landing, key: leader.key.get() };
        let next_node = (self.cursor.0 + 1, 0);
        let (data, mark) = if let Ok(transposer) = &self.transposer {
            let mut rest = tiles.tiles(node).skip(self.cursor.1).peekable();
            remote.address = landing.wrapping_add(rest.peek()?.offset as u64);
            let (mut length, mut taken) = (0, 0);
            while let Some(tile) =
                rest.next_if(|it| taken < TILES && length + it.gathered.len() <= CHUNK)
            {
                // SAFETY: all that it names outlives the queue pair, and the device is this provider's alone.
                unsafe {
                    qp.post_job(&transposer.job(tiles, &tile, slot * CHUNK + length), false)
                }?;
                (length, taken) = (length + tile.gathered.len(), taken + 1);
            }
            self.cursor = rest.peek().map_or(next_node, |_| (self.cursor.0, self.cursor.1 + taken));
            sums.tiles += taken as u64;
            let data = transposer.chunk(slot * CHUNK, length);
            // SAFETY: as above.
            (data, unsafe { qp.post_job(&Job::Forward { data, remote, to }, true) }?)
        } else {
            // SAFETY: both lie in the shared memory, in parts that are this rank's until the call ends.
            tiles.transpose(node, |from, to| unsafe {
                self.base.add(to).copy_from_nonoverlapping(self.base.add(from), tiles.block)
            });
            let outgoing = tiles.outgoing(node);
            (self.cursor, sums.copied) = (next_node, sums.copied + outgoing.len() as u64);
            let address = start.address + outgoing.start as u64;
            let data = Slice { address, length: outgoing.len() as u32, ..start };
            let work = Work::new(Operation::Write(remote), Data::Registered(data));
            // SAFETY: as above.
            (data, unsafe { qp.post(&Work { to, signal: true, ..work }) }?)
        };
        (sums.count, sums.bytes) = (sums.count + 1, sums.bytes + u64::from(data.length));
        Some((qp.number(), mark))
    }
}
