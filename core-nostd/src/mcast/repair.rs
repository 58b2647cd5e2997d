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

/// The requests in flight. One that asks for a window has the read that is to follow it.
pub(super) type Repairs = heapless::Vec<(Handle, Option<(Peer, Ask)>), READS>;

/// Starts to fill `gap` from that offset of a peer's region. Returns the entry for [`Repairs`].
pub(super) fn start<F: Fabric, S: Storage>(
    engine: &mut Engine<F, S>,
    (owner, key, offset): (Peer, Key, u64),
    gap: ReceiveBuffer,
) -> Result<(Handle, Option<(Peer, Ask)>), Failure> {
    let read = Ask::Get(key, offset, gap);
    let (first, next) =
        if gap.len() >= LONG { (Ask::Describe(key), Some((owner, read))) } else { (read, None) };
    Ok((engine.ask(owner, first).map_err(|_| Failure::NoRoom(engine.me()))?, next))
}

/// Takes the reads that have ended, and notes the first `failure`. After one it starts no more.
pub(super) fn collect<F: Fabric, S: Storage>(
    repairs: &mut Repairs,
    engine: &mut Engine<F, S>,
    failure: &mut Option<Failure>,
) {
    repairs.retain_mut(|(handle, next)| {
        let Some(completion) = engine.take(*handle) else { return true };
        let reason = match (completion.end, next.take()) {
            (End::Done, Some((owner, read))) if failure.is_none() => {
                if let Ok(started) = engine.ask_through(owner, read, completion.window()) {
                    *handle = started;
                    return true;
                }
                Failure::NoRoom(engine.me())
            }
            (End::Done, _) => return false,
            (End::Lost(fault), _) => Failure::Lost(completion.peer, fault),
            // Its buffer is no longer there to be read.
            _ => Failure::Abandoned(completion.peer),
        };
        failure.get_or_insert(reason);
        false
    });
}
