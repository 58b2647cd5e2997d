//! Turns completions and lost peers into statuses and errors.

use super::Driver;
use crate::{Error, Result};
use sinew_core::engine::{Completion, End, Fault};
use sinew_core::table::Full;
use sinew_core::{Bytes, Peer};
use std::mem::replace;

/// What is known about a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank or the endpoint's id that sent it; for a send, the one that it went to.
    pub source: usize,
    /// Its tag.
    pub tag: u64,
    /// Its length in bytes.
    pub bytes: usize,
}

impl Status {
    /// Its length in whole elements of `T`.
    pub fn count<T>(&self) -> usize {
        self.bytes.checked_div(size_of::<T>()).unwrap_or(0)
    }
}

pub(crate) fn full(_: Full) -> Error {
    Error::out_of_memory()
}

impl Driver {
    /// The outcome of an endpoint's operation.
    #[inline]
    pub fn status(&self, ended: &Completion) -> Result<Status> {
        let (source, bytes) = (ended.peer.index(), ended.length as usize);
        let status = Status { source, tag: ended.tag, bytes };
        if ended.end == End::Done { Ok(status) } else { Err(self.failure(status, ended)) }
    }

    /// The same, for one that may not have started.
    pub fn outcome(&self, ended: Result<Completion>) -> Result<Status> {
        self.status(&ended?)
    }

    /// The error of an operation that did not end well.
    #[cold]
    pub fn failure(&self, Status { source, tag, bytes }: Status, ended: &Completion) -> Error {
        let role = self.context.role(ended.peer);
        match ended.end {
            End::Truncated => Error::truncated(role, source, tag, bytes, ended.kept as usize),
            End::Lost(fault) => self.lost(ended.peer, fault),
            End::Denied(denial) => Error::Denied(denial),
            End::Aborted => Error::Abandoned(
                "the sender's pack callback panicked, so the data is incomplete".into(),
            ),
            End::Unpacked => Error::Abandoned(
                "the message went to a receive that was dropped, and that had unpacked it or was too short for it; cancel such a receive and wait for it instead".into(),
            ),
            End::Refused(why) => Error::refused(role, ended.peer.index(), why),
            _ => Error::Cancelled,
        }
    }

    /// The error for an operation that `peer`'s loss has ended.
    #[cold]
    pub fn lost(&self, peer: Peer, fault: Fault) -> Error {
        let lanes = self.engine.fabric();
        let (host, lane) = (self.context.contact(peer).host, lanes.name(peer));
        let loss = lanes.losses.iter().rfind(|loss| (loss.peer, loss.fault) == (peer, fault));
        if let Some(loss) = loss {
            loss.undelivered.set(false);
        }
        let detail = loss.map(|loss| loss.detail.as_str());
        if !self.context.is_rank(peer) {
            let story = match fault {
                Fault::Left => "was closed by the other side".into(),
                Fault::Closed => "has been closed".into(),
                Fault::Died | Fault::Restarted | Fault::Gone => {
                    "was cut: the other side ended, or closed it by force".into()
                }
                Fault::Overrun => format!(
                    "{fault}; have each side receive sooner, wait for sends in place of dropping them, or raise SINEW_QUEUE_LIMIT={}",
                    Bytes(self.queue_limit())
                ),
                _ => format!("{fault}: {}", detail.unwrap_or_default()),
            };
            // Under an MPI the endpoint's number is not the rank's.
            let name = self.context.name(peer);
            let story = if name.starts_with("rank") {
                format!("{story} (it leads to {name})")
            } else {
                story
            };
            return Error::disconnected(peer.index(), host, lane, fault, story);
        }
        let (cause, unknown) = match fault {
            Fault::Left => (
                loss.and_then(|loss| loss.cause),
                "it ended its part in the job without taking part in this",
            ),
            _ => (Some(peer), "see its own output for why"),
        };
        self.peers.first_lost.update(|first| first.or(cause));
        Error::peer_lost(peer.index(), host, lane, fault, detail.unwrap_or(unknown).into())
    }

    /// Logs each peer's failure once, since C callers see only a status code.
    #[inline(always)]
    pub fn log_failure(&mut self, ended: &Completion) {
        if let End::Lost(fault) = ended.end {
            self.log_loss(ended.peer, fault);
        }
    }

    #[cold]
    fn log_loss(&mut self, peer: Peer, fault: Fault) {
        if self.engine.fault(peer).is_none() || replace(&mut self.peers.of(peer).is_logged, true) {
            return;
        }
        let (name, log) = (self.context.name(peer), &self.context.log);
        let line = match self.lost(peer, fault) {
            Error::Disconnected { host, lane, story, .. } => {
                format!("the connection to {name} ({host}, lane {lane}) {story}")
            }
            other => other.to_string(),
        };
        if matches!(fault, Fault::Left | Fault::Closed) { log.info(line) } else { log.warn(line) }
    }
}
