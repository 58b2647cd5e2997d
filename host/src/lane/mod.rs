//! The lanes of one worker, joined into the core's [`Fabric`].

pub(crate) mod shm;

use crate::launch::Roster;
use crate::logging::Log;
use crate::settings::Settings;
use crate::sys::poller::Poller;
use crate::sys::{self, machine};
use crate::{Error, Result};
use shm::Shm;
use sinew_core::engine::{Carry, Fabric, Fault, Inbox, Part};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::proto::Table;
use sinew_core::ring::ClaimState;
use sinew_core::wire::{Address, AddressHeader, Farewell, Header, Region};
use sinew_core::{Nanos, Peer};
use std::os::fd::OwnedFd;
use std::rc::Rc;

/// While a worker is busy, it looks at its sockets this often for new and lost peers.
const LOOK_EVERY: Nanos = Nanos::millis(10);

/// What every lane knows about the job.
pub(crate) struct Site {
    pub me: Peer,
    pub roster: Roster,
    pub settings: Settings,
    pub log: Log,
    pub poller: Poller,
    /// Whether this rank shares its processors with more ranks than there are of them.
    pub crowded: bool,
}

/// A peer that can no longer be talked to, and what is known about that.
pub(crate) struct Loss {
    pub peer: Peer,
    pub fault: Fault,
    pub detail: String,
    /// For a peer that left, the one whose loss it had met before.
    pub cause: Option<Peer>,
}

impl Loss {
    pub fn new(peer: Peer, fault: Fault, detail: impl ToString) -> Loss {
        Loss { peer, fault, detail: detail.to_string(), cause: None }
    }

    /// A peer whose worker has closed its sockets, with or without a word.
    pub fn ended(peer: Peer, farewell: Option<Farewell>) -> Loss {
        let Some(Farewell { after_losing: cause }) = farewell else {
            return Loss::new(
                peer,
                Fault::Died,
                "its process ended without closing its Job; see its own output for why",
            );
        };
        let detail = match cause {
            Some(cause) => format!("it closed its Job after losing rank {cause}"),
            None => "it closed its Job; keep it there until the others are done with it".into(),
        };
        Loss { peer, fault: Fault::Left, detail, cause }
    }
}

/// The sockets that a worker listens on, opened before it knows its peers.
pub(crate) struct Listeners {
    shm: OwnedFd,
    pub address: Vec<u8>,
}

impl Listeners {
    pub fn open() -> Result<Listeners> {
        let random = || sys::random().map_err(|error| Error::system("draw a random key", error));
        let mut header = AddressHeader::default();
        let (first_cpu, cpus) = machine::processors();
        (header.first_cpu, header.cpus) = (first_cpu.into(), cpus.into());
        (header.machine, header.node) = (machine::machine().into(), machine::node().into());
        (header.id, header.key) = (random()?.into(), random()?.into());
        header.user = rustix::process::geteuid().as_raw().into();
        let shm = sys::local::listen(header.id.get())
            .map_err(|error| Error::system("listen for peers on this machine", error))?;
        let mut address = Vec::new();
        Address { header, host: &machine::host_name() }.write(&mut address);
        Ok(Listeners { shm, address })
    }
}

pub(crate) struct Lanes {
    pub site: Rc<Site>,
    pub shm: Shm,
    /// In the order that the engine was told of them.
    pub losses: Vec<Loss>,
    polls: u8,
    looked: Nanos,
}

impl Lanes {
    pub fn new(site: Site, listeners: Listeners) -> Result<Lanes> {
        let site = Rc::new(site);
        let shm = Shm::new(site.clone(), listeners.shm)?;
        Ok(Lanes { site, shm, losses: Vec::new(), polls: 0, looked: sys::roughly_now() })
    }

    /// The name of the lane that leads to `peer`.
    pub fn name(&self, peer: Peer) -> &'static str {
        if peer == self.site.me { "self" } else { "shm" }
    }

    /// Handles the sockets' events, waiting up to `timeout` for one. Returns whether any came.
    pub fn look(&mut self, timeout: Nanos) -> bool {
        let shm = &mut self.shm;
        let stirred = self.site.poller.wait(timeout, |token| shm.event(token));
        self.looked = sys::roughly_now();
        self.shm.rest_idle_rings(self.looked);
        stirred
    }

    /// Looks at the sockets if that has not been done lately.
    #[inline]
    pub fn glance(&mut self) {
        if sys::roughly_now() - self.looked >= LOOK_EVERY {
            self.look(Nanos(0));
        }
    }

    /// Asks every peer to wake us, and returns how long it is safe to sleep. Poll once more before
    /// sleeping, and call [`Lanes::disarm`] after.
    pub fn arm(&mut self) -> Nanos {
        self.shm.arm()
    }

    pub fn disarm(&mut self) {
        self.shm.disarm();
    }

    /// Tells the peers that we leave on purpose.
    pub fn say_farewell(&mut self, farewell: Farewell) {
        self.shm.say_farewell(farewell);
    }
}

impl Fabric for Lanes {
    #[inline(always)]
    fn send<H: Header>(&mut self, to: Peer, header: &H, payload: SendBuffer, carry: Carry) -> bool {
        self.shm.send(to, header, payload, carry)
    }

    #[inline(always)]
    fn send_bytes<H: Header>(
        &mut self,
        to: Peer,
        header: &H,
        payload: &[u8],
        carry: Carry,
    ) -> bool {
        self.shm.send_bytes(to, header, payload, carry)
    }

    #[inline(always)]
    fn poll(&mut self, inbox: &mut impl Inbox) {
        self.polls = self.polls.wrapping_add(1);
        if self.polls == 0 {
            self.glance();
        }
        self.shm.poll(inbox, &mut self.losses);
    }

    #[inline]
    fn table(&mut self, to: Peer, data: &SendBuffer) -> &Table {
        self.shm.table(to, data)
    }

    #[inline]
    fn expect(&mut self, from: Peer) {
        self.shm.expect(from);
    }

    fn expose(&mut self, peer: Peer, buffer: &SendBuffer) -> Option<Region> {
        self.shm.expose(peer, buffer)
    }

    fn read(&mut self, peer: Peer, parts: &[Part<ReceiveBuffer>]) -> bool {
        // A process id is reused once its owner is gone, so we must have looked recently.
        self.glance();
        self.shm.read(peer, parts)
    }

    fn offer(&mut self, sender: Peer, slot: u32) -> Option<u32> {
        self.shm.offer(sender, slot)
    }

    fn offer_state(&mut self, sender: Peer, ticket: u32, withdraw: bool) -> ClaimState {
        self.shm.offer_state(sender, ticket, withdraw)
    }

    fn write(&mut self, receiver: Peer, parts: &[Part<SendBuffer>]) {
        self.glance();
        self.shm.write(receiver, parts);
    }
}
