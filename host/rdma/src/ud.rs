//! A UD queue pair, as a link for the core's reliable connections.

use crate::queues::{Arrival, Buffers, GLOBAL_HEADER, ReceiveQueue, SendQueue};
use crate::rail::{Rail, explain};
use sinew_base::sys;
use sinew_base::tables::Growing;
use sinew_base::transport::WorkerContext;
use sinew_core::table::PeerMap;
use sinew_core::ud::Link;
use sinew_core::{Nanos, Peer};
use sinew_hw::verbs::{Completions, Error, Mode, QueuePair, Transport};
use sinew_hw::{Data, Destination, Failure, Operation, Work};
use std::collections::VecDeque;
use std::sync::Arc;

/// Any number with its top bit clear would do. Each datagram has its own keyed checksum.
const QKEY: u32 = 0x5349_4e57;
/// The most datagrams that wait for room in the send queue. Further ones are lost, and sent again.
const MOST_WAITING: usize = 1024;
/// A queue pair that has failed is restarted no more often than this.
const RESTART_AFTER: Nanos = Nanos::millis(50);

pub struct UdLink {
    context: Arc<WorkerContext>,
    pub queues: UdQueues,
    /// Each peer's destination and MTU.
    paths: PeerMap<Option<(Destination, u16)>, Growing>,
    waiting: VecDeque<(Destination, Vec<u8>)>,
    /// The last failure to make an address handle.
    pub unresolved: Option<Error>,
}

pub struct UdQueues {
    rail: Arc<Rail>,
    /// Each send holds its slot in `outgoing`.
    pub sends: SendQueue<u16>,
    pub incoming: ReceiveQueue,
    outgoing: Buffers,
    pub completions: Completions,
    arrived: VecDeque<Arrival>,
    /// Why the queue pair has stopped, and when to restart it.
    broken: Option<(Failure, Nanos)>,
    /// Whether anything has completed since this was last cleared.
    pub progressed: bool,
}

impl UdQueues {
    #[inline]
    fn poll(&mut self) {
        while let Some((completion, inline)) = self.completions.poll() {
            self.progressed = true;
            if let Err(failure) = completion.outcome {
                self.broken.get_or_insert((failure, sys::now() + RESTART_AFTER));
            } else if completion.is_receive {
                self.arrived.extend(self.incoming.complete(&completion, inline));
            } else {
                self.outgoing.free.extend(self.sends.complete(completion.mark));
            }
        }
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.sends.has_room() && !self.outgoing.free.is_empty()
    }

    /// There must be room.
    #[inline]
    fn post(&mut self, to: &Destination, length: usize, fill: impl FnOnce(&mut [u8])) {
        let Some(slot) = self.outgoing.free.pop() else { return };
        let (slice, bytes) = (self.outgoing.slice(slot, length), self.outgoing.bytes(slot, length));
        fill(bytes);
        let is_short = length <= self.sends.qp.inline();
        let data = if is_short { Data::Inline(&[bytes]) } else { Data::Registered(slice) };
        let work = Work { to: Some(to), ..Work::new(Operation::Send, data) };
        // SAFETY: the slot is kept until the completion, and the transport's lock is held.
        let posted = unsafe { self.sends.post(work, (!is_short).then_some(slot)) };
        if is_short || posted.is_err() {
            self.outgoing.free.push(slot);
        }
        if posted.is_err() {
            self.broken.get_or_insert((Failure::LocalOperation, sys::now() + RESTART_AFTER));
        }
    }

    /// Peers know its number, so it is reset and not replaced. What it held is lost, like any datagram.
    #[cold]
    fn restart(&mut self) -> Result<(), Error> {
        self.sends.qp.reset()?;
        // Only now has the card stopped flushing.
        self.poll();
        self.outgoing.free.extend(self.sends.abandon());
        self.incoming.receives = self.rail.start_ud(&mut self.sends.qp)?;
        self.incoming.buffers.free = (0..self.incoming.buffers.count).collect();
        self.incoming.post(true);
        self.arrived.clear();
        self.broken = None;
        Ok(())
    }
}

impl Drop for UdQueues {
    /// The last datagram is often the answer to a close packet, and must leave before the queue pair goes.
    fn drop(&mut self) {
        let deadline = sys::now() + Nanos::millis(100);
        while self.sends.outstanding > 0 && self.broken.is_none() && sys::now() < deadline {
            let needs_signal = self.sends.unsignalled > 0 && self.sends.has_room();
            if needs_signal && let Ok(own) = self.rail.address_handle(&self.rail.address) {
                // It is only there for its completion: with this key nobody receives it.
                let to = Some(&own.to_datagram(self.sends.qp.number(), QKEY + 1));
                let work =
                    Work { to, signal: true, ..Work::new(Operation::Send, Data::Inline(&[])) };
                // SAFETY: it has no data, and nothing else uses the device now.
                let _ = unsafe { self.sends.post(work, None) };
            }
            std::thread::yield_now();
            self.poll();
        }
    }
}

