//! Keeps an operation's data at one address, and out of reach, while the engine uses it.

use super::layout::{Direction, Form, Layout};
use crate::{Error, Result};
use sinew_base::contained;
use sinew_core::memory::{Cursor, Foreign, PACKED_PIECE, Packer, Segment, SendBuffer};
use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

struct Kept<B> {
    data: RefCell<B>,
    parts: OnceCell<Vec<Segment>>,
    convert: fn(&mut B, Direction, usize, &mut [u8]) -> bool,
    piece: RefCell<Vec<u8>>,
    /// The offset of what has been packed there.
    staged: Cell<Option<usize>>,
    panicked: Cell<bool>,
    itself: *const dyn Packer,
}

/// Not a `Box`, as moving one claims sole access to what it points to.
pub(crate) struct Held<B>(Rc<Kept<B>>);

impl<B> Kept<B> {
    fn convert(&self, direction: Direction, offset: usize, piece: &mut [u8]) -> bool {
        if self.panicked.get() {
            return false;
        }
        let data = &mut *self.data.borrow_mut();
        let converted = contained(|| (self.convert)(data, direction, offset, piece));
        self.panicked.set(converted.is_none());
        converted == Some(true)
    }
}

impl<B> Packer for Kept<B> {
    fn pack(&self, offset: usize, length: usize) -> Option<SendBuffer> {
        let mut piece = self.piece.borrow_mut();
        if self.staged.get() != Some(offset) || piece.len() != length {
            piece.resize(length, 0);
            self.staged.set(self.convert(Direction::Pack, offset, &mut piece).then_some(offset));
        }
        // SAFETY: the piece is left alone until the next call.
        self.staged.get().map(|_| unsafe { super::source(&piece) })
    }

    fn unpack(&self, offset: usize, bytes: Foreign<'_>) {
        let mut piece = self.piece.borrow_mut();
        for done in (0..bytes.len()).step_by(PACKED_PIECE) {
            piece.resize((bytes.len() - done).min(PACKED_PIECE), 0);
            bytes.after(done).read(&mut piece);
            self.convert(Direction::Unpack, offset + done, &mut piece);
        }
    }
}

impl<B: 'static> Held<B> {
    /// The cursor is good for as long as the holder lives.
    pub fn new<const WRITABLE: bool>(data: B) -> (Self, Result<Cursor<WRITABLE>>)
    where
        B: Layout<WRITABLE>,
    {
        let (parts, piece, staged, panicked) = Default::default();
        let kept = Rc::<Kept<B>>::new_cyclic(|itself| {
            let (data, itself) = (RefCell::new(data), itself.as_ptr());
            Kept { data, parts, convert: B::convert, piece, staged, panicked, itself }
        });
        // SAFETY: the memory of the form, its list and the packer are all in or behind `kept`.
        let cursor = kept.data.borrow_mut().form().and_then(|form| unsafe {
            match form {
                Form::Whole(Segment { base, length }) => Ok(Cursor::new(base, length)),
                Form::Parts(parts) => super::vectored(kept.parts.get_or_init(|| parts)),
                Form::Packed(length) => Ok(Cursor::packed(&kept.itself, length)),
            }
        });
        (Held(kept), cursor)
    }

    /// The data, and `outcome` unless a callback panicked. The operation must have ended.
    pub fn release<T>(self, mut outcome: Result<T>) -> (Result<T>, B) {
        let kept = Rc::into_inner(self.0).expect("a holder is never cloned");
        if kept.panicked.get() {
            outcome = Err(Error::Abandoned("the pack or unpack callback panicked".into()));
        }
        (outcome, kept.data.into_inner())
    }
}
