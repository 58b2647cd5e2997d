//! Registers the application's memory for as long as a card needs it.
//!
//! A `Buffer` stays registered until it is freed, and ordinary memory as its [`Method`] allows. What is left is
//! registered for one message, part by part. When that fails too, the data is copied through the lane's own buffers.
//!
//! What a peer outside the job may read or write is registered for it alone, in its own protection domain.

use crate::costs;
use crate::rail::{Health, Rail, explain, random};
use crate::registration::{Method, Pinned, RegistrationCache};
use sinew_base::transport::{Block, Holder, WorkerContext};
use sinew_core::Peer;
use sinew_core::access::{Key, Rights, Window};
use sinew_core::engine::Inbox;
use sinew_core::memory::Segment;
use sinew_core::rc::{FIRST_PART, RAILS, STRIPED, end_of_part};
use sinew_core::route::Lane;
use sinew_core::table::Handle;
use sinew_core::wire::{PartKeys, Region, WireUp};
use sinew_hw::Remote;
use sinew_hw::verbs::{Access, Domain, Error, Registration};
use std::collections::{HashMap, VecDeque};
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Arc, PoisonError, Weak};

/// The most sends that are registered while they wait for their receives.
const MOST_EXPOSED: usize = 256;
/// The most `Buffer`s that stay registered.
const MOST_BLOCKS: usize = 256;
/// In a window's key, above the card's own: that it is a window, and that the card may do atomics there.
const OPEN: u64 = 1 << 32;
const ATOMIC: u64 = 1 << 33;

const HUGE_PAGE: u64 = (2 << 20) - 1;

/// In a region's address: that its keys are for its first part only, and that the last rail's is the message's number.
const IN_PARTS: u64 = 1 << 63;
/// What is kept is registered for this, unless only our own card uses it. The ranks of a job trust each other with their memory.
const READABLE: Access = Access::READ.union(Access::LOCAL_WRITE);

/// Where a peer's cards find a message that has been announced.
#[derive(Clone, Copy)]
pub struct Exposure {
    pub address: u64,
    /// On each of its sender's rails, or 0.
    pub keys: [u32; RAILS],
    /// The sender's number for it, if those are for its first part only.
    pub number: Option<u32>,
}

impl Exposure {
    pub fn of(Region { address, key, segments }: &Region) -> Exposure {
        let mut keys: [u32; RAILS] = zerocopy::transmute!([*key, *segments]);
        let number = (address.get() & IN_PARTS != 0).then(|| std::mem::take(&mut keys[RAILS - 1]));
        Exposure { address: address.get() & !IN_PARTS, keys, number }
    }

    fn region(mut self) -> Region {
        if let Some(number) = self.number {
            (self.address, self.keys[RAILS - 1]) = (self.address | IN_PARTS, number);
        }
        let [key, segments] = zerocopy::transmute!(self.keys);
        Region { address: self.address.into(), key, segments }
    }
}

/// A send that waits for its receiver's card.
struct Exposed {
    peer: Peer,
    request: Handle,
    exposure: Exposure,
    /// Its bytes, and how many of them the `parts` cover.
    length: usize,
    covered: usize,
    parts: Vec<Pinned>,
    /// Whether its one part outlasts it, and whether its peer is outside the job.
    is_kept: bool,
    is_outside: bool,
}

pub struct Registrations {
    context: Arc<WorkerContext>,
    rails: Vec<Arc<Rail>>,
    health: Arc<Health>,
    /// On how many of them memory is registered for one message.
    pub rails_to_pin: usize,
    /// Whether a peer can be shut out only by voiding keys, as on DC. Our own transfers then use none that peers can.
    must_void_keys: bool,
    /// Whether the cards have implicit on-demand paging. Its registrations, once they are needed, are one for our own
    /// transfers and one for peers to read by, so that the second can be revoked alone.
    has_paging: bool,
    paging: [Option<Pinned>; 2],
    cache: Option<Box<RegistrationCache>>,
    /// The `Buffer`s that are registered, oldest first.
    blocks: VecDeque<Weak<Block>>,
    exposed: Vec<Exposed>,
    /// The sends that are exposed in parts, and whose receivers want the rest.
    wanted: VecDeque<(Peer, u32)>,
    /// By the peer outside the job that has attached them. The job's ranks share theirs, under `None`.
    regions: HashMap<Option<Peer>, HashMap<Key, Pinned>>,
    /// Of the peers outside the job, by rail.
    domains: HashMap<Peer, [Option<Arc<Domain>>; RAILS]>,
    has_warned: bool,
}

