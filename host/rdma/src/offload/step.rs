//! What a provider is given to work with, and what it reports.

use sinew_base::sys;
use sinew_base::tables::Growing;
use sinew_base::transport::Transport;
use sinew_core::coll::{Call, Failure, Leaders, Verdict};
use sinew_core::engine::{Engine, Fabric};
use sinew_core::{Nanos, mcast};

/// No descriptor tells of a provider's completions, so a worker that sleeps polls for them this often.
const POLL_EVERY: Nanos = Nanos::millis(1);

/// What the providers need of a worker's fabric.
pub trait Worker: Fabric {
    /// The worker must not sleep past this time.
    fn remind_at(&mut self, time: Nanos);
    /// Visits the transports that are in use.
    fn each_transport(&self, visit: impl FnMut(&mut dyn Transport));
}

/// What the providers have done and found in all of a worker's teams.
#[derive(Default)]
pub struct History {
    /// How many multicast calls were staged, and how many took the zero-copy path.
    pub staged: u64,
    pub zero_copy: u64,
    pub packets: mcast::Counts,
    pub writes: Writes,
    /// Whether a team has found that multicast is not delivered.
    pub(super) lacks_multicast: bool,
}

/// What a leader has written, with the tiles that its card has transposed and the bytes that its processor has.
#[derive(Clone, Copy, Default)]
pub struct Writes {
    pub count: u64,
    pub bytes: u64,
    pub tiles: u64,
    pub copied: u64,
}

pub type Outcome = Result<Verdict, Failure>;

/// The step of a call that has been handed over, for as long as it is advanced.
pub struct Step<'a, F: Worker> {
    pub engine: &'a mut Engine<F, Growing>,
    pub call: &'a Call<'a>,
    pub leaders: Leaders<'a>,
    pub failure: Option<Failure>,
    pub history: &'a mut History,
    pub moves: &'a mut usize,
}

impl<F: Worker> Step<'_, F> {
    /// It waits for something that the engine does not see.
    pub fn keep_polling(&mut self) {
        self.engine.fabric_mut().remind_at(sys::now() + POLL_EVERY);
    }
}
