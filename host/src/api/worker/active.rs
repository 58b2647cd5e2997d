//! Active messages: those that run a handler where they arrive.

use super::{Endpoint, Promise, Transfer, Worker};
use crate::memory::{self, Held, Plain, RecvData, SendData};
use crate::runtime::active::{Delivery, INLINE, Payload, payload_pattern};
use crate::runtime::{DriverRef, Fits, Local, Subject};
use crate::{Error, Result, Status};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::table::Handle;
use zerocopy::IntoBytes;

/// What a handler is given. If it returns without starting to [`receive`](ActiveMessage::receive) a long
/// payload, the sender gets [`Error::Refused`].
pub struct ActiveMessage<'a, M = Local> {
    home: &'a DriverRef<M>,
    delivery: Delivery<'a>,
}

impl<M: 'static> Worker<M> {
    /// Has `handler` called for each active message of this `id`, during any call that waits, tests or
    /// polls. Those of one endpoint come in order, and one with no handler is counted and dropped.
    ///
    /// A handler may call anything, and may wait; but no other runs until it returns, so it must not
    /// wait for one, nor for another thread's call of a shared worker. If it panics, that is counted and logged, and the worker goes on.
    ///
    /// ```
    /// let job = sinew::Job::join()?;
    /// let (worker, myself) = (job.worker(), job.world().endpoint(job.world().rank())?);
    /// let answer = std::rc::Rc::new(std::cell::Cell::new(0));
    /// let seen = answer.clone();
    /// worker.set_handler(1, |question| _ = question.reply(2, &[question.header()[0] * 2], &[0u8; 0]));
    /// worker.set_handler(2, move |reply| seen.set(reply.header()[0]));
    ///
    /// myself.send_active(1, &[21], b"")?;
    /// worker.wait_until(|| answer.get() == 42);
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn set_handler(
        &self,
        id: u16,
        mut handler: impl FnMut(ActiveMessage<'_, M>) + Fits<M> + 'static,
    ) {
        let home = self.home.downgrade();
        let handler = move |delivery: Delivery<'_>| {
            if let Some(home) = &home() {
                handler(ActiveMessage { home, delivery });
            }
            false
        };
        self.home.enter().set_handler(id, Some(Box::new(handler)));
    }

    /// Messages of this `id` are dropped from now on.
    pub fn remove_handler(&self, id: u16) {
        self.home.enter().set_handler(id, None);
    }
}

fn is_short(header: &[u8], payload: usize) -> bool {
    payload == 0 || header.len().saturating_add(payload) < INLINE
}

impl<M: 'static> Endpoint<M> {
    /// Sends an active message, and returns once its data may be changed. If header and payload
    /// together have 8 KiB or more, that is when the handler's receive has ended; without one, or
    /// with too short a buffer, it fails with [`Error::Refused`].
    #[inline(always)]
    pub fn send_active<T: Plain>(&self, id: u16, header: &[u8], payload: &[T]) -> Result<()> {
        if !is_short(header, size_of_val(payload)) {
            return self.send_long(id, header, payload.as_bytes());
        }
        let waiting = self.home.enter().post_short(self.peer, id, header, payload.as_bytes())?;
        waiting.map_or(Ok(()), |handle| self.await_departure(handle))
    }

    #[inline(never)]
    fn send_long(&self, id: u16, header: &[u8], payload: &[u8]) -> Result<()> {
        // SAFETY: `payload` is borrowed until the send has ended.
        let payload = unsafe { memory::source(payload) };
        let handle = self.home.enter().post_long(self.peer, id, header, payload)?;
        self.home.finish(handle).map(drop)
    }

    #[cold]
    fn await_departure(&self, handle: Handle) -> Result<()> {
        self.home.wait(Subject::Operation(handle), |driver| {
            (!driver.engine.is_pending(handle)).then(|| driver.check_open(self.peer))
        })
    }

    /// Starts an [`Endpoint::send_active`]. The header is copied. A payload that is not in one piece
    /// always comes as a long one. If the promise is dropped the message still goes, and an error of it
    /// comes from the next [`Endpoint::flush`] or [`Endpoint::close`].
    pub fn start_active<B: SendData + Fits<M>>(
        &self,
        id: u16,
        header: &[u8],
        payload: B,
    ) -> Transfer<B, M> {
        let (held, data) = Held::source(payload);
        if let Some(bytes) = data.as_ref().ok().and_then(SendBuffer::as_slice)
            && is_short(header, bytes.len())
        {
            let status = Status { source: self.id(), tag: id.into(), bytes: bytes.len() };
            let sent = self.home.enter().post_short(self.peer, id, header, bytes);
            return match sent {
                Ok(_) => Promise::ready(&self.home, held.release(Ok(status))),
                Err(error) => self.start().transfer(held, |_| Err(error)),
            };
        }
        self.start().transfer(held, |driver| driver.post_long(self.peer, id, header, data?)).firm()
    }
}

