//! The table of a worker's peers, and what a first message does to it.

use super::{Connection, Origin, Phase};
use crate::Peer;
use crate::table::{Full, NONE, PeerMap, Storage, Table};
use crate::wire::{Address, Greeting, HandshakeMessage, NO_CHALLENGE, Nonce, Offer, unseal};

/// One peer. `A` holds the bytes of an address that has been checked.
#[derive(Clone)]
pub struct Entry<A> {
    /// Its state.
    pub state: Connection,
    ours: A,
    theirs: Option<A>,
}

fn parse(bytes: &impl AsRef<[u8]>) -> Address<'_> {
    Address::parse(bytes.as_ref()).expect("an address is checked before it is kept")
}

impl<A: AsRef<[u8]>> Entry<A> {
    /// Our address as the peer has it, with the key that it must prove.
    pub fn ours(&self) -> Address<'_> {
        parse(&self.ours)
    }

    /// Its address, unless it has been invited and has yet to answer.
    pub fn theirs(&self) -> Option<Address<'_>> {
        self.theirs.as_ref().map(parse)
    }

    /// Our half of the connection.
    pub fn offer(&self, peer: Peer) -> Offer<'_> {
        let answers = self.state.remote.map_or(0, |remote| remote.1);
        Offer { number: peer, serial: self.state.serial, answers, address: self.ours() }
    }

    /// The key that we must prove, and the number that tells the peer which of its keys that is.
    pub fn credentials(&self) -> Option<([u8; 8], Peer)> {
        let is_found_by_id = self.state.origin == Origin::Address;
        let number = self.state.remote.filter(|_| !is_found_by_id).map(|remote| remote.0);
        Some((self.theirs()?.header.key.to_bytes(), number.unwrap_or(Peer::UNKNOWN)))
    }

    /// `true` on just one of the two sides.
    pub fn leads(&self) -> bool {
        self.theirs().is_some_and(|theirs| self.ours().header.key.get() < theirs.header.key.get())
    }

    /// The peer's number for us, and a key that only this one connection has.
    pub fn identity(&self) -> Option<(Peer, u64)> {
        let (number, serial) = self.state.remote?;
        let half = |address: Address<'_>, serial: u32| {
            xxhash_rust::xxh3::xxh3_64_with_seed(&serial.to_le_bytes(), address.header.key.get())
        };
        Some((number, half(self.ours(), self.state.serial) ^ half(self.theirs()?, serial)))
    }

    /// A first message for a transport that has no round trip to spare for a challenge. If it would be
    /// longer than `room`, it goes without our interfaces and our host's name.
    pub fn greet(
        &self,
        peer: Peer,
        greeting: Greeting,
        nonce: Nonce,
        room: usize,
    ) -> Option<HandshakeMessage> {
        let ((key, number), mut offer) = (self.credentials()?, self.offer(peer));
        let greeting = Greeting { number, ..greeting };
        let message = offer.sealed(greeting, &key, NO_CHALLENGE, nonce);
        if message.len() <= room {
            return Some(message);
        }
        (offer.address.interfaces, offer.address.host) = (&[], "");
        Some(offer.sealed(greeting, &key, NO_CHALLENGE, nonce))
    }
}

/// Why a first message opens no connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "its message describes each")]
pub enum Denied {
    #[error("it is not from the worker that was expected")]
    Unauthenticated,
    #[error("its connection has ended")]
    Stale,
    #[error("there is no room for another peer")]
    Full,
}

/// A worker's peers, by number. The ranks of its job have their ranks, and any other the lowest that is free.
pub struct Connections<A, S: Storage> {
    me: Peer,
    ranks: u32,
    own: A,
    entries: PeerMap<Option<Entry<A>>, S>,
    /// The latest connection of [`Origin::Address`] to each worker, sorted by id. The first `listed` are in use.
    by_id: S::Peers<(u64, Peer)>,
    listed: usize,
    /// No number from `ranks` up to this is free.
    first_free: u32,
    /// No peer has had this number, or any above it.
    end: u32,
    serial: u32,
}

