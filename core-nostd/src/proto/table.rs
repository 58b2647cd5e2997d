//! The protocol for every size: the cheapest that the thresholds allow.

use super::{Profile, Protocol};
use crate::measure::{UNMEASURED, sizes_of};
use crate::memory::Kind;

/// Sizes at which the user has fixed a change of protocol. `None` leaves it to the cost model,
/// and `u64::MAX` means never. Where two disagree, `rendezvous` wins, then `zero_copy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Thresholds {
    /// Messages from this size on do not use `eager-short`, and smaller ones do if they fit.
    pub copy: Option<u64>,
    /// Messages from this size on use a zero-copy protocol, and smaller ones do not.
    pub zero_copy: Option<u64>,
    /// Messages from this size on use a rendezvous, and smaller ones do not.
    pub rendezvous: Option<u64>,
}

/// Why a range has its protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// Nothing is cheaper.
    Cheapest,
    /// [`Thresholds::copy`] ruled out a cheaper one.
    CopyThreshold,
    /// [`Thresholds::zero_copy`] ruled out a cheaper one.
    ZeroCopyThreshold,
    /// [`Thresholds::rendezvous`] ruled out a cheaper one.
    RendezvousThreshold,
    /// It was measured to be the fastest.
    Measured,
    /// The user has named it.
    Named,
}

/// A run of sizes with one protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    /// The smallest size.
    pub first: u64,
    /// The largest size.
    pub last: u64,
    /// What carries them.
    pub protocol: Protocol,
    /// Why.
    pub reason: Reason,
}

/// No message this short is made to wait for its receive because of a measurement.
const ALWAYS_EAGER: u64 = 8 << 10;
/// The most ranges in a table.
const RANGES: usize = 32;

/// The protocols of one lane, by message size.
#[derive(Clone, Debug)]
pub struct Table {
    profile: Profile,
    thresholds: Thresholds,
    ranges: heapless::Vec<Range, RANGES>,
}

/// A transport's table for each kind of memory.
pub type KindTables = [Table; Kind::ALL.len()];

impl core::ops::Index<Kind> for KindTables {
    type Output = Table;

    #[inline]
    fn index(&self, kind: Kind) -> &Table {
        &self.as_slice()[kind as usize]
    }
}

impl Table {
    /// Works out the table of a lane.
    pub fn new(profile: Profile, thresholds: Thresholds) -> Table {
        let mut table = Table { profile, thresholds, ranges: heapless::Vec::new() };
        let mut next = Some(0);
        while let Some(first) = next {
            // The last range that fits takes all the sizes that are left.
            let from = if table.ranges.len() + 1 == RANGES { u64::MAX - 1 } else { first };
            let (protocol, reason) = table.decide(from);
            // Between two edges the candidates are fixed straight lines, so a choice that has
            // been left is not returned to, and its end can be found by bisection.
            let (mut last, mut beyond) = (from, table.last_before_edge(from));
            while last < beyond {
                let middle = last + (beyond - last).div_ceil(2);
                match table.decide(middle) == (protocol, reason) {
                    true => last = middle,
                    false => beyond = middle - 1,
                }
            }
            // No message is `u64::MAX` bytes long: that size stands for "never".
            let last = if last >= u64::MAX - 1 { u64::MAX } else { last };
            match table.ranges.last_mut() {
                Some(same) if (same.protocol, same.reason) == (protocol, reason) => {
                    same.last = last
                }
                _ => _ = table.ranges.push(Range { first, last, protocol, reason }),
            }
            next = last.checked_add(1);
        }
        table
    }

    /// Gives the sizes from a first to a last to a protocol, as far as the lane can carry them so.
    /// Returns `false`, and changes nothing, if that would take too many ranges.
    #[must_use]
    pub fn assign(&mut self, pick: (u64, u64, Protocol), reason: Reason) -> bool {
        let (first, last, protocol) = pick;
        let Ok(cost) = self.profile.cost(protocol) else { return true };
        if first > cost.longest.min(last) {
            return true;
        }
        let new = Range { first, last: last.min(cost.longest), protocol, reason };
        let before = self.ranges.iter().filter(|old| old.first < new.first);
        let after = self.ranges.iter().filter(|old| old.last > new.last);
        let mut all = (before.map(|&old| Range { last: old.last.min(new.first - 1), ..old }))
            .chain([new])
            .chain(after.map(|&old| Range { first: old.first.max(new.last + 1), ..old }));
        let mut ranges = heapless::Vec::new();
        let fits = all.all(|range| ranges.push(range).is_ok());
        if fits {
            self.ranges = ranges;
        }
        fits
    }

    /// The last size, from `size` on, for which the same protocols are allowed.
    fn last_before_edge(&self, size: u64) -> u64 {
        let Thresholds { copy, zero_copy, rendezvous } = self.thresholds;
        let thresholds =
            [copy, zero_copy, rendezvous].into_iter().flatten().filter_map(|at| at.checked_sub(1));
        let limits = Protocol::ALL.iter().filter_map(|&protocol| self.profile.cost(protocol).ok());
        let edges = thresholds.chain(limits.map(|cost| cost.longest));
        edges.filter(|&edge| edge >= size).fold(u64::MAX - 1, u64::min)
    }

    fn time(&self, protocol: Protocol, size: u64) -> u128 {
        self.profile.cost(protocol).map_or(u128::MAX, |cost| cost.picoseconds(size))
    }

