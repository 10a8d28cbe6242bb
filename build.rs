//! Gives the shared library its soname, and keeps it loaded for the life of the process.

use std::path::PathBuf;

const SONAME: &str = "libvmmpool.so.1";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg=-Wl,-soname,{SONAME}");
    // A graph's destructor can call into the library at any later time, on a driver thread.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");

    // A program linked against the build folder asks the loader for the soname.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    if let Some(profile) = out.ancestors().nth(3) {
        // It may be there from an earlier build.
        let _ = std::os::unix::fs::symlink("libvmmpool.so", profile.join(SONAME));
    }
}
