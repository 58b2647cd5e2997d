//! How the survivors of a team come to one view of it, though more of them die meanwhile.
//!
//! In each round a rank exchanges views with every other that is neither lost nor finished, by
//! synchronous sends, so a rank that has finished a round has been heard by all. A rank that loses
//! nobody in a round has heard all that anyone still knows. It says so in one more round, and
//! finishes. That takes two rounds, and one more for each death.

/// A view's words: whether it is final, the highest of the ranks' numbers, and a bit for each rank.
const FINAL: usize = 0;
const HIGHEST: usize = 1;
const BITS: usize = 2;

/// One rank's part. Its storage is the view that it sends.
pub struct Agreement<'a> {
    view: &'a mut [u64],
    /// Whether this round has lost anyone, and whether it has brought a final view.
    has_lost: bool,
    has_heard_final: bool,
}

impl<'a> Agreement<'a> {
    /// The length of a view of this many ranks.
    pub const fn words(ranks: usize) -> usize {
        BITS + ranks.div_ceil(64)
    }

    /// Begins with this rank's own number, and the ranks that it would leave out.
    pub fn new(view: &'a mut [u64], number: u64, absent: impl Iterator<Item = usize>) -> Self {
        view.fill(0);
        view[HIGHEST] = number;
        for rank in absent {
            view[BITS + rank / 64] |= 1 << (rank % 64);
        }
        Agreement { view, has_lost: false, has_heard_final: false }
    }

    /// What to send to everyone in this round.
    pub fn view(&self) -> &[u64] {
        self.view
    }

    /// Takes another's view of this round, or `None` if it is lost. Returns whether it has a part in the next.
    pub fn hear(&mut self, theirs: Option<&[u64]>) -> bool {
        let Some(theirs) = theirs.filter(|theirs| theirs.len() == self.view.len()) else {
            self.has_lost = true;
            return false;
        };
        self.view[HIGHEST] = self.view[HIGHEST].max(theirs[HIGHEST]);
        for (ours, theirs) in self.view[BITS..].iter_mut().zip(&theirs[BITS..]) {
            *ours |= theirs;
        }
        self.has_heard_final |= theirs[FINAL] != 0;
        theirs[FINAL] == 0
    }

    /// Ends a round, and returns whether that was the last.
    pub fn end_round(&mut self) -> bool {
        let is_settled = !core::mem::take(&mut self.has_lost) || self.has_heard_final;
        core::mem::replace(&mut self.view[FINAL], is_settled.into()) != 0
    }

    /// The highest number that anyone began with.
    pub fn highest(&self) -> u64 {
        self.view[HIGHEST]
    }

    /// Whether anyone would leave this rank out.
    pub fn is_absent(&self, rank: usize) -> bool {
        self.view[BITS + rank / 64] >> (rank % 64) & 1 == 1
    }
}
