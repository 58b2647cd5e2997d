//! Joining a job.

use crate::driver::{Driver, Hold};
use crate::lane::{Lanes, Listeners, Reach, Site, devices};
use crate::launch::{Launcher, Place};
use crate::logging::Log;
use crate::report::{self, Report, Topic};
use crate::settings::Settings;
use crate::sys::poller::Poller;
use crate::{Buffer, Error, Plain, Result, Shared, Team, Worker};
use sinew_core::Peer;

/// This process's membership of a parallel job.
///
/// The rank leaves when the `Job` and everything made from it have been dropped. That waits for
/// its unfinished sends to be received, and for nothing else: ranks may finish in any order.
#[derive(Debug)]
pub struct Job {
    world: Team,
    worker: Worker,
}

/// Settings for a [`Job`] or a [`Worker`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    settings: Vec<(String, String)>,
    alone: bool,
}

impl Job {
    /// Joins the job that this process was launched in, and waits until every rank has. With no
    /// launcher, the job has this one rank.
    pub fn join() -> Result<Job> {
        Job::builder().join()
    }

    /// As [`Job::join`], with settings given in code.
    ///
    /// ```
    /// let job = sinew::Job::builder().set("RNDV_THRESH", "64K").join()?;
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The team of all ranks.
    pub fn world(&self) -> Team {
        self.world.clone()
    }

    /// This rank's worker, for handlers, regions and connections beyond the job.
    pub fn worker(&self) -> Worker {
        self.worker.clone()
    }

    /// Allocates `length` zeroed elements that ranks on this node can copy directly.
    pub fn buffer<T: Plain>(&self, length: usize) -> Result<Buffer<T>> {
        Buffer::new(self.world.driver().engine.fabric().shm.heap.clone(), length)
    }

    /// What was found and chosen, and why: the tables of `sinew info`.
    pub fn report(&self, topic: Topic) -> Report {
        report::make(topic, &self.world.driver(), Some(self.world.group()))
    }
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
        Ok(!self.alone && Launcher::find(&Settings::load(&self.settings)?).is_some())
    }

    /// See [`Job::join`].
    pub fn join(self) -> Result<Job> {
        let world = Team::world(self.driver(None)?)?;
        Ok(Job { worker: world.worker(), world })
    }

    /// See [`Worker::new`]. It is of no job, whatever launched the process.
    pub fn worker(self) -> Result<Worker> {
        Ok(Worker::of(Hold::local(self.alone().driver(Some(Reach::Anywhere))?)))
    }

    /// See [`Worker::shared`].
    pub fn shared_worker(self) -> Result<Worker<Shared>> {
        self.alone().driver(Some(Reach::Anywhere)).map(Worker::share)
    }

    fn driver(self, reach: Option<Reach>) -> Result<Driver> {
        let settings = Settings::load(&self.settings)?;
        let mut log = Log::open(&settings)?;
        let launcher = Launcher::find(&settings).filter(|_| !self.alone);
        let place = launcher.map_or(Ok(Place::ALONE), |launcher| launcher.place(&settings))?;
        let (me, devices) = (Peer(place.rank), devices::survey(&settings));
        log.set_rank(place.rank);
        if place.rank == 0 {
            settings.warnings.iter().for_each(|warning| log.warn(warning));
            report::note_skipped(&settings, &devices, &log);
        }
        let poller =
            Poller::new().map_err(|error| Error::system("create an epoll instance", error))?;
        let (listeners, cards) = Listeners::open(
            &settings,
            &devices,
            reach.unwrap_or(place.reach()),
            place.size as usize,
        )?;
        let roster = place.exchange(&listeners.address, &settings)?;
        settings.require_shared(&roster, me)?;
        let crowds = roster.crowded();
        let site = Site {
            nudge: Default::default(),
            guests: Default::default(),
            me,
            roster,
            settings,
            devices,
            cards,
            log,
            poller,
            crowded: crowds[me.index()],
            crowds,
        };
        let lanes = Lanes::new(site, listeners)?;
        report::at_start(&lanes)?;
        Ok(Driver::new(lanes))
    }
}
