//! The RDMA cards that sysfs lists.

use super::processors::Processors;
use super::topology::{domains, read, sysfs};
use super::{local, machine};
use rustix::io::Errno;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

fn in_sysfs(path: &str) -> PathBuf {
    sysfs().join("class/infiniband").join(path)
}

fn list(folder: &str) -> Vec<String> {
    let entries = std::fs::read_dir(in_sysfs(folder)).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into()));
    names.sort();
    names
}

/// The cards that the kernel knows. With none, no library is loaded.
pub fn cards() -> Vec<String> {
    list("")
}

/// The names of a card's ports, such as `mlx5_0:1`.
pub fn ports(card: &str) -> Vec<String> {
    list(&format!("{card}/ports")).iter().map(|number| format!("{card}:{number}")).collect()
}

/// Whether a network interface is that of a card's port.
pub fn has_interface(card: &str, port: u8, interface: &str) -> bool {
    let path = in_sysfs(&format!("{card}/device/net/{interface}/dev_port"));
    read(path).is_some_and(|index| index.parse() == Ok(port - 1))
}

/// The traffic class that the administrator has given all of a RoCE port's traffic.
pub fn traffic_class(card: &str, port: u8) -> Option<u8> {
    let text = read(in_sysfs(&format!("{card}/tc/{port}/traffic_class")))?;
    text.lines().next()?.strip_prefix("Global tclass=")?.trim().parse().ok()
}

/// How far a card is from the nearest processor that this thread may run on: 0 within a NUMA node, and else the
/// firmware's distance between the two.
pub fn distance(card: &str) -> u8 {
    let of_card = |name| read(in_sysfs(&format!("{card}/device/{name}")));
    let ours = Processors::allowed();
    let is_near = |list: String| ours.is_empty() || ours.overlaps(&Processors::parse(&list));
    if of_card("local_cpulist").is_none_or(is_near) {
        return 0;
    }
    let distances = |node| read(sysfs().join(format!("devices/system/node/node{node}/distance")));
    let row = of_card("numa_node").and_then(distances).unwrap_or_default();
    let nodes = domains(&sysfs()).into_iter().filter(|node| node.1.overlaps(&ours));
    nodes
        .filter_map(|node| row.split(' ').nth(node.0.into())?.parse().ok())
        .min()
        .unwrap_or(u8::MAX)
}

/// How many PCIe bridges lie between a card and its root complex.
pub fn bridges(card: &str) -> u8 {
    let path = std::fs::canonicalize(in_sysfs(&format!("{card}/device"))).unwrap_or_default();
    let below_root = path.iter().skip_while(|part| !part.as_encoded_bytes().starts_with(b"pci"));
    below_root.count().saturating_sub(2) as u8
}

/// The lowest turn at a set of ports that no worker on this `node` has. It is ours until the descriptor is closed.
/// Ranks' numbers would not do: those near one socket may all be even, and a server has none.
pub fn take_turn(node: &str, ports: &str) -> Option<(usize, OwnedFd)> {
    let root = sysfs();
    let name =
        machine::digest(&[root.as_os_str().as_encoded_bytes(), node.as_bytes(), ports.as_bytes()]);
    let mut claims = (0..4096).map(|turn| (turn, local::claim(name.wrapping_add(turn as u64))));
    let (turn, claim) = claims.find(|(_, claim)| !matches!(claim, Err(Errno::ADDRINUSE)))?;
    Some((turn, claim.ok()?))
}
