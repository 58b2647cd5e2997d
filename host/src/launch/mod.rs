//! Finds this process's place in its job, and every rank's address.

mod rendezvous;
mod roster;

pub(crate) use roster::Roster;

use crate::settings::Settings;
use crate::{Error, Result};
use sinew_core::config;

/// Where a process stands, and how it meets the others.
pub(crate) struct Place {
    pub rank: u32,
    pub size: u32,
    meeting: Meeting,
}

enum Meeting {
    Alone,
    Root(String),
}

impl Place {
    pub const ALONE: Place = Place { rank: 0, size: 1, meeting: Meeting::Alone };

    /// `None` if nothing launched this process.
    pub fn find(settings: &Settings) -> Result<Option<Place>> {
        let incomplete = |missing: &config::Setting| {
            Error::Join(format!(
                "{} is not set; set SINEW_RANK, SINEW_SIZE and SINEW_ROOT together, or none of them",
                missing.name
            ))
        };
        let (rank, size) = match (settings.count(&config::RANK), settings.count(&config::SIZE)) {
            (None, None) => return Ok(None),
            (None, _) => return Err(incomplete(&config::RANK)),
            (_, None) => return Err(incomplete(&config::SIZE)),
            (Some(rank), Some(size)) => (rank, size),
        };
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(settings.entry(&config::SIZE).refuse(format!("expected 1 to {MAX_RANKS}")));
        }
        if rank >= size {
            return Err(settings
                .entry(&config::RANK)
                .refuse(format!("a job of {size} has ranks 0 to {}", size - 1)));
        }
        match settings.text(&config::ROOT) {
            _ if size == 1 => Ok(Some(Place::ALONE)),
            Some(root) => Ok(Some(Place { rank, size, meeting: Meeting::Root(root.into()) })),
            None => Err(incomplete(&config::ROOT)),
        }
    }

    /// Gives everyone our address, and returns everyone's.
    pub fn exchange(&self, address: &[u8], settings: &Settings) -> Result<Roster> {
        match &self.meeting {
            Meeting::Alone => Roster::of([address]),
            Meeting::Root(root) => rendezvous::meet(root, self.rank, self.size, address, settings),
        }
    }
}

const MAX_RANKS: u32 = 1 << 24;
