//! Gives the library the name that programs ask for.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libucp.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
