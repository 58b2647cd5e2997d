//! Peers whose numbers and keys are not known in advance. Each pair has its own numbers for each other, and its own key.

use super::endpoint::Notes;
use super::handshake::Phase;
use super::local::Extra;
use super::{Link, Reliable};
use crate::engine::Fault;
use crate::table::{Full, Storage};
use crate::wire::Kind;
use crate::{Nanos, Peer};

impl<L: Link, S: Storage> Reliable<L, S> {
    /// Admits a peer whose number is beyond the job's. `alias` is its number for us, and `key` is
    /// one that only the two share. It fails if the tables are too small for it, or for its MTU.
    pub fn introduce(&mut self, peer: Peer, alias: Peer, key: u64) -> Result<(), Full> {
        self.fit(peer).map_err(|_| Full)?;
        *self.local.extras.entry(peer, Extra::default)? =
            Extra { identity: Some((alias, key)), retransmitted: 0 };
        if let Some(endpoint) =
            self.endpoints.get_mut(peer).filter(|it| it.phase == Phase::Connecting)
        {
            self.local.schedule(endpoint, Notes::PROBE);
        }
        Ok(())
    }

    /// Whether its datagrams can be told from others'.
    #[inline]
    pub fn knows(&self, peer: Peer) -> bool {
        self.local.identity(peer).is_some()
    }

    /// Drops all that is held about a peer, and reports nothing more of it. If it is still
    /// connected it is told, once.
    pub fn dismiss(&mut self, peer: Peer) {
        self.flush();
        let local = &mut self.local;
        if let Some(endpoint) = self.endpoints.get_mut(peer) {
            if !matches!(endpoint.phase, Phase::Idle | Phase::Closed) {
                let reset = endpoint.header(&local.options, Kind::Reset, Nanos(0));
                local.emit(&mut self.link, peer, &reset, &[]);
                self.link.flush();
            }
            local.end(endpoint, Fault::Closed);
            while local.discard(&mut endpoint.held) {}
            endpoint.renew(local.options.incarnation, self.link.now());
            (endpoint.notes, endpoint.theirs) = (endpoint.notes - Notes::RETURNED, 0);
        }
        local.stash.trim();
        if let Some(extra) = local.extras.get_mut(peer) {
            extra.identity = None;
        }
    }

    /// How many datagrams have gone to `peer` again.
    pub fn retransmitted(&self, peer: Peer) -> u64 {
        self.local.extras.get(peer).map_or(0, |extra| extra.retransmitted)
    }
}
