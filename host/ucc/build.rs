//! Gives the library the name that MPIs ask for first. The command adds a stub named `libucc.so.1`.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libucp.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
