//! One exchange of addresses, whichever way the ranks meet.

use sinew_base::logging::Log;
use sinew_base::settings::Settings;
use sinew_core::config;
use sinew_core::wire::Address;
use std::time::{Duration, Instant};

pub struct Round<'a> {
    pub rank: u32,
    pub size: u32,
    pub address: &'a [u8],
    pub settings: &'a Settings,
    pub log: &'a Log,
    pub start: Instant,
    pub patience: Duration,
}

/// The time-out, cut to what a socket takes.
pub fn patience(settings: &Settings) -> Duration {
    Duration::from_nanos(settings.timeout().0)
        .clamp(Duration::from_millis(1), Duration::from_secs(i32::MAX as u64))
}

impl Round<'_> {
    pub fn time_left(&self) -> Duration {
        self.patience.saturating_sub(self.start.elapsed())
    }

    /// No message of a rank that has the key is longer.
    pub fn longest(&self) -> usize {
        (self.size as usize + 8) * 4 * Address::MAX
    }

    /// Says which ranks never came to `place`.
    pub fn describe_missing(&self, missing: &[usize], place: &str) -> String {
        let runs = missing.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let mut runs: Vec<_> = runs.take(33).collect();
        if let Some(last) = runs.get_mut(32) {
            *last = format!("and more, {} in all,", missing.len());
        }
        let who = match missing.len() {
            0 => "some rank (the launcher does not say which)".into(),
            1 => format!("rank {}", runs[0]),
            _ => format!("ranks {}", runs.join(", ")),
        };
        let timeout = self.settings.entry(&config::TIMEOUT);
        format!(
            "{who} did not reach {place} within {timeout}; check that every rank started, or raise the time-out"
        )
    }
}