impl<A: AsRef<[u8]> + Clone + FromIterator<u8>, S: Storage> Connections<A, S> {
    /// The table of rank `me` of `ranks`. A worker of no job is rank 0 of 1.
    pub fn new(me: Peer, ranks: u32, own: Address<'_>) -> Self {
        let (own, (entries, by_id, listed)) = (keep(own), Default::default());
        let (first_free, end) = (ranks, ranks);
        Connections { me, ranks, own, entries, by_id, listed, first_free, end, serial: 1 }
    }

    /// A peer, if it is known.
    pub fn get(&self, peer: Peer) -> Option<&Entry<A>> {
        self.entries.get(peer)?.as_ref()
    }

    /// A peer, if it is known.
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut Entry<A>> {
        self.entries.get_mut(peer)?.as_mut()
    }

    /// The numbers beyond the job's that are, or have been, in use.
    pub fn others(&self) -> impl Iterator<Item = Peer> + use<A, S> {
        (self.ranks..self.end).map(Peer)
    }

    /// Enters a rank of the job. Do so before it is used, or its first message is admitted.
    pub fn add_rank(&mut self, rank: Peer, address: Address<'_>) -> Result<(), Full> {
        let mut entry = self.entry(Origin::Job, self.own.clone(), Some(address));
        entry.state.remote = Some((self.me, entry.state.serial));
        self.entries.entry(rank, || Some(entry)).map(drop)
    }

    /// The peer that has this address: a new one, unless there is an open connection to it.
    pub fn learn(&mut self, address: Address<'_>) -> Result<Peer, Full> {
        if address.header.id == parse(&self.own).header.id {
            return Ok(self.me);
        }
        let open = self.find(address).filter(|found| found.1.phase == Phase::Open);
        let Some((peer, _)) = open else { return self.add_listed(address) };
        // Its first message may have had a shortened one.
        self.get_mut(peer).ok_or(Full)?.theirs = Some(keep(address));
        Ok(peer)
    }

    /// A number for a peer that is going to be given `ours`, whose key must be for it alone.
    pub fn invite(&mut self, ours: Address<'_>) -> Result<Peer, Full> {
        self.add(Origin::Invitation, keep(ours), None)
    }

    /// The key that a caller must prove, if it says that it has this number here.
    pub fn key_for(&self, number: Peer) -> [u8; 8] {
        self.get(number).map_or(parse(&self.own), Entry::ours).header.key.to_bytes()
    }

    /// Checks a message of [`Entry::greet`], and [admits](Connections::admit) its sender.
    pub fn hear(&mut self, greeting: Greeting, body: &mut [u8]) -> Result<Peer, Denied> {
        let unsealed = unseal(&self.key_for(greeting.number), greeting.purpose, NO_CHALLENGE, body);
        let offer = unsealed.and_then(|(_, offer)| Offer::parse(offer).ok());
        self.admit(greeting.number, offer.ok_or(Denied::Unauthenticated)?)
    }

    /// Takes the offer of a peer that has proved the [key for](Connections::key_for) `number`.
    pub fn admit(&mut self, number: Peer, offer: Offer<'_>) -> Result<Peer, Denied> {
        let peer = if number == Peer::UNKNOWN { self.place(offer)? } else { number };
        let entry = self.entries.get_mut(peer).and_then(Option::as_mut).ok_or(Denied::Stale)?;
        let known = entry.theirs().map(|theirs| theirs.header.key);
        if peer == self.me || known.is_some_and(|key| key != offer.address.header.key) {
            return Err(Denied::Unauthenticated);
        }
        let remote = (offer.number, offer.serial);
        if entry.state.is_closed()
            || offer.answers != 0 && offer.answers != entry.state.serial
            || entry.state.remote.is_some_and(|known| known != remote)
        {
            return Err(Denied::Stale);
        }
        entry.state.remote = Some(remote);
        entry.theirs.get_or_insert_with(|| keep(offer.address));
        Ok(peer)
    }

