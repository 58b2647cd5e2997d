//! Peers whose numbers and keys are not known in advance. Each pair has its own numbers for each other, and its own key.

use super::connections::Connections;
use super::endpoint::Notes;
use super::handshake::Phase;
use super::{Link, Reliable};
use crate::engine::Fault;
use crate::table::{Full, Storage};
use crate::wire::Kind;
use crate::{Nanos, Peer};

/// What few peers have, and so is kept apart from their endpoints.
#[derive(Clone, Copy, Default)]
pub(super) struct Extra {
    /// Its number for us, and the key that we share.
    identity: Option<(Peer, u64)>,
    pub retransmitted: u64,
}

impl<S: Storage> Connections<S> {
    /// Who we are to `peer`, and the key of our datagrams. `None` if we do not know it.
    #[inline]
    pub fn identity(&self, peer: Peer) -> Option<(Peer, u64)> {
        match peer.0 < self.options.peers {
            // Its own packets are trusted with addresses, so no datagram may pass for one.
            true => (peer != self.options.me).then_some((self.options.me, self.options.key)),
            false => self.extras.get(peer)?.identity,
        }
    }

    pub fn count_repeats(&mut self, peer: Peer, repeats: u64) {
        if repeats > 0 {
            self.counters.retransmitted += repeats;
            let Ok(extra) = self.extras.entry(peer, Extra::default) else { return };
            extra.retransmitted += repeats;
        }
    }
}

impl<L: Link, S: Storage> Reliable<L, S> {
    /// Admits a peer whose number is beyond the job's. `alias` is its number for us, and `key` is
    /// one that only the two share. It fails if the tables are too small for it, or for its MTU.
    pub fn introduce(&mut self, peer: Peer, alias: Peer, key: u64) -> Result<(), Full> {
        self.fit(peer).map_err(|_| Full)?;
        *self.connections.extras.entry(peer, Extra::default)? =
            Extra { identity: Some((alias, key)), retransmitted: 0 };
        if self.phase(peer) == Phase::Connecting {
            self.connections.schedule(peer, Notes::PROBE);
        }
        Ok(())
    }

    /// Whether its datagrams can be told from others'.
    #[inline]
    pub fn knows(&self, peer: Peer) -> bool {
        self.connections.identity(peer).is_some()
    }

    /// Drops all that is held about a peer, and reports nothing more of it. If it is still
    /// connected it is told, once.
    pub fn dismiss(&mut self, peer: Peer) {
        self.flush();
        let connections = &mut self.connections;
        if let Some(endpoint) = connections.endpoints.get(peer)
            && !matches!(endpoint.phase, Phase::Idle | Phase::Closed)
        {
            let reset = endpoint.header(&connections.options, Kind::Reset, Nanos(0));
            connections.emit(&mut self.link, peer, &reset, &[]);
            self.link.flush();
        }
        connections.end(peer, Fault::Closed);
        if let Some(endpoint) = connections.endpoints.get_mut(peer) {
            while connections.store.discard(&mut endpoint.held) {}
            endpoint.renew(connections.options.incarnation, self.link.now());
            (endpoint.notes, endpoint.theirs) = (endpoint.notes - Notes::RETURNED, 0);
        }
        connections.store.stash.trim();
        if let Some(extra) = connections.extras.get_mut(peer) {
            extra.identity = None;
        }
    }

    /// How many datagrams have gone to `peer` again.
    pub fn retransmitted(&self, peer: Peer) -> u64 {
        self.connections.extras.get(peer).map_or(0, |extra| extra.retransmitted)
    }
}
