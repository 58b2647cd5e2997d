//! `SINEW_COLL_CHECK`: before a collective, every rank tells every other what it has called.

use super::Group;
use super::reduction::Reducer;
use crate::memory;
use crate::runtime::Engine;
use crate::sys::machine::digest;
use sinew_core::Peer;
use sinew_core::coll::select::{Choice, Query};
use sinew_core::coll::{Buffers, Call, Collective, Datatype, Failure, Op, Run, Shape};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What must be the same on every rank.
#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Claim {
    collective: u8,
    /// One more than the number of a built-in operation, or of its type.
    op: u8,
    datatype: u8,
    /// [`FUNCTION`], [`COMMUTES`] and [`SETUP`].
    flags: u8,
    root: U32,
    /// Of a block, or of all listed blocks. It is 0 where ranks know only their own.
    bytes: U64,
    /// A digest of the lengths of listed blocks, and of the size of a function's elements.
    detail: U64,
}

const FUNCTION: u8 = 1;
const COMMUTES: u8 = 2;
const SETUP: u8 = 4;

/// What one rank tells another.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Letter {
    claim: Claim,
    sends: U64,
    expects: U64,
}

pub(super) enum Verdict {
    Agreed,
    /// Every rank knows, so none starts.
    Differ(String),
    /// Only some may know, so this rank must go on and fail.
    Spoilt(Failure, Option<String>),
}

pub(super) struct Agreement {
    run: Run,
    choice: Choice,
    sequence: u32,
    ours: Vec<Letter>,
    theirs: Vec<Letter>,
    scratch: Vec<u8>,
}

impl Claim {
    fn new(shape: &Shape<'_>, reducer: Option<&Reducer>, setup: bool) -> Claim {
        let collective = shape.collective;
        let mut claim =
            Claim { collective: collective as u8, root: shape.root.into(), ..Claim::default() };
        let mut detail = Vec::new();
        match reducer {
            Some(Reducer::Builtin(datatype, op)) => {
                (claim.op, claim.datatype) = (*op as u8 + 1, *datatype as u8 + 1)
            }
            Some(Reducer::Function { commutative, .. }) => {
                claim.flags = FUNCTION | if *commutative { COMMUTES } else { 0 };
                detail.push(shape.unit);
            }
            None => claim.flags = if setup { SETUP } else { 0 },
        }
        claim.bytes = U64::new(if collective.has_lists() {
            shape.message_size()
        } else {
            shape.bytes() as u64
        });
        if !collective.is_asymmetric() {
            detail.extend(
                shape
                    .sends
                    .ranges()
                    .iter()
                    .chain(shape.receives.ranges())
                    .map(|block| block.len() * shape.unit),
            );
        }
        let detail = Vec::from_iter(detail.into_iter().map(|length| U64::new(length as u64)));
        Claim { detail: digest(&[detail.as_bytes()]).into(), ..claim }
    }

    fn describe(&self) -> String {
        let Some(collective) =
            Collective::ALL.get(usize::from(self.collective)).filter(|_| self.flags & SETUP == 0)
        else {
            return "split, subset or duplicate".into();
        };
        let mut text = collective.name().to_owned();
        if collective.has_lists() && !collective.is_asymmetric() {
            text += &format!(
                " of {} bytes in all (digest of their counts {:04x})",
                self.bytes,
                self.detail.get() as u16
            );
        } else if collective.has_data() && !collective.has_lists() {
            text += &format!(" of {} bytes", self.bytes);
        }
        let (op, datatype) = (
            Op::ALL.get(usize::from(self.op).wrapping_sub(1)),
            Datatype::ALL.get(usize::from(self.datatype).wrapping_sub(1)),
        );
        if let Some((op, datatype)) = op.zip(datatype) {
            text += &format!(" with {} on {}", op.name(), datatype.name());
        } else if self.flags & FUNCTION != 0 {
            text += if self.flags & COMMUTES != 0 {
                " with a commutative function"
            } else {
                " with a function"
            };
        }
        if collective.has_root() { format!("{text}, root {}", self.root) } else { text }
    }
}

