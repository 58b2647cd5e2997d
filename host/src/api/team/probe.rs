//! Probing for a message before receiving it.

use super::outcome::loss_of;
use super::{Source, Status, Tag, Team};
use crate::memory::{self, Plain};
use crate::runtime::{Driver, Subject};
use crate::{Error, Result};
use sinew_core::engine::Probed;
use sinew_core::memory::ReceiveBuffer;
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;

/// A message that a matched probe has set aside. No other receive can take it, and dropping it
/// throws it away.
#[derive(Debug)]
#[must_use = "dropping a Message throws it away"]
pub struct Message {
    team: Team,
    handle: Handle,
    status: Status,
}

impl Team {
    /// Waits for a message that matches, and describes it without receiving it.
    pub fn probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Status> {
        self.await_message(self.pattern(from, tag)?).map(|found| self.describe(found))
    }

    /// As [`Team::probe`], but `None` if no such message has arrived.
    pub fn try_probe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Option<Status>> {
        Ok(self.find_message(self.pattern(from, tag)?)?.map(|found| self.describe(found)))
    }

    /// Waits for a message that matches, and sets it aside to be received later.
    ///
    /// ```
    /// let world = sinew::Job::join()?.world();
    /// world.send(0, 1, &[3u32; 1000])?;
    ///
    /// let message = world.matched_probe(sinew::Source::Any, 1)?;
    /// let mut room = vec![0u32; message.status().count::<u32>()];
    /// message.recv(&mut room)?;
    /// assert_eq!(room, [3; 1000]);
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn matched_probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Message> {
        self.await_message(self.pattern(from, tag)?).map(|found| self.set_aside(found))
    }

    /// As [`Team::matched_probe`], but `None` if no such message has arrived.
    pub fn try_matched_probe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Option<Message>> {
        Ok(self.find_message(self.pattern(from, tag)?)?.map(|found| self.set_aside(found)))
    }

    fn describe(&self, found: Probed) -> Status {
        self.status(found.source, found.tag, found.length)
    }

    fn set_aside(&self, found: Probed) -> Message {
        self.driver().engine.claim(found.handle);
        Message { team: self.clone(), handle: found.handle, status: self.describe(found) }
    }

    fn find_message(&self, pattern: Pattern) -> Result<Option<Probed>> {
        let mut driver = self.driver();
        if let found @ Some(_) = driver.test(|driver| driver.engine.probe(&pattern)) {
            return Ok(found);
        }
        let loss = match pattern.source() {
            Some(peer) => loss_of(&driver.engine, peer),
            None => self.new_death(&mut driver.engine, true),
        };
        loss.or_else(|| driver.revocations.of(self.0.context))
            .map_or(Ok(None), |(peer, fault)| Err(driver.lost(peer, fault)))
    }

    fn await_message(&self, pattern: Pattern) -> Result<Probed> {
        let (source, mut since) = (pattern.source(), None);
        let ready = |driver: &mut Driver| {
            let (peer, fault) = match (driver.engine.probe(&pattern), source) {
                (Some(found), _) => return Some(Ok(found)),
                (None, Some(peer)) => loss_of(&driver.engine, peer)?,
                (None, None) => self.review(&mut driver.engine, &mut since)?,
            };
            Some(Err(driver.lost(peer, fault)))
        };
        let stalled = |driver: &mut Driver| {
            let (peer, fault) = match (source, driver.revocations.of(self.0.context)) {
                _ if source == Some(driver.engine.me()) || self.size() == 1 => {
                    return Some(Err(Error::deadlock(driver.engine.me().index())));
                }
                (None, None) => self.all_others_gone(&mut driver.engine)?,
                (_, revoked) => revoked?,
            };
            Some(Err(driver.lost(peer, fault)))
        };
        self.driver().wait_until(Subject::Probe(pattern), ready, stalled)
    }
}

impl Message {
    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Receives it into the start of `room`.
    pub fn recv<T: Plain>(self, room: &mut [T]) -> Result<Status> {
        let mut driver = self.team.driver();
        // SAFETY: `room` is borrowed until the receive has ended.
        driver.engine.receive_claimed(self.handle, unsafe { memory::sink(room) });
        self.team.finish_apart(&mut driver, self.handle)
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        let Some(mut driver) = self.team.0.driver.try_enter() else { return };
        driver.disarm();
        if driver.engine.receive_claimed(self.handle, ReceiveBuffer::EMPTY) {
            driver.engine.detach(self.handle);
            driver.engine.progress();
        }
    }
}
