//! A node's multicast queues, which behave as a card's do.

use sinew_core::Nanos;
use sinew_core::mcast::{Limits, MAX_GROUPS, Medium};
use sinew_core::memory::Segment;
use sinew_core::wire::Label;
use std::collections::VecDeque;
use std::rc::Rc;
use zerocopy::IntoBytes;

#[derive(Clone, Default)]
struct Queue {
    posted: VecDeque<(u32, Segment)>,
    /// Each with its slot and its length.
    filled: VecDeque<(u32, usize)>,
}

/// A [`Medium`] whose packets its owner carries. One that finds no receive is lost.
#[derive(Default)]
pub struct SimulatedNic {
    pub(crate) now: Nanos,
    stride: usize,
    slots: Vec<u8>,
    /// Which slots are posted, or filled and not yet polled.
    lent: Vec<bool>,
    queues: Vec<Queue>,
    outgoing: Vec<(u32, Rc<[u8]>)>,
}

impl SimulatedNic {
    /// With the slots of these limits.
    pub fn new(limits: Limits) -> SimulatedNic {
        let (stride, depth) = (Label::SIZE + limits.packet, limits.depth as usize);
        let queues = vec![Default::default(); limits.groups(MAX_GROUPS) as usize];
        let (slots, lent) = (vec![0; stride * depth], vec![false; depth]);
        SimulatedNic { stride, slots, lent, queues, ..SimulatedNic::default() }
    }

    /// Fills a group's oldest receive, with as much of the packet as fits. Returns whether there was one.
    pub fn arrive(&mut self, group: u32, packet: &[u8]) -> bool {
        let Some(queue) = self.queues.get_mut(group as usize) else { return false };
        let Some((slot, place)) = queue.posted.pop_front() else { return false };
        let packet = &packet[..packet.len().min(self.stride)];
        let room = &mut self.slots[slot as usize * self.stride..][..packet.len()];
        let (start, end) =
            (Label::SIZE.min(packet.len()), (Label::SIZE + place.length).min(packet.len()));
        room[..start].copy_from_slice(&packet[..start]);
        room[end..].copy_from_slice(&packet[end..]);
        // SAFETY: the place is lent to this receive, and the length is within it.
        unsafe { place.base.copy_from(packet[start..].as_ptr(), end - start) };
        queue.filled.push_back((slot, packet.len()));
        true
    }

    /// Takes the packets that it has sent, each with its group.
    pub fn departures(&mut self) -> Vec<(u32, Rc<[u8]>)> {
        std::mem::take(&mut self.outgoing)
    }
}

impl Medium for SimulatedNic {
    fn now(&self) -> Nanos {
        self.now
    }

    unsafe fn begin(&mut self, _: Option<Segment>) {}

    unsafe fn post(&mut self, group: u32, slot: u32, place: Segment) {
        assert!(!self.lent[slot as usize], "slot {slot} is posted twice");
        self.lent[slot as usize] = true;
        self.queues[group as usize].posted.push_back((slot, place));
    }

    unsafe fn send(&mut self, group: u32, label: &Label, payload: Segment) -> bool {
        // SAFETY: the caller's contract.
        let payload = unsafe { std::slice::from_raw_parts(payload.base, payload.length) };
        self.outgoing.push((group, [label.as_bytes(), payload].concat().into()));
        true
    }

    fn flush(&mut self) -> bool {
        true
    }

    fn poll(&mut self, group: u32) -> Option<&[u8]> {
        let (slot, length) = self.queues[group as usize].filled.pop_front()?;
        self.lent[slot as usize] = false;
        Some(&self.slots[slot as usize * self.stride..][..length])
    }

    fn end(&mut self) {
        self.queues.fill(Default::default());
        self.lent.fill(false);
    }

    fn failure(&self) -> Option<&str> {
        None
    }
}
