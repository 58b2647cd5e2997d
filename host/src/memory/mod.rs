//! The types that can be sent, received and reduced, and the memory that Sinew allocates.

mod arena;
mod buffer;
mod heap;
mod held;
mod layout;
mod region;

pub use arena::Arena;
pub(crate) use arena::Extent;
pub use buffer::Buffer;
pub(crate) use heap::Heap;
pub(crate) use held::Held;
pub(crate) use layout::{Direction, Form, Layout};
pub use layout::{Owned, Pack, Packed, RecvData, SendData, Strided, Unpack, Vectored};
pub use region::Memory;
pub(crate) use region::{Allocation, MappedRegion};

use crate::{Error, Result};
use sinew_core::coll::{Complex32, Complex64, Datatype, Located, bf16, f16};
use sinew_core::memory::{Cursor, ReceiveBuffer, Segment, SendBuffer};
use std::io::{IoSlice, IoSliceMut};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Data that is nothing but its bytes: numbers, arrays of them, and your own structs if they derive
/// zerocopy's `FromBytes`, `IntoBytes` and `Immutable`.
pub trait Plain: FromBytes + IntoBytes + Immutable + Copy + 'static {}

impl<T: FromBytes + IntoBytes + Immutable + Copy + 'static> Plain for T {}

/// It is not exported, so no other crate can implement a trait that needs it.
pub trait Sealed {}

/// A type that has built-in reductions.
pub trait Element: Plain + Sealed {
    /// The type, as a value.
    const DATATYPE: Datatype;
}

macro_rules! elements {
    ($($type:ty => $datatype:ident),*) => {$(
        impl Sealed for $type {}
        impl Element for $type {
            const DATATYPE: Datatype = Datatype::$datatype;
        }
    )*};
}

elements!(
    i8 => Int8, i16 => Int16, i32 => Int32, i64 => Int64, i128 => Int128,
    u8 => Uint8, u16 => Uint16, u32 => Uint32, u64 => Uint64, u128 => Uint128,
    isize => Int64, usize => Uint64, f32 => Float32, f64 => Float64, f16 => Float16, bf16 => Bfloat16,
    Complex32 => Complex32, Complex64 => Complex64, Located<i32> => LocatedInt32, Located<i64> => LocatedInt64,
    Located<u32> => LocatedUint32, Located<u64> => LocatedUint64, Located<f32> => LocatedFloat32,
    Located<f64> => LocatedFloat64
);

/// # Safety
/// `data` must stay borrowed for as long as the result is in use.
#[inline]
pub(crate) unsafe fn source<T: Plain>(data: &[T]) -> SendBuffer {
    // SAFETY: the caller's contract; plain data has no padding.
    unsafe { SendBuffer::new(data.as_ptr().cast(), size_of_val(data)) }
}

/// # Safety
/// `room` must stay borrowed for as long as the result is in use.
#[inline]
pub(crate) unsafe fn sink<T: Plain>(room: &mut [T]) -> ReceiveBuffer {
    // SAFETY: the caller's contract; any bytes are valid plain data.
    unsafe { ReceiveBuffer::new(room.as_mut_ptr().cast(), size_of_val(room)) }
}

pub(crate) fn copy_of(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(bytes.len()).map_err(|_| Error::out_of_memory())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}

/// Gives an empty vector room for `length` bytes, and returns whether it could. New room is zeroed, as a
/// neighbour may say that it has filled what it has not. The allocator does that, so pages never used cost nothing.
#[inline]
pub(crate) fn make_room(bytes: &mut Vec<u8>, length: usize) -> bool {
    if bytes.capacity() < length {
        let doubled = 2 * std::mem::take(bytes).capacity();
        *bytes = u8::new_vec_zeroed(length.max(doubled)).unwrap_or_default();
        bytes.clear();
    }
    bytes.capacity() >= length
}

/// All the room that a vector has, used or not.
///
/// # Safety
/// The vector must be left alone for as long as the result is in use.
#[inline]
pub(crate) unsafe fn spare<T: Plain>(room: &mut Vec<T>) -> ReceiveBuffer {
    // SAFETY: the caller's contract; any bytes are valid plain data.
    unsafe { ReceiveBuffer::new(room.as_mut_ptr().cast(), room.capacity() * size_of::<T>()) }
}

/// # Safety
/// As [`source`].
pub(crate) unsafe fn gather(parts: &[IoSlice<'_>]) -> Result<SendBuffer> {
    // SAFETY: the caller's contract; on Unix an `IoSlice` is an `iovec`, as a `Segment` is.
    unsafe { vectored(std::slice::from_raw_parts(parts.as_ptr().cast(), parts.len())) }
}

/// # Safety
/// As [`sink`].
pub(crate) unsafe fn scatter(parts: &mut [IoSliceMut<'_>]) -> Result<ReceiveBuffer> {
    // SAFETY: the caller's contract; on Unix an `IoSliceMut` is an `iovec`, as a `Segment` is.
    unsafe { vectored(std::slice::from_raw_parts(parts.as_ptr().cast(), parts.len())) }
}

unsafe fn vectored<const WRITABLE: bool>(parts: &[Segment]) -> Result<Cursor<WRITABLE>> {
    let why =
        || format!("the lengths of the {} parts add up to more than 64 bits hold", parts.len());
    // SAFETY: the callers keep the list and its memory for as long as the cursor is in use.
    unsafe { Cursor::vectored(parts) }.ok_or_else(|| Error::Argument(why()))
}
