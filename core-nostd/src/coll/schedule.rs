//! The vocabulary that algorithms are written in.

use super::Shape;
use core::ops::Range;

/// The most sends and receives that one step may have.
pub const MAX_TRANSFERS: usize = 64;
/// The highest radix.
pub const MAX_RADIX: u32 = 16;

crate::text::named! {
    /// A family of algorithms, and the means that they use.
    Provider:
    Shm "shm" "A [`TeamSegment`](super::segment::TeamSegment) that the team's ranks on a node share.";
    P2p "p2p" "Tagged messages, on any lane.";
    Mcast "mcast" "[Multicast](crate::mcast) among the leaders of the nodes.";
    Mlx5 "mlx5" "The leaders' cards, on [`Tiles`](super::Tiles). A node's ranks share one scratch.";
}

impl Provider {
    /// Whether its schedules [hand over](Actions::hand_over) to the network.
    pub const fn offloads(self) -> bool {
        matches!(self, Provider::Mcast | Provider::Mlx5)
    }
}

/// One of a collective's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    /// The caller's data. It is only read.
    Input,
    /// The caller's result.
    Output,
    /// Working room, of the size that [`Algorithm::room`] gives.
    Scratch,
    /// The slot on the team segment of the rank that has this number in its node, for this step only. Its owner may
    /// write it until it has published, and others may read it from then on.
    Slot(u32),
}

/// A range of bytes in one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Which buffer.
    pub area: Area,
    /// Where it starts. That means nothing if it is empty.
    pub offset: usize,
    /// How long it is.
    pub length: usize,
}

impl Span {
    /// No bytes: a message of it is a signal.
    pub const NOTHING: Span = Area::Scratch.span(0, 0);

    /// The `length` bytes that start `offset` bytes into this span.
    #[inline]
    pub(crate) const fn part(self, offset: usize, length: usize) -> Span {
        self.area.span(self.offset.wrapping_add(offset), length)
    }

    /// Piece `number`, when it is cut every `piece` bytes. Those past its end are empty.
    #[inline]
    pub(crate) fn piece(self, piece: usize, number: u32) -> Span {
        let offset = self.length.min(piece * number as usize);
        self.part(offset, piece.min(self.length - offset))
    }

    /// Shares `first..end`, when its elements of `unit` bytes are dealt into `shares` runs.
    #[inline]
    pub(crate) fn shares(self, unit: usize, shares: u32, first: u32, end: u32) -> Span {
        let count = self.length.checked_div(unit).unwrap_or(0);
        let (each, extra) = (count / shares as usize, count % shares as usize);
        let start = |share: u32| (each * share as usize + extra.min(share as usize)) * unit;
        self.part(start(first), start(end) - start(first))
    }

    /// The span of the same length that lies `number` lengths further on.
    #[inline]
    pub(crate) const fn nth(self, number: u32) -> Span {
        self.part(self.length * number as usize, self.length)
    }

    /// As many bytes from its start as `other` has.
    #[inline]
    pub(crate) const fn like(self, other: Span) -> Span {
        self.part(0, other.length)
    }
}

impl Area {
    #[inline]
    pub(crate) const fn span(self, offset: usize, length: usize) -> Span {
        Span { area: self, offset, length }
    }
}

/// What a step does, in order.
///
/// A schedule of `p2p` sends and receives. Its transfers start at once and all end before the next
/// step begins, and messages between two ranks match in the order that they are named.
///
/// A schedule of `shm` publishes and uses slots. All ranks of a node have the same number of steps, or *rounds*,
/// and reading another's slot, even no bytes of it, waits for that rank to publish.
pub trait Actions {
    /// Starts sending `data` to a rank of the team.
    fn send(&mut self, to: u32, data: Span);
    /// Starts receiving exactly `room` from a rank of the team.
    fn receive(&mut self, from: u32, room: Span);
    /// Lets the others read this rank's slot.
    fn publish(&mut self) {}
    /// The same, for these ranks of the node alone. So it need not ask after any other before it uses the slot again.
    fn publish_to(&mut self, _readers: &mut dyn Iterator<Item = u32>) {
        self.publish();
    }
    /// Has a leader take part in its node's rounds until so many have ended, or all. It is alone in its step.
    fn rounds(&mut self, _until: u32) {}
    /// Copies between spans of one length. They are the same or do not overlap.
    fn copy(&mut self, from: Span, to: Span);
    /// Copies out a `slot` that nobody else reads, and refills its start from `next`. It is this
    /// rank's own slot in the next step.
    fn trade(&mut self, _slot: Span, _to: Span, _next: Span) {}
    /// `to = left ∘ right`, element by element. Spans are the same or do not overlap.
    fn reduce(&mut self, left: Span, right: Span, to: Span);
    /// Offers what the leaders do among themselves to the provider's own means. It is alone in its
    /// step, and the steps after it do the same with messages.
    fn hand_over(&mut self) {}
    /// Whether those means have done it, so that those steps are left out.
    fn was_taken(&self) -> bool {
        false
    }
}

