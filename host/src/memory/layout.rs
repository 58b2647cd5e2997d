//! Data that an operation owns while it runs: in one piece, in several, strided, or packed by the user.

use super::{Buffer, Plain, Sealed};
use crate::{Error, Result};
use sinew_core::memory::Segment;
use std::ops::DerefMut;
use std::sync::Arc;
use zerocopy::IntoBytes;

/// Blocks of at least this many bytes are listed, so that lanes can copy them directly.
const LISTED: usize = 2048;

/// A buffer whose elements stay where they are when it is moved: a `Vec`, a boxed slice or a
/// [`Buffer`].
pub trait Owned: DerefMut<Target = [Self::Element]> + Sealed + RecvData {
    /// What it holds.
    type Element: Plain;
}

/// What an operation can take to send: an [`Owned`] buffer, an `Arc<[T]>`, a `&'static [T]`, or one of
/// [`Vectored`], [`Strided`] and [`Packed`]. Any can be received as any other.
pub trait SendData: Layout<false> + 'static {}

/// What an operation can take to receive into: an [`Owned`] buffer, or one of [`Vectored`],
/// [`Strided`] and [`Packed`].
pub trait RecvData: Layout<true> + 'static {}

impl<B: Layout<false> + 'static> SendData for B {}
impl<B: Layout<true> + 'static> RecvData for B {}

pub enum Form {
    Whole(Segment),
    Parts(Vec<Segment>),
    /// This many bytes go through `convert`.
    Packed(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Pack,
    Unpack,
}

/// Data to send, or if `WRITABLE`, room to receive into. The memory of its form stays valid for as
/// long as it is neither moved nor used. It is not exported, which seals the traits above.
pub trait Layout<const WRITABLE: bool> {
    fn form(&mut self) -> Result<Form>;

    /// Packs the bytes at an offset into a piece, or unpacks them from it, and returns whether it
    /// could. A receive's is asked to pack in order to give back bytes that it has taken.
    fn convert(&mut self, _: Direction, _offset: usize, _piece: &mut [u8]) -> bool {
        false
    }
}

fn segment(bytes: &mut [u8]) -> Segment {
    Segment { base: bytes.as_mut_ptr(), length: bytes.len() }
}

macro_rules! owned {
    ($($type:ty),*) => {$(
        impl<T: Plain> Sealed for $type {}
        impl<T: Plain> Owned for $type {
            type Element = T;
        }
        impl<T: Plain, const WRITABLE: bool> Layout<WRITABLE> for $type {
            fn form(&mut self) -> Result<Form> {
                Ok(Form::Whole(segment(self.as_mut_bytes())))
            }
        }
    )*};
}

owned!(Vec<T>, Box<[T]>, Buffer<T>);

impl<T: Plain> Layout<false> for &[T] {
    fn form(&mut self) -> Result<Form> {
        let (base, length) = (self.as_ptr().cast_mut().cast(), size_of_val(*self));
        Ok(Form::Whole(Segment { base, length }))
    }
}

impl<T: Plain> Layout<false> for Arc<[T]> {
    fn form(&mut self) -> Result<Form> {
        (&self[..]).form()
    }
}

/// Several buffers, end to end.
#[derive(Clone, Debug)]
pub struct Vectored<B>(pub Vec<B>);

impl<B: Owned, const WRITABLE: bool> Layout<WRITABLE> for Vectored<B> {
    fn form(&mut self) -> Result<Form> {
        Ok(Form::Parts(self.0.iter_mut().map(|part| segment(part.as_mut_bytes())).collect()))
    }
}

/// Equal blocks at equal distances in a buffer, such as a column of a matrix.
///
/// ```
/// let world = sinew::Job::join()?.world();
/// let matrix: Vec<u32> = (0..12).collect(); // three rows of four
/// let send = world.start_send(0, 0, sinew::Strided::new(matrix, 1, 1, 4, 3));
/// let mut column = [0u32; 3];
/// world.recv(0, 0, &mut column)?;
/// assert_eq!(column, [1, 5, 9]);
/// let matrix = send.wait().1.into_inner();
/// # Ok::<(), sinew::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Strided<B> {
    buffer: B,
    start: usize,
    block: usize,
    stride: usize,
    count: usize,
}