impl UdLink {
    pub fn new(
        context: &Arc<WorkerContext>,
        rail: &Arc<Rail>,
        mode: Mode,
        depth: u16,
    ) -> Result<UdLink, Error> {
        let (device, mtu, sends) = (&rail.device, usize::from(rail.port.mtu), (depth / 2).min(256));
        let buffers = Buffers::new(device, depth, mtu + 64)?;
        let outgoing = Buffers::new(device, sends, mtu)?;
        let completions = Completions::new(device, depth + sends, mode)?;
        let transport = Transport::Datagram { receives: depth, qkey: QKEY };
        let mut qp = QueuePair::new(&completions, transport, sends, None)?;
        let mut incoming = ReceiveQueue { receives: rail.start_ud(&mut qp)?, buffers };
        incoming.post(true);
        let queues = UdQueues {
            rail: rail.clone(),
            sends: SendQueue::new(qp, sends),
            incoming,
            outgoing,
            completions,
            arrived: VecDeque::with_capacity(depth.into()),
            broken: None,
            progressed: false,
        };
        let (paths, waiting) = Default::default();
        Ok(UdLink { context: context.clone(), queues, paths, waiting, unresolved: None })
    }

    pub fn forget(&mut self, peer: Peer) {
        self.paths.get_mut(peer).map(Option::take);
    }

    #[inline]
    fn resolve(&mut self, peer: Peer) {
        if let Ok(path @ None) = self.paths.entry(peer, || None) {
            let (rail, theirs) = (&self.queues.rail, self.context.contact(peer).header.card);
            let mtu = rail.towards(&theirs.port).mtu;
            match rail.address_handle(&theirs.port) {
                Ok(handle) => *path = Some((handle.to_datagram(theirs.qp.get(), QKEY), mtu)),
                Err(error) => self.unresolved = Some(error),
            }
        }
    }

    pub fn deadline(&self) -> Nanos {
        let restart = self.queues.broken.map_or(Nanos::NEVER, |broken| broken.1);
        if self.queues.arrived.is_empty() { restart } else { Nanos(0) }
    }
}

impl Link for UdLink {
    #[inline]
    fn now(&self) -> Nanos {
        sys::now()
    }

    #[inline]
    fn mtu(&mut self, to: Peer) -> usize {
        self.resolve(to);
        self.paths.get(to).and_then(Option::as_ref).map_or(256, |path| path.1.into())
    }

    #[inline]
    fn send(&mut self, to: Peer, length: usize, fill: impl FnOnce(&mut [u8])) {
        self.resolve(to);
        let (Some(Some((to, _))), None) = (self.paths.get(to), self.queues.broken) else { return };
        if !self.queues.has_room() {
            self.queues.poll();
        }
        if self.queues.has_room() && self.waiting.is_empty() {
            self.queues.post(to, length, fill);
        } else if self.waiting.len() < MOST_WAITING {
            let mut datagram = vec![0; length];
            fill(&mut datagram);
            self.waiting.push_back((to.clone(), datagram));
        }
    }

    #[inline]
    fn receive(&mut self, mut each: impl FnMut(&[u8]) -> Option<Peer>) {
        self.queues.poll();
        let UdQueues { incoming, arrived, broken, rail, .. } = &mut self.queues;
        for Arrival { slot, length } in arrived.drain(..) {
            let bytes = incoming.buffers.bytes(slot, length as usize);
            each(bytes.get(GLOBAL_HEADER..).unwrap_or_default());
            incoming.buffers.free.push(slot);
            incoming.post(false);
        }
        if let Some((failure, due)) = broken.as_mut().filter(|broken| sys::now() >= broken.1) {
            let (log, name) = (&self.context.log, &rail.name);
            *due = sys::now() + RESTART_AFTER;
            log.info(format_args!("the UD queue pair on {name} is started again: {failure}"));
            self.queues.restart().unwrap_or_else(|error| log.info(explain(error)));
        }
        self.flush();
    }

    #[inline]
    fn flush(&mut self) {
        while self.queues.has_room()
            && let Some((to, datagram)) = self.waiting.pop_front()
        {
            self.queues.post(&to, datagram.len(), |room| room.copy_from_slice(&datagram));
        }
    }
}
