//! The list of transports besides shared memory. Packets reach them by a `match`, and all else through `dyn`.

use crate::Result;
use sinew_base::transport::{Description, Loss, Open, Packet, Reach, Transport, WorkerContext};
use sinew_core::engine::Inbox;
use sinew_core::route::Lane;
use sinew_core::wire::Header;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

macro_rules! transports {
    ($($name:ident: $type:ty,)*) => {
        pub(super) enum AnyTransport {
            $($name(Box<$type>),)*
        }

        impl AnyTransport {
            /// Those that this machine has.
            pub fn open_all(context: &Arc<WorkerContext>, reach: Reach) -> Result<Vec<AnyTransport>> {
                let all = [$(<$type>::open(context, reach)?.map(Box::new).map(AnyTransport::$name)),*];
                Ok(all.into_iter().flatten().collect())
            }

            /// Has each describe itself, whether or not it is among those that are `open`.
            pub fn describe_all<'a>(open: impl Iterator<Item = &'a AnyTransport> + Clone, description: &mut Description<'_>) {
                $(match open.clone().find(|one| matches!(one, AnyTransport::$name(_))) {
                    Some(one) => one.describe(description),
                    None => <$type>::describe_unopened(description),
                })*
            }

            #[inline]
            pub fn send<H: Header>(&mut self, lane: Lane, packet: Packet<'_, H>, may_delay: bool) -> bool {
                match self { $(AnyTransport::$name(one) => one.send(lane, packet, may_delay),)* }
            }

            #[inline]
            pub fn poll(&mut self, inbox: &mut impl Inbox, losses: &mut Vec<Loss>) {
                match self { $(AnyTransport::$name(one) => one.poll(inbox, losses),)* }
            }
        }

        impl Deref for AnyTransport {
            type Target = dyn Transport;

            fn deref(&self) -> &Self::Target {
                match self { $(AnyTransport::$name(one) => &**one,)* }
            }
        }

        impl DerefMut for AnyTransport {
            fn deref_mut(&mut self) -> &mut Self::Target {
                match self { $(AnyTransport::$name(one) => &mut **one,)* }
            }
        }
    };
}

// The card is first, where `Network::with_card` looks for it.
transports! {
    Card: sinew_rdma::Card,
    Tcp: super::tcp::Tcp,
    Udp: super::udp::Udp,
}
