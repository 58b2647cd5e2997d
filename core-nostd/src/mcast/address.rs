//! The addresses of a team's groups.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// The address of a team's group of this `number`, in the family of `ours`. What the settings have not `given` of
/// the first group's is drawn from the team's `key`. `None` if that makes no multicast address of the family.
pub fn group_address(
    given: Option<SocketAddr>,
    key: u64,
    ours: IpAddr,
    number: u32,
) -> Option<SocketAddr> {
    let drawn = match ours {
        IpAddr::V4(_) => Ipv4Addr::from_bits(0xefc0_0000 | (key >> 16) as u32 & 0x3_ffc0).into(),
        IpAddr::V6(_) => Ipv6Addr::from_bits(0xff15 << 112 | u128::from(key >> 16) << 6).into(),
    };
    let ip: IpAddr = match given.map_or(drawn, |given| given.ip()) {
        IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits().checked_add(number)?).into(),
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits().checked_add(number.into())?).into(),
    };
    let port = given.map(|given| given.port()).filter(|&port| port != 0);
    // A port that is drawn is below those that Linux hands out.
    let port = port.unwrap_or(20_000 + (key % 12_000) as u16);
    (ip.is_multicast() && ip.is_ipv4() == ours.is_ipv4()).then_some(SocketAddr::new(ip, port))
}
