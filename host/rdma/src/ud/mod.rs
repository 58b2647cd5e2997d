//! The rails' UD queue pairs, and a UDP socket for when all of those fail, as one link for the core's reliable connections.
//!
//! The core's [`Routes`] say which way each peer's datagrams go. One between two ports ends in a byte that names the
//! rail that it has left from.

mod queues;

use crate::rail::{Health, Rail};
use queues::{QKEY, UdQueues};
use sinew_base::sys;
use sinew_base::tables::Growing;
use sinew_base::transport::WorkerContext;
use sinew_base::transport::sockets::SocketLink;
use sinew_core::config::Lanes;
use sinew_core::rc::{Route, Routes};
use sinew_core::table::PeerMap;
use sinew_core::ud::Link;
use sinew_core::{Nanos, Peer};
use sinew_hw::Destination;
use sinew_hw::verbs::{Error, Mode};
use std::sync::Arc;

/// The most receive buffers on any rail but the first.
const SPARE_DEPTH: u16 = 64;
/// The other rails and the socket are polled this often, and at every turn for so long after they were last used.
const SPARES_EVERY: Nanos = Nanos::millis(10);
const SPARES_IN_USE: Nanos = Nanos::millis(200);

/// A few lost datagrams can send a peer's over IP for a moment. It takes this long to be worth a health.
const LONG_ON_IP: Nanos = Nanos::millis(3000);

struct Path {
    /// When it is to be said that the route is still over IP.
    warn_at: Nanos,
    routes: Routes,
    /// The end of the current route, once that has been used.
    destination: Option<Destination>,
    /// The longest datagram that every route between ports takes.
    mtu: u16,
}

pub struct UdLink {
    context: Arc<WorkerContext>,
    health: Arc<Health>,
    pub rails: Vec<UdQueues>,
    pub ip: SocketLink,
    paths: PeerMap<Option<Path>, Growing>,
    /// When the other rails and the socket are next polled, and until when each kind is in use.
    spares_at: Nanos,
    ip_at: Nanos,
    in_use_until: [Nanos; 2],
    /// The last failure to make an address handle.
    pub unresolved: Option<Error>,
}

impl UdLink {
    /// A rail that fails is left out with those behind it, unless it is the first.
    pub fn new(
        context: &Arc<WorkerContext>,
        health: &Arc<Health>,
        rails: &[Arc<Rail>],
        mode: Mode,
        depth: u16,
    ) -> Result<UdLink, Error> {
        let first = UdQueues::new(&rails[0], mode, depth)?;
        let spare = |rail| UdQueues::new(rail, mode, depth.min(SPARE_DEPTH)).ok();
        Ok(UdLink {
            context: context.clone(),
            health: health.clone(),
            rails: [first].into_iter().chain(rails[1..].iter().map_while(spare)).collect(),
            ip: SocketLink::new(context.clone(), |header| header.card.udp.get()),
            paths: PeerMap::default(),
            spares_at: Nanos(0),
            ip_at: Nanos(0),
            in_use_until: [Nanos(0); 2],
            unresolved: None,
        })
    }

    pub fn forget(&mut self, peer: Peer) {
        self.paths.get_mut(peer).map(Option::take);
        self.ip.forget(peer);
    }

    /// Has the next poll take in all the rails and the socket.
    pub fn poll_spares_next(&mut self) {
        (self.spares_at, self.ip_at) = (Nanos(0), Nanos(0));
    }

    /// A rail has gone down, or come up.
    pub fn follow_health(&mut self) {
        let down = self.health.down();
        for path in self.paths.values_mut().iter_mut().flatten() {
            if path.routes.avoid(down) {
                path.destination = None;
            }
        }
    }

    #[inline]
    fn path(&mut self, peer: Peer) -> Option<&mut Path> {
        let path = self.paths.entry(peer, || None).ok()?;
        Some(path.get_or_insert_with(|| Path::new(&self.context, peer, self.health.down())))
    }

