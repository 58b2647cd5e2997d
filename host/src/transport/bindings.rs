//! Where a transport on IP is bound. Each peer is told only of addresses that are.

use crate::sys::accept;
use sinew_base::transport::Listen;
use socket2::{Socket, Type};
use std::net::IpAddr;

/// Sets of addresses, each with the port that its sockets share.
#[derive(Default)]
pub(super) struct Bindings(Vec<(Vec<IpAddr>, u16)>);

impl Bindings {
    /// The port at which all those addresses are bound, or 0, and the sockets that had to be made for that.
    pub fn cover(&mut self, listen: &Listen<'_>, kind: Type) -> (u16, Vec<Socket>) {
        let covers = |bound: &[IpAddr]| listen.ips.iter().all(|ip| bound.contains(ip));
        if let Some(&(_, port)) = self.0.iter().find(|made| covers(&made.0)) {
            return (port, Vec::new());
        }
        let sockets = match listen.allows_wildcard {
            true => accept::bind_any(0, kind, false).map(|socket| vec![socket]),
            false => accept::bind_each(listen.ips, kind),
        };
        // Without any socket it is tried again for the next peer.
        let Ok(sockets) = sockets else { return (0, Vec::new()) };
        self.0.push((listen.ips.into(), accept::port(&sockets)));
        (accept::port(&sockets), sockets)
    }
}
