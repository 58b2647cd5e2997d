//! A UD queue pair, as a link for the core's reliable connections.

use super::buffers::{Arrival, Buffers, Inlet};
use super::sender::Sender;
use super::{Rail, explain};
use sinew_base::sys;
use sinew_base::tables::Growing;
use sinew_base::transport::WorkerContext;
use sinew_core::table::PeerMap;
use sinew_core::ud::Link;
use sinew_core::{Nanos, Peer};
use sinew_hw::verbs::{Completions, Error, Mode, QueuePair, Transport};
use sinew_hw::{Data, Destination, Failure, Operation, Order, Work};
use std::collections::VecDeque;
use std::sync::Arc;

/// Any number with its top bit clear would do. Each datagram has its own keyed checksum.
const QKEY: u32 = 0x5349_4e57;
/// The card leaves this much room for a global header in front of each datagram.
pub const GLOBAL_HEADER: usize = 40;
/// The most datagrams that wait for room in the send queue. Further ones are lost, and sent again.
const WAITING: usize = 1024;
/// A queue pair that has failed is started again no more often than this.
const REST: Nanos = Nanos::millis(50);

pub(super) struct Queues {
    rail: Arc<Rail>,
    sender: Sender<u16>,
    inlet: Inlet,
    outgoing: Buffers,
    pub completions: Completions,
    arrived: VecDeque<Arrival>,
    /// Why the queue pair has stopped, and when to start it again.
    broken: Option<(Failure, Nanos)>,
    /// Whether anything has completed since this was last cleared.
    pub progressed: bool,
}

impl Queues {
    pub fn new(rail: &Arc<Rail>, mode: Mode, depth: u16) -> Result<Queues, Error> {
        let (device, mtu, sends) = (&rail.device, usize::from(rail.port.mtu), (depth / 2).min(256));
        let (incoming, outgoing) =
            (Buffers::new(device, depth, mtu + 64)?, Buffers::new(device, sends, mtu)?);
        let completions = Completions::new(device, depth + sends, mode)?;
        let mut qp = QueuePair::new(
            &completions,
            Transport::Datagram { receives: depth, qkey: QKEY },
            sends,
            None,
        )?;
        let receives = qp.start(&rail.own_link())?.expect("UD has a receive queue");
        let (sender, mut inlet) = (Sender::new(qp, sends), Inlet { receives, buffers: incoming });
        inlet.post(true);
        Ok(Queues {
            rail: rail.clone(),
            sender,
            inlet,
            outgoing,
            completions,
            arrived: VecDeque::with_capacity(depth.into()),
            broken: None,
            progressed: false,
        })
    }

    pub fn number(&self) -> u32 {
        self.sender.qp.number()
    }

    pub fn depth(&self) -> usize {
        self.inlet.buffers.count()
    }

    #[inline]
    fn drain(&mut self) {
        while let Some((completion, scattered)) = self.completions.poll() {
            self.progressed = true;
            if let Err(failure) = completion.outcome {
                self.broken.get_or_insert((failure, sys::now() + REST));
            } else if completion.is_receive {
                self.arrived.extend(self.inlet.land(&completion, scattered));
            } else {
                self.outgoing.free.extend(self.sender.complete(completion.mark));
            }
        }
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.sender.has_room() && !self.outgoing.free.is_empty()
    }

    /// There must be room.
    #[inline]
    fn post(&mut self, to: &Destination, length: usize, fill: impl FnOnce(&mut [u8])) {
        let Some(slot) = self.outgoing.free.pop() else { return };
        let (slice, bytes) = (self.outgoing.slice(slot, length), self.outgoing.bytes(slot, length));
        fill(bytes);
        let is_short = length <= self.sender.qp.inline();
        let data = if is_short { Data::Inline(&[bytes]) } else { Data::Registered(slice) };
        let work = Work {
            operation: Operation::Send,
            data,
            to: Some(to),
            signal: false,
            order: Order::Relaxed,
        };
        // SAFETY: the slot is kept until the completion, and the lane's lock is held.
        let posted = unsafe { self.sender.post(work, (!is_short).then_some(slot)) };
        if is_short || posted.is_err() {
            self.outgoing.free.push(slot);
        }
        if posted.is_err() {
            self.broken.get_or_insert((Failure::LocalOperation, sys::now() + REST));
        }
    }

    /// Peers know its number, so it is reset and not replaced. What it held is lost, like any datagram.
    #[cold]
    fn restart(&mut self) -> Result<(), Error> {
        self.sender.qp.reset()?;
        // Only now has the card stopped flushing.
        self.drain();
        self.outgoing.free.extend(self.sender.abandon());
        self.inlet.receives =
            self.sender.qp.start(&self.rail.own_link())?.expect("UD has a receive queue");
        (self.inlet.buffers.free, self.broken) = ((0..self.depth() as u16).collect(), None);
        self.arrived.clear();
        self.inlet.post(true);
        Ok(())
    }
}

