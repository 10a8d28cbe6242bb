fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
    // Its threads, exit handler and thread destructors must outlive a dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // Calls between exports must not reach a preloaded interposer. The exports are all functions,
    // but zig, which links the wheel, has no -Bsymbolic-functions.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
