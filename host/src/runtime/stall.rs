//! Logs what a wait is for, once it has lasted for `SINEW_STALL_WARN`.

use super::Driver;
use crate::coll::TaskId;
use crate::sys;
use sinew_core::engine::Waiting;
use sinew_core::stall::StallReport;
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::{Nanos, Peer, config};

/// What a wait is for.
#[derive(Clone, Copy)]
pub(crate) enum Subject {
    /// Something that may rightly never come, such as a client.
    Nothing,
    Operation(Handle),
    Probe(Pattern),
    /// The reader of our stream.
    Reader(Peer),
    Collective(TaskId),
    /// A neighbour in a shrink's tree.
    Agreement(Peer),
}

/// Times one wait.
#[derive(Default)]
pub(crate) struct Stall {
    pub(super) since: Option<Nanos>,
}

impl Stall {
    /// Whether the wait has now lasted for `limit`. That is said once.
    pub fn is_due(&mut self, limit: Nanos) -> bool {
        let now = sys::roughly_now();
        let is_due = now - *self.since.get_or_insert(now) >= limit;
        if is_due {
            self.since = Some(Nanos::NEVER);
        }
        is_due
    }

    /// Logs the wait if that is due. Returns when it next will be, by a clock that is coarse.
    #[cold]
    pub fn review(&mut self, driver: &Driver, subject: Subject) -> Nanos {
        let limit = driver.context.settings.duration(&config::STALL_WARN);
        if self.is_due(limit)
            && let Some(awaited) = driver.describe(subject)
        {
            driver.report_stall(&awaited);
        }
        self.since.unwrap_or(Nanos::NEVER) + limit + Nanos::millis(20)
    }

    /// The same, for a wait that is not polled again unless the driver has news.
    pub fn review_and_remind(&mut self, driver: &mut Driver, subject: Subject) {
        let due = self.review(driver, subject);
        if !matches!(subject, Subject::Nothing) && due < driver.lanes().reminder {
            driver.disarm();
            driver.lanes().remind_at(due);
        }
    }
}

impl Driver {
    /// What is being waited for, if there is anything to say.
    pub fn describe(&self, subject: Subject) -> Option<String> {
        let name = &|peer| self.context.name(peer);
        let waiting = match subject {
            Subject::Nothing => return None,
            Subject::Operation(handle) => self.engine.waiting(handle)?,
            Subject::Probe(pattern) => Waiting::Message(pattern),
            Subject::Reader(peer) => return Some(format!("{} to read its stream", name(peer))),
            Subject::Agreement(peer) => {
                return Some(format!(
                    "{}, or a rank that it waits for, to call shrink",
                    name(peer)
                ));
            }
            Subject::Collective(id) => return self.describe_collective(id),
        };
        let (engine, layout) = (&self.engine, self.tag_layout);
        Some(StallReport { engine, waiting, layout, name }.to_string())
    }

    pub fn report_stall(&self, awaited: &str) {
        let limit = self.context.settings.entry(&config::STALL_WARN);
        self.context.log.warn(format_args!("after {limit} a wait is still for {awaited}"));
    }
}