impl<B: Owned> Strided<B> {
    /// `count` blocks of `block` elements, the first at `start` and each `stride` after the last.
    /// An operation refuses it if they overlap, or pass the buffer's end.
    pub fn new(buffer: B, start: usize, block: usize, stride: usize, count: usize) -> Self {
        Strided { buffer, start, block, stride, count }
    }

    /// The buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }

    /// Where block `number` starts, in bytes.
    fn place(&self, number: usize) -> usize {
        (self.start + number * self.stride) * size_of::<B::Element>()
    }
}

impl<B: Owned, const WRITABLE: bool> Layout<WRITABLE> for Strided<B> {
    fn form(&mut self) -> Result<Form> {
        let Strided { start, block, stride, count, .. } = *self;
        let end = count.checked_sub(1).map_or(Some(0), |last| {
            last.checked_mul(stride)?.checked_add(start)?.checked_add(block)
        });
        if end.is_none_or(|end| end > self.buffer.len()) || (count > 1 && stride < block) {
            let length = self.buffer.len();
            return Err(Error::Argument(format!(
                "{count} blocks of {block} elements, from {start} on and {stride} apart, overlap or do not fit a buffer of {length}"
            )));
        }
        let (length, base) =
            (block * size_of::<B::Element>(), self.buffer.as_mut_bytes().as_mut_ptr());
        let block = |number| Segment { base: base.wrapping_add(self.place(number)), length };
        Ok(match length {
            ..LISTED => Form::Packed(count * length),
            _ => Form::Parts((0..count).map(block).collect()),
        })
    }

    fn convert(&mut self, direction: Direction, offset: usize, mut piece: &mut [u8]) -> bool {
        let block = (self.block * size_of::<B::Element>()).max(1);
        let (mut number, mut skip) = (offset / block, offset % block);
        while !piece.is_empty() {
            let (packed, rest) = piece.split_at_mut((block - skip).min(piece.len()));
            let start = self.place(number) + skip;
            let run = &mut self.buffer.as_mut_bytes()[start..start + packed.len()];
            match direction {
                Direction::Pack => packed.copy_from_slice(run),
                Direction::Unpack => run.copy_from_slice(packed),
            }
            (number, skip, piece) = (number + 1, 0, rest);
        }
        true
    }
}

/// Makes a message's bytes a piece at a time, as its lane takes them.
pub trait Pack: 'static {
    /// How many bytes there are.
    fn packed_len(&self) -> usize;

    /// Fills `room` with the bytes from `offset` on. Pieces come in order, and may end anywhere.
    fn pack(&mut self, offset: usize, room: &mut [u8]);
}

/// Takes a message's bytes a piece at a time, as they arrive.
pub trait Unpack: 'static {
    /// The most bytes that it takes.
    fn capacity(&self) -> usize;

    /// Takes the bytes from `offset` on. Pieces come in order, and may end anywhere.
    fn unpack(&mut self, offset: usize, bytes: &[u8]);
}

/// Data that goes through your own [`Pack`] or [`Unpack`]. Those cannot call Sinew. If one panics,
/// its operation fails, and so does the receive of a message that had begun to leave.
///
/// What [`Unpack`] has been given cannot be had back. So if such a receive is dropped once it has
/// matched a message, it takes all of that, and the next receive that would have had it fails.
#[derive(Clone, Debug)]
pub struct Packed<P>(pub P);

impl<P: Pack> Layout<false> for Packed<P> {
    fn form(&mut self) -> Result<Form> {
        Ok(Form::Packed(self.0.packed_len()))
    }

    fn convert(&mut self, _: Direction, offset: usize, room: &mut [u8]) -> bool {
        self.0.pack(offset, room);
        true
    }
}

impl<P: Unpack> Layout<true> for Packed<P> {
    fn form(&mut self) -> Result<Form> {
        Ok(Form::Packed(self.0.capacity()))
    }

    fn convert(&mut self, direction: Direction, offset: usize, bytes: &mut [u8]) -> bool {
        if direction == Direction::Unpack {
            self.0.unpack(offset, bytes);
        }
        direction == Direction::Unpack
    }
}
