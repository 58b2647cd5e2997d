//! Registers the application's memory for as long as a card needs it.
//!
//! Only a `Buffer` stays registered between messages, as only there does Sinew see the memory go. When
//! a registration fails, the data is copied through the lane's own buffers.
//!
//! What a peer outside the job may read or write is registered for it alone, in its own protection domain.

use super::{Rail, Survey, explain, profile};
use sinew_base::transport::{Block, WorkerContext};
use sinew_core::Peer;
use sinew_core::access::{Key, Rights, Window};
use sinew_core::engine::Inbox;
use sinew_core::memory::Segment;
use sinew_core::rc::RAILS;
use sinew_core::table::Handle;
use sinew_core::wire::Region;
use sinew_hw::Remote;
use sinew_hw::verbs::{Access, Registration};
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, PoisonError, Weak};

/// The most sends that are registered while they wait for their receives.
const EXPOSED: usize = 256;
/// The most `Buffer`s that stay registered.
const BLOCKS: usize = 256;
/// In a window's key, above the card's own: that it is a window, and that the card may do atomics there.
const OPEN: u64 = 1 << 32;
const ATOMIC: u64 = 1 << 33;

const HUGE_PAGE: u64 = (2 << 20) - 1;

/// Some memory, registered on the first few rails.
pub struct Pin(pub(super) Vec<Registration>);

pub struct Pins {
    context: Arc<WorkerContext>,
    rails: Vec<Arc<Rail>>,
    /// How many of them ordinary memory is registered on.
    pub rails_to_pin: usize,
    /// The `Buffer`s that are registered, oldest first.
    blocks: VecDeque<Weak<Block>>,
    exposed: Vec<(Peer, Handle, Arc<Pin>)>,
    /// By the peer outside the job that has attached them. The job's ranks share theirs, under `None`.
    regions: HashMap<Option<Peer>, HashMap<Key, Arc<Pin>>>,
    pub refusals: u64,
}

/// Where a rail's card finds an exposed message. The keys of the four rails fill the region's two words,
/// with 0 for a rail that it is not registered on.
pub(super) fn on_rail(region: &Region, rail: usize) -> Remote {
    let keys = u128::from(region.segments.get()) << 64 | u128::from(region.key.get());
    Remote { address: region.address.get(), key: (keys >> (32 * rail)) as u32 }
}

const _: () = assert!(RAILS * 32 == 128);

/// Where a card finds a region, if it may do that kind of access there.
pub(super) fn through(window: Window, is_atomic: bool) -> Option<Remote> {
    (!is_atomic || window.key & ATOMIC != 0 && window.address.is_multiple_of(8))
        .then_some(Remote { address: window.address, key: window.key as u32 })
}

