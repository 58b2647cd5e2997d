//! The RDMA cards that sysfs lists.

use std::path::PathBuf;

fn in_sysfs(path: &str) -> PathBuf {
    let root = std::env::var_os("SYSFS_PATH").map_or("/sys".into(), PathBuf::from);
    root.join("class/infiniband").join(path)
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
    std::fs::read_to_string(path).is_ok_and(|index| index.trim().parse() == Ok(port - 1))
}
