//! One exchange of addresses, whichever way the ranks meet.

use sinew_base::logging::Log;
use sinew_base::settings::Settings;
use sinew_base::{AddressTable, Error, Result};
use sinew_core::config;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub struct Round<'a> {
    pub rank: u32,
    pub size: u32,
    pub address: &'a [u8],
    pub settings: &'a Settings,
    pub log: &'a Log,
    pub start: Instant,
}

/// A launcher's key-value store, which only the job's ranks can reach.
pub trait KeyValueStore {
    fn put(&mut self, rank: u32, key: &str, value: &[u8]) -> io::Result<()>;
    /// Waits for all ranks. If that ends with [`ErrorKind::TimedOut`], later calls hardly wait.
    fn fence(&mut self) -> io::Result<()>;
    /// What `rank` has put. The error is [`ErrorKind::Other`] if the launcher refuses.
    fn get(&mut self, rank: u32, key: &str) -> io::Result<Vec<u8>>;
    /// From here on the launcher does not take our exit for a crash.
    fn finalize(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A store that has been connected to, with our rank and the job's size.
pub type Client<Store> = (Store, (u32, u32));

pub fn launcher_failed(protocol: &str, error: io::Error) -> Error {
    Error::Join(format!("talking {protocol} to the launcher failed: {error}"))
}

/// The time-out, cut to what a socket takes.
pub fn patience(settings: &Settings) -> Duration {
    Duration::from_nanos(settings.timeout().0)
        .clamp(Duration::from_millis(1), Duration::from_secs(i32::MAX as u64))
}

impl Round<'_> {
    pub fn time_left(&self) -> Duration {
        patience(self.settings).saturating_sub(self.start.elapsed())
    }

    pub fn exchange_in(
        &self,
        protocol: &str,
        store: &mut dyn KeyValueStore,
    ) -> Result<AddressTable> {
        // A key can be put only once.
        static EXCHANGES: AtomicU32 = AtomicU32::new(0);
        let key = format!("sinew-{}", EXCHANGES.fetch_add(1, Ordering::Relaxed));
        let failed = |error| launcher_failed(protocol, error);
        store.put(self.rank, &key, self.address).map_err(failed)?;
        store.fence().map_err(|error| match error.kind() {
            ErrorKind::TimedOut => {
                let server = format!("this host's {protocol} server");
                Error::Join(self.describe_missing(&self.missing_in(store, &key), &server))
            }
            _ => failed(error),
        })?;
        let all = (0..self.size).map(|rank| store.get(rank, &key)).collect::<io::Result<Vec<_>>>();
        AddressTable::of(all.map_err(failed)?.iter().map(Vec::as_slice))
    }

    /// The ranks whose addresses the launcher lacks, if it will say before the fence has ended.
    fn missing_in(&self, store: &mut dyn KeyValueStore, key: &str) -> Vec<usize> {
        let mut missing = Vec::new();
        for rank in 0..self.size {
            match store.get(rank, key).map_err(|error| error.kind()) {
                Ok(_) => {}
                Err(ErrorKind::Other) if rank != self.rank => missing.push(rank as usize),
                Err(_) => return Vec::new(),
            }
        }
        missing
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