    /// The connection that an offer is for, if its maker has no number here to name.
    fn place(&mut self, offer: Offer<'_>) -> Result<Peer, Denied> {
        // One that is closing still needs its answer, to deliver what has been sent.
        let live = self.find(offer.address).filter(|found| !found.1.is_closed());
        match (live, live.and_then(|found| found.1.remote)) {
            // It has ended that connection, and called again. The old one's transport will find that out.
            (Some(_), Some((_, serial))) if offer.serial > serial && offer.answers == 0 => {}
            // Both have called at once, or it repeats itself, or `admit` finds it stale.
            (Some((peer, _)), _) => return Ok(peer),
            // It answers a connection that we have ended.
            (None, _) if offer.answers != 0 => return Err(Denied::Stale),
            (None, _) if offer.address.header.id == parse(&self.own).header.id => {
                return Err(Denied::Unauthenticated);
            }
            (None, _) => {}
        }
        self.add_listed(offer.address).map_err(|Full| Denied::Full)
    }

    /// Frees a peer's number.
    pub fn remove(&mut self, peer: Peer) {
        if let Some(theirs) = self.get(peer).and_then(Entry::theirs)
            && let Ok(place) = self.position(theirs)
            && self.by_id[place].1 == peer
        {
            self.by_id.copy_within(place + 1..self.listed, place);
            self.listed -= 1;
        }
        if let Some(entry) = self.entries.get_mut(peer).filter(|_| peer.0 >= self.ranks) {
            (*entry, self.first_free) = (None, self.first_free.min(peer.0));
        }
    }

    fn entry(&self, origin: Origin, ours: A, theirs: Option<Address<'_>>) -> Entry<A> {
        let serial = if origin == Origin::Job { 1 } else { self.serial };
        let (phase, remote, lane) = (Phase::Open, None, None);
        let state = Connection { origin, phase, serial, remote, lane, endpoints: 0 };
        Entry { state, ours, theirs: theirs.map(keep) }
    }

    fn add(&mut self, origin: Origin, ours: A, theirs: Option<Address<'_>>) -> Result<Peer, Full> {
        self.serial = self.serial.checked_add(1).ok_or(Full)?;
        let free = (self.first_free..NONE).map(Peer).find(|&peer| self.get(peer).is_none());
        let (peer, entry) = (free.ok_or(Full)?, self.entry(origin, ours, theirs));
        *self.entries.entry(peer, || None)? = Some(entry);
        (self.first_free, self.end) = (peer.0 + 1, self.end.max(peer.0 + 1));
        Ok(peer)
    }

    /// A new connection takes the place of any older one to the same worker.
    fn add_listed(&mut self, address: Address<'_>) -> Result<Peer, Full> {
        self.by_id.reach(self.listed + 1, Default::default)?;
        let peer = self.add(Origin::Address, self.own.clone(), Some(address))?;
        let place = self.position(address).unwrap_or_else(|place| {
            self.by_id.copy_within(place..self.listed, place + 1);
            self.listed += 1;
            place
        });
        self.by_id[place] = (address.header.id.get(), peer);
        Ok(peer)
    }

    fn position(&self, address: Address<'_>) -> Result<usize, usize> {
        self.by_id[..self.listed].binary_search_by_key(&address.header.id.get(), |listed| listed.0)
    }

    fn find(&self, address: Address<'_>) -> Option<(Peer, Connection)> {
        let (_, peer) = self.by_id[self.position(address).ok()?];
        Some((peer, self.get(peer)?.state))
    }
}

fn keep<A: FromIterator<u8>>(address: Address<'_>) -> A {
    let mut bytes = HandshakeMessage::new();
    address.write(&mut bytes);
    bytes.into_iter().collect()
}
