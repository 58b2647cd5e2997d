//! Which ports, GID, partition and lanes a worker uses, of those that its cards have.

use super::RAILS;
use crate::Nanos;
use crate::config::Lanes;
use crate::route::Lane;
use core::cmp::Reverse;
use core::net::Ipv6Addr;

/// Rates a GID of this version of RoCE, or with 0 of InfiniBand. Lower is better. `None` if it is no host's address.
pub fn rate_gid(gid: Ipv6Addr, roce: u8) -> Option<u8> {
    let family = match gid.to_ipv4_mapped() {
        _ if roce == 0 => 0,
        Some(ip) if ip.is_link_local() => 3,
        Some(ip) if !(ip.is_multicast() || ip.is_unspecified() || ip.is_broadcast()) => 0,
        None if gid.is_unicast_link_local() => 2,
        None if !gid.is_multicast() && gid.segments()[0] != 0 => 1,
        _ => return None,
    };
    Some(if roce == 1 { 4 + family } else { family })
}

/// The index and the key of a partition in a port's table. Full membership is preferred.
pub fn choose_partition(
    table: impl Iterator<Item = (u16, u16)> + Clone,
    wanted: Option<u32>,
) -> Option<(u16, u16)> {
    let is_wanted = |pkey| wanted.is_none_or(|wanted| (u32::from(pkey) ^ wanted) & 0x7fff == 0);
    let mut table = table.filter(|entry| is_wanted(entry.1));
    table.clone().find(|entry| entry.1 & 0x8000 != 0).or_else(|| table.next())
}

/// A queue pair's ACK timeout, as verbs encodes it. Each of eight tries takes up to a second, and all together
/// less than half of `timeout`.
pub fn ack_timeout(timeout: Nanos) -> u8 {
    (timeout.0 / 16 / 4096).max(1).ilog2().clamp(12, 18) as u8
}

/// The indices of the `most` fastest ports on one kind of network, the fastest first. Each port is its bandwidth,
/// and whether it is on Ethernet.
pub fn choose_rails(ports: &[(u32, bool)], most: usize) -> heapless::Vec<usize, RAILS> {
    let mut chosen = heapless::Vec::<usize, RAILS>::new();
    loop {
        let is_alike = |at: usize| chosen.first().is_none_or(|&best| ports[best].1 == ports[at].1);
        let left = (0..ports.len()).filter(|&at| is_alike(at) && !chosen.contains(&at));
        let best = left.min_by_key(|&at| (Reverse(ports[at].0), ports[at].1));
        if chosen.len() == most || best.is_none_or(|best| chosen.push(best).is_err()) {
            return chosen;
        }
    }
}

/// Why a lane of a card is not opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skipped {
    /// The settings rule it out.
    Excluded,
    /// It writes an mlx5 card's queues itself, which this card does not allow.
    NotDirect,
    /// Its mlx5 twin is open.
    Twin,
    /// A worker opens RC or DC only as its best lane, and this one is better.
    Outranked(Lane),
}

/// Whether the UD queue pair posts directly. Where it only carries wire-up, it posts as the lane above it does.
pub fn is_ud_direct(allowed: Lanes, has_direct: bool) -> bool {
    let has_ud = allowed.intersects(Lanes::UD);
    has_direct
        && allowed.intersects(if has_ud { Lanes::UD_MLX5 } else { Lanes::RC_MLX5 | Lanes::DC })
}

/// Why not to open `lane`, when lanes are tried in the order of preference and `best` has been opened first.
pub fn skip(lane: Lane, allowed: Lanes, has_direct: bool, best: Option<Lane>) -> Option<Skipped> {
    match lane {
        _ if !allowed.contains(lane.flags()) => Some(Skipped::Excluded),
        _ if lane.is_direct() && !has_direct => Some(Skipped::NotDirect),
        _ if lane.is_connected() => best.map(Skipped::Outranked),
        _ => (lane.is_direct() != is_ud_direct(allowed, has_direct)).then_some(Skipped::Twin),
    }
}
