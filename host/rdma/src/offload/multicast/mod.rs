//! Finds the network that each leader multicasts on, joins the team's groups there, and tries them out.

mod card;
mod socket;

use crate::devices::open_rail;
use crate::offload::setup::{Agreed, Setup, Stop, Team, Worker};
use crate::rail::{explain, random};
use sinew_base::Error;
use sinew_base::sys::interfaces::Found;
use sinew_base::sys::{self, cards, datagrams};
use sinew_base::tables::Growing;
use sinew_base::transport::devices;
use sinew_core::Nanos;
use sinew_core::access::{Grant, Key, Rights};
use sinew_core::coll::{Collective, Provider};
use sinew_core::config::{self, MCAST_NET_DEVICE};
use sinew_core::mcast::{Exchange, Medium, Probe, group_address};
use sinew_core::wire::Label;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::task::Poll;

/// The `mcast` provider, as one rank has it.
pub(super) struct Multicast {
    /// Only a leader has these two.
    pub medium: Option<Box<dyn Medium>>,
    pub own_region: Option<Key>,
    /// Such as `239.192.0.64 through eth0`.
    pub place: String,
    pub regions: Vec<Key>,
    pub exchange: Exchange<Growing>,
}

struct Network {
    medium: Box<dyn Medium>,
    /// The most payload in a packet, and the most receives, that it could take.
    capacity: (usize, u32),
    place: String,
    /// Equal for leaders that could hear each other.
    kind: u64,
}

/// Lets a little time pass, in which other teams' set-up may go on.
async fn pause() {
    let mut polls = [Poll::Pending].into_iter();
    std::future::poll_fn(|_| polls.next().unwrap_or(Poll::Ready(()))).await;
}

