//! A leader's queues, which write its node's blocks into the shared memory of every node.

use super::transposer::{CHUNK, CHUNKS, Transposer};
use crate::devices::open_rail;
use crate::offload::setup::Writes;
use crate::rail::{Rail, explain, mode, random};
use sinew_base::settings::Settings;
use sinew_base::sys::mapping::Mapping;
use sinew_core::coll::tiles::{BAND, Tiles};
use sinew_core::config;
use sinew_core::wire::Gate;
use sinew_hw::verbs::{Access, Completions, QueuePair, Receives, Registration, Transport};
use sinew_hw::{Data, Destination, Operation, Order, Remote, Slice, Work};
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
    /// Its DC target, or on RC the number 0 with the sequence number that all its queue pairs expect first.
    gate: Gate,
    /// Its node's shared memory.
    base: U64,
    key: U32,
}

impl LeaderAddress {
    /// A DC initiator has one MTU for all its peers.
    pub fn allow_dc(all: &[LeaderAddress]) -> bool {
        all.iter().all(|it| it.gate.qp != 0 && it.gate.port.mtu == all[0].gate.port.mtu)
    }
}

/// The queue pairs to the other leaders, and what the running call has posted to them.
#[derive(Default)]
struct Sends {
    /// One for each node on RC, and one for all on DC.
    qps: Vec<QueuePair>,
    /// Every node's leader.
    nodes: Vec<(LeaderAddress, Option<Destination>)>,
    /// How many nodes, and tiles of the next, this call has posted.
    cursor: (usize, usize),
    /// The queue pair and the mark of each write in flight. Its place is that of its chunk.
    in_flight: [Option<(u32, u16)>; WRITES],
}

/// Its fields are dropped in order: nothing that a queue pair uses goes before it.
pub struct Writer {
    sends: Sends,
    target: Option<QueuePair>,
    /// Or why the processor transposes.
    transposer: Result<Transposer, String>,
    completions: Completions,
    registration: Registration,
    base: *mut u8,
    pub address: LeaderAddress,
    pub rail: Arc<Rail>,
}

impl Writer {
    /// For a node of `ranks`. With `wants_dc` it has a target, if the card can.
    ///
    /// # Safety
    /// It must be dropped before `memory`, which nobody uses yet.
    pub unsafe fn new(
        settings: &Settings,
        memory: &Mapping,
        ranks: usize,
        wants_dc: bool,
    ) -> Result<Writer, String> {
        let rail = open_rail(settings, &[&config::MLX5_NET_DEVICES])?;
        let (device, base) = (&rail.device, memory.base());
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
        let target = wants_dc.then(|| {
            let receives = Receives::shared(&completions, 1)?;
            let mut qp =
                QueuePair::new(&completions, Transport::Target(secret), 0, Some(&receives))?;
            rail.start(&mut qp, Access::WRITE).and(Ok(qp))
        });
        let (target, sends) = (target.and_then(Result::ok), Sends::default());
        let qp = target.as_ref().map_or(0, QueuePair::number).into();
        let (gate, key) =
            (Gate { qp, key: secret.into(), port: rail.address }, registration.remote_key);
        let address = LeaderAddress { gate, base: (base.addr() as u64).into(), key: key.into() };
        Ok(Writer { sends, target, transposer, completions, registration, base, address, rail })
    }

    /// Returns their numbers. On RC they have yet to be connected.
    pub fn make_queue_pairs(&mut self, all: &[LeaderAddress]) -> Result<Vec<u32>, String> {
        let Writer { rail, completions, sends: Sends { qps, nodes, .. }, target, .. } = self;
        let is_dc = LeaderAddress::allow_dc(all);
        for (node, &leader) in all.iter().enumerate() {
            let unreachable =
                |why| format!("cannot reach node {node} through {}: {why}", rail.name);
            rail.address.reaches(&leader.gate.port).map_err(unreachable)?;
            let to = is_dc.then(|| rail.dc_destination(&leader.gate));
            nodes.push((leader, to.transpose().map_err(explain)?));
        }
        if is_dc {
            qps.push(rail.dc_initiator(completions, DEPTH).map_err(explain)?);
        } else {
            let new = |_| QueuePair::new(completions, Transport::Reliable, DEPTH, None);
            (*qps, *target) =
                (all.iter().map(new).collect::<Result<_, _>>().map_err(explain)?, None);
        }
        Ok(qps.iter().map(QueuePair::number).collect())
    }

