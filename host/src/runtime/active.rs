//! Sends active messages. [`sinew_core::active`] has their parts.

use super::{Driver, full};
use crate::memory::{self, Direction, Form, Held, Layout};
use crate::{Error, Result};
use sinew_core::active::{INLINE, tag};
use sinew_core::engine::Mode;
use sinew_core::memory::{PACKED_PIECE, SendBuffer};
use sinew_core::table::Handle;
use sinew_core::wire::RendezvousDescriptor;
use sinew_core::{Context, Peer};
use zerocopy::IntoBytes;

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

    fn convert(&mut self, _: Direction, offset: usize, room: &mut [u8]) -> bool {
        // SAFETY: `room` is borrowed until this returns.
        let mut room = unsafe { memory::sink(room) };
        room.fill(self.header.get(offset..).unwrap_or_default().into());
        let skipped = offset.saturating_sub(self.header.len());
        (self.payload, self.skipped) = (self.payload.after(skipped - self.skipped), skipped);
        self.payload.deliver(room)
    }
}

impl Driver {
    /// Sends a header and what goes behind it. If that cannot leave at once it is copied, and the
    /// handle is of an operation that nobody need wait for.
    #[inline(always)]
    pub fn post_short(&mut self, to: Peer, tag: u64, parts: [&[u8]; 2]) -> Result<Option<Handle>> {
        self.disarm();
        self.check_open(to)?;
        let whole = match parts {
            [[], only] | [only, []] => only,
            [header, rest] => {
                let (joined, length) = (&mut self.actives.outgoing, header.len() + rest.len());
                joined.clear();
                joined.shrink_to(INLINE);
                joined.try_reserve(length).map_err(|_| Error::out_of_memory())?;
                joined.extend_from_slice(header);
                joined.extend_from_slice(rest);
                joined
            }
        };
        if self.engine.try_send(to, Context::ACTIVE, tag, whole) {
            return Ok(None);
        }
        let copy = memory::copy_of(whole)?;
        self.send_copy(to, Context::ACTIVE, tag, copy, Mode::Standard).map(Some)
    }

    /// Sends bytes that the driver keeps until they have gone.
    pub fn send_copy(
        &mut self,
        to: Peer,
        context: Context,
        tag: u64,
        bytes: Vec<u8>,
        mode: Mode,
    ) -> Result<Handle> {
        // SAFETY: the vector is adopted, untouched, until the send has ended.
        let data = unsafe { memory::source(&bytes) };
        let handle = self.engine.send(to, context, tag, data, mode).map_err(full)?;
        self.adopt(handle, Box::new(bytes));
        Ok(handle)
    }

    /// As [`Driver::post_short`], but a payload with gaps is in use until the operation has ended.
    #[inline]
    pub fn post_eager(
        &mut self,
        to: Peer,
        id: u16,
        header: &[u8],
        payload: SendBuffer,
    ) -> Result<Option<Handle>> {
        let tag = tag(id, header, false);
        if let Some(bytes) = payload.as_slice() {
            return self.post_short(to, tag, [header, bytes]);
        } else if payload.len() <= PACKED_PIECE {
            let mut piece = vec![0u8; payload.len()];
            // SAFETY: the piece is left alone meanwhile.
            if payload.deliver(unsafe { memory::sink(&mut piece) }) {
                return self.post_short(to, tag, [header, &piece]);
            }
        }
        self.disarm();
        self.check_open(to)?;
        let header = memory::copy_of(header)?;
        let (held, message) = Held::new(Joined { header, payload, skipped: 0 });
        let sent = self.engine.send(to, Context::ACTIVE, tag, message?, Mode::Standard);
        sent.inspect(|&handle| self.adopt(handle, Box::new(held))).map(Some).map_err(full)
    }

    /// Starts the payload, whose handle it returns, and sends the header.
    pub fn post_long(
        &mut self,
        to: Peer,
        id: u16,
        header: &[u8],
        data: SendBuffer,
    ) -> Result<Handle> {
        self.disarm();
        self.check_open(to)?;
        self.actives.payloads_sent += 1;
        let (number, length) = (self.actives.payloads_sent, data.len() as u64);
        let sent = self.engine.send(to, Context::PAYLOAD, number, data, Mode::Synchronous);
        let handle = sent.map_err(full)?;
        let descriptor = RendezvousDescriptor { number: number.into(), length: length.into() };
        if self.post_short(to, tag(id, header, true), [header, descriptor.as_bytes()]).is_err() {
            // The engine has the payload, so the failure has to be its operation's.
            self.engine.cancel(handle);
        }
        Ok(handle)
    }
}
