//! Generic datatypes, whose callbacks make and take a message a piece at a time.
//!
//! The engine cuts a message anywhere, and the callbacks do not allow that. Both Open MPI's and MPICH's
//! pack only whole elements, so they may return less than was asked for, and must go on from there. MPICH's
//! also unpack only whole elements, and say no more than `UCS_ERR_MESSAGE_TRUNCATED` of a piece that ends
//! within one. So the bytes between the two cuts are carried over to the next piece.

use crate::data::{Data, Stage};
use crate::status::INVALID;
use sinew_cabi::export;
use sinew_cabi::ucp::*;
use sinew_core::memory::{Cursor, Foreign, PACKED_PIECE, Packer, SendBuffer};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// The least room that `pack` is given while that much is left, so that any element fits.
const LEAST_ROOM: usize = 8 << 10;
/// The longest element that MPI does not split: a complex `long double`.
const LONGEST_ELEMENT: usize = 32;

struct Generic {
    ops: ucp_generic_dt_ops_t,
    context: Any,
}

/// A piece of one operation's packed bytes.
pub struct Staged {
    /// The datatype's callbacks and their state, until that is finished.
    started: Cell<Option<(ucp_generic_dt_ops_t, Any)>>,
    /// Of the whole message.
    length: usize,
    piece: RefCell<Piece>,
    itself: *const dyn Packer,
}

#[derive(Default)]
struct Piece {
    /// The first `filled` are those of the message from `offset` on.
    bytes: Vec<u8>,
    filled: usize,
    offset: usize,
    /// For a receive: how much shorter than [`PACKED_PIECE`] its pieces are. It is carried from each to
    /// the next, so that with a repeating type they soon end between elements at the first try.
    shortfall: usize,
    /// For a receive: what `unpack` last returned.
    unpacked: Option<Status>,
}

impl Piece {
    /// The `length` bytes after those that are filled.
    fn room(&mut self, length: usize) -> &mut [u8] {
        self.bytes.resize(self.bytes.len().max(self.filled + length), 0);
        &mut self.bytes[self.filled..][..length]
    }

    fn consume(&mut self, length: usize) {
        self.bytes.copy_within(length..self.filled, 0);
        (self.filled, self.offset) = (self.filled - length, self.offset + length);
    }
}

fn generic_of(datatype: u64) -> *mut Generic {
    std::ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize)
}

/// Starts to pack, or if `MUT` to unpack. The cursor is good for as long as `stage` is kept.
pub unsafe fn start<const MUT: bool>(data: Data, stage: &mut Stage) -> Result<Cursor<MUT>, Status> {
    let &Generic { ops, context } = generic_of(data.datatype).as_ref().ok_or(INVALID)?;
    let start = if MUT { ops.start_unpack } else { ops.start_pack };
    let (start, packed_size) = start.zip(ops.packed_size).ok_or(INVALID)?;
    let state = start(context, data.buffer, data.count);
    let staged = stage.insert(Staged::new(Some((ops, state)), packed_size(state)));
    if MUT || staged.length > PACKED_PIECE {
        return Ok(Cursor::packed(&staged.itself, staged.length));
    }
    // A single piece is packed now, and can then go by any protocol.
    let piece = staged.pack(0, staged.length).and_then(|piece| piece.contiguous());
    staged.finish();
    Ok(Cursor::new(piece.ok_or(INVALID)?, staged.length))
}

impl Staged {
    fn new(started: Option<(ucp_generic_dt_ops_t, Any)>, length: usize) -> Rc<Staged> {
        let (started, piece) = (started.into(), RefCell::default());
        Rc::<Staged>::new_cyclic(|weak| Staged { started, length, piece, itself: weak.as_ptr() })
    }

    /// Keeps a copy of `bytes` in `stage`, and returns that.
    pub unsafe fn copy(bytes: &[u8], stage: &mut Stage) -> SendBuffer {
        let mut piece = stage.insert(Staged::new(None, bytes.len())).piece.borrow_mut();
        piece.bytes = bytes.into();
        SendBuffer::new(piece.bytes.as_ptr(), bytes.len())
    }

