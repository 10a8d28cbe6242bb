//! `vmmpool doctor`, with the stand-in in a driver's place.

use std::process::Command;

use crate::support::{Folder, Ran, VMMPOOL, assert_has, release};

fn doctor(settings: &str) -> Ran {
    let mut command = Command::new(VMMPOOL);
    Folder::new().run(command.arg("doctor").env("LD_LIBRARY_PATH", release().join("sim")), settings)
}

#[test]
fn it_shows_each_device_and_the_settings_in_force() {
    let out =
        doctor("CUDASIM_DEVICES=2 VMMPOOL_PAGE_SIZE=8m VMMPOOL_STREAM_WAITS=Never").exits(0).out;
    let out = out.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        "the stand-in, not a GPU",
        "device 1",
        "back end pages page 8.00 MiB",
        "VMMPOOL_STREAM_WAITS never",
    ] {
        assert_has(&out, part);
    }
    assert_eq!(out.matches("closing holes").count(), 2);
}

#[test]
fn a_trace_is_shown_as_set_but_not_written() {
    let folder = Folder::new();
    let out = folder.run(Command::new(VMMPOOL).arg("doctor"), "VMMPOOL_TRACE=job.trace").out;
    assert_has(&out, "job.trace");
    assert_eq!(folder.names(), [""; 0]);
}

#[test]
fn a_device_without_virtual_memory_calls_passes_on_slabs() {
    assert_has(&doctor("CUDASIM_VMM=0").exits(0).out, "slabs");
}

#[test]
fn no_valid_setting_fails_the_self_test() {
    for setting in
        ["REMAP=never", "MAX_IDLE=0", "PREALLOCATE=1G", "LIMIT=64M", "FIXED=1", "SANITIZE=1"]
    {
        doctor(&format!("VMMPOOL_{setting}")).exits(0);
    }
}

#[test]
fn it_names_what_is_wrong() {
    assert_has(&doctor("CUDASIM_DEVICES=0").exits(1).out, "CUDA_ERROR_NO_DEVICE");
    assert_has(&doctor("VMMPOOL_LIMIT=lots").exits(1).out, "VMMPOOL_LIMIT");
    assert_has(&doctor("CUDASIM_FAIL=cuMemMap:4:999:1000").exits(1).out, "fails to map pages");
    assert_has(&doctor("CUDASIM_FAIL=cuMemMap:4:700").exits(1).out, "cuMemMap");
}