/// Such as `ranks 0-2, 5`.
fn name_ranks(ranks: &[usize]) -> String {
    let runs = ranks.chunk_by(|&before, &after| before + 1 == after).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!("rank{} {}", if ranks.len() > 1 { "s" } else { "" }, Vec::from_iter(runs).join(", "))
}

fn exchange(group: &Group) -> Shape<'static> {
    Shape::new(Collective::Alltoall, group.rank, group.size(), 1, size_of::<Letter>())
}

impl Agreement {
    pub fn new(
        group: &Group,
        shape: &Shape<'_>,
        reducer: Option<&Reducer>,
        setup: bool,
    ) -> Agreement {
        let claim = Claim::new(shape, reducer, setup);
        let letter = |(sends, expects)| Letter {
            claim,
            sends: U64::new(sends as u64),
            expects: U64::new(expects as u64),
        };
        let ours: Vec<_> = (0..shape.size).map(|rank| letter(shape.traffic(rank))).collect();
        let mut exchange = exchange(group);
        let choice = group.choose_for_setup(&Query::of(&exchange));
        choice.apply(&mut exchange);
        let scratch = vec![0; choice.algorithm.room(&exchange)];
        Agreement {
            run: Run::default(),
            choice,
            sequence: group.next_sequence(),
            theirs: ours.clone(),
            ours,
            scratch,
        }
    }

    pub fn steps(&self) -> usize {
        self.run.steps()
    }

    pub fn advance(&mut self, engine: &mut Engine, group: &Group) -> Option<Verdict> {
        let mut shape = exchange(group);
        self.choice.apply(&mut shape);
        // SAFETY: the three are left alone until the run has ended, and its task lives that long.
        let buffers = unsafe {
            Buffers {
                input: memory::source(&self.ours),
                output: memory::spare(&mut self.theirs),
                scratch: memory::spare(&mut self.scratch),
            }
        };
        let mut call =
            Call::new(self.choice.algorithm, shape, buffers, group.context, self.sequence);
        call.members = &group.members;
        if let Err(failure) = self.run.advance(engine, &call)? {
            return Some(Verdict::Spoilt(failure, None));
        }
        Some(verdict(&self.ours, &self.theirs, group.rank, |rank| call.peer(rank)))
    }
}

/// What rank `me` makes of the letters that it has traded.
fn verdict(ours: &[Letter], theirs: &[Letter], me: u32, peer: impl Fn(u32) -> Peer) -> Verdict {
    let mut camps: Vec<(Claim, Vec<usize>)> = Vec::new();
    for (rank, letter) in theirs.iter().enumerate() {
        match camps.iter_mut().find(|camp| camp.0 == letter.claim) {
            Some(camp) => camp.1.push(rank),
            None => camps.push((letter.claim, vec![rank])),
        }
    }
    if camps.len() > 1 {
        let camps = camps
            .iter()
            .map(|(claim, ranks)| format!("{} called {}", name_ranks(ranks), claim.describe()));
        return Verdict::Differ(format!(
            "the ranks made different calls: {}",
            Vec::from_iter(camps).join("; ")
        ));
    }
    let spoilt = ours.iter().zip(theirs).zip(0..).find_map(|((ours, theirs), rank)| {
        let ways = [(me, ours.sends, rank, theirs.expects), (rank, theirs.sends, me, ours.expects)];
        let (from, sends, to, expects) = ways.into_iter().find(|way| way.1 != way.3)?;
        let story = format!(
            "{}: rank {from} sends rank {to} {sends} bytes, but that rank expects {expects}",
            ours.claim.describe()
        );
        Some(Verdict::Spoilt(Failure::Mismatch(peer(rank)), Some(story)))
    });
    spoilt.unwrap_or(Verdict::Agreed)
}

/// The first half of the letters in `bytes` are ours.
#[cfg(feature = "fuzzing")]
pub(crate) fn fuzz(bytes: &[u8]) {
    let chunks = bytes.chunks_exact(size_of::<Letter>());
    let letters = Vec::from_iter(chunks.flat_map(Letter::read_from_bytes));
    let (ours, theirs) = letters.split_at(letters.len() / 2);
    if let Verdict::Agreed = verdict(ours, theirs, 0, Peer) {
        assert!(theirs.iter().all(|letter| letter.claim == theirs[0].claim));
    }
}
