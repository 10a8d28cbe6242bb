//! Writes the C header, and each language's list of the statistics' fields. With `--check` it
//! writes nothing, and fails if a file is stale. Run from the repository's root, by `make header`.

mod stats;

use std::error::Error;
use std::{env, fs};

fn header() -> Result<String, Box<dyn Error>> {
    let mut text = Vec::new();
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file("cbindgen.toml")?)
        .with_src("src/abi.rs")
        .with_src("src/ffi/exports.rs")
        .with_src("src/ffi/sharing.rs")
        .with_src("src/ffi/sleep.rs")
        .generate()?
        .write(&mut text);
    Ok(String::from_utf8(text)?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let header = header()?;
    let mut files = stats::files(&header)?;
    files.push(("include/vmmpool.h", header));
    // A file that is current keeps its time, so that make rebuilds nothing for it.
    files.retain(|(path, text)| fs::read_to_string(path).ok().as_ref() != Some(text));

    if env::args().any(|argument| argument == "--check") && !files.is_empty() {
        let stale: Vec<_> = files.iter().map(|(path, _)| *path).collect();
        return Err(format!("stale: {}. Run `make header`.", stale.join(", ")).into());
    }
    for (path, text) in files {
        fs::write(path, text)?;
    }
    Ok(())
}
