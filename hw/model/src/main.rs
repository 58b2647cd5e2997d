//! `mlx5-model COMMAND…` runs a command, and all that it starts, on software cards.

mod options;

use options::Options;
use rustix::process::{Signal, set_parent_process_death_signal};
use std::net::Ipv6Addr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const PCI_ID: &str = "pci:v000015B3d0000101Bsv000015B3sd00000007bc02sc07i00";

/// Writes what `libibverbs` reads of `/sys`.
fn describe(root: &Path, options: &Options) -> std::io::Result<()> {
    let file = |path: String, text: &str| options::create(&root.join(path), &format!("{text}\n"));
    file("class/infiniband_verbs/abi_version".into(), "6")?;
    // On InfiniBand the loopback interface stands in for the first card's IPoIB.
    file("class/infiniband/mlx5_0/device/net/lo/dev_port".into(), "0")?;
    for card in 0..options.cards {
        let node = format!("class/infiniband_verbs/uverbs{card}");
        let device = format!("class/infiniband/mlx5_{card}");
        file(format!("{node}/ibdev"), &format!("mlx5_{card}"))?;
        // The numbers of `/dev/null`, which stands in for the device's file.
        file(format!("{node}/dev"), "1:3")?;
        file(format!("{node}/abi_version"), "1")?;
        file(format!("{node}/device/modalias"), PCI_ID)?;
        file(format!("{device}/device/modalias"), PCI_ID)?;
        file(format!("{device}/node_type"), "1: CA")?;
        file(format!("{device}/node_guid"), &format!("0000:0000:0000:{:04x}", card + 1))?;
        file(options::state_file(card), if options.down { "1: DOWN" } else { "4: ACTIVE" })?;
        for (index, pkey) in options.pkeys().iter().enumerate() {
            file(format!("{device}/ports/1/pkeys/{index}"), &format!("{pkey:#06x}"))?;
        }
        for (index, (gid, is_v2)) in options.gids(card).into_iter().enumerate() {
            let groups = Ipv6Addr::from(gid).segments().map(|group| format!("{group:04x}"));
            file(format!("{device}/ports/1/gids/{index}"), &groups.join(":"))?;
            let kind = if is_v2 { "RoCE v2" } else { "IB/RoCE v1" };
            file(format!("{device}/ports/1/gid_attrs/types/{index}"), kind)?;
        }
    }
    Ok(())
}

fn run() -> Outcome<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    let program = arguments.next().ok_or("usage: [MLX5_MODEL=OPTION,…] mlx5-model COMMAND…")?;
    let temporary = tempfile::tempdir()?;
    let folder =
        std::env::var_os(options::FOLDER).map_or(temporary.path().into(), std::path::PathBuf::from);
    if !folder.join("class").exists() {
        describe(&folder, &Options::read()?)?;
    }
    let library = std::env::current_exe()?.with_file_name("libsinew_model.so");
    if !library.exists() {
        Err(format!("{} is missing; run `cargo build -p sinew-model`", library.display()))?;
    }
    let mut command = Command::new(program);
    command.args(arguments).env("LD_PRELOAD", library);
    command.envs([("SYSFS_PATH", &folder), (options::FOLDER, &folder)]);
    // SAFETY: it makes one system call. A test that gives up kills only this process.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    Ok(ExitCode::from(command.status()?.code().unwrap_or(1) as u8))
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("mlx5-model: {error}");
        ExitCode::from(2)
    })
}
