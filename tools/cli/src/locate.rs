//! Finds the files that are shipped with the command, in a build tree, an installation or the wheel.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// A library that lies beside the executable, or in `../lib`.
pub fn beside(name: &str) -> Result<PathBuf> {
    first_of(&[name, &format!("../lib/{name}")])
}

/// The pool's shared library.
pub fn library() -> Result<PathBuf> {
    first_of(&["libvmmpool.so", "libvmmpool.so.1", "../lib/libvmmpool.so.1"])
}

/// The stand-in driver, which is kept off the loader's path.
pub fn stand_in() -> Result<PathBuf> {
    first_of(&["sim/libcuda.so.1", "../lib/vmmpool/libcuda.so.1"])
}

fn first_of(places: &[&str]) -> Result<PathBuf> {
    let executable = env::current_exe()?;
    let folder = executable.parent().context("the executable is in no folder")?;
    places.iter().find_map(|place| folder.join(place).canonicalize().ok()).with_context(|| {
        format!(
            "cannot find {} from {}: run `make cli`, or install vmmpool again",
            places.join(" or "),
            folder.display()
        )
    })
}