/// The lowest `count` of a set of rails.
pub fn first_rails(rails: u8, count: usize) -> u8 {
    (0..RAILS).map(|rail| rails & 1 << rail).filter(|&bit| bit != 0).take(count).sum()
}

fn remote_keys(pinned: &Pinned) -> [u32; RAILS] {
    pinned.each_ref().map(|one| one.as_ref().map_or(0, |one| one.remote_key))
}

/// Makes a registration on each of a set of rails.
fn on_rails(
    all: &[Arc<Rail>],
    rails: u8,
    mut register: impl FnMut(usize, &Rail) -> Result<Registration, Error>,
) -> Result<Pinned, Error> {
    let mut pinned = [const { None }; RAILS];
    for (place, rail) in all.iter().enumerate().filter(|(place, _)| rails >> place & 1 == 1) {
        pinned[place] = Some(register(place, rail)?);
    }
    Ok(Arc::new(pinned))
}

/// Makes a registration that outlasts its operation.
fn keep(all: &[Arc<Rail>], rails: u8, memory: Segment, access: Access) -> Result<Pinned, Error> {
    // SAFETY: peers only read through it, and our card writes only what a transfer has been lent. If the memory goes,
    // the card keeps its old pages.
    let register = |_, rail: &Rail| unsafe {
        Registration::new(&rail.device, memory.base, memory.length, access | rail.relaxed)
    };
    on_rails(all, rails, register)
}

/// Where a card finds a window, if it may do that kind of access there.
#[inline(always)]
pub fn in_window(Window { address, key }: Window, is_atomic: bool) -> Option<Remote> {
    let is_allowed = !is_atomic || key & ATOMIC != 0 && address.is_multiple_of(8);
    is_allowed.then_some(Remote { address, key: key as u32 })
}

fn unpin(block: Weak<Block>) {
    if let Some(block) = block.upgrade() {
        *block.registration.lock().unwrap_or_else(PoisonError::into_inner) = [None, None];
    }
}

impl Registrations {
    pub fn new(
        context: &Arc<WorkerContext>,
        health: &Arc<Health>,
        rails: &[Arc<Rail>],
        lane: Lane,
    ) -> Registrations {
        let mut new = Registrations {
            context: context.clone(),
            rails: rails.into(),
            health: health.clone(),
            rails_to_pin: costs::striping(context, rails).0,
            must_void_keys: lane == Lane::DcMlx5,
            has_paging: false,
            paging: [None, None],
            cache: None,
            blocks: VecDeque::new(),
            exposed: Vec::new(),
            wanted: VecDeque::new(),
            regions: HashMap::new(),
            domains: HashMap::new(),
            has_warned: false,
        };
        new.adopt(Method::choose(context, rails, lane));
        new
    }

    fn adopt(&mut self, method: Method) {
        self.has_paging = matches!(method, Method::Paging);
        if let Method::Cache(monitor) = method {
            self.cache = Some(RegistrationCache::new(&self.context, monitor, self.rails.len()));
        }
    }

    /// Those of the `usable` rails that share `length` bytes: one if they are few, and else all on its kind of network.
    pub fn stripe(&self, usable: u8, length: usize) -> u8 {
        let Some(first) = self.rails.get(usable.trailing_zeros() as usize) else { return 0 };
        let alike = self.rails.iter().rfold(0, |bits, it| {
            bits << 1 | u8::from(it.port.is_ethernet == first.port.is_ethernet)
        });
        first_rails(usable & alike, if length < STRIPED { 1 } else { RAILS })
    }