/// Lets an algorithm be written as its phases one after another, while only one step is acted on.
pub(crate) struct Steps<'a> {
    wanted: usize,
    counted: usize,
    actions: &'a mut dyn Actions,
}

impl Steps<'_> {
    /// A phase of `count` steps. If the wanted step is among them, `act` gets its number there.
    #[inline]
    pub fn phase(&mut self, count: u32, act: impl FnOnce(u32, &mut dyn Actions)) {
        let step = self.wanted.checked_sub(self.counted);
        if let Some(step) = step.filter(|&step| step < count as usize) {
            act(step as u32, self.actions);
        }
        self.counted += count as usize;
    }

    /// A phase of one step, if `condition` holds.
    #[inline]
    pub fn once_if(&mut self, condition: bool, act: impl FnOnce(&mut dyn Actions)) {
        self.phase(condition.into(), |_, actions| act(actions));
    }

    /// A phase of one step.
    #[inline]
    pub fn once(&mut self, act: impl FnOnce(&mut dyn Actions)) {
        self.once_if(true, act);
    }

    /// A phase that acts on each of `all`, with as many in a step as may each send and receive.
    pub fn windows(&mut self, all: Range<u32>, mut act: impl FnMut(u32, &mut dyn Actions)) {
        const WINDOW: usize = MAX_TRANSFERS / 2;
        self.phase(all.len().div_ceil(WINDOW) as u32, |number, step| {
            all.skip(number as usize * WINDOW).take(WINDOW).for_each(|each| act(each, step));
        });
    }

    /// A step that hands over, and the phases that stand in for it.
    pub fn hand_over(&mut self, instead: impl FnOnce(&mut Steps<'_>)) {
        self.once(|step| step.hand_over());
        if !self.actions.was_taken() {
            instead(self);
        }
    }

    /// The phases of a part of the team, whose ranks `rank_of` turns into the team's.
    pub fn among(&mut self, rank_of: &dyn Fn(u32) -> u32, phases: impl FnOnce(&mut Steps<'_>)) {
        self.translated(rank_of, &|span| span, phases);
    }

    /// The phases of a part of the data, whose spans `place` turns into the call's.
    pub fn placed(&mut self, place: &dyn Fn(Span) -> Span, phases: impl FnOnce(&mut Steps<'_>)) {
        self.translated(&|rank| rank, place, phases);
    }

    fn translated(
        &mut self,
        rank_of: &dyn Fn(u32) -> u32,
        place: &dyn Fn(Span) -> Span,
        phases: impl FnOnce(&mut Steps<'_>),
    ) {
        let actions = &mut Translated { rank_of, place, actions: self.actions };
        let mut inner = Steps { wanted: self.wanted, counted: self.counted, actions };
        phases(&mut inner);
        self.counted = inner.counted;
    }

    /// The same `phases` for each number below `count`, which is at least 1. They must have as many steps each time.
    pub fn repeat(&mut self, count: u32, phases: impl Fn(u32, &mut Steps<'_>)) {
        let start = self.counted;
        phases(0, self);
        let each = self.counted - start;
        let turn = self.wanted.saturating_sub(start) / each.max(1);
        if (1..count as usize).contains(&turn) {
            self.counted = start + turn * each;
            phases(turn as u32, self);
        }
        self.counted = start + count as usize * each;
    }
}

struct Translated<'a> {
    rank_of: &'a dyn Fn(u32) -> u32,
    place: &'a dyn Fn(Span) -> Span,
    actions: &'a mut dyn Actions,
}

impl Actions for Translated<'_> {
    fn send(&mut self, to: u32, data: Span) {
        self.actions.send((self.rank_of)(to), (self.place)(data));
    }

    fn receive(&mut self, from: u32, room: Span) {
        self.actions.receive((self.rank_of)(from), (self.place)(room));
    }

    fn copy(&mut self, from: Span, to: Span) {
        self.actions.copy((self.place)(from), (self.place)(to));
    }

    fn reduce(&mut self, left: Span, right: Span, to: Span) {
        let [left, right, to] = [left, right, to].map(self.place);
        self.actions.reduce(left, right, to);
    }
}

/// Stands by while steps are only counted.
struct Idle;

impl Actions for Idle {
    fn send(&mut self, _: u32, _: Span) {}
    fn receive(&mut self, _: u32, _: Span) {}
    fn copy(&mut self, _: Span, _: Span) {}
    fn reduce(&mut self, _: Span, _: Span, _: Span) {}
}

bitflags::bitflags! {
    /// What an algorithm asks of a call, and which of the shape's parameters it reads.
    #[derive(Clone, Copy, Debug)]
    pub(crate) struct Uses: u8 {
        const COMMUTING = 1;
        const NODES = 2;
        const RADIX = 4;
        const SEGMENT = 8;
        const TRADES = 16;
        const STREAMS = 32;
        /// It keeps the order of operands on a team of two, though it needs `COMMUTING`.
        const ORDERS_TWO = 64;
    }
}

/// One way of doing a collective. [`Collective::algorithms`](super::Collective::algorithms) lists them.
#[derive(Debug)]
pub struct Algorithm {
    pub(crate) provider: Provider,
    pub(crate) name: &'static str,
    pub(crate) uses: Uses,
    pub(crate) schedule: fn(&Shape<'_>, &mut Steps<'_>),
    pub(crate) room: fn(&Shape<'_>) -> usize,
    pub(crate) network: Option<&'static Network>,
}

/// What the nodes' leaders do in an algorithm that works by levels.
#[derive(Debug)]
pub(crate) struct Network {
    pub messages: Algorithm,
    pub name: fn(&Shape<'_>) -> &'static str,
}

impl Algorithm {
    /// What it runs on.
    #[inline]
    pub fn provider(&self) -> Provider {
        self.provider
    }

    /// The name that reports and settings use.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether it combines operands in rank order, as an operation that does not commute needs.
    pub fn keeps_order(&self) -> bool {
        !self.uses.contains(Uses::COMMUTING)
    }

    /// Whether it does so at least on a team of two, where a ring has no way round but the direct one.
    pub fn keeps_order_of_two(&self) -> bool {
        self.keeps_order() || self.uses.contains(Uses::ORDERS_TWO)
    }

    /// Whether it works within each node and then among them.
    pub fn is_two_level(&self) -> bool {
        self.uses.contains(Uses::NODES)
    }

    /// Whether it works through the caches and sockets of each node in shared memory, and among nodes in messages.
    #[inline]
    pub fn has_levels(&self) -> bool {
        self.network.is_some()
    }

    /// The schedule of messages that this rank follows beside its node's rounds, if it leads one of several nodes.
    #[inline]
    pub fn among_leaders(&self, shape: &Shape<'_>) -> Option<&'static Algorithm> {
        let (network, nodes) = (self.network?, shape.nodes?);
        let leads = nodes.leader(nodes.of(shape.rank), shape.root) == shape.rank;
        (leads && nodes.count() > 1).then_some(&network.messages)
    }

    /// The name of the algorithm of `p2p` that those schedules are made of.
    pub fn network_name(&self, shape: &Shape<'_>) -> Option<&'static str> {
        self.network.map(|network| (network.name)(shape))
    }

    /// Whether [`Shape::radix`] changes it.
    pub fn has_radix(&self) -> bool {
        self.uses.contains(Uses::RADIX)
    }

    /// Whether [`Shape::segment`] changes it.
    pub fn has_segments(&self) -> bool {
        self.uses.contains(Uses::SEGMENT)
    }

    /// The bytes of [`Area::Scratch`] that it needs.
    #[inline]
    pub fn room(&self, shape: &Shape<'_>) -> usize {
        let room = (self.room)(shape);
        self.network.map_or(room, |network| room.max((network.messages.room)(shape)))
    }

    /// For `shm`, the bytes of each [`Area::Slot`].
    #[inline]
    pub fn slot_room(&self, shape: &Shape<'_>) -> usize {
        (self.room)(shape)
    }

    /// Whether it fills its slots with stores that bypass the cache.
    #[inline]
    pub fn streams(&self) -> bool {
        self.uses.contains(Uses::STREAMS)
    }

    /// Whether it uses [`Actions::trade`], if it has several steps.
    #[inline]
    pub(crate) fn trades(&self, shape: &Shape<'_>) -> bool {
        self.uses.contains(Uses::TRADES) && shape.size == 2
    }

    /// How many steps it has.
    pub fn steps(&self, shape: &Shape<'_>) -> usize {
        self.step(shape, usize::MAX, &mut Idle)
    }

    /// Tells `actions` what to do in step `step`, and returns how many steps there are.
    #[inline]
    pub fn step(&self, shape: &Shape<'_>, step: usize, actions: &mut dyn Actions) -> usize {
        let mut steps = Steps { wanted: step, counted: 0, actions };
        (self.schedule)(shape, &mut steps);
        steps.counted
    }
}
