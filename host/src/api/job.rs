//! Joining a job.

use crate::api::report::{self, Report, Topic};
use crate::launch::{self, Launcher, Place};
use crate::logging::Log;
use crate::runtime::{Driver, Hold};
use crate::settings::Settings;
use crate::sys::poller::Poller;
use crate::sys::{machine, mapping};
use crate::transport::{Lanes, Listeners, Reach, WorkerContext, devices};
use crate::{Buffer, Error, Plain, Result, Shared, Team, Worker};
use sinew_base::AddressTable;
use sinew_core::{Peer, config};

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
pub(crate) type Exchange<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>>;

/// Where a driver gets its place from.
pub(crate) enum Origin<'a> {
    Launcher,
    /// A worker of no job.
    Nowhere,
    /// The same, in a process of another library's job.
    Guest,
    /// That library has given it a rank and a size.
    Given(u32, u32, Exchange<'a>),
    /// The ranks of a job of ours make another.
    Again(u32, u32, Reach, Exchange<'a>),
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
        Ok(!self.alone && Launcher::find(&self.load()?).is_some())
    }

    /// See [`Job::join`].
    pub fn join(self) -> Result<Job> {
        let world = Team::world(self.driver(Origin::Launcher)?)?;
        Ok(Job { worker: world.worker(), world })
    }

    /// See [`Worker::new`]. It is of no job, whatever launched the process.
    pub fn worker(self) -> Result<Worker> {
        Ok(Worker::of(Hold::local(self.driver(Origin::Nowhere)?)))
    }

    /// See [`Worker::shared`].
    pub fn shared_worker(self) -> Result<Worker<Shared>> {
        self.driver(Origin::Nowhere).map(Worker::share)
    }

    fn load(&self) -> Result<Settings> {
        let mut settings = Settings::load(&self.settings)?;
        settings.load_profile().map(|()| settings)
    }

    pub(crate) fn driver(self, mut origin: Origin<'_>) -> Result<Driver> {
        mapping::leave_room(0).map_err(|error| Error::system("start", error))?;
        let settings = self.load()?;
        let mut log = Log::open(&settings)?;
        let mut place = match origin {
            Origin::Launcher => {
                let launcher = Launcher::find(&settings).filter(|_| !self.alone);
                launcher.map_or(Ok(Place::ALONE), |launcher| launcher.place(&settings))?
            }
            Origin::Given(rank, size, _) | Origin::Again(rank, size, ..) => {
                Place::given(rank, size)?
            }
            Origin::Nowhere | Origin::Guest => Place::ALONE,
        };
        let mut reach = match origin {
            Origin::Nowhere => Reach::OnDemand,
            Origin::Guest if launch::is_mpi_on_one_node() => Reach::OnDemand,
            Origin::Guest => Reach::Anywhere,
            Origin::Again(_, _, reach, _) => reach,
            Origin::Launcher if place.size == 1 => Reach::Nobody,
            // That spares a large job the second exchange.
            _ if launch::is_spread(&settings) => Reach::Anywhere,
            _ => Reach::Loopback,
        };
        let is_stand_in = matches!(origin, Origin::Guest | Origin::Given(..));
        let (me, devices) = (Peer(place.rank), devices::survey(&settings, is_stand_in));
        let guests_are_ranks = matches!(origin, Origin::Guest);
        let local_ranks = guests_are_ranks.then(launch::ranks_on_node).flatten();
        let rank = is_stand_in.then(launch::foreign_rank).flatten().unwrap_or(place.rank);
        log.set_rank(rank);
        if rank == 0 {
            settings.warnings.iter().for_each(|warning| log.warn(warning));
            report::note_skipped(&settings, &devices, &log);
        }
        let poller =
            Poller::new().map_err(|error| Error::system("create an epoll instance", error))?;
        // Only the addresses show for certain where the ranks are, and all ranks read the same in them.
        let (listeners, cards, address_table) = loop {
            let (listeners, cards) =
                Listeners::open(&settings, &devices, reach, place.size as usize)?;
            let address_table = match &mut origin {
                Origin::Given(.., exchange) | Origin::Again(.., exchange) => {
                    AddressTable::of(exchange(&listeners.address)?.iter().map(Vec::as_slice))?
                }
                _ => place.exchange(&listeners.address, &settings, &log)?,
            };
            if !address_table.needs_wider_reach() {
                break (listeners, cards, address_table);
            }
            reach = Reach::Anywhere;
        };
        place.finish()?;
        settings.require_shared(&address_table, me)?;
        let oversubscribed_ranks = address_table.oversubscribed();
        let context = WorkerContext {
            nudge: Default::default(),
            guests: Default::default(),
            me,
            address_table,
            settings,
            devices,
            cards,
            log,
            poller,
            oversubscribed: oversubscribed_ranks[me.index()]
                || local_ranks.is_some_and(|ranks| ranks > machine::online()),
            local_ranks,
            guests_are_ranks,
            trial: Default::default(),
        };
        let lanes = Lanes::new(context, listeners)?;
        report::at_start(&lanes, is_stand_in)?;
        Ok(Driver::new(lanes))
    }
}
