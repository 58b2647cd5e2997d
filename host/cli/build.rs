//! Links the stub `libucc.so.1`, which has no code and only loads `libucp.so.0`, where both interfaces are.
//!
//! The loader knows a library by its one soname. With a symbolic link in place of the stub, a program
//! whose RPATH leads to a real UCC would load that too.

use std::env::{var, var_os};
use std::error::Error;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rustc-check-cfg=cfg(embedded)\ncargo::rerun-if-changed=build.rs");
    if var("PROFILE")? == "release" {
        println!("cargo::rustc-cfg=embedded");
    }
    // The linker needs a file of this soname to depend on, and an empty one will do.
    link("libucp.so.0", &["-Wl,-soname,libucp.so.0,--no-as-needed", "-lc"])?;
    // By the symbol, `sinew install` tells the stub from a real UCC.
    let flags = "-Wl,-soname,libucc.so.1,-rpath,$ORIGIN,--no-as-needed,--defsym,SINEW_STUB=0";
    link("libucc.so.1", &[flags, "libucp.so.0"])
}

fn link(file: &str, arguments: &[&str]) -> Result<(), Box<dyn Error>> {
    let mut linker = Command::new(var_os("RUSTC_LINKER").unwrap_or("cc".into()));
    linker.args(["-shared", "-nostdlib", "-Wl,-z,noexecstack", "-o", file]).args(arguments);
    if !linker.current_dir(var("OUT_DIR")?).status()?.success() {
        return Err(format!("{linker:?} failed").into());
    }
    Ok(())
}