    /// The protection domain of all that `peer` may read or write, or `None` for the job's own. Keys can be
    /// guessed, so each peer outside the job has one to itself.
    pub fn domain(&mut self, peer: Peer, rail: usize) -> Result<Option<Arc<Domain>>, Error> {
        if self.context.is_of_job(peer) {
            return Ok(None);
        }
        match &mut self.domains.entry(peer).or_default()[rail] {
            Some(known) => Ok(Some(known.clone())),
            none => Ok(Some(none.insert(Domain::new(&self.rails[rail].device)?).clone())),
        }
    }

    /// Peers name the memory by `alias`, if that is given.
    ///
    /// # Safety
    /// The result must be dropped before the memory is used in a way that `access` does not go with.
    unsafe fn register(
        &mut self,
        peer: Peer,
        Segment { base, length }: Segment,
        rails: u8,
        access: Access,
        alias: Option<u64>,
    ) -> Option<Pinned> {
        let alias = alias.unwrap_or(base.addr() as u64);
        let is_remote = !(Access::LOCAL_WRITE | Access::RELAXED).contains(access);
        let attempt = |this: &mut Registrations| {
            on_rails(&this.rails.clone(), rails, |place, rail| {
                let domain = if is_remote { this.domain(peer, place)? } else { None };
                // SAFETY: the caller's contract.
                unsafe {
                    Registration::at(alias, &rail.device, domain.as_ref(), base, length, access)
                }
            })
        };
        self.with_room(attempt)
    }

    /// Has a registration that fails tried again with nothing else kept, and warns of the first that still does.
    fn with_room<T>(
        &mut self,
        attempt: impl Fn(&mut Registrations) -> Result<T, Error>,
    ) -> Option<T> {
        let outcome = attempt(self).or_else(|_| {
            self.drop_kept();
            attempt(self).map_err(explain)
        });
        if let Err(why) = &outcome
            && !std::mem::replace(&mut self.has_warned, true)
        {
            self.context
                .log
                .warn(format_args!("data that cannot be pinned is copied, which is slower: {why}"));
        }
        outcome.ok()
    }

    /// Pins an operation's buffer on a set of rails, for that operation alone.
    ///
    /// # Safety
    /// The result must be dropped by the time that the operation ends.
    pub unsafe fn pin(
        &mut self,
        peer: Peer,
        memory: Segment,
        rails: u8,
        access: Access,
    ) -> Option<Pinned> {
        // SAFETY: the caller's contract.
        unsafe { self.register(peer, memory, rails, access | self.rails[0].relaxed, None) }
    }

    /// A registration of `memory` on these rails at least, which outlasts the operation. Its remote keys reach other
    /// memory too, so they are for the job alone.
    pub fn kept(
        &mut self,
        memory: Segment,
        block: Holder,
        rails: u8,
        is_for_peer: bool,
    ) -> Option<Pinned> {
        if self.has_paging && self.paging[usize::from(is_for_peer)].is_none() {
            let access = if is_for_peer { Access::READ } else { Access::LOCAL_WRITE };
            // SAFETY: as in `keep`, but the card follows the page tables.
            let register = |_, rail: &Rail| unsafe {
                Registration::implicit(&rail.device, access | rail.relaxed)
            };
            match on_rails(&self.rails, u8::MAX, register) {
                Ok(all) => self.paging[usize::from(is_for_peer)] = Some(all),
                Err(_) => self.adopt(Method::without_paging()),
            }
        }
        let access =
            if self.must_void_keys && !is_for_peer { Access::LOCAL_WRITE } else { READABLE };
        match (&self.paging[usize::from(is_for_peer)], block) {
            (Some(all), _) => Some(all.clone()),
            (None, Some(block)) => self.with_room(|this| this.keep_block(&block, access))?,
            (None, None) => self.with_room(|this| {
                let Some(cache) = &mut this.cache else { return Ok(None) };
                cache.get(memory, rails, access, |pages| keep(&this.rails, rails, pages, access))
            })?,
        }
    }