    /// `theirs` is the number of each node's RC queue pair for this one.
    pub fn connect(&mut self, theirs: impl Iterator<Item = u32>) -> Result<(), String> {
        let (Sends { qps, nodes, .. }, psn) = (&mut self.sends, self.address.gate.key.get());
        for ((ours, (leader, _)), qp) in qps.iter_mut().zip(nodes).zip(theirs) {
            let gate = Gate { qp: qp.into(), ..leader.gate };
            self.rail.start_rc(ours, &gate, psn, Access::WRITE).map_err(explain)?;
        }
        Ok(())
    }

    /// Whether the running call has posted a write.
    pub fn has_begun(&self) -> bool {
        self.sends.cursor != (0, 0)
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
            for write in &mut self.sends.in_flight {
                write.take_if(|write| *write == (completion.qp, completion.mark));
            }
            if let Some(qp) = self.sends.qps.iter_mut().find(|qp| qp.number() == completion.qp) {
                // SAFETY: a queue pair's completions come in order.
                unsafe { qp.retire(completion.mark) };
            }
            *moves += 1;
        }
        let (address, key) = (self.address.base.get(), self.registration.local_key);
        let slots = match &mut self.transposer {
            _ if tiles.block == 0 => return Ok(true),
            Ok(transposer) => CHUNKS * usize::from(transposer.prepare(tiles, address, key)?),
            Err(_) => WRITES,
        };
        while self.sends.cursor.0 < self.sends.nodes.len()
            && let Some(slot) = self.sends.in_flight[..slots].iter().position(Option::is_none)
        {
            let posted = self.write(tiles, slot, sums).ok_or("it refused a work entry")?;
            (self.sends.in_flight[slot], *moves) = (Some(posted), *moves + 1);
        }
        let Sends { nodes, cursor, in_flight, .. } = &mut self.sends;
        let is_over = cursor.0 == nodes.len() && *in_flight == [None; WRITES];
        if is_over {
            *cursor = (0, 0);
        }
        Ok(is_over)
    }

    /// Posts the next write, after the work that makes its bytes.
    fn write(&mut self, tiles: &Tiles<'_>, slot: usize, sums: &mut Writes) -> Option<(u32, u16)> {
        let Sends { qps, nodes, cursor, .. } = &mut self.sends;
        // Each leader starts with the next node, so that they do not all write to the same.
        let node = (tiles.node as usize + 1 + cursor.0) % nodes.len();
        let (leader, to) = (nodes[node].0, nodes[node].1.as_ref());
        let (qp, node) = (&mut qps[if to.is_some() { 0 } else { node }], node as u32);
        let landing = leader.base.get().wrapping_add(tiles.landing(tiles.node, node) as u64);
        let mut remote = Remote { address: landing, key: leader.key.get() };
        let next_node = (cursor.0 + 1, 0);
        let (data, order) = if let Ok(transposer) = &self.transposer {
            let mut rest = tiles.tiles(node).skip(cursor.1).peekable();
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
            *cursor = rest.peek().map_or(next_node, |_| (cursor.0, cursor.1 + taken));
            sums.tiles += taken as u64;
            (transposer.chunk(slot * CHUNK, length), Order::Jobs)
        } else {
            // SAFETY: both lie in the shared memory, in parts that are this rank's until the call ends.
            tiles.transpose(node, |from, to| unsafe {
                self.base.add(to).copy_from_nonoverlapping(self.base.add(from), tiles.block)
            });
            let outgoing = tiles.outgoing(node);
            (*cursor, sums.copied) = (next_node, sums.copied + outgoing.len() as u64);
            let address = self.address.base.get() + outgoing.start as u64;
            let (length, key) = (outgoing.len() as u32, self.registration.local_key);
            (Slice { address, length, key }, Order::Relaxed)
        };
        let work = Work::new(Operation::Write(remote), Data::Registered(data));
        // SAFETY: as above.
        let mark = unsafe { qp.post(&Work { to, signal: true, order, ..work }) }?;
        (sums.count, sums.bytes) = (sums.count + 1, sums.bytes + u64::from(data.length));
        Some((qp.number(), mark))
    }
}
