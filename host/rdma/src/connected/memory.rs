//! Registers the application's memory for as long as a card needs it.
//!
//! Only a `Buffer` stays registered between messages, as only there does Sinew see the memory go. When
//! a registration fails, the data is copied through the lane's own buffers.
//!
//! What a peer outside the job may read or write is registered for it alone, in its own protection domain.

use crate::costs;
use crate::rail::{Rail, explain};
use sinew_base::transport::{Block, WorkerContext};
use sinew_core::Peer;
use sinew_core::access::{Key, Rights, Window};
use sinew_core::engine::Inbox;
use sinew_core::memory::Segment;
use sinew_core::rc::RAILS;
use sinew_core::table::Handle;
use sinew_core::wire::Region;
use sinew_hw::Remote;
use sinew_hw::verbs::{Access, Domain, Error, Registration};
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, PoisonError, Weak};

/// The most sends that are registered while they wait for their receives.
const MOST_EXPOSED: usize = 256;
/// The most `Buffer`s that stay registered.
const MOST_BLOCKS: usize = 256;
/// In a window's key, above the card's own: that it is a window, and that the card may do atomics there.
const OPEN: u64 = 1 << 32;
const ATOMIC: u64 = 1 << 33;

const HUGE_PAGE: u64 = (2 << 20) - 1;

/// Some memory, registered on the first few rails.
pub type Pinned = Arc<Vec<Registration>>;

pub struct Registrations {
    context: Arc<WorkerContext>,
    rails: Vec<Arc<Rail>>,
    /// How many of them ordinary memory is registered on.
    pub rails_to_pin: usize,
    /// The `Buffer`s that are registered, oldest first.
    blocks: VecDeque<Weak<Block>>,
    exposed: Vec<(Peer, Handle, Pinned)>,
    /// By the peer outside the job that has attached them. The job's ranks share theirs, under `None`.
    regions: HashMap<Option<Peer>, HashMap<Key, Pinned>>,
    /// Of the peers outside the job, by rail.
    domains: HashMap<Peer, [Option<Arc<Domain>>; RAILS]>,
    has_warned: bool,
}

/// Where a rail's card finds an exposed message. The keys of the four rails fill the region's two words,
/// with 0 for a rail that it is not registered on.
pub fn in_region(region: &Region, rail: usize) -> Remote {
    const { assert!(RAILS * 32 == 128) };
    let keys = u128::from(region.segments.get()) << 64 | u128::from(region.key.get());
    Remote { address: region.address.get(), key: (keys >> (32 * rail)) as u32 }
}

/// Where a card finds a window, if it may do that kind of access there.
pub fn in_window(Window { address, key }: Window, is_atomic: bool) -> Option<Remote> {
    let is_allowed = !is_atomic || key & ATOMIC != 0 && address.is_multiple_of(8);
    is_allowed.then_some(Remote { address, key: key as u32 })
}

