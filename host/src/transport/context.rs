//! What every lane knows about this worker and its peers.
//!
//! The ranks of a job have the numbers of the address table, the same for all. A *guest* is a peer that was
//! connected later. It has a free number above those, and its own number for us.

use super::bindings::Binding;
use super::card::Survey;
use super::devices::{Device, ip_of};
use crate::logging::Log;
use crate::settings::Settings;
use crate::sys::poller::Poller;
use crate::sys::signal::Nudge;
use sinew_base::AddressTable;
use sinew_core::Peer;
use sinew_core::config::Lanes;
use sinew_core::memory::Kind;
use sinew_core::proto::{Picks, Profile, Reason, Table, Thresholds};
use sinew_core::wire::{Address, AddressHeader, Interface};
use std::sync::{OnceLock, PoisonError, RwLock};

pub(crate) struct WorkerContext {
    pub me: Peer,
    pub address_table: AddressTable,
    pub settings: Settings,
    pub devices: Vec<Device>,
    pub cards: Survey,
    pub log: Log,
    pub poller: Poller,
    /// Makes the poller readable, once anyone waits on that from outside.
    pub nudge: OnceLock<Nudge>,
    /// Whether this rank shares its processors with more ranks than there are of them.
    pub oversubscribed: bool,
    /// How many workers on this node it expects as guests, itself among them, if it knows.
    pub local_ranks: Option<usize>,
    /// Whether its guests are the other ranks of an MPI job.
    pub guests_are_ranks: bool,
    pub guests: RwLock<Vec<ControlBlock>>,
    /// Entries that override `SINEW_PROTO_TUNE` while they are measured.
    pub trial: parking_lot::Mutex<String>,
}

#[derive(Clone, Default)]
pub(crate) struct ControlBlock {
    /// What this guest must show us. `None` if the control block is free.
    key: Option<u64>,
    /// The `udp` and `tcp` ports that we have offered it.
    ports: (u16, u16),
    /// Whether we have offered it more than loopback.
    is_callable: bool,
    contact: Option<Contact>,
}

/// How to reach a peer, and who we are to it.
#[derive(Clone)]
pub(crate) struct Contact {
    pub header: AddressHeader,
    pub interfaces: Vec<Interface>,
    pub host: String,
    /// Its number for us.
    pub alias: Peer,
    /// What it must show us, as we must show it the key in `header`.
    pub own_key: u64,
    /// True on just one of the two sides.
    pub leads: bool,
}

impl Contact {
    fn new(
        Address { header, interfaces, host }: Address<'_>,
        alias: Peer,
        own_key: u64,
        leads: bool,
    ) -> Contact {
        Contact { header, interfaces: interfaces.into(), host: host.into(), alias, own_key, leads }
    }
}

