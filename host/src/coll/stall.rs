//! The stall report for collectives whose caller only polls, and never says which it waits for.

use super::TaskId;
use crate::runtime::{Driver, Stall, Subject};
use crate::sys;
use sinew_core::{Nanos, config};

/// How often the oldest collective is looked for.
const PERIOD: Nanos = Nanos::millis(50);

/// Watches the oldest collective. Those that are pending when it is reported are not reported too.
#[derive(Default)]
pub(crate) struct StallWatch {
    due: Nanos,
    /// With the time since which it has been watched.
    watched: Option<(TaskId, Stall, Nanos)>,
    /// How many delayed collectives the reports so far stand for.
    reported: u64,
}

impl StallWatch {
    #[cold]
    pub fn review(&mut self, driver: &mut Driver) {
        let now = sys::roughly_now();
        if now < self.due {
            return;
        }
        self.due = now + PERIOD;
        match &mut self.watched {
            Some((id, stall, since)) if driver.tasks.is_running(*id) => {
                if now - *since >= driver.context().settings.duration(&config::STALL_WARN) {
                    stall.review(driver, Subject::Collective(*id));
                    (self.watched, self.reported) = (None, driver.tasks.delayed);
                }
            }
            _ => {
                self.watched = driver.tasks.oldest(self.reported).map(|id| {
                    let mut stall = Stall::default();
                    stall.review(driver, Subject::Collective(id));
                    (id, stall, sys::roughly_now())
                });
            }
        }
    }
}
