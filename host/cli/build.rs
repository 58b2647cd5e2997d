//! Builds the stand-ins for libucp and libucc into an optimised `sinew`, since `cargo install` installs
//! programs only. Cargo cannot hand one package another's library, so it is called again.

use std::env::{var, var_os};
use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const STAND_INS: [&str; 2] = ["ucp", "ucc"];
/// They and what they are made of, each with its place in the repository.
const PACKAGES: [(&str, &str); 9] = [
    ("sinew-core", "core-nostd"),
    ("sinew-hw", "hw"),
    ("sinew-base", "host/base"),
    ("sinew-launch", "host/launch"),
    ("sinew-rdma", "host/rdma"),
    ("sinew", "host"),
    ("sinew-cabi", "host/cabi"),
    ("sinew-ucp", "host/ucp"),
    ("sinew-ucc", "host/ucc"),
];
const PROFILE: &str = "[profile.release]\nlto = 'fat'\ncodegen-units = 1\nstrip = 'debuginfo'\n";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rustc-check-cfg=cfg(embedded)\ncargo::rerun-if-changed=build.rs");
    let is_static = var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|all| all.contains("crt-static"));
    if var("PROFILE")? != "release" || is_static {
        return Ok(());
    }
    let (here, out) = (PathBuf::from(var("CARGO_MANIFEST_DIR")?), PathBuf::from(var("OUT_DIR")?));
    let (target, version) = (var("TARGET")?, var("CARGO_PKG_VERSION")?);
    let mut manifest = format!(
        "[workspace]\n[package]\nname = 'stand-ins'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n{PROFILE}\
         [dependencies]\nsinew-ucp = '={version}'\nsinew-ucc = '={version}'\n[patch.crates-io]\n"
    );
    for (name, place) in PACKAGES {
        // Unpacked packages lie side by side.
        let folders = [here.join(format!("../{name}-{version}")), here.join("../..").join(place)];
        let folder = folders.iter().find(|folder| folder.join("Cargo.toml").exists());
        let folder =
            folder.ok_or(format!("unpack the package {name} beside sinew-cli"))?.canonicalize()?;
        for part in ["Cargo.toml", "src"] {
            println!("cargo::rerun-if-changed={}", folder.join(part).display());
        }
        manifest += &format!("{name}.path = {:?}\n", folder.to_string_lossy());
    }
    fs::write(out.join("Cargo.toml"), manifest)?;
    fs::write(out.join("lib.rs"), "")?;
    let locks = [here.join("Cargo.lock"), here.join("../../Cargo.lock")];
    locks
        .iter()
        .find(|lock| lock.exists())
        .map(|lock| fs::write(out.join("Cargo.lock"), fs::read(lock)?))
        .transpose()?;
    for name in STAND_INS {
        if !build(&out, &target, name, &["--offline"])? && !build(&out, &target, name, &[])? {
            return Err(format!("cannot build sinew-{name}").into());
        }
    }
    println!(
        "cargo::rustc-cfg=embedded\ncargo::rustc-env=STAND_INS={}/target/{target}/release",
        out.display()
    );
    Ok(())
}

fn build(workspace: &Path, target: &str, name: &str, more: &[&str]) -> std::io::Result<bool> {
    let mut cargo = Command::new(var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args([
        "rustc",
        "--release",
        "--crate-type=cdylib",
        "--target-dir=target",
        "--target",
        target,
    ]);
    cargo.arg(format!("--package=sinew-{name}")).args(more).current_dir(workspace);
    // The outer Cargo holds the lock on its own folder.
    Ok(cargo.env("CARGO_BUILD_BUILD_DIR", workspace.join("target")).status()?.success())
}