impl Drop for Queues {
    /// What has been posted last is often the answer to a close packet, and must leave before the queue pair goes.
    fn drop(&mut self) {
        if self.sender.open == 0 {
            return;
        }
        let (own, deadline) = (self.rail.way(&self.rail.address), sys::now() + REST + REST);
        while self.sender.open > 0 && self.broken.is_none() && sys::now() < deadline {
            if let Some(own) =
                own.as_ref().ok().filter(|_| self.sender.quiet > 0 && self.sender.has_room())
            {
                // It is only there for its completion: with this key nobody receives it.
                let to = Some(&own.to_datagram(self.number(), QKEY + 1));
                // SAFETY: it has no data, and nothing else uses the device now.
                let _ = unsafe {
                    self.sender.post(
                        Work {
                            operation: Operation::Send,
                            data: Data::Inline(&[]),
                            to,
                            signal: true,
                            order: Order::Relaxed,
                        },
                        None,
                    )
                };
            }
            std::thread::yield_now();
            self.drain();
        }
    }
}

pub(super) struct Wire {
    pub context: Arc<WorkerContext>,
    pub queues: Queues,
    /// The way to each peer, and its MTU.
    paths: PeerMap<Option<(Destination, u16)>, Growing>,
    waiting: VecDeque<(Destination, Vec<u8>)>,
    /// Why the last way that could not be found was not.
    pub unresolved: Option<Error>,
}

impl Wire {
    pub fn new(context: Arc<WorkerContext>, queues: Queues) -> Wire {
        Wire {
            context,
            queues,
            paths: PeerMap::default(),
            waiting: VecDeque::new(),
            unresolved: None,
        }
    }

    /// The number is another's from now on.
    pub fn forget(&mut self, guest: Peer) {
        self.paths.get_mut(guest).map(Option::take);
    }

    #[inline]
    fn find(&mut self, peer: Peer) {
        if let Ok(path @ None) = self.paths.entry(peer, || None) {
            let (rail, theirs) = (&self.queues.rail, self.context.contact(peer).header.card);
            let way = rail.way(&theirs.port).map_err(|error| self.unresolved = Some(error));
            *path = way
                .ok()
                .map(|way| (way.to_datagram(theirs.qp.get(), QKEY), rail.mtu(&theirs.port)));
        }
    }

    pub fn deadline(&self) -> Nanos {
        if self.queues.arrived.is_empty() {
            self.queues.broken.map_or(Nanos::NEVER, |broken| broken.1)
        } else {
            Nanos(0)
        }
    }
}

impl Link for Wire {
    #[inline]
    fn now(&self) -> Nanos {
        sys::now()
    }

    #[inline]
    fn mtu(&mut self, to: Peer) -> usize {
        self.find(to);
        self.paths.get(to).and_then(Option::as_ref).map_or(256, |path| path.1.into())
    }

    #[inline]
    fn send(&mut self, to: Peer, length: usize, fill: impl FnOnce(&mut [u8])) {
        self.find(to);
        let Some(Some((to, _))) = self.paths.get(to).filter(|_| self.queues.broken.is_none())
        else {
            return;
        };
        if !self.queues.has_room() {
            self.queues.drain();
        }
        if self.queues.has_room() && self.waiting.is_empty() {
            self.queues.post(to, length, fill);
        } else if self.waiting.len() < WAITING {
            let mut datagram = vec![0; length];
            fill(&mut datagram);
            self.waiting.push_back((to.clone(), datagram));
        }
    }

    #[inline]
    fn receive(&mut self, mut each: impl FnMut(&[u8]) -> Option<Peer>) {
        self.queues.drain();
        let Queues { inlet, arrived, broken, rail, .. } = &mut self.queues;
        for Arrival { slot, length } in arrived.drain(..) {
            each(
                inlet.buffers.bytes(slot, length as usize).get(GLOBAL_HEADER..).unwrap_or_default(),
            );
            inlet.buffers.free.push(slot);
            inlet.post(false);
        }
        if let Some((failure, due)) = broken.as_mut().filter(|broken| sys::now() >= broken.1) {
            *due = sys::now() + REST;
            self.context.log.info(format_args!(
                "the UD queue pair on {} is started again: {failure}",
                rail.name
            ));
            self.queues.restart().unwrap_or_else(|error| self.context.log.info(explain(error)));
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
