//! Buffers, by their datatypes.

use crate::generic::{self, Staged};
use crate::status::{INVALID, unsupported};
use sinew_cabi::ucp::*;
use sinew_core::memory::{Cursor, Segment};
use std::rc::Rc;

pub const BYTES: u64 = contiguous(1);

pub const fn contiguous(size: usize) -> u64 {
    (size as u64) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG
}

#[derive(Clone, Copy)]
pub struct Data {
    pub buffer: Any,
    pub count: usize,
    pub datatype: u64,
}

/// What a request keeps for its buffer. It is not a `Box`, as the engine points into it.
pub type Stage = Option<Rc<Staged>>;

const _: () = assert!(size_of::<Segment>() == size_of::<ucp_dt_iov_t>());

impl Data {
    /// Its length in bytes, if it is valid and in one piece.
    #[inline(always)]
    pub fn length(self) -> Option<usize> {
        let length = match self.datatype {
            BYTES => self.count,
            other if other & UCP_DATATYPE_CLASS_MASK != UCP_DATATYPE_CONTIG => return None,
            other => self.count.checked_mul((other >> UCP_DATATYPE_SHIFT) as usize)?,
        };
        (length <= isize::MAX as usize && (length == 0 || !self.buffer.is_null())).then_some(length)
    }

    #[inline(always)]
    pub unsafe fn as_slice<'a>(self) -> Option<&'a [u8]> {
        self.length().map(|length| match length {
            0 => &[][..],
            _ => std::slice::from_raw_parts(self.buffer.cast(), length),
        })
    }

    /// A buffer to send from or receive into, which is good for as long as `stage` is kept.
    #[inline(always)]
    pub unsafe fn cursor<const MUT: bool>(self, stage: &mut Stage) -> Result<Cursor<MUT>, Status> {
        match self.length() {
            Some(length) => Ok(Cursor::new(self.buffer.cast(), length)),
            None => self.gapped(stage),
        }
    }

    #[inline(never)]
    unsafe fn gapped<const MUT: bool>(self, stage: &mut Stage) -> Result<Cursor<MUT>, Status> {
        let list = || std::slice::from_raw_parts(self.buffer.cast(), self.count);
        match self.datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_IOV if self.count == 0 => Cursor::vectored(&[]).ok_or(INVALID),
            UCP_DATATYPE_IOV if !self.buffer.is_null() => Cursor::vectored(list()).ok_or(INVALID),
            UCP_DATATYPE_GENERIC => generic::start(self, stage),
            UCP_DATATYPE_SGL => Err(unsupported("a scatter-gather list")),
            _ => Err(INVALID),
        }
    }
}
