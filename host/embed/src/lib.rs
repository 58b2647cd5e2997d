//! Puts the stand-in library into the `sinew` command, since `cargo install` installs programs only.
//!
//! Cargo builds a program's dependencies before the program, but after its build script, and does not say
//! where they are. So a macro looks for the file. The crate is not part of the released interface.

use proc_macro::TokenStream;
use std::path::{Path, PathBuf};

/// `Some` of the bytes of `sinew-ucc`'s library, or `None` if Cargo has built none, as under `cargo check`.
#[proc_macro]
pub fn library(_: TokenStream) -> TokenStream {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("the caller has a build script"));
    let profile = out.ancestors().find(|folder| folder.ends_with("build")).and_then(Path::parent);
    let found = profile.map(libraries_under).unwrap_or_default();
    let newest = found.iter().max_by_key(|file| file.metadata().and_then(|it| it.modified()).ok());
    let code = newest.map_or("None".into(), |file| format!("Some(include_bytes!({file:?}))"));
    code.parse().expect("it is an expression")
}

/// The file's folder depends on Cargo's version, and its name has a hash if the package is from a registry.
fn libraries_under(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            found.extend(libraries_under(&entry.path()));
        } else if name.starts_with("libsinew_ucc") && name.ends_with(".so") {
            found.push(entry.path());
        }
    }
    found
}