impl WorkerContext {
    pub fn own(&self) -> Address<'_> {
        self.address_table.get(self.me)
    }

    /// How many ranks its protocols are chosen for. Guests are not in the address table.
    pub fn ranks(&self) -> usize {
        self.local_ranks.unwrap_or(self.address_table.len())
    }

    /// The protocols of `lanes`, for one kind of memory. A threshold sets the profile aside.
    pub fn table(&self, costs: Profile, lanes: Lanes, kind: Kind) -> Table {
        let (settings, trial) = (&self.settings, self.trial.lock());
        let thresholds = settings.thresholds(lanes == Lanes::SHM);
        let measured = match thresholds == Thresholds::default() {
            true => settings.profile.protocols(self.ranks(), self.oversubscribed),
            false => String::new(),
        };
        let [measured, trial] =
            [&measured, &*trial].map(|text| Picks::parse(text).unwrap_or_default());
        let mut table = Table::new(costs, thresholds);
        for (picks, reason) in [
            (measured, Reason::Measured),
            (settings.picks(), Reason::Named),
            (trial, Reason::Named),
        ] {
            if !picks.of(lanes, kind).all(|pick| table.assign(pick, reason)) {
                self.log.warn("SINEW_PROTO_TUNE and the profile make too many ranges for one lane, so the last are left out");
            }
        }
        table
    }

    #[inline]
    pub fn is_rank(&self, peer: Peer) -> bool {
        peer.index() < self.address_table.len()
    }

    /// Whether `peer` is trusted as the ranks of one job trust each other.
    pub fn is_of_job(&self, peer: Peer) -> bool {
        self.guests_are_ranks || self.is_rank(peer)
    }

    /// How many peers have, or have had, a number.
    pub fn population(&self) -> usize {
        self.address_table.len() + self.guests.read().unwrap_or_else(PoisonError::into_inner).len()
    }

    fn control_block(&self, guest: Peer) -> Option<ControlBlock> {
        self.guests
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .get(guest.index() - self.address_table.len())
            .cloned()
    }

    /// [`Contact::leads`], without a copy of the rest. `None` for a rank.
    pub fn leads_guest(&self, peer: Peer) -> Option<bool> {
        let place = peer.index().checked_sub(self.address_table.len())?;
        let control_blocks = self.guests.read().unwrap_or_else(PoisonError::into_inner);
        Some(control_blocks.get(place)?.contact.as_ref()?.leads)
    }

    /// What `peer` must show us. A guest has this from when its control block is reserved.
    pub fn key_for(&self, peer: Peer) -> Option<u64> {
        if self.is_rank(peer) {
            Some(self.own().header.key.get())
        } else {
            self.control_block(peer)?.key
        }
    }

    /// Our header, as `peer` has it.
    pub fn offered_to(&self, peer: Peer) -> AddressHeader {
        let mut header = self.own().header;
        if !self.is_rank(peer)
            && let Some(ControlBlock { key: Some(key), ports: (udp, tcp), .. }) =
                self.control_block(peer)
        {
            (header.key, header.udp_port, header.tcp_port) = (key.into(), udp.into(), tcp.into());
        }
        header
    }

    /// Whether `peer` is a guest that may be able to call us from another host.
    pub fn is_callable_by(&self, peer: Peer) -> bool {
        !self.is_rank(peer)
            && self.control_block(peer).is_some_and(|control_block| control_block.is_callable)
    }

    pub fn find(&self, peer: Peer) -> Option<Contact> {
        match self.is_rank(peer) {
            true => Some(Contact::new(
                self.address_table.get(peer),
                self.me,
                self.own().header.key.get(),
                self.me < peer,
            )),
            false => self.control_block(peer)?.contact,
        }
    }

    /// A peer that is not known is one that no lane reaches.
    pub fn contact(&self, peer: Peer) -> Contact {
        let nobody = Address { header: AddressHeader::default(), interfaces: &[], host: "unknown" };
        self.find(peer).unwrap_or_else(|| Contact::new(nobody, self.me, 0, false))
    }

    fn update<T>(&self, change: impl FnOnce(&mut Vec<ControlBlock>) -> T) -> T {
        change(&mut self.guests.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// Takes the lowest free number.
    pub fn reserve(&self, key: u64, offered: &Binding) -> Peer {
        self.update(|control_blocks| {
            let place = control_blocks
                .iter()
                .position(|control_block| control_block.key.is_none())
                .unwrap_or(control_blocks.len());
            control_blocks.resize(control_blocks.len().max(place + 1), ControlBlock::default());
            control_blocks[place] = ControlBlock {
                key: Some(key),
                ports: (offered.udp_port, offered.tcp_port),
                is_callable: offered.interfaces.iter().any(|one| !ip_of(one).is_loopback()),
                contact: None,
            };
            Peer((self.address_table.len() + place) as u32)
        })
    }

    pub fn introduce(&self, guest: Peer, address: Address<'_>, alias: Peer) {
        self.update(|control_blocks| {
            let control_block = &mut control_blocks[guest.index() - self.address_table.len()];
            control_block.contact = control_block
                .key
                .map(|key| Contact::new(address, alias, key, key < address.header.key.get()));
        });
    }

    pub fn vacate(&self, guest: Peer) {
        self.update(|control_blocks| {
            control_blocks[guest.index() - self.address_table.len()] = ControlBlock::default()
        });
    }

    pub fn role(&self, peer: Peer) -> &'static str {
        if self.is_rank(peer) { "rank" } else { "endpoint" }
    }

    /// Such as `rank 3`, or `endpoint 7`.
    pub fn name(&self, peer: Peer) -> String {
        format!("{} {peer}", self.role(peer))
    }
}