fn unpin(block: Weak<Block>) {
    if let Some(block) = block.upgrade() {
        *block.registration.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl Pins {
    pub fn new(context: &Arc<WorkerContext>, survey: &Survey) -> Pins {
        let (context, rails_to_pin) = (context.clone(), profile::striping(survey, context).0);
        let (blocks, exposed, regions, refusals) = Default::default();
        Pins {
            context,
            rails: survey.rails.clone(),
            rails_to_pin,
            blocks,
            exposed,
            regions,
            refusals,
        }
    }

    /// # Safety
    /// The pin must be dropped before the memory is used in a way that `access` does not go with.
    unsafe fn register(
        &mut self,
        peer: Peer,
        rails: usize,
        memory: Segment,
        access: Access,
        alias: Option<u64>,
    ) -> Option<Arc<Pin>> {
        let alias = alias.unwrap_or(memory.base.addr() as u64);
        let is_remote = !Access::LOCAL_WRITE.contains(access);
        let context = &self.context;
        let each = self.rails.iter().take(rails).map(|rail| {
            let domain = if is_remote { rail.domain(context, peer)? } else { None };
            let (device, domain) = (&rail.device, domain.as_ref());
            // SAFETY: the caller's contract.
            unsafe { Registration::at(alias, device, domain, memory.base, memory.length, access) }
        });
        let refused = |error| {
            self.refusals += 1;
            if self.refusals == 1 {
                context.log.warn(format_args!(
                    "{} bytes are copied, as will be any others that cannot be pinned: {}",
                    memory.length,
                    explain(error)
                ));
            }
        };
        each.collect::<Result<_, _>>().map(|all| Arc::new(Pin(all))).map_err(refused).ok()
    }

    /// Pins an operation's buffer on the first `rails`. A peer outside the job is never given the key of a whole `Buffer`.
    ///
    /// # Safety
    /// The pin must be dropped by the time that the operation ends.
    pub unsafe fn pin(
        &mut self,
        peer: Peer,
        memory: Segment,
        block: Option<Arc<Block>>,
        rails: usize,
        access: Access,
    ) -> Option<Arc<Pin>> {
        let whole = block
            .filter(|_| self.context.is_rank(peer))
            .and_then(|block| self.pin_block(peer, &block));
        // SAFETY: the caller's contract.
        let pin = whole.or_else(|| unsafe { self.register(peer, rails, memory, access, None) });
        if pin.is_none() {
            self.unpin_blocks();
        }
        pin
    }

    fn pin_block(&mut self, peer: Peer, block: &Arc<Block>) -> Option<Arc<Pin>> {
        let registration = || block.registration.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pin) = registration().clone() {
            return pin.downcast().ok();
        }
        self.blocks.retain(|block| block.strong_count() > 0);
        if self.blocks.len() == BLOCKS {
            unpin(self.blocks.pop_front()?);
        }
        // SAFETY: the block is dropped, with its pin, as its memory is freed. Ranks may read each other's
        // `Buffer`s, as they may on one node.
        let pin = unsafe {
            self.register(peer, RAILS, block.memory, Access::READ | Access::LOCAL_WRITE, None)
        }?;
        *registration() = Some(pin.clone());
        self.blocks.push_back(Arc::downgrade(block));
        Some(pin)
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
        if self.exposed.iter().rfind(|exposed| exposed.1 == request).is_none()
            && self.exposed.len() < EXPOSED
        {
            // SAFETY: `sweep` drops it in the poll that ends the send. Peers can only read it.
            let pin = unsafe { self.pin(peer, memory, block, self.rails_to_pin, Access::READ) }?;
            self.exposed.push((peer, request, pin));
        }
        let (_, _, pin) = self.exposed.iter().rfind(|exposed| exposed.1 == request)?;
        let keys = pin
            .0
            .iter()
            .rev()
            .fold(0, |keys, registration| keys << 32 | u128::from(registration.remote_key));
        Some(Region {
            address: (memory.base.addr() as u64).into(),
            key: (keys as u64).into(),
            segments: ((keys >> 64) as u64).into(),
        })
    }

    #[inline]
    pub fn sweep(&mut self, inbox: &impl Inbox) {
        self.exposed.retain(|exposed| inbox.is_exposed(exposed.1));
    }

    pub fn forget(&mut self, peer: Peer) {
        self.exposed.retain(|exposed| exposed.0 != peer);
        self.regions.remove(&Some(peer));
    }

    /// Registers a region when it is first attached by the job, or by this peer outside it. Its atomics are left to the processor unless the
    /// card's are atomic with those.
    pub fn share(
        &mut self,
        peer: Peer,
        key: Key,
        memory: Segment,
        rights: Rights,
    ) -> Option<Window> {
        let first = self.rails.first()?;
        let atomics = rights.contains(Rights::ATOMIC) && first.device.limits().global_atomics;
        let given = [
            (rights.contains(Rights::READ), Access::READ),
            (rights.contains(Rights::WRITE), Access::WRITE),
            (atomics, Access::ATOMIC),
        ];
        let access =
            Access::from_iter(given.into_iter().filter(|right| right.0).map(|right| right.1));
        // A card uses its keys again, so the address is the region's own: with it a stale window misses
        // a later region in the same memory. Its place within a huge page stays.
        let address = (key.secret() >> 2) & !HUGE_PAGE | memory.base.addr() as u64 & HUGE_PAGE;
        let holder = Some(peer).filter(|&peer| !self.context.is_of_job(peer));
        let is_known = self.regions.get(&holder).is_some_and(|held| held.contains_key(&key));
        if !is_known && !access.is_empty() && memory.length > 0 {
            // SAFETY: a region calls `withdraw` before it lets go of its memory, and gives out no reference.
            let pin = unsafe { self.register(peer, 1, memory, access, Some(address)) }?;
            self.regions.entry(holder).or_default().insert(key, pin);
        }
        let key = u64::from(self.regions.get(&holder)?.get(&key)?.0.first()?.remote_key)
            | OPEN
            | if atomics { ATOMIC } else { 0 };
        Some(Window { address, key })
    }

    pub fn withdraw(&mut self, key: Key) {
        for held in self.regions.values_mut() {
            held.remove(&key);
        }
    }
}