impl<T: Team> Setup<'_, T> {
    pub(super) async fn multicast(&self) -> Agreed<Multicast> {
        let (mut options, ranks) = (self.tuning.mcast, self.layout.ranks);
        if !self.tuning.would_use(Provider::Mcast, &self.layout, &[Collective::Allgather]) {
            options.concurrency = 1;
        }
        let drawn = if self.rank == 0 { random().map_err(explain) } else { Ok(0) };
        let mut key = [drawn.clone().unwrap_or(0)];
        // Unlike a bcast, this has every leader hear from another, and so learn which interface leads there.
        self.agree(drawn, &mut key).await?;
        let ([key], groups) = (key, options.limits(1, u32::MAX).groups(ranks));
        // It is declared before the network, which may still be sending it if this future is dropped.
        let mut filler = Vec::new();
        let network = self.is_leader().then(|| self.join(key, groups));

        // The highest complement is that of the least.
        let mut words = network.iter().flatten().next().map_or([0; 4], |network| {
            let (packet, depth) = network.capacity;
            [!packet as u64, !u64::from(depth), !network.kind, network.kind]
        });
        let mut network = self.agree(network.transpose(), &mut words).await?;
        if !words[2] != words[3] {
            return Err(Stop::GoWithout("its nodes would multicast on different kinds of network; choose with SINEW_MCAST_NET_DEVICE".into()));
        }
        let limits = options.limits((!words[0] as usize).min(u16::MAX.into()), !words[1] as u32);
        if let Some(network) = &mut network {
            network.medium.set_limits(limits);
        }
        filler.resize(limits.packet, 0);
        self.try_out(network.as_mut(), Probe::new(key, self.node(), ranks, limits), &filler)
            .await?;

        let regions = self.register_regions(key.rotate_left(32)).await?;
        let own_region = self.is_leader().then(|| regions[self.node() as usize]);
        let micros = self.context.settings.count(&config::MCAST_PATIENCE_US).unwrap_or(1000);
        let (medium, place) = network.map(|network| (network.medium, network.place)).unzip();
        let place = place.unwrap_or("its leader's groups".into());
        let exchange = Exchange::new(options, limits, key, Nanos::micros(micros.into()));
        Ok(Multicast { medium, own_region, place, regions, exchange })
    }

    /// Gives each leader an empty region for repairs to read, and returns all their keys.
    async fn register_regions(&self, secret: u64) -> Agreed<Vec<Key>> {
        let (base, nothing) = (std::ptr::dangling_mut(), Grant { length: 0, rights: Rights::READ });
        // SAFETY: it has no bytes.
        let register =
            || self.team.with_engine(|it| unsafe { it.register(base, nothing, secret) }).ok();
        let region = self.is_leader().then(register);
        let ours =
            region.map(|key| Ok(vec![key.ok_or(Error::out_of_memory().to_string())?.to_bytes()]));
        let all = self.gather(ours, 1).await;
        if let (Err(_), Some(Some(key))) = (&all, region) {
            self.team.with_engine(|engine| engine.deregister(key));
        }
        let keys: Result<_, _> = all?.iter().map(|bytes| Key::from_bytes(bytes)).collect();
        let refusal = "a rank has sent a multicast key that is not one";
        keys.map_err(|_| Stop::Failed(Error::Mismatch(refusal.into())))
    }

    async fn try_out(
        &self,
        mut network: Option<&mut Network>,
        mut probe: Probe,
        filler: &[u8],
    ) -> Agreed<()> {
        let mut verdict = Ok(());
        for patience in Probe::rounds() {
            if let Some(network) = &mut network {
                probe.listen(&mut *network.medium);
            }
            // A barrier, after which every leader listens.
            self.agree(Ok(()), &mut []).await?;
            let mut ours = Ok(());
            if let Some(Network { medium, place, .. }) = &mut network {
                // SAFETY: the round is ended below.
                unsafe { probe.call(&mut **medium, filler) };
                let deadline = sys::now() + patience;
                while !(medium.flush() & probe.hear(&mut **medium)) && sys::now() < deadline {
                    pause().await;
                }
                if let Some(why) = medium.failure() {
                    ours = Err(why.into());
                } else if !probe.hear(&mut **medium) {
                    ours = Err(format!(
                        "hears no multicast on {place}; check the switch and any firewall, or set SINEW_MCAST=n"
                    ));
                }
            }
            verdict = self.agree(ours, &mut []).await;
            if let Some(network) = &mut network {
                // A call that came after the deadline counts in the next round.
                probe.hear(&mut *network.medium);
                network.medium.end();
            }
            if !matches!(verdict, Err(Stop::GoWithout(_))) {
                return verdict;
            }
        }
        self.history.borrow_mut().lacks_multicast = true;
        verdict
    }

    /// Joins `count` groups. It fails with what this rank cannot do, and the fix.
    fn join(&self, key: u64, count: u32) -> Result<Network, String> {
        let (settings, options) = (&self.context.settings, self.tuning.mcast);
        // Where nobody has asked for multicast, a network that has failed once is not tried again.
        if self.history.borrow().lacks_multicast && options.wanted.is_none() {
            return Err("has found for an earlier team that multicast is not delivered".into());
        }
        let groups = |ours: IpAddr| -> Result<Vec<SocketAddr>, String> {
            let entry = settings.entry(&config::MCAST_ADDRESS);
            let given = config::multicast_address(&entry.text);
            let all: Option<_> = (0..count).map(|at| group_address(given, key, ours, at)).collect();
            all.ok_or_else(|| format!("cannot use {entry} for {count} groups from its address {ours}; choose one of that family, with room above it"))
        };
        let is_card = |name: &str| {
            cards::cards().iter().any(|card| Some(&card[..]) == name.split(':').next())
        };
        if !settings.text(&MCAST_NET_DEVICE).map_or(self.layout.has_cards, is_card) {
            let found = self.interface()?;
            let groups = groups(found.ip)?;
            let refused = |error| format!("cannot join {} on {}: {error}", groups[0], found.name);
            let medium = Box::new(socket::Sockets::new(found, &groups).map_err(refused)?);
            let (capacity, kind) = (medium.capacity(), 1 + u64::from(found.ip.is_ipv6()));
            let place = format!("{} through {}", groups[0].ip(), found.name);
            return Ok(Network { medium, capacity, place, kind });
        }
        let rail = open_rail(settings, &[&MCAST_NET_DEVICE, &config::MLX5_NET_DEVICES])?;
        let (mut ours, mut mtu) = (Ipv6Addr::from(rail.address.gid).to_canonical(), rail.port.mtu);
        if !rail.port.is_ethernet {
            let (card, port) = (&rail.card, rail.attributes.path.port);
            let found =
                self.find_interface(|it| it.is_up && cards::has_interface(card, port, &it.name));
            let lack = format!(
                "has no IPoIB address on {}, which librdmacm needs to join a group",
                rail.name
            );
            let found = found.ok_or(lack)?;
            // A group takes no wider packet than the interface does.
            (ours, mtu) = (found.ip, mtu.min(1 << (found.mtu + 4).ilog2().clamp(8, 12)));
        }
        let groups = groups(ours)?;
        let place = format!("{} through {}", groups[0].ip(), rail.name);
        let medium = Box::new(card::Queues::new(settings, rail, ours, mtu, &groups)?);
        let capacity = (usize::from(mtu) - Label::SIZE, options.depth);
        Ok(Network { medium, capacity, place, kind: 0 })
    }

    fn find_interface(&self, is_it: impl Fn(&Found) -> bool) -> Option<&Found> {
        self.context.devices.iter().map(|device| &device.found).find(|found| is_it(found))
    }

    /// The interface that leads to the other nodes.
    fn interface(&self) -> Result<&Found, String> {
        let (context, entry) = (self.context, self.context.settings.entry(&MCAST_NET_DEVICE));
        if let Some(name) = context.settings.text(&MCAST_NET_DEVICE) {
            let lack =
                format!("has no port or interface for {entry}; `sinew info devices` lists them");
            return self.find_interface(|found| found.is_up && found.name == name).ok_or(lack);
        }
        let (mut far, mut answered) = (self.leaders(), None);
        far.retain(|&peer| context.contact(peer).header.network != context.own().header.network);
        self.team.with_engine(|engine| {
            engine.fabric().each_transport(|transport| {
                answered = answered.or_else(|| far.iter().find_map(|&peer| transport.ip_of(peer)));
            })
        });
        let ours = far.first().map_or(Some(Ipv4Addr::LOCALHOST.into()), |&peer| {
            let theirs = answered.or_else(|| Some(devices::candidates(context, peer).first()?.ip));
            datagrams::source_for(theirs?)
        });
        let lack =
            "has no interface that leads to the other nodes; name one in SINEW_MCAST_NET_DEVICE";
        self.find_interface(|found| Some(found.ip) == ours).ok_or(lack.into())
    }
}