fn unpin(block: Weak<Block>) {
    if let Some(block) = block.upgrade() {
        *block.registration.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl Registrations {
    pub fn new(context: &Arc<WorkerContext>, rails: &[Arc<Rail>]) -> Registrations {
        let (rails_to_pin, _) = costs::striping(context, rails);
        let (context, rails) = (context.clone(), rails.into());
        let (blocks, exposed, regions, domains, has_warned) = Default::default();
        Self { context, rails, rails_to_pin, blocks, exposed, regions, domains, has_warned }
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
        rails: usize,
        Segment { base, length }: Segment,
        access: Access,
        alias: Option<u64>,
    ) -> Option<Pinned> {
        let alias = alias.unwrap_or(base.addr() as u64);
        let is_remote = !Access::LOCAL_WRITE.contains(access);
        let each = (0..rails.min(self.rails.len())).map(|rail| {
            let domain = if is_remote { self.domain(peer, rail)? } else { None };
            let device = &self.rails[rail].device;
            // SAFETY: the caller's contract.
            unsafe { Registration::at(alias, device, domain.as_ref(), base, length, access) }
        });
        let all = each.collect::<Result<_, _>>().map_err(explain);
        if let Err(why) = &all
            && !std::mem::replace(&mut self.has_warned, true)
        {
            self.context.log.warn(format_args!(
                "{length} bytes are copied, as will be any others that cannot be pinned: {why}"
            ));
        }
        all.ok().map(Arc::new)
    }

    /// Pins an operation's buffer on the first `rails`. Only a rank is given the key of a whole `Buffer`.
    ///
    /// # Safety
    /// The result must be dropped by the time that the operation ends.
    pub unsafe fn pin(
        &mut self,
        peer: Peer,
        memory: Segment,
        block: Option<Arc<Block>>,
        rails: usize,
        access: Access,
    ) -> Option<Pinned> {
        let block = block.filter(|_| self.context.is_rank(peer));
        let whole = block.and_then(|block| self.pin_block(peer, &block));
        // SAFETY: the caller's contract.
        let pinned = whole.or_else(|| unsafe { self.register(peer, rails, memory, access, None) });
        if pinned.is_none() {
            self.unpin_blocks();
        }
        pinned
    }

    fn pin_block(&mut self, peer: Peer, block: &Arc<Block>) -> Option<Pinned> {
        let registration = || block.registration.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pinned) = registration().clone() {
            return pinned.downcast().ok();
        }
        self.blocks.retain(|block| block.strong_count() > 0);
        if self.blocks.len() == MOST_BLOCKS {
            unpin(self.blocks.pop_front()?);
        }
        let access = Access::READ | Access::LOCAL_WRITE;
        // SAFETY: the block is dropped, with its registration, as its memory is freed. Ranks may read each other's
        // `Buffer`s, as they may on one node.
        let pinned = unsafe { self.register(peer, RAILS, block.memory, access, None) }?;
        *registration() = Some(pinned.clone());
        self.blocks.push_back(Arc::downgrade(block));
        Some(pinned)
    }

    /// Makes room for other registrations.
    pub fn unpin_blocks(&mut self) {
        self.blocks.drain(..).for_each(unpin);
    }

    /// Lets `peer` read a send's data until the engine says that it is no longer exposed.
    pub fn expose(
        &mut self,
        peer: Peer,
        request: Handle,
        memory: Segment,
        block: Option<Arc<Block>>,
    ) -> Option<Region> {
        let is_new = self.exposed.iter().rev().all(|exposed| exposed.1 != request);
        if is_new && self.exposed.len() < MOST_EXPOSED {
            // SAFETY: `sweep` drops it in the poll that ends the send. Peers can only read it.
            let pinned = unsafe { self.pin(peer, memory, block, self.rails_to_pin, Access::READ) }?;
            self.exposed.push((peer, request, pinned));
        }
        let (_, _, pinned) = self.exposed.iter().rfind(|exposed| exposed.1 == request)?;
        let keys = pinned.iter().rfold(0, |keys, one| keys << 32 | u128::from(one.remote_key));
        let words = [memory.base.addr() as u64, keys as u64, (keys >> 64) as u64];
        let [address, key, segments] = words.map(Into::into);
        Some(Region { address, key, segments })
    }

    #[inline]
    pub fn sweep(&mut self, inbox: &impl Inbox) {
        self.exposed.retain(|exposed| inbox.is_exposed(exposed.1));
    }

    pub fn forget(&mut self, peer: Peer) {
        self.exposed.retain(|exposed| exposed.0 != peer);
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
            let pinned = unsafe { self.register(peer, 1, memory, access, Some(address)) }?;
            self.regions.entry(holder).or_default().insert(key, pinned);
        }
        let key = u64::from(self.regions.get(&holder)?.get(&key)?[0].remote_key) | OPEN;
        Some(Window { address, key: if atomics { key | ATOMIC } else { key } })
    }

    pub fn withdraw(&mut self, key: Key) {
        for held in self.regions.values_mut() {
            held.remove(&key);
        }
    }
}
