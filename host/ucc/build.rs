//! Gives the library the name that programs ask for.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libucc.so.1");
    println!("cargo::rerun-if-changed=build.rs");
}
