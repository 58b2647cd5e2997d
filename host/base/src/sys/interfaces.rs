//! The network addresses of this machine.

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

pub struct Found {
    pub name: String,
    pub ip: IpAddr,
    /// How many bits of `ip` name its subnet.
    pub prefix: u8,
    pub mtu: u32,
    pub is_up: bool,
    pub is_loopback: bool,
    pub is_point_to_point: bool,
}

pub(super) fn socket_address(name: SockaddrStorage) -> Option<SocketAddr> {
    name.as_sockaddr_in().map(|&v4| v4.into()).or(name.as_sockaddr_in6().map(|&v6| v6.into()))
}

/// Empty if the system will not say.
pub fn list() -> Vec<Found> {
    let found = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|entry| {
        let prefix = match socket_address(entry.netmask?)?.ip() {
            IpAddr::V4(mask) => mask.to_bits().count_ones(),
            IpAddr::V6(mask) => mask.to_bits().count_ones(),
        };
        Some(Found {
            ip: socket_address(entry.address?)?.ip(),
            prefix: prefix as u8,
            mtu: mtu(&entry.interface_name).unwrap_or(1500),
            is_up: entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING),
            is_loopback: entry.flags.contains(InterfaceFlags::IFF_LOOPBACK),
            is_point_to_point: entry.flags.contains(InterfaceFlags::IFF_POINTOPOINT),
            name: entry.interface_name,
        })
    });
    found.collect()
}

/// Asked of the kernel, as `/sys` may show another network namespace.
fn mtu(name: &str) -> Option<u32> {
    let socket = std::os::unix::net::UnixDatagram::unbound().ok()?;
    // SAFETY: all zeros is a valid request, and the kernel writes only within it.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        for (to, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *to = byte as _;
        }
        (libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) == 0)
            .then_some(request.ifr_ifru.ifru_mtu as u32)
    }
}