impl<'a, M: 'static> ActiveMessage<'a, M> {
    /// Its id.
    pub fn id(&self) -> u16 {
        self.delivery.id
    }

    /// Its header.
    pub fn header(&self) -> &'a [u8] {
        self.delivery.header
    }

    /// Its payload, if that is short and so has come with it.
    pub fn payload(&self) -> Option<&'a [u8]> {
        if let Payload::Here(bytes) = self.delivery.payload { Some(bytes) } else { None }
    }

    /// The bytes that its sender says its payload has.
    pub fn payload_len(&self) -> usize {
        match self.delivery.payload {
            Payload::Here(bytes) => bytes.len(),
            Payload::Waiting(descriptor) => descriptor.length.get() as usize,
        }
    }

    /// The endpoint that it came through.
    pub fn endpoint(&self) -> Endpoint<M> {
        Endpoint::to(self.home, self.delivery.from)
    }

    /// The worker that it came to.
    pub fn worker(&self) -> Worker<M> {
        Worker::at(self.home.clone())
    }

    /// Sends an active message back. It never waits: what cannot leave at once is copied, and
    /// a later error of it comes from the next [`Endpoint::flush`] or [`Endpoint::close`].
    #[inline]
    pub fn reply<T: Plain>(&self, id: u16, header: &[u8], payload: &[T]) -> Result<()> {
        let (mut driver, to) = (self.home.enter(), self.delivery.from);
        if is_short(header, size_of_val(payload)) {
            return driver.post_short(to, id, header, payload.as_bytes()).map(drop);
        }
        let copy = memory::copy_of(payload.as_bytes())?;
        // SAFETY: the copy is adopted, untouched, until the send has ended.
        let handle = driver.post_long(to, id, header, unsafe { memory::source(&copy) })?;
        driver.adopt(handle, Box::new(copy));
        Ok(())
    }

    /// Starts to receive its payload, short or long, into `room`. [`Promise::then`] is a way to go on
    /// once it is there. If the promise is dropped the payload still goes into `room`, and an error
    /// comes from the next [`Endpoint::flush`] or [`Endpoint::close`].
    pub fn receive<B: RecvData + Fits<M>>(self, room: B) -> Transfer<B, M> {
        let (from, (held, room)) = (self.endpoint(), Held::sink(room));
        if let Payload::Waiting(descriptor) = self.delivery.payload {
            let pattern = payload_pattern(from.peer, descriptor);
            let receive = from.start().transfer(held, |driver| driver.post_receive(pattern, room?));
            return receive.firm();
        }
        match room.and_then(|room| self.copy_to(room)) {
            Ok(status) => Promise::ready(self.home, held.release(Ok(status))),
            Err(error) => from.start().transfer(held, |_| Err(error)),
        }
    }

    fn copy_to(&self, mut room: ReceiveBuffer) -> Result<Status> {
        let (bytes, capacity) = (self.payload().unwrap_or_default(), room.len());
        let (from, tag) = (self.delivery.from.index(), self.id().into());
        room.fill(bytes.into());
        match bytes.len() {
            length if length > capacity => {
                let sender = self.home.enter().context().role(self.delivery.from);
                Err(Error::truncated(sender, from, tag, length, capacity))
            }
            bytes => Ok(Status { source: from, tag, bytes }),
        }
    }
}

impl<M> std::fmt::Debug for ActiveMessage<'_, M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ActiveMessage")
            .field("id", &self.delivery.id)
            .field("from", &self.delivery.from.0)
            .finish_non_exhaustive()
    }
}
