//! UD multicast, with a queue pair for each group.
//!
//! A receive cannot be taken back, so a queue pair that is left with any when a call ends is destroyed
//! and made anew.

use super::Joined;
use crate::settings::Settings;
use crate::sys;
use crate::transport::card::{Buffers, GLOBAL_HEADER, Rail, Sender, explain};
use sinew_core::mcast::{Limits, Medium};
use sinew_core::memory::Segment;
use sinew_core::wire::Label;
use sinew_core::{Nanos, config};
use sinew_hw::verbs::{
    Access, AddressHandle, Completions, Error, Group, Joiner, Mode, QueuePair, Receives,
    Registration, Transport,
};
use sinew_hw::{Data, Destination, Operation, Slice, Work};
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use zerocopy::IntoBytes;

const HEAD: usize = GLOBAL_HEADER + Label::SIZE;

/// A queue pair that is attached to a group. Each send's note is its slot.
struct Pair {
    sender: Sender<u16>,
    receives: Receives,
    /// How many receives have not completed, and the lengths of those that have.
    posted: usize,
    filled: VecDeque<usize>,
}

/// Its fields are dropped in order: nothing that a queue pair uses goes before it.
pub(super) struct Queues {
    pairs: Vec<Option<Pair>>,
    groups: Vec<(Group, Destination)>,
    /// The call's buffer, on the zero-copy path.
    lent: Option<Registration>,
    incoming: Buffers,
    outgoing: Buffers,
    completions: Completions,
    _joiner: Joiner,
    rail: Arc<Rail>,
    mtu: usize,
    trouble: Option<String>,
}

impl Queues {
    /// `ours` is the address of the port's interface, and `mtu` that of its groups.
    pub fn new(
        settings: &Settings,
        rail: Arc<Rail>,
        (ours, mtu): (IpAddr, u16),
        addresses: &[SocketAddr],
        depth: u32,
    ) -> Result<Queues, String> {
        let mut joiner = Joiner::load().map_err(|why| {
            format!("cannot load librdmacm: {why}; install librdmacm1, or rdma-core")
        })?;
        let (device, sends) =
            (&rail.device, settings.count(&config::MCAST_SEND_DEPTH).unwrap_or(128) as u16);
        let millis = (settings.timeout().0 / 8_000_000).min(5000) as i32;
        let open = || {
            joiner.bind(device, ours)?;
            let join = |address: &SocketAddr| {
                let mut group = joiner.join(address.ip(), millis)?;
                // On InfiniBand the subnet manager has given the group its own.
                if rail.port.is_ethernet {
                    (group.path.service_level, group.path.traffic_class) =
                        (rail.link.path.service_level, rail.link.path.traffic_class);
                }
                Ok((
                    group,
                    AddressHandle::new(device, &group.path)?.to_datagram(group.qp, group.qkey),
                ))
            };
            let mut queues = Queues {
                groups: addresses.iter().map(join).collect::<Result<_, Error>>()?,
                pairs: Vec::new(),
                lent: None,
                // Another job's packet may be as long as the port allows.
                incoming: Buffers::new(device, depth as u16, HEAD + usize::from(rail.port.mtu))?,
                outgoing: Buffers::new(device, sends, mtu.into())?,
                completions: Completions::new(device, depth as u16 + sends, Mode::Verbs)?,
                _joiner: joiner,
                rail: rail.clone(),
                mtu: mtu.into(),
                trouble: None,
            };
            queues.pairs = queues
                .groups
                .iter()
                .map(|group| queues.attach(group.0).map(Some))
                .collect::<Result<_, _>>()?;
            Ok(queues)
        };
        open().map_err(explain)
    }

    fn attach(&self, group: Group) -> Result<Pair, Error> {
        let (receives, sends) = (self.incoming.count() as u16, self.outgoing.count() as u16);
        let mut qp = QueuePair::new(
            &self.completions,
            Transport::Multicast { receives, group },
            sends,
            None,
        )?;
        let receives = qp.start(&self.rail.own_link())?.expect("UD has a receive queue");
        Ok(Pair { sender: Sender::new(qp, sends), receives, posted: 0, filled: VecDeque::new() })
    }

    fn drain(&mut self) {
        while let Some((completion, _)) = self.completions.poll() {
            let Some(pair) = self
                .pairs
                .iter_mut()
                .flatten()
                .find(|pair| pair.sender.qp.number() == completion.qp)
            else {
                continue;
            };
            match completion.outcome {
                Err(failure) => {
                    _ = self
                        .trouble
                        .get_or_insert_with(|| format!("had its multicast queue fail: {failure}"))
                }
                Ok(()) if completion.is_receive => {
                    pair.posted -= 1;
                    pair.filled
                        .push_back((completion.length as usize).saturating_sub(GLOBAL_HEADER));
                }
                Ok(()) => self.outgoing.free.extend(pair.sender.complete(completion.mark)),
            }
        }
    }

