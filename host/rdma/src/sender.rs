//! A send queue that asks for few completions, and remembers what each one frees.

use sinew_hw::Work;
use sinew_hw::verbs::QueuePair;
use std::collections::VecDeque;

/// At least one entry in this many is signalled.
const SIGNAL_EVERY: u16 = 16;

pub struct Sender<Note> {
    pub qp: QueuePair,
    depth: u16,
    signal_every: u16,
    /// The entries that are not known to have ended, and those of them since the last that is signalled.
    pub open: u16,
    pub quiet: u16,
    /// Each signalled entry's mark, how many entries end with it, and its note.
    signalled: VecDeque<(u16, u16, Option<Note>)>,
}

impl<Note> Sender<Note> {
    pub fn new(qp: QueuePair, depth: u16) -> Self {
        let signal_every = SIGNAL_EVERY.min(depth / 2);
        Sender {
            qp,
            depth,
            signal_every,
            open: 0,
            quiet: 0,
            signalled: VecDeque::with_capacity(depth.into()),
        }
    }

    pub fn signal_every_entry(&mut self) {
        self.signal_every = 1;
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.open < self.depth
    }

    /// An entry with a note is always signalled. Gives the note back if the queue pair refuses the entry.
    ///
    /// # Safety
    /// As [`QueuePair::post`].
    #[inline(always)]
    pub unsafe fn post(
        &mut self,
        mut work: Work<'_>,
        note: Option<Note>,
    ) -> Result<(), Option<Note>> {
        work.signal |= note.is_some() || self.quiet + 1 >= self.signal_every;
        // SAFETY: the caller's contract.
        let Some(mark) = (unsafe { self.qp.post(&work) }) else { return Err(note) };
        (self.open, self.quiet) = (self.open + 1, self.quiet + 1);
        if work.signal {
            self.signalled.push_back((mark, std::mem::take(&mut self.quiet), note));
        }
        Ok(())
    }

    /// Takes a completion that went well, and returns its note.
    #[inline]
    pub fn complete(&mut self, mark: u16) -> Option<Note> {
        self.signalled.front().filter(|oldest| oldest.0 == mark)?;
        let (_, covered, note) = self.signalled.pop_front()?;
        self.open -= covered;
        // SAFETY: completions come in order.
        unsafe { self.qp.retire(mark) };
        note
    }

    /// Forgets every open entry, and returns their notes.
    pub fn abandon(&mut self) -> Vec<Note> {
        (self.open, self.quiet) = (0, 0);
        self.signalled.drain(..).filter_map(|entry| entry.2).collect()
    }
}
