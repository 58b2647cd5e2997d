//! Descriptors that become readable when asked, or at a time.

use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use sinew_core::Nanos;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

/// Readable from when it is given until it is taken.
pub struct Nudge(pub OwnedFd);

impl Nudge {
    pub fn new() -> io::Result<Nudge> {
        Ok(Nudge(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn give(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn take(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// Readable from its time until it is set again.
pub struct Timer(pub OwnedFd);

impl Timer {
    pub fn new() -> io::Result<Timer> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Timer(timerfd_create(TimerfdClockId::Monotonic, flags)?))
    }

    pub fn set(&self, after: Nanos) {
        // A time of zero stops it.
        let nanos = if after == Nanos::NEVER { 0 } else { after.0.max(1) };
        let it_value = Duration::from_nanos(nanos).try_into().unwrap_or_default();
        let once = Itimerspec { it_interval: Default::default(), it_value };
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once);
    }
}

/// Starts a thread with every signal blocked, so that the application's never land on it.
pub fn spawn(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<std::thread::JoinHandle<()>> {
    use nix::sys::signal::{SigSet, SigmaskHow};
    const STACK: usize = 2 << 20;
    super::mapping::leave_room(STACK)?;
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = std::thread::Builder::new().name(name.into()).stack_size(STACK).spawn(body);
    mask.thread_set_mask()?;
    thread
}
