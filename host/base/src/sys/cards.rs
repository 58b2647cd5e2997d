//! The RDMA cards that sysfs lists.

use std::path::PathBuf;

pub fn in_sysfs(path: &str) -> PathBuf {
    std::env::var_os("SYSFS_PATH")
        .map_or("/sys".into(), PathBuf::from)
        .join("class/infiniband")
        .join(path)
}

pub fn listed(folder: &str) -> impl Iterator<Item = String> + use<> {
    let entries = std::fs::read_dir(in_sysfs(folder)).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

/// The cards that the kernel knows. With none, no library is loaded.
pub fn cards() -> Vec<String> {
    let mut names = Vec::from_iter(listed(""));
    names.sort();
    names
}

/// The numbers of a card's ports.
pub fn ports(card: &str) -> impl Iterator<Item = String> + use<> {
    listed(&format!("{card}/ports"))
}

/// The network interfaces of a port such as `mlx5_0:1`.
pub fn interfaces(port: &str) -> Vec<String> {
    let (card, number) = port.split_once(':').unwrap_or((port, "1"));
    let is_its = |name: &String| {
        let index =
            std::fs::read_to_string(in_sysfs(&format!("{card}/device/net/{name}/dev_port")));
        index.ok().and_then(|index| index.trim().parse::<u32>().ok()).map(|index| index + 1)
            == number.parse().ok()
    };
    listed(&format!("{card}/device/net")).filter(is_its).collect()
}
