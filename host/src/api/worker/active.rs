//! Active messages: those that run a handler where they arrive.

use super::promise::hand_back;
use super::{Endpoint, Transfer, Worker};
use crate::memory::{self, Held, Plain, RecvData, SendData};
use crate::runtime::{DriverRef, Fits, Local, Status, Subject};
use crate::{Error, Result};
use sinew_core::active::{Delivery, INLINE, Payload, payload_pattern, tag};
use sinew_core::memory::SendBuffer;
use sinew_core::table::Handle;
use zerocopy::IntoBytes;

/// What a handler is given. If it returns without starting to [`receive`](ActiveMessage::receive) a long
/// payload, the sender gets [`Error::Refused`].
#[derive(derive_more::Debug)]
#[debug("ActiveMessage {{ id: {}, from: {}, .. }}", delivery.id, delivery.from.0)]
pub struct ActiveMessage<'a, M = Local> {
    driver: &'a DriverRef<M>,
    delivery: Delivery<'a>,
}

impl<M: 'static> Worker<M> {
    /// Has `handler` called for each active message of this `id`, during any call that waits, tests or
    /// polls. Those of one endpoint come in order, and one with no handler is counted and dropped.
    ///
    /// A handler may call anything, and may wait; but no other runs until it returns, so it must not
    /// wait for one, nor for another thread's call of a shared worker. If it panics, that is counted
    /// and logged, and the worker goes on.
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
        let driver = self.driver.downgrade();
        let handler = move |delivery: Delivery<'_>| {
            if let Some(driver) = &driver() {
                handler(ActiveMessage { driver, delivery });
            }
            false
        };
        self.driver.enter().set_handler(id, Some(Box::new(handler)));
    }

    /// Messages of this `id` are dropped from now on.
    pub fn remove_handler(&self, id: u16) {
        self.driver.enter().set_handler(id, None);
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
        let (tag, parts) = (tag(id, header, false), [header, payload.as_bytes()]);
        let waiting = self.driver.enter().post_short(self.peer, tag, parts)?;
        waiting.map_or(Ok(()), |handle| self.await_departure(handle))
    }

    #[inline(never)]
    fn send_long(&self, id: u16, header: &[u8], payload: &[u8]) -> Result<()> {
        // SAFETY: `payload` is borrowed until the send has ended.
        let payload = unsafe { memory::source(payload) };
        let handle = self.driver.enter().post_long(self.peer, id, header, payload)?;
        self.driver.finish(handle).map(drop)
    }

    #[cold]
    fn await_departure(&self, handle: Handle) -> Result<()> {
        self.driver.wait(Subject::Operation(handle), |driver| {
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
        let (held, data) = Held::new(payload);
        let started = match data.as_ref().ok().and_then(SendBuffer::as_slice) {
            Some(bytes) if is_short(header, bytes.len()) => {
                let status = Status { source: self.id(), tag: id.into(), bytes: bytes.len() };
                let tag = tag(id, header, false);
                match self.driver.enter().post_short(self.peer, tag, [header, bytes]) {
                    Ok(_) => return self.driver.ready(held.release(Ok(status))),
                    Err(error) => Err(error),
                }
            }
            _ => data.and_then(|data| self.driver.enter().post_long(self.peer, id, header, data)),
        };
        self.operation(started, false, hand_back(held))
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
        Endpoint::to(self.driver, self.delivery.from)
    }

    /// The worker that it came to.
    pub fn worker(&self) -> Worker<M> {
        Worker::of(self.driver.clone())
    }

    /// Sends an active message back. It never waits: what cannot leave at once is copied, and
    /// a later error of it comes from the next [`Endpoint::flush`] or [`Endpoint::close`].
    #[inline]
    pub fn reply<T: Plain>(&self, id: u16, header: &[u8], payload: &[T]) -> Result<()> {
        let (mut driver, to) = (self.driver.enter(), self.delivery.from);
        if is_short(header, size_of_val(payload)) {
            let parts = [header, payload.as_bytes()];
            return driver.post_short(to, tag(id, header, false), parts).map(drop);
        }
        let copy = memory::copy_of(payload.as_bytes())?;
        // SAFETY: the copy is adopted, untouched, until the send has ended.
        let handle = driver.post_long(to, id, header, unsafe { memory::source(&copy) })?;
        driver.adopt(handle, Box::new(copy));
        Ok(())
    }

    /// Starts to receive its payload, short or long, into `room`. [`Promise::then`](crate::Promise::then) is a way to go on
    /// once it is there. If the promise is dropped the payload still goes into `room`, and an error
    /// comes from the next [`Endpoint::flush`] or [`Endpoint::close`].
    pub fn receive<B: RecvData + Fits<M>>(self, room: B) -> Transfer<B, M> {
        let (from, (held, room)) = (self.endpoint(), Held::new(room));
        let started = match (room, self.delivery.payload) {
            (Err(error), _) => Err(error),
            (Ok(room), Payload::Waiting(descriptor)) => {
                self.driver.enter().post_receive(payload_pattern(from.peer, descriptor), room)
            }
            (Ok(mut room), Payload::Here(payload)) => {
                let (source, tag, bytes) = (from.id(), self.id().into(), payload.len());
                let capacity = room.len();
                room.fill(payload.into());
                if bytes <= capacity {
                    return self.driver.ready(held.release(Ok(Status { source, tag, bytes })));
                }
                let sender = self.driver.enter().context.role(from.peer);
                Err(Error::truncated(sender, source, tag, bytes, capacity))
            }
        };
        from.operation(started, false, hand_back(held))
    }
}
