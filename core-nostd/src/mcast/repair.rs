//! Reads from their senders the packets that did not come.

use crate::Peer;
use crate::access::Key;
use crate::coll::Failure;
use crate::engine::{Ask, End, Engine, Fabric};
use crate::memory::ReceiveBuffer;
use crate::table::{Handle, Storage};

/// How many reads are in flight at most.
const READS: usize = 32;
/// From this length on it pays to ask for a window first, so that a card can do the read.
const LONG: usize = 32 << 10;

/// A gap in a buffer, and who has its bytes at the same offset.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gap {
    pub owner: Peer,
    pub key: Key,
    pub offset: u64,
    pub room: ReceiveBuffer,
}

#[derive(Debug, Default)]
pub(super) struct Repairs {
    /// Each with its gap, for as long as it only asks for a window.
    pending: heapless::Vec<(Handle, Option<Gap>), READS>,
}

impl Repairs {
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn has_room(&self) -> bool {
        !self.pending.is_full()
    }

    /// There must be room.
    pub fn start<F: Fabric, S: Storage>(
        &mut self,
        engine: &mut Engine<F, S>,
        gap: Gap,
    ) -> Result<(), Failure> {
        let long = Some(gap).filter(|gap| gap.room.len() >= LONG);
        let ask = if long.is_some() { Ask::Describe(gap.key) } else { gap.read() };
        let handle = engine.ask(gap.owner, ask).map_err(|_| Failure::NoRoom(engine.me()))?;
        let _ = self.pending.push((handle, long));
        Ok(())
    }

    /// Takes the reads that have ended, and notes the first `failure`. After one it starts no more.
    pub fn collect<F: Fabric, S: Storage>(
        &mut self,
        engine: &mut Engine<F, S>,
        failure: &mut Option<Failure>,
    ) {
        self.pending.retain_mut(|(handle, gap)| {
            let Some(completion) = engine.take(*handle) else { return true };
            match (completion.end, gap.take()) {
                (End::Done, Some(gap)) if failure.is_none() => {
                    match engine.ask_through(gap.owner, gap.read(), completion.window()) {
                        Ok(read) => *handle = read,
                        Err(_) => *failure = Some(Failure::NoRoom(engine.me())),
                    }
                    return failure.is_none();
                }
                (End::Done, _) => {}
                (End::Lost(fault), _) => {
                    _ = failure.get_or_insert(Failure::Lost(completion.peer, fault))
                }
                // Its buffer is no longer there to be read.
                _ => _ = failure.get_or_insert(Failure::Abandoned(completion.peer)),
            }
            false
        });
    }
}

impl Gap {
    fn read(&self) -> Ask {
        Ask::Get(self.key, self.offset, self.room)
    }
}
