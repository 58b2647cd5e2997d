//! A peer that can no longer be talked to, and what is known about that.

use super::{WorkerContext, route};
use crate::Error;
use sinew_core::engine::Fault;
use sinew_core::wire::ClosePacket;
use sinew_core::{Peer, config};
use std::cell::Cell;

#[derive(Clone)]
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

    /// A peer that cannot be reached because a system call has failed here.
    pub fn system(peer: Peer, action: &str, error: std::io::Error) -> Loss {
        Loss::new(peer, Fault::Unreachable, Error::system(action, error))
    }

    pub fn log(&self, context: &WorkerContext) {
        let Loss { peer, fault, detail, .. } = self;
        context.log.info(format_args!("{} {fault}: {detail}", context.name(*peer)));
    }

    /// A send ends before its data is acknowledged, so no call may be left to report that it was lost.
    pub fn warn_of_undelivered(&self, context: &WorkerContext) {
        let Loss { peer, fault, detail, .. } = self;
        if self.undelivered.take() {
            let (name, is_rank) = (context.name(*peer), context.is_rank(*peer));
            context.log.warn(match fault {
                Fault::Died | Fault::Restarted | Fault::Gone if !is_rank => {
                    format!("{name} ended or closed by force, and may lack messages")
                }
                _ => format!("{name} {fault}, and may lack messages: {detail}"),
            });
        }
    }

    /// A peer that has left by choice wants nothing more.
    pub fn with_undelivered(self, undelivered: bool) -> Loss {
        self.undelivered.set(undelivered && self.fault != Fault::Left);
        self
    }

    /// A peer whose worker has closed its sockets, with or without a close packet.
    pub fn ended(peer: Peer, close_packet: Option<ClosePacket>) -> Loss {
        let Some(ClosePacket { after_losing: cause, .. }) = close_packet else {
            let why =
                "its process ended without closing its connections; see its own output for why";
            return Loss::new(peer, Fault::Died, why);
        };
        let usual =
            "it closed its connections; keep it in the job until the others are done with it";
        let why = cause.map_or(usual.into(), |cause| format!("it left after losing rank {cause}"));
        Loss { cause, ..Loss::new(peer, Fault::Left, why) }
    }

    /// A peer that has answered on its lane at none of the addresses that were `tried`.
    pub fn unanswered(context: &WorkerContext, peer: Peer, tried: &str) -> Loss {
        let timeout = context.settings.entry(&config::TIMEOUT);
        let failed = |lane| (lane, format!("no answer from {tried} within {timeout}"));
        let why = route::explain(context, peer, context.lane(peer).map(failed));
        Loss::new(peer, Fault::Unreachable, why)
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
