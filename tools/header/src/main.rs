//! Prints the C header. Run from the repository's root, by `make header`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file("cbindgen.toml")?)
        .with_src("src/ffi/types.rs")
        .with_src("src/ffi/exports.rs")
        .generate()?
        .write(std::io::stdout());
    Ok(())
}
