//! Settings given in code, and the making of a driver.

use super::report;
use crate::launch::{self, Launcher, Place};
use crate::logging::Log;
use crate::runtime::Driver;
use crate::settings::Settings;
use crate::sys::mapping;
use crate::transport::{Opened, Reach, Transports, WorkerContext, devices};
use crate::{Error, Result};
use sinew_base::AddressTable;
use sinew_base::transport::JobSize;
use sinew_core::{Peer, config};
use std::sync::Arc;

/// Settings for a [`Job`](crate::Job) or a [`Worker`](crate::Worker).
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    settings: Vec<(String, String)>,
    alone: bool,
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let settings = Vec::from_iter(self.settings.iter().map(|(name, value)| {
            let is_secret = config::find(name) == Some(&config::JOB_KEY);
            (name, if is_secret { "(hidden)" } else { value })
        }));
        f.debug_struct("Builder").field("settings", &settings).field("alone", &self.alone).finish()
    }
}

/// Gives everyone our address, and returns everyone's in rank order.
pub(crate) type Exchange<'a> = &'a mut dyn FnMut(&[u8]) -> Result<AddressTable>;

/// Where a driver gets its place from.
pub(crate) enum Origin<'a> {
    Launcher,
    /// A worker of no job.
    Nowhere,
    /// The same, whose peers connect by its address. It may be of another library's job.
    Address(JobSize, Option<u32>, Reach),
    /// The ranks of a job of ours make another.
    Again(u32, u32, Reach, Exchange<'a>),
}

impl Builder {
    /// Gives a setting a value, which overrides the environment. The name may leave out `SINEW_`.
    pub fn set(mut self, name: &str, value: impl ToString) -> Builder {
        self.settings.push((name.into(), value.to_string()));
        self
    }

    /// Makes a job of this one rank, whatever launched the process.
    pub fn alone(mut self) -> Builder {
        self.alone = true;
        self
    }

    /// Whether a launcher has given this process a place in a job.
    pub fn is_launched(&self) -> Result<bool> {
        Ok(!self.alone && Launcher::find(&self.load()?).is_some())
    }

    /// Whether no setting has been given in code.
    #[doc(hidden)]
    pub fn is_default(&self) -> bool {
        self.settings.is_empty()
    }

    pub(crate) fn load(&self) -> Result<Settings> {
        let mut settings = Settings::load(&self.settings)?;
        settings.load_profile().map(|()| settings)
    }

    pub(crate) fn driver(self, mut origin: Origin<'_>) -> Result<Driver> {
        mapping::leave_room(0).map_err(|error| Error::system("start", error))?;
        let settings = self.load()?;
        let mut log = Log::open(&settings)?;
        let (mut place, mut reach) = match origin {
            Origin::Nowhere => (Place::ALONE, Reach::OnDemand),
            Origin::Address(_, _, reach) => (Place::ALONE, reach),
            Origin::Again(rank, size, reach, _) => (Place::given(rank, size)?, reach),
            Origin::Launcher => {
                let launcher = Launcher::find(&settings).filter(|_| !self.alone);
                match launcher.map_or(Ok(Place::ALONE), |launcher| launcher.place(&settings))? {
                    place if place.size == 1 => (place, Reach::Nobody),
                    // That spares a large job the second exchange.
                    place if launch::is_spread(&settings) => (place, Reach::Anywhere),
                    place => (place, Reach::Loopback),
                }
            }
        };
        let is_stand_in = matches!(origin, Origin::Address(..));
        let (me, devices) = (Peer(place.rank), devices::survey(&settings, is_stand_in));
        let (size, rank) = match origin {
            Origin::Address(size, rank, _) => (size, rank),
            _ => (JobSize { ranks: place.size as usize, local_ranks: None }, Some(place.rank)),
        };
        log.set_rank(rank.unwrap_or(0));
        if rank.unwrap_or(0) == 0 {
            for warning in &settings.warnings {
                log.warn(warning);
            }
            report::note_skipped(&settings, &devices, &log);
        }
        let context = Arc::new(WorkerContext::new(me, size, settings, devices, log)?);
        // Only the addresses show for certain where the ranks are, and all ranks read the same in them.
        let (opened, address_table) = loop {
            let opened = Opened::new(&context, reach, rank)?;
            let address_table = match &mut origin {
                Origin::Again(.., exchange) => exchange(&opened.address)?,
                _ => place.exchange(&opened.address, &context.settings, &context.log)?,
            };
            if !address_table.needs_wider_reach() {
                break (opened, address_table);
            }
            reach = Reach::Anywhere;
        };
        place.finish()?;
        context.settings.require_shared(&address_table, me)?;
        context.set_address_table(address_table);
        let lanes = Transports::new(context, opened)?;
        report::at_start(&lanes, is_stand_in)?;
        Ok(Driver::new(lanes))
    }
}
