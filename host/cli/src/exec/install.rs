//! `sinew install`.

use super::libraries::{self, NAMES, replace};
use crate::failure::{Result, cannot, refuse};
use crate::output::print;
use std::fs;
use std::path::{Path, PathBuf};

/// Install the command, and the stand-ins for libucp and libucc under their sonames, in a prefix
///
/// It writes bin/sinew, the libraries in lib, and ucx.pc and ucc.pc in lib/pkgconfig. The `sinew exec`
/// of that prefix loads those libraries.
#[derive(clap::Args)]
pub struct Options {
    /// The folder, which must not hold another UCX or UCC
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
}

/// For each library, its package's name, its own, and the version whose interface it has.
const PACKAGES: [(&str, &str, &str); 2] = [("ucx", "ucp", "1.22.0"), ("ucc", "ucc", "1.8.0")];

pub fn main(options: &Options) -> Result {
    let prefix = std::path::absolute(&options.prefix).map_err(cannot("find", &options.prefix))?;
    let (lib, version) = (prefix.join("lib"), env!("CARGO_PKG_VERSION"));
    if prefix.to_string_lossy().contains([' ', ':']) {
        refuse!("the loader cannot take a path with a space or a colon; choose another --prefix");
    }
    let is_foreign = |file: &PathBuf| {
        fs::read(file).is_ok_and(|bytes| !bytes.windows(6).any(|word| word == b"SINEW_"))
    };
    if let Some(file) = NAMES.iter().map(|name| lib.join(name)).find(is_foreign) {
        refuse!("{} is not Sinew's; choose a --prefix of its own", file.display());
    }
    for ((soname, bytes), (package, name, theirs)) in
        NAMES.iter().zip(libraries::contents()?).zip(PACKAGES)
    {
        replace(&lib.join(soname), &bytes, 0o755)?;
        // The linker takes a symbol only from the file that defines it, so neither name leads to the stub.
        let link = lib.join(format!("lib{name}.so"));
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(NAMES[0], &link).map_err(cannot("write", &link))?;
        let about = format!(
            "prefix={}\nlibdir=${{prefix}}/lib\n\nName: {package}\nDescription: Sinew {version}, with the interface of lib{name}\n\
             Version: {theirs}\nLibs: -L${{libdir}} -l{name}\n",
            prefix.display()
        );
        replace(&lib.join(format!("pkgconfig/{package}.pc")), about.as_bytes(), 0o644)?;
    }
    let itself = Path::new("/proc/self/exe");
    replace(&prefix.join("bin/sinew"), &fs::read(itself).map_err(cannot("read", itself))?, 0o755)?;
    Ok(print(format_args!("installed Sinew {version} in {}\n", prefix.display()))?)
}