    fn resolve(&mut self, peer: Peer, ours: u8, theirs: u8) -> Option<Destination> {
        let port = *self.context.contact(peer).rails.get(usize::from(theirs))?;
        let handle = self.rails[usize::from(ours)].rail.address_handle(&port.address);
        let handle = handle.inspect_err(|&error| self.unresolved = Some(error)).ok()?;
        Some(handle.to_datagram(port.qp.get(), QKEY).compact())
    }

    /// Sends a datagram by its route, which may be a new one, and copies of it by any others that are to be tried.
    #[cold]
    fn send_unsettled(&mut self, to: Peer, datagram: &[u8]) {
        let (down, now) = (self.health.down(), sys::now());
        let Some(Path { routes, .. }) = self.path(to) else { return };
        let current = routes.current();
        for route in [current].into_iter().chain(routes.take_copies(down, now)) {
            let fill = |room: &mut [u8]| room.copy_from_slice(datagram);
            if let Route::Ports(ours, theirs) = route {
                let known = self.path(to).and_then(|it| it.destination.clone());
                let found =
                    known.filter(|_| route == current).or_else(|| self.resolve(to, ours, theirs));
                let Some(destination) = found else { continue };
                send_on(&mut self.rails, ours, &destination, datagram.len(), fill);
                if let Some(path) = self.path(to).filter(|_| route == current) {
                    path.destination = Some(destination);
                }
            } else if self.ip.socket.is_bound() {
                self.ip.send(to, datagram.len(), fill);
                self.ip.flush();
            }
            if !matches!(route, Route::Ports(0, _)) {
                self.in_use_until[usize::from(route == Route::Ip)] = now + SPARES_IN_USE;
                self.spares_at = Nanos(0);
            }
        }
    }

    /// Returns whether any datagram had come.
    #[inline]
    fn receive_on(&mut self, rail: usize, each: &mut impl FnMut(&[u8]) -> Option<Peer>) -> bool {
        let mut has_heard = false;
        self.rails[rail].receive(&self.context.log, |bytes| {
            has_heard = true;
            if let Some((&theirs, datagram)) = bytes.split_last()
                && let Some(peer) = each(datagram)
                && let Ok(path) = self.paths.entry(peer, || None)
            {
                let path =
                    path.get_or_insert_with(|| Path::new(&self.context, peer, self.health.down()));
                path.hear(Route::Ports(rail as u8, theirs), self.health.down());
            }
        });
        has_heard
    }

    #[inline(never)]
    fn receive_on_spares(&mut self, each: &mut impl FnMut(&[u8]) -> Option<Peer>) {
        let now = sys::roughly_now();
        for rail in 1..self.rails.len() {
            if self.receive_on(rail, each) {
                self.in_use_until[0] = now + SPARES_IN_USE;
            }
            self.rails[0].progressed |= std::mem::take(&mut self.rails[rail].progressed);
        }
        // A poll of the socket is a system call, so it is not made at every turn for the sake of a rail.
        if now < self.in_use_until[1] || now >= self.ip_at {
            self.ip_at = now + SPARES_EVERY;
            self.receive_on_ip(each, now);
        }
        let is_in_use = self.in_use_until.iter().any(|&until| now < until);
        self.spares_at = if is_in_use { Nanos(0) } else { now + SPARES_EVERY };
    }

    fn receive_on_ip(&mut self, each: &mut impl FnMut(&[u8]) -> Option<Peer>, now: Nanos) {
        self.ip.receive(|datagram| {
            let peer = each(datagram)?;
            (self.in_use_until[1], self.rails[0].progressed) = (now + SPARES_IN_USE, true);
            let path = self.paths.entry(peer, || None).ok()?;
            let path =
                path.get_or_insert_with(|| Path::new(&self.context, peer, self.health.down()));
            if path.hear(Route::Ip, self.health.down()) {
                path.warn_at = now + LONG_ON_IP;
            } else if path.routes.current() == Route::Ip && now >= path.warn_at {
                path.warn_at = Nanos::NEVER;
                let name = self.context.name(peer);
                self.health.warn(format_args!(
                    "no RDMA port reaches {name}, so its traffic goes over IP until one does"
                ));
            }
            Some(peer)
        });
        // A firewall may reject these datagrams, so a refusal does not show that a peer has ended.
        self.ip.read_errors();
    }

