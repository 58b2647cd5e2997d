//! Where the stand-ins are, as files that every node of a job can load.

use crate::failure::{Failure, Result, cannot};
use nix::unistd::geteuid;
use std::borrow::Cow;
use std::env::{current_exe, var_os};
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::xxh3_64;

/// The sonames of the library, which has both interfaces, and of the stub that loads it.
pub const NAMES: [&str; 2] = ["libucp.so.0", "libucc.so.1"];

const STUB: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libucc.so.1"));

/// An optimised command holds the library.
#[cfg(all(embedded, not(target_feature = "crt-static")))]
static EMBEDDED: Option<&[u8]> = sinew_embed::library!();
#[cfg(not(all(embedded, not(target_feature = "crt-static"))))]
static EMBEDDED: Option<&[u8]> = None;

/// Any other uses the one that Cargo has built with it.
fn built() -> Result<PathBuf> {
    let file = current_exe().unwrap_or_default().with_file_name("deps/libsinew_ucc.so");
    file.exists().then_some(file).ok_or_else(|| {
        Failure::Failed("this `sinew` is a debug or static build, and holds no stand-ins; install one with `cargo install`".into())
    })
}

pub fn contents() -> Result<[Cow<'static, [u8]>; 2]> {
    let library = match EMBEDDED {
        Some(bytes) => bytes.into(),
        None => built().and_then(|file| fs::read(&file).map_err(cannot("read", &file)))?.into(),
    };
    Ok([library, STUB.into()])
}

/// The files to load: those of the prefix that this command is installed in, or else copies in the cache.
pub fn find() -> Result<[PathBuf; 2]> {
    let Some(library) = EMBEDDED else { return Ok([built()?, cached(NAMES[1], STUB)?]) };
    let lib = current_exe().unwrap_or_default().parent().map(|bin| bin.with_file_name("lib"));
    let installed = NAMES.map(|name| lib.clone().unwrap_or_default().join(name));
    if holds(&installed[0], library) && holds(&installed[1], STUB) {
        return Ok(installed);
    }
    Ok([cached(NAMES[0], library)?, cached(NAMES[1], STUB)?])
}

fn holds(file: &Path, bytes: &[u8]) -> bool {
    fs::read(file).is_ok_and(|found| found == bytes)
}

fn cached(name: &str, bytes: &[u8]) -> Result<PathBuf> {
    let version = format!("{}-{:016x}", env!("CARGO_PKG_VERSION"), xxh3_64(bytes));
    let file = cache()?.join(version).join(name);
    if !holds(&file, bytes) {
        replace(&file, bytes, 0o755)?;
    }
    Ok(file)
}

/// A folder that only this user can write in. A cluster's nodes usually share the first choice.
pub fn cache() -> Result<PathBuf> {
    let given = |name| var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let own = given("XDG_CACHE_HOME").or_else(|| Some(given("HOME")?.join(".cache")));
    let spare = std::env::temp_dir().join(format!("sinew-{}", geteuid()));
    let is_usable = |folder: &PathBuf| {
        // The loader splits its list at these.
        !folder.to_string_lossy().contains([' ', ':'])
            && DirBuilder::new().recursive(true).mode(0o700).create(folder).is_ok()
            && fs::symlink_metadata(folder).is_ok_and(|found| {
                found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0
            })
            && tempfile::tempfile_in(folder).is_ok()
    };
    own.map(|own| own.join("sinew")).into_iter().chain([spare]).find(is_usable).ok_or_else(|| {
        Failure::Failed("there is no folder to work in; set XDG_CACHE_HOME to a writable one of your own, with no space or colon in its path".into())
    })
}

/// Puts a whole file in place at once: a running job may have the old one mapped.
pub fn replace(file: &Path, bytes: &[u8], mode: u32) -> Result {
    let write = || -> io::Result<()> {
        let folder = file.parent().unwrap_or(file);
        fs::create_dir_all(folder)?;
        let mut new = tempfile::NamedTempFile::new_in(folder)?;
        new.write_all(bytes)?;
        new.as_file().set_permissions(Permissions::from_mode(mode))?;
        Ok(new.persist(file).map(drop)?)
    };
    write().map_err(cannot("write", file))
}
