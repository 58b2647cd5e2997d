//! How ordinary memory is registered with the cards, and the cache of those registrations.

use crate::rail::Rail;
use sinew_base::sys::unmapping::Monitor;
use sinew_base::sys::{self, machine};
use sinew_base::transport::WorkerContext;
use sinew_core::cache::Cache;
use sinew_core::memory::Segment;
use sinew_core::rc::RAILS;
use sinew_core::route::Lane;
use sinew_core::{Bytes, Nanos, config};
use sinew_hw::verbs::{Access, Error, Registration};
use std::ops::Range;
use std::sync::Arc;

/// The most ranges that are cached, and the most mappings that are remembered.
const MOST_RANGES: usize = 1024;
const MOST_MAPPINGS: usize = 256;
/// The going of a mapping that cannot be watched is not seen, so it is asked about again after this long.
const RECHECK: Nanos = Nanos::millis(1000);

/// Some memory, registered on some of the rails.
pub type Pinned = Arc<[Option<Registration>; RAILS]>;

/// A bit for each rail that it is registered on.
pub fn rails_of(pinned: &Pinned) -> u8 {
    pinned.iter().rfold(0, |bits, one| bits << 1 | u8::from(one.is_some()))
}

pub enum Method {
    /// Once for all memory, by implicit on-demand paging.
    Paging,
    /// Once for as long as it stays mapped.
    Cache(&'static Monitor),
    /// For each message, and why.
    Direct(String),
}

impl Method {
    pub fn choose(context: &WorkerContext, rails: &[Arc<Rail>], lane: Lane) -> Method {
        let limits = rails.iter().map(|rail| rail.device.limits);
        let mut pages =
            limits.map(|it| if lane == Lane::DcMlx5 { it.dc_paging } else { it.rc_paging });
        match &*context.settings.entry(&config::IB_REG_METHOD).text.to_ascii_lowercase() {
            "direct" => Method::Direct(context.settings.entry(&config::IB_REG_METHOD).to_string()),
            "auto" | "odp" if pages.all(|pages| pages) => Method::Paging,
            _ => Method::without_paging(),
        }
    }

    pub fn without_paging() -> Method {
        Monitor::get().map_or_else(Method::Direct, Method::Cache)
    }

    pub fn describe(&self, context: &WorkerContext, rails: usize) -> String {
        match self {
            Method::Paging => "once for all memory, by implicit on-demand paging".into(),
            Method::Cache(_) => format!(
                "cached until userfaultfd sees the memory go, up to {} in {MOST_RANGES} ranges",
                Bytes(most_bytes(context, rails) as u64 >> 20 << 20)
            ),
            Method::Direct(why) => format!("for each message, part by part: {why}"),
        }
    }
}

/// Each rail counts against `ulimit -l`.
fn most_bytes(context: &WorkerContext, rails: usize) -> usize {
    let workers = context.size.local_ranks.unwrap_or(context.size.ranks.min(machine::online()));
    let allowed = machine::pinnable().map_or(u64::MAX, |limit| limit / 2 / rails as u64);
    let usual = allowed.min(machine::memory() / 4 / workers.max(1) as u64);
    context.settings.size(&config::IB_REG_CACHE).unwrap_or(usual) as usize
}

pub struct RegistrationCache {
    monitor: &'static Monitor,
    /// How much of the monitor's log has been acted on.
    seen: usize,
    pub ranges: Cache<(Pinned, Access), MOST_RANGES>,
    /// Those that are watched, and those that cannot be with the time until which that is believed.
    mappings: Cache<Result<(), Nanos>, MOST_MAPPINGS>,
}

impl RegistrationCache {
    pub fn new(context: &WorkerContext, monitor: &'static Monitor, rails: usize) -> Box<Self> {
        let (ranges, mappings) = (Cache::new(most_bytes(context, rails)), Cache::new(usize::MAX));
        Box::new(RegistrationCache { monitor, seen: monitor.logged(), ranges, mappings })
    }

    /// Lets go of the memory that has been unmapped.
    #[inline]
    pub fn sweep(&mut self) {
        if self.seen != self.monitor.logged() {
            self.monitor.catch_up(&mut self.seen, |gone| {
                self.ranges.invalidate(&gone);
                self.mappings.invalidate(&gone);
            });
        }
    }

    /// A registration of `memory` for exactly this `access`, on `rails` at least, which `register` makes if need be.
    /// `None` if it cannot be kept.
    pub fn get(
        &mut self,
        memory: Segment,
        rails: u8,
        access: Access,
        register: impl FnOnce(Segment) -> Result<Pinned, Error>,
    ) -> Result<Option<Pinned>, Error> {
        let (page, start) = (rustix::param::page_size(), memory.base.addr());
        let pages = start - start % page..(start + memory.length).next_multiple_of(page);
        if !self.monitor.is_current() {
            return Ok(None);
        }
        self.sweep();
        let fits = |it: &(Pinned, Access)| it.1 == access && rails_of(&it.0) & rails == rails;
        if let Some((known, _)) = self.ranges.find(&pages, fits) {
            return Ok(Some(known.clone()));
        }
        if self.watch(&pages).is_err() {
            return Ok(None);
        }
        let whole = Segment { base: memory.base.with_addr(pages.start), length: pages.len() };
        let mut outcome = Ok(());
        let make = || Some((register(whole).inspect_err(|&it| outcome = Err(it)).ok()?, access));
        let made = self.ranges.insert_beside(pages, |it| it.1 != access, make);
        outcome.map(|()| made.map(|it| it.0.clone()))
    }

    fn watch(&mut self, pages: &Range<usize>) -> Result<(), Nanos> {
        let holds = |known: &Result<(), Nanos>| known.err().is_none_or(|until| sys::now() < until);
        if let Some(&known) = self.mappings.find(pages, holds) {
            return known;
        }
        let (mappings, verdict) = match self.monitor.watch(pages) {
            Ok(watched) => (watched, Ok(())),
            Err(refused) => (refused, Err(sys::now() + RECHECK)),
        };
        self.mappings.insert(mappings, || Some(verdict));
        verdict
    }
}