    /// The block is dropped, with its registration, as its memory is freed.
    fn keep_block(&mut self, block: &Arc<Block>, access: Access) -> Result<Option<Pinned>, Error> {
        let registration = || block.registration.lock().unwrap_or_else(PoisonError::into_inner);
        let place = usize::from(access == READABLE);
        if let Some(pinned) = registration()[place].clone() {
            return Ok(pinned.downcast().ok());
        }
        self.blocks.retain(|it| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(block));
        if self.blocks.len() == MOST_BLOCKS {
            self.blocks.drain(..1).for_each(unpin);
        }
        self.blocks.push_back(Arc::downgrade(block));
        let pinned = keep(&self.rails, u8::MAX, block.memory, access)?;
        registration()[place] = Some(pinned.clone());
        Ok(Some(pinned))
    }

    /// A DC target cannot shut out one peer. So if the sends to one that is given up have keys that would outlast them, every
    /// such key is voided. Other peers whose reads are then refused have those messages sent in packets.
    pub fn revoke(&mut self, peer: Peer) {
        if self.must_void_keys && self.exposed.iter().any(|it| it.peer == peer && it.is_kept) {
            self.drop_kept();
            for exposed in self.exposed.iter_mut().filter(|exposed| exposed.is_kept) {
                exposed.parts.clear();
            }
        }
    }

    /// Drops every registration that no operation is using, to make room or to void their keys.
    pub fn drop_kept(&mut self) {
        self.blocks.drain(..).for_each(unpin);
        self.paging = [None, None];
        if let Some(cache) = &mut self.cache {
            cache.ranges.clear();
        }
    }

    /// Unpins the pages of memory that has been unmapped.
    #[inline]
    pub fn drop_unmapped(&mut self) {
        if let Some(cache) = &mut self.cache {
            cache.sweep();
        }
    }

    /// Lets `peer` read a send's data until the engine says that it is no longer exposed.
    pub fn expose(
        &mut self,
        peer: Peer,
        request: Handle,
        memory: Segment,
        block: Holder,
    ) -> Option<Region> {
        if let Some(known) = self.exposed.iter().rfind(|exposed| exposed.request == request) {
            return Some(known.exposure.region());
        }
        let rails = self.stripe(!self.health.down(), memory.length);
        if self.exposed.len() == MOST_EXPOSED || rails == 0 {
            return None;
        }
        let is_outside = !self.context.is_of_job(peer);
        let kept = if is_outside { None } else { self.kept(memory, block, rails, true) };
        let is_kept = kept.is_some();
        let is_forced = || self.context.settings.thresholds(false).zero_copy.is_some();
        let (pinned, covered) = match kept {
            Some(kept) => (kept, memory.length),
            None if memory.length < costs::WORTH_PINNING && !is_forced() => return None,
            None => {
                let length = memory.length.min(FIRST_PART);
                (self.expose_part(peer, Segment { length, ..memory })?, length)
            }
        };
        let (address, length) = (memory.base.expose_provenance() as u64, memory.length);
        // It cannot be guessed, so no peer can ask for the parts of a send that has yet to be announced.
        let number = if covered < length { Some(random().ok()? as u32) } else { None };
        let exposure = Exposure { address, keys: remote_keys(&pinned), number };
        self.exposed.push(Exposed {
            peer,
            request,
            exposure,
            length,
            covered,
            parts: vec![pinned],
            is_kept,
            is_outside,
        });
        Some(exposure.region())
    }

    fn expose_part(&mut self, peer: Peer, part: Segment) -> Option<Pinned> {
        // The last rail's key has no room in an exposure that has a number.
        let usable = self.stripe(!self.health.down() & !(1 << (RAILS - 1)), part.length);
        // SAFETY: `sweep` drops it in the poll that ends the send. Peers can only read it.
        unsafe { self.pin(peer, part, first_rails(usable, self.rails_to_pin), Access::READ) }
    }