    fn decide(&self, size: u64) -> (Protocol, Reason) {
        let set = |test: &dyn Fn(Protocol) -> bool| {
            Protocol::ALL.iter().map(|&each| u8::from(test(each)) << each as u8).sum::<u8>()
        };
        let cheapest = |allowed: u8| {
            let all = Protocol::ALL.iter().copied().filter(|&each| allowed >> each as u8 & 1 == 1);
            all.min_by_key(|&each| self.time(each, size)).unwrap_or(Protocol::RndvPipeline)
        };
        // Whoever puts the rendezvous off has asked for eager messages longer than we would pick.
        let stretched = self.thresholds.rendezvous.is_some_and(|at| size < at);
        let fits = |protocol| self.profile.cost(protocol).is_ok_and(|cost| size <= cost.longest);
        let mut choice = (cheapest(set(&fits)), Reason::Cheapest);
        let mut allowed =
            set(&|protocol| fits(protocol) || stretched && protocol == Protocol::EagerMulti);
        let Thresholds { copy, zero_copy, rendezvous } = self.thresholds;
        let rules = [
            (rendezvous, Reason::RendezvousThreshold, Protocol::is_rendezvous as fn(_) -> _),
            (zero_copy, Reason::ZeroCopyThreshold, Protocol::is_zero_copy),
            (copy, Reason::CopyThreshold, |protocol| protocol != Protocol::EagerShort),
        ];
        for (threshold, reason, is_above) in rules {
            let Some(threshold) = threshold else { continue };
            let narrowed = allowed & set(&|protocol| is_above(protocol) == (size >= threshold));
            if narrowed != 0 {
                allowed = narrowed;
            }
            if cheapest(allowed) != choice.0 {
                choice = (cheapest(allowed), reason);
            }
        }
        choice
    }

    /// The ranges, in order. They cover every size.
    pub fn ranges(&self) -> &[Range] {
        &self.ranges
    }

    /// The lane that it was made for.
    #[inline]
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// The protocol of a message of `size` bytes.
    #[inline]
    pub fn protocol(&self, size: usize) -> Protocol {
        let range = self.ranges.iter().find(|range| size as u64 <= range.last);
        range.map_or(Protocol::RndvPipeline, |range| range.protocol)
    }

    /// Whether each pair measures the protocols of this range, as far as its sizes are above [`UNMEASURED`].
    #[inline]
    pub fn measures(&self, range: &Range) -> bool {
        let is_free = range.reason == Reason::Cheapest && self.thresholds == Thresholds::default();
        self.profile.measures && range.last > UNMEASURED && is_free
    }

    /// Whether each pair measures the protocol of a message of `size` bytes.
    #[inline]
    pub fn is_measured(&self, size: usize) -> bool {
        let range = || self.ranges.iter().find(|range| size as u64 <= range.last);
        size as u64 > UNMEASURED && range().is_some_and(|range| self.measures(range))
    }

    /// A bit for each protocol that is worth timing in a [class](crate::measure::class_of) of size.
    pub(crate) fn rivals(&self, class: usize) -> u8 {
        let (first, last) = sizes_of(class);
        let fits = |protocol| self.profile.cost(protocol).is_ok_and(|cost| last <= cost.longest);
        let is_worth = |protocol| match protocol {
            Protocol::EagerMulti => last > self.fragment(first as usize) as u64,
            Protocol::RndvPipeline | Protocol::RndvStreamed => !fits(Protocol::EagerMulti),
            _ => first > ALWAYS_EAGER || !protocol.is_rendezvous(),
        };
        Protocol::ALL.iter().map(|&it| u8::from(fits(it) && is_worth(it)) << it as u8).sum()
    }

    /// Whether a threshold makes a message of `size` bytes wait for its receive.
    pub fn is_made_to_wait(&self, size: usize) -> bool {
        self.thresholds.rendezvous.is_some_and(|at| size as u64 >= at)
    }

    /// The protocol of a message that has to wait for its receive, whatever its size.
    pub fn rendezvous(&self, size: usize) -> Protocol {
        let time = |protocol| self.time(protocol, size as u64);
        let is_too_short = self.thresholds.zero_copy.is_some_and(|at| (size as u64) < at);
        let is_slower = || self.watches() && time(Protocol::RndvPipeline) < time(Protocol::RndvGet);
        match self.protocol(size) {
            protocol if protocol.is_rendezvous() => protocol,
            _ if self.profile.zero_copy.is_none() || is_too_short || is_slower() => {
                Protocol::RndvPipeline
            }
            // The receiver can then finish alone, and needs no second round trip.
            _ => Protocol::RndvGet,
        }
    }

    /// Whether the receiver of a pipeline may read the rest, if it has a processor to watch the packets with.
    pub(crate) fn watches(&self) -> bool {
        self.thresholds.zero_copy.is_none()
            && self.profile.zero_copy.is_some_and(|direct| direct.parallel)
    }

    /// Messages shorter than this always use `last`, or a protocol before it in [`Protocol::ALL`].
    pub fn all_below(&self, last: Protocol) -> u64 {
        let mut below = 0;
        for range in self.ranges.iter().take_while(|range| range.protocol as u8 <= last as u8) {
            if self.measures(range) {
                return below.max(UNMEASURED + 1);
            }
            below = range.last.saturating_add(1);
        }
        below
    }

    /// The size of the pieces that a message of `size` bytes is cut into.
    #[inline]
    pub fn fragment(&self, size: usize) -> usize {
        let piece = (size / 4).next_power_of_two().max(self.profile.min_fragment);
        piece.min(self.profile.max_packet).max(1)
    }
}
