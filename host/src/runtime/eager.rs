//! Active messages whose payloads go behind their headers, whatever their length and layout.

use super::Driver;
use crate::memory::{self, Form, Held, Layout};
use crate::{Error, Result};
use sinew_core::engine::Mode;
use sinew_core::memory::{PACKED_PIECE, SendBuffer};
use sinew_core::table::Handle;
use sinew_core::wire::ActiveTag;
use sinew_core::{Context, Peer};

/// A header and then a payload with gaps, as one message.
struct Joined {
    header: Vec<u8>,
    /// What is left of the payload, after `skipped` bytes.
    payload: SendBuffer,
    skipped: usize,
}

impl Layout<false> for Joined {
    fn form(&mut self) -> Result<Form> {
        Ok(Form::Packed(self.header.len() + self.payload.len()))
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) -> bool {
        // SAFETY: `room` is borrowed until this returns.
        let mut room = unsafe { memory::sink(room) };
        room.fill(self.header.get(offset..).unwrap_or_default().into());
        let skipped = offset.saturating_sub(self.header.len());
        (self.payload, self.skipped) = (self.payload.after(skipped - self.skipped), skipped);
        self.payload.deliver(room)
    }
}

impl Driver {
    /// As [`Driver::post_short`], but a payload with gaps is in use until the operation has ended.
    #[inline]
    pub fn post_eager(
        &mut self,
        to: Peer,
        id: u16,
        header: &[u8],
        payload: SendBuffer,
    ) -> Result<Option<Handle>> {
        if let Some(bytes) = payload.as_slice() {
            return self.post_short(to, id, header, bytes);
        } else if payload.len() <= PACKED_PIECE {
            let mut piece = vec![0u8; payload.len()];
            // SAFETY: the piece is left alone meanwhile.
            if payload.deliver(unsafe { memory::sink(&mut piece) }) {
                return self.post_short(to, id, header, &piece);
            }
        }
        self.disarm();
        self.check_open(to)?;
        let tag = ActiveTag { id, header: header.len() as u64, is_rendezvous: false }.to_word();
        let (held, message) =
            Held::source(Joined { header: memory::copy_of(header)?, payload, skipped: 0 });
        let sent = self.engine.send(to, Context::ACTIVE, tag, message?, Mode::Standard);
        let handle = sent.map_err(|_| Error::out_of_memory())?;
        self.adopt(handle, Box::new(held));
        Ok(Some(handle))
    }
}
