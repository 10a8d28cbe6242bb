//! The check itself, on small made-up crates.

use super::tree::Tree;

/// The faults in a crate of these files. `lib.rs` and three layers are empty unless given.
fn faults(files: &[(&str, &str)]) -> Vec<String> {
    let empty = ["lib.rs", "device/mod.rs", "heap/mod.rs", "driver.rs"].map(|name| (name, ""));
    super::faults(&Tree::new(empty.into_iter().chain(files.iter().copied())))
}

const NONE: [&str; 0] = [];

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    for (code, path) in [
        ("use crate::device::Device;", "crate::device::Device"),
        ("use crate::{driver::Stream, device::{self as up}};", "crate::device"),
        ("use {crate::device::*, std::fmt};", "crate::device"),
        ("pub(crate) use super::super::device::Device;", "super::super::device::Device"),
        ("fn f() { use crate::device::Device; }", "crate::device::Device"),
        ("fn f(device: &crate::device::Device) {}", "crate::device::Device"),
        ("fn f() { for _ in 0..crate::device::MAX {} }", "crate::device::MAX"),
        ("fn f() { assert!(vec![crate::device::get::<u8>()].is_empty()) }", "crate::device::get"),
        ("macro_rules! m { () => { $crate::device::get() } }", "crate::device::get"),
        ("struct S(pub (crate::device::Device, u8));", "crate::device::Device"),
        ("mod tests { use super::super::super::device::D; }", "self::super::super::device::D"),
    ] {
        let expected = format!("heap/warm.rs: {path} runs up to device");
        assert_eq!(faults(&[("heap/warm.rs", code)]), [expected], "{code}");
    }
}

#[test]
fn downward_imports_comments_strings_and_other_crates_are_no_fault() {
    let code = r#"
        //! See [`crate::device::Device`].
        use crate::driver::{self, Stream}; // use crate::device::Device;
        use cudarc::device::Device;
        /* crate::device::get() */
        pub(in crate::heap) fn f(device: u8) -> &str { driver::get(device); "crate::device::get" }
        mod tests { use super::*; }"#;
    assert_eq!(faults(&[("heap/warm.rs", code)]), NONE);
}

#[test]
fn a_re_export_does_not_hide_an_upward_import() {
    let found = faults(&[
        ("lib.rs", "pub use device::Device; const VERSION: u8 = 1;"),
        ("device/mod.rs", "pub use crate::driver::Stream;"),
        ("device/budget.rs", ""),
        ("heap/warm.rs", "use crate::{Device, VERSION, device::Stream};"),
    ]);
    assert_eq!(
        found,
        [
            "heap/warm.rs: crate::Device runs up to device",
            "heap/warm.rs: crate::VERSION runs up to lib.rs",
            "heap/warm.rs: crate::device::Stream runs up to device",
        ]
    );
}

#[test]
fn order_blocks_and_pages_may_not_use_each_other() {
    let found = faults(&[("order.rs", "use crate::pages::Page;"), ("pages.rs", "")]);
    assert_eq!(found, ["order.rs: crate::pages::Page runs sideways to pages"]);
}

#[test]
fn leaves_may_use_each_other_but_in_no_circle_and_the_abi_uses_nothing() {
    let log = ("log.rs", "use crate::config::Level;");
    assert_eq!(faults(&[log, ("config.rs", "")]), NONE);
    assert_eq!(
        faults(&[log, ("config.rs", "use crate::log::log;")]),
        ["a circle: config.rs uses crate::log::log, log.rs uses crate::config::Level"]
    );
    assert_eq!(
        faults(&[("abi.rs", "use crate::error::Error;"), ("error.rs", "")]),
        ["abi.rs: crate::error::Error runs up to error"]
    );
}

#[test]
fn a_module_in_no_layer_is_a_fault() {
    assert_eq!(faults(&[("extras/mod.rs", "")]), ["extras is in no layer"]);
}

#[test]
fn a_circle_of_files_is_found() {
    let found = faults(&[
        ("heap/a.rs", "use super::b::B;"),
        ("heap/b.rs", "fn f() { crate::heap::c::get() }"),
        ("heap/c.rs", "use super::{a, d};"),
        ("heap/d.rs", ""),
    ]);
    let steps =
        "heap/a.rs uses super::b::B, heap/b.rs uses crate::heap::c::get, heap/c.rs uses super::a";
    assert_eq!(found, [format!("a circle: {steps}")]);
}

#[test]
fn a_sub_folder_counts_as_one_file_of_its_folder() {
    let found = faults(&[
        ("heap/bins.rs", "use super::miss::plan::Plan;"),
        ("heap/miss/mod.rs", ""),
        ("heap/miss/plan.rs", ""),
        ("heap/miss/grow.rs", "use crate::heap::bins::Bins;"),
    ]);
    let steps =
        "heap/bins.rs uses super::miss::plan::Plan, heap/miss/grow.rs uses crate::heap::bins::Bins";
    assert_eq!(found, [format!("a circle: {steps}")]);
}

#[test]
fn a_name_that_mod_rs_passes_on_counts_as_the_file_that_defines_it() {
    for (folder, user) in [
        ("pub use a::A;", "use super::A;"),
        ("use self::a::A as Other;", "use crate::heap::Other;"),
        ("pub use a::*;", "use super::A;"),
        ("use a::A;", "use super::*; fn f(_: A) {}"),
    ] {
        let a = ("heap/a.rs", "use super::b::B; pub struct A;");
        let found = faults(&[("heap/mod.rs", folder), a, ("heap/b.rs", user)]);
        assert!(matches!(&found[..], [only] if only.starts_with("a circle")), "{user}: {found:?}");
    }
}

#[test]
fn a_file_may_use_what_its_mod_rs_defines() {
    let found = faults(&[
        ("heap/mod.rs", "use a::A; pub struct Heap(A);"),
        ("heap/a.rs", "use super::{Heap, b::B}; pub struct A;"),
        ("heap/b.rs", "use super::*; fn f(a: Heap) -> Heap { a }"),
    ]);
    assert_eq!(found, NONE);
}