    /// Whether only the first rail is in use.
    pub fn is_settled(&self) -> bool {
        self.spares_at > Nanos(0)
    }

    pub fn deadline(&self) -> Nanos {
        self.rails.iter().map(UdQueues::deadline).fold(Nanos::NEVER, Nanos::min)
    }
}

#[inline]
fn send_on(
    rails: &mut [UdQueues],
    rail: u8,
    to: &Destination,
    length: usize,
    fill: impl FnOnce(&mut [u8]),
) {
    rails[usize::from(rail)].send(to, length + 1, |room| {
        room[length] = rail;
        fill(&mut room[..length]);
    });
}

/// The routes from our ports to a peer's.
pub fn routes(context: &WorkerContext, peer: Peer) -> Routes {
    let (own, contact) = (context.own(), context.contact(peer));
    let joins = |ours: usize, theirs: usize| {
        let both = own.rails.get(ours).zip(contact.rails.get(theirs));
        both.is_some_and(|(ours, theirs)| ours.address.reaches(&theirs.address).is_ok())
    };
    let has_ip = contact.header.card.udp != 0 && allows_ip(context);
    Routes::new(own.header.id.get() < contact.header.id.get(), has_ip, joins)
}

/// Whether the settings allow any lane on IP.
pub fn allows_ip(context: &WorkerContext) -> bool {
    context.settings.lanes().intersects(Lanes::TCP | Lanes::UDP)
}

impl Path {
    #[cold]
    fn new(context: &WorkerContext, peer: Peer, down: u8) -> Path {
        let (mut routes, theirs) = (routes(context, peer), context.contact(peer).rails);
        routes.avoid(down);
        let mtus = context.own().rails.iter().chain(&theirs).map(|port| port.address.mtu.get());
        Path {
            warn_at: Nanos::NEVER,
            routes,
            destination: None,
            mtu: mtus.min().unwrap_or(0).max(256) - 1,
        }
    }

    /// Returns whether that has changed the route.
    #[inline]
    fn hear(&mut self, route: Route, down: u8) -> bool {
        let has_changed = self.routes.hear(route, down, sys::roughly_now());
        if has_changed {
            self.destination = None;
        }
        has_changed
    }
}

impl Link for UdLink {
    const HAS_ROUTES: bool = true;

    #[inline]
    fn now(&self) -> Nanos {
        sys::now()
    }

    #[inline]
    fn mtu(&mut self, to: Peer) -> usize {
        match self.path(to).map(|path| (path.routes.current(), usize::from(path.mtu))) {
            Some((Route::Ip, mtu)) => mtu.min(self.ip.mtu(to)),
            Some((_, mtu)) => mtu,
            None => 255,
        }
    }

    #[inline]
    fn send(&mut self, to: Peer, length: usize, fill: impl FnOnce(&mut [u8])) {
        if let Some(Some(Path { routes, destination: Some(destination), .. })) = self.paths.get(to)
            && let (Route::Ports(0, _), true) = (routes.current(), routes.is_settled())
        {
            return send_on(&mut self.rails, 0, destination, length, fill);
        }
        let mut datagram = [0; 4096];
        fill(&mut datagram[..length]);
        self.send_unsettled(to, &datagram[..length]);
    }

    #[inline]
    fn receive(&mut self, mut each: impl FnMut(&[u8]) -> Option<Peer>) {
        self.receive_on(0, &mut each);
        if sys::roughly_now() >= self.spares_at {
            self.receive_on_spares(&mut each);
        }
    }

    fn doubt(&mut self, to: Peer) {
        if let Some(path) = self.path(to) {
            path.routes.doubt(sys::now());
        }
    }

    #[inline]
    fn flush(&mut self) {
        self.rails[0].flush();
    }
}
