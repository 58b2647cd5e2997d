//! Joining a job.

use super::builder::{Builder, Origin};
use super::report::{self, Report, Topic};
use super::team::Team;
use super::worker::Worker;
use crate::Result;
use crate::memory::{Buffer, Plain};
use crate::runtime::DriverRef;

/// This process's membership of a parallel job.
///
/// The rank leaves when the `Job` and everything made from it have been dropped. That waits for
/// its unfinished sends to be received, and for nothing else: ranks may finish in any order.
#[derive(Debug)]
pub struct Job {
    world: Team,
    worker: Worker,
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
    /// See [`Job::join`].
    pub fn join(self) -> Result<Job> {
        let world = Team::world(self.driver(Origin::Launcher)?)?;
        Ok(Job { worker: Worker::of(DriverRef::local(world.hold().clone())), world })
    }
}

#[test]
fn the_team_beyond_the_last_is_refused() {
    let job = Job::builder().alone().join().unwrap();
    let (world, made) = (job.world(), (1 << 31) - 5);
    world.driver().unused_context += 2 * made;
    world.duplicate().unwrap().barrier().unwrap();
    assert!(world.duplicate().is_err_and(|error| error.to_string().contains("2^31 - 4 teams")));
}
