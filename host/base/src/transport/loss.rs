//! A peer that can no longer be talked to, and what is known about that.

use super::{WorkerContext, route};
use sinew_core::engine::Fault;
use sinew_core::route::Lane;
use sinew_core::wire::ClosePacket;
use sinew_core::{Peer, config};
use std::cell::Cell;

pub struct Loss {
    pub peer: Peer,
    pub fault: Fault,
    pub detail: String,
    /// For a peer that left, the one whose loss it had met before.
    pub cause: Option<Peer>,
    /// Whether sends that had ended may not have arrived, and nothing has said so yet.
    pub undelivered: Cell<bool>,
}

impl Loss {
    pub fn new(peer: Peer, fault: Fault, detail: impl ToString) -> Loss {
        Loss { peer, fault, detail: detail.to_string(), cause: None, undelivered: Cell::new(false) }
    }

    pub fn log(&self, context: &WorkerContext) {
        context.log.info(format_args!(
            "{} {}: {}",
            context.name(self.peer),
            self.fault,
            self.detail
        ));
    }

    /// A peer that has left by choice wants nothing more.
    pub fn with_undelivered(self, undelivered: bool) -> Loss {
        self.undelivered.set(undelivered && self.fault != Fault::Left);
        self
    }

    /// A peer whose worker has closed its sockets, with or without a word.
    pub fn ended(peer: Peer, close_packet: Option<ClosePacket>) -> Loss {
        let Some(ClosePacket { after_losing: cause }) = close_packet else {
            return Loss::new(
                peer,
                Fault::Died,
                "its process ended without closing its connections; see its own output for why",
            );
        };
        let detail = match cause {
            Some(cause) => format!("it left after losing rank {cause}"),
            None => {
                "it closed its connections; keep it in the job until the others are done with it"
                    .into()
            }
        };
        Loss { cause, ..Loss::new(peer, Fault::Left, detail) }
    }

    /// A peer that has answered at none of the addresses that were `tried`.
    pub fn unanswered(
        context: &WorkerContext,
        peer: Peer,
        lane: Option<Lane>,
        tried: &str,
    ) -> Loss {
        let story =
            format!("no answer from {tried} within {}", context.settings.entry(&config::TIMEOUT));
        Loss::new(
            peer,
            Fault::Unreachable,
            route::explain(context, peer, lane.map(|lane| (lane, story))),
        )
    }

    pub fn on_network(context: &WorkerContext, peer: Peer, fault: Fault) -> Loss {
        let timeout = context.settings.entry(&config::TIMEOUT);
        let detail = match fault {
            Fault::Silent => format!("nothing got through within {timeout}; check its host, the network and the MTU along it, or raise the time-out"),
            Fault::Gone => "nothing listens on its port; see its own output for why, or look for a firewall that rejects".into(),
            Fault::Malformed => "it sent bytes that are not a packet; run the same version of Sinew on every rank".into(),
            _ => format!("it no longer knows our connection; if this rank stood still, raise {timeout}"),
        };
        Loss::new(peer, fault, detail)
    }
}