    /// The receiver of a message asks for its further parts. Returns the refusal, if there is no such message.
    pub fn want_parts(&mut self, peer: Peer, number: u32) -> Option<(Peer, WireUp)> {
        let is_known =
            self.exposed.iter().any(|it| it.peer == peer && it.exposure.number == Some(number));
        if is_known && !self.wanted.contains(&(peer, number)) {
            self.wanted.push_back((peer, number));
        }
        (!is_known).then_some((peer, WireUp::Part(number, PartKeys::default())))
    }

    #[inline]
    pub fn has_parts_to_give(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// Registers one part that is wanted, so that its keys can leave before the next is begun.
    #[cold]
    pub fn next_part(&mut self) -> Option<(Peer, WireUp)> {
        let (peer, number) = self.wanted.pop_front()?;
        let is_this = |it: &Exposed| {
            it.peer == peer && it.exposure.number == Some(number) && it.covered < it.length
        };
        let part = self.exposed.iter().position(is_this).and_then(|place| {
            let Exposed { exposure, length, covered, .. } = self.exposed[place];
            let end = end_of_part(covered, length);
            let base = with_exposed_provenance_mut(exposure.address as usize + covered);
            let pinned = self.expose_part(peer, Segment { base, length: end - covered })?;
            let keys = remote_keys(&pinned).map(Into::into);
            self.exposed[place].parts.push(pinned);
            self.exposed[place].covered = end;
            if end < length {
                self.wanted.push_front((peer, number));
            }
            Some(PartKeys { end: (end as u64).into(), keys })
        });
        Some((peer, WireUp::Part(number, part.unwrap_or_default())))
    }

    /// Whether a peer outside the job can read any send. Each poll must then look for its end.
    #[inline]
    pub fn has_outside_reader(&self) -> bool {
        !self.domains.is_empty() && self.exposed.iter().any(|exposed| exposed.is_outside)
    }

    #[inline(always)]
    pub fn sweep(&mut self, inbox: &impl Inbox) {
        #[inline(never)]
        fn keep_exposed(all: &mut Vec<Exposed>, inbox: &impl Inbox) {
            all.retain(|exposed| inbox.is_exposed(exposed.request));
        }
        if !self.exposed.is_empty() {
            keep_exposed(&mut self.exposed, inbox);
        }
    }

    pub fn forget(&mut self, peer: Peer) {
        self.exposed.retain(|exposed| exposed.peer != peer);
        self.wanted.retain(|wanted| wanted.0 != peer);
        self.regions.remove(&Some(peer));
        self.domains.remove(&peer);
    }

    /// Registers a region when it is first attached by the job, or by this peer outside it. Its atomics are left
    /// to the processor unless the card's are atomic with those.
    pub fn share(
        &mut self,
        peer: Peer,
        key: Key,
        memory: Segment,
        rights: Rights,
    ) -> Option<Window> {
        let atomics = rights.contains(Rights::ATOMIC) && self.rails[0].device.limits.global_atomics;
        let mut access = Access::empty();
        access.set(Access::READ, rights.contains(Rights::READ));
        access.set(Access::WRITE, rights.contains(Rights::WRITE));
        access |= if atomics { Access::ATOMIC } else { Access::empty() };
        // A card uses its keys again, so the address is the region's own: with it a stale window misses
        // a later region in the same memory. Its place within a huge page stays.
        let address = (key.secret() >> 2) & !HUGE_PAGE | memory.base.addr() as u64 & HUGE_PAGE;
        let holder = Some(peer).filter(|&peer| !self.context.is_of_job(peer));
        let is_known = self.regions.get(&holder).is_some_and(|held| held.contains_key(&key));
        if !is_known && !access.is_empty() && memory.length > 0 {
            // SAFETY: a region calls `withdraw` before it lets go of its memory, and gives out no reference.
            let pinned = unsafe { self.register(peer, memory, 1, access, Some(address)) }?;
            self.regions.entry(holder).or_default().insert(key, pinned);
        }
        let key = u64::from(remote_keys(self.regions.get(&holder)?.get(&key)?)[0]) | OPEN;
        Some(Window { address, key: if atomics { key | ATOMIC } else { key } })
    }

    pub fn withdraw(&mut self, key: Key) {
        for held in self.regions.values_mut() {
            held.remove(&key);
        }
    }
}
