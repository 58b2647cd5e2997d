//! An endpoint's stream of bytes.

use super::Endpoint;
use crate::Result;
use crate::runtime::{Driver, Local, Subject, stream};
use std::io;
use std::task::{Context, Poll};

/// The stream of bytes to and from an endpoint's peer, in the manner of a TCP socket.
///
/// It is a [`Read`](io::Read) and a [`Write`](io::Write), and has the same as `poll` methods and
/// futures, which lose nothing if they are dropped. A read gives 0 once the peer has shut its side
/// down or closed gracefully. All streams of one endpoint are the same one.
#[derive(Clone, Debug)]
pub struct Stream<M = Local>(Endpoint<M>);

impl<M> Endpoint<M> {
    /// Its stream of bytes.
    pub fn stream(&self) -> Stream<M> {
        Stream(self.clone())
    }
}

impl<M> Stream<M> {
    fn poll<T>(&self, task: &Context<'_>, ready: impl FnMut(&mut Driver) -> Option<T>) -> Poll<T> {
        self.0.driver.enter().poll_until(task.waker(), ready)
    }

    /// Reads some bytes, once there are any.
    pub fn poll_read(&self, context: &mut Context<'_>, room: &mut [u8]) -> Poll<Result<usize>> {
        self.poll(context, |driver| driver.read_stream(self.0.peer, room))
    }

    /// Writes some of `bytes`, once there is room.
    pub fn poll_write(&self, context: &mut Context<'_>, bytes: &[u8]) -> Poll<Result<usize>> {
        self.poll(context, |driver| driver.write_stream(self.0.peer, bytes))
    }

    /// Ready when all that was written has left.
    pub fn poll_flush(&self, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(context, |driver| driver.drain_stream(self.0.peer, 0))
    }

    /// [`Stream::poll_read`] as a future. Dropped before it is ready, it has read nothing.
    pub async fn read_some(&self, room: &mut [u8]) -> Result<usize> {
        std::future::poll_fn(|context| self.poll_read(context, room)).await
    }

    /// [`Stream::poll_write`] as a future. Dropped before it is ready, it has written nothing.
    pub async fn write_some(&self, bytes: &[u8]) -> Result<usize> {
        std::future::poll_fn(|context| self.poll_write(context, bytes)).await
    }

    /// Ends the writing side. The peer reads what was written, and then 0.
    pub fn shutdown(&self) -> Result<()> {
        self.0.driver.enter().shut_stream(self.0.peer)
    }
}

impl<M> io::Read for Stream<M> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let Endpoint { ref driver, peer } = self.0;
        let subject = Subject::Probe(stream::pattern(peer));
        Ok(driver.wait(subject, |driver| driver.read_stream(peer, room))?)
    }
}

impl<M> io::Write for Stream<M> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Endpoint { ref driver, peer } = self.0;
        Ok(driver.wait(Subject::Reader(peer), |driver| driver.write_stream(peer, bytes))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        let Endpoint { ref driver, peer } = self.0;
        Ok(driver.wait(Subject::Reader(peer), |driver| driver.drain_stream(peer, 0))?)
    }
}