    /// Part of the call's buffer, or nothing if that is not registered.
    fn slice(&self, bytes: Segment) -> Slice {
        let registered = |lent: &Registration| Slice {
            address: bytes.base.addr() as u64,
            length: bytes.length as u32,
            key: lent.local_key,
        };
        self.lent.as_ref().map(registered).unwrap_or_default()
    }

    fn refuse(&mut self, what: &str) {
        self.trouble
            .get_or_insert_with(|| format!("had a multicast {what} refused by {}", self.rail.name));
    }
}

impl Joined for Queues {
    fn capacity(&self) -> (usize, u32) {
        (self.mtu - Label::SIZE, self.incoming.count() as u32)
    }

    fn settle(&mut self, _: Limits) {}

    fn trouble(&self) -> Option<String> {
        self.trouble.clone()
    }
}

impl Medium for Queues {
    fn now(&self) -> Nanos {
        sys::now()
    }

    unsafe fn begin(&mut self, buffer: Option<Segment>) {
        // SAFETY: the caller's contract, and no peer is given access.
        let pin = |Segment { base, length }| unsafe {
            Registration::new(&self.rail.device, base, length, Access::LOCAL_WRITE)
        };
        match buffer.map(pin).transpose() {
            Ok(lent) => self.lent = lent,
            Err(error) => _ = self.trouble.get_or_insert(explain(error)),
        }
    }

    unsafe fn post(&mut self, group: u32, slot: u32, place: Segment) {
        let (whole, place) = (self.incoming.slice(slot as u16, usize::MAX), self.slice(place));
        let Some(pair) = self.pairs[group as usize].as_mut().filter(|_| self.trouble.is_none())
        else {
            return;
        };
        let skipped = HEAD as u32 + place.length;
        let rest = Slice {
            address: whole.address + u64::from(skipped),
            length: whole.length - skipped,
            ..whole
        };
        // SAFETY: the caller's contract, and `end` destroys a queue pair that still has a receive.
        match unsafe {
            pair.receives
                .post_pieces(slot as u16, [Slice { length: HEAD as u32, ..whole }, place, rest])
        } {
            true => pair.posted += 1,
            false => self.refuse("receive"),
        }
    }

    unsafe fn send(&mut self, group: u32, label: &Label, payload: Segment) -> bool {
        let lent = self.slice(payload);
        let Some(pair) = self.pairs[group as usize].as_mut().filter(|_| self.trouble.is_none())
        else {
            return false;
        };
        let Some(slot) = self.outgoing.free.pop() else { return false };
        let copied = payload.length - lent.length as usize;
        let (front, staged) =
            self.outgoing.bytes(slot, Label::SIZE + copied).split_at_mut(Label::SIZE);
        front.copy_from_slice(label.as_bytes());
        // SAFETY: the caller's contract.
        staged.copy_from_slice(unsafe { std::slice::from_raw_parts(payload.base, copied) });
        let pieces = [self.outgoing.slice(slot, Label::SIZE + copied), lent];
        let data =
            if lent.length == 0 { Data::Registered(pieces[0]) } else { Data::Gathered(&pieces) };
        let work =
            Work { to: Some(&self.groups[group as usize].1), ..Work::new(Operation::Send, data) };
        // SAFETY: the slot is kept until the completion, and `end` destroys a queue pair that still has
        // a send. The device is this medium's alone.
        let is_posted = unsafe { pair.sender.post(work, Some(slot)) }.is_ok();
        (!is_posted).then(|| self.refuse("send"));
        is_posted
    }

    fn flush(&mut self) -> bool {
        self.drain();
        self.outgoing.free.len() == self.outgoing.count() || self.trouble.is_some()
    }

    fn poll(&mut self, group: u32) -> Option<usize> {
        self.pairs[group as usize].as_ref()?.filled.is_empty().then(|| self.drain());
        self.pairs[group as usize].as_mut()?.filled.pop_front()
    }

    fn slot(&self, slot: u32) -> &[u8] {
        &self.incoming.read(slot as u16)[GLOBAL_HEADER..]
    }

    fn end(&mut self) {
        self.drain();
        for pair in &mut self.pairs {
            pair.iter_mut().for_each(|pair| pair.filled.clear());
            let stopped = pair.take_if(|pair| pair.posted > 0 || pair.sender.open > 0);
            self.outgoing
                .free
                .extend(stopped.into_iter().flat_map(|mut pair| pair.sender.abandon()));
        }
        self.lent = None;
        self.drain();
        for group in 0..self.pairs.len() {
            if self.pairs[group].is_none() && self.trouble.is_none() {
                self.pairs[group] = self
                    .attach(self.groups[group].0)
                    .map_err(|error| self.trouble = Some(explain(error)))
                    .ok();
            }
        }
    }

    fn is_broken(&self) -> bool {
        self.trouble.is_some()
    }
}