    /// Unpacks the last bytes of a receive that has ended, and says how all of it went.
    pub fn conclude(&self) -> Status {
        let piece = &mut *self.piece.borrow_mut();
        match piece.unpacked {
            Some(UCS_OK) if piece.filled > 0 => self.unpack_first(piece, piece.filled),
            status => status.unwrap_or(UCS_OK),
        }
    }

    fn unpack_first(&self, piece: &mut Piece, length: usize) -> Status {
        let Some((ops, state)) = self.started.get() else { return INVALID };
        let Some(unpack) = ops.unpack else { return INVALID };
        // SAFETY: the state is the datatype's own, and the piece has that many bytes.
        let status = unsafe { unpack(state, piece.offset, piece.bytes.as_ptr().cast(), length) };
        if status == UCS_OK {
            piece.consume(length);
        }
        status
    }

    /// Calls nothing more: Open MPI has freed its states by the time that it destroys a worker.
    pub fn abandon(&self) {
        self.started.set(None);
    }

    fn finish(&self) {
        if let Some((ucp_generic_dt_ops_t { finish: Some(finish), .. }, state)) =
            self.started.take()
        {
            // SAFETY: the state is the datatype's own, and is finished once.
            unsafe { finish(state) };
        }
    }
}

impl Packer for Staged {
    fn pack(&self, offset: usize, length: usize) -> Option<SendBuffer> {
        let ((ops, state), piece) = (self.started.get()?, &mut *self.piece.borrow_mut());
        while piece.offset + piece.filled < offset + length {
            piece.consume(offset.checked_sub(piece.offset)?.min(piece.filled));
            let end = piece.offset + piece.filled;
            let room = piece.room((offset + length - end).max(LEAST_ROOM).min(self.length - end));
            // SAFETY: the state is the datatype's own, and the room has that many bytes.
            let packed = unsafe { ops.pack?(state, end, room.as_mut_ptr().cast(), room.len()) };
            if !(1..=room.len()).contains(&packed) {
                return None;
            }
            piece.filled += packed;
        }
        let bytes = &piece.bytes[offset.checked_sub(piece.offset)?..][..length];
        // SAFETY: the piece is left alone until the next call.
        Some(unsafe { SendBuffer::new(bytes.as_ptr(), length) })
    }

    fn unpack(&self, _offset: usize, mut bytes: Foreign<'_>) {
        let piece = &mut *self.piece.borrow_mut();
        while !bytes.is_empty() && *piece.unpacked.get_or_insert(UCS_OK) == UCS_OK {
            let whole = PACKED_PIECE - piece.shortfall;
            let taken = bytes.read(piece.room(bytes.len().min(whole - piece.filled)));
            (piece.filled, bytes) = (piece.filled + taken, bytes.after(taken));
            if piece.filled < whole {
                return;
            }
            for cut in 0..LONGEST_ELEMENT {
                piece.unpacked = Some(self.unpack_first(piece, whole - cut));
                if piece.unpacked != Some(UCS_ERR_MESSAGE_TRUNCATED) {
                    piece.shortfall = (piece.shortfall + cut) % (PACKED_PIECE / 2);
                    break;
                }
            }
        }
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.finish();
    }
}

export! {
    fn ucp_dt_create_generic(ops: *const ucp_generic_dt_ops_t, context: Any, datatype: *mut u64) -> Status, needs(ops, datatype), else INVALID => {
        *datatype = Box::into_raw(Box::new(Generic { ops: *ops, context })).expose_provenance() as u64 | UCP_DATATYPE_GENERIC;
        UCS_OK
    };
    fn ucp_dt_destroy(datatype: u64), else () => if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC && !generic_of(datatype).is_null() {
        drop(Box::from_raw(generic_of(datatype)));
    };
}
