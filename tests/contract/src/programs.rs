//! Real programs, from `tests/contract/c`, built against the header and linked to the shipped library.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::process::{self, command, release_folder};

const C99: &[&str] = &["cc", "-std=c99", "-pedantic"];
const GNU: &[&str] = &["cc", "-std=gnu11"];
const CPP: &[&str] = &["c++", "-std=c++11", "-pedantic", "-xc++"];
const BOTH: &[&str] = &["-lvmmpool", "-lcuda"];

#[track_caller]
fn output_of(command: Command) -> String {
    let text = format!("{command:?}");
    let ended = process::run(command);
    assert!(ended.status.success(), "{text}: {}\n{}", ended.status, ended.output);
    ended.output
}

/// A folder of the calling test's own.
fn scratch() -> PathBuf {
    let name = std::thread::current().name().unwrap().replace("::", "-");
    let folder = release_folder().join("test-programs").join(name);
    fs::create_dir_all(&folder).unwrap();
    folder
}

#[track_caller]
fn build(compiler: &[&str], source: &str, flags: &[&str]) -> PathBuf {
    let (program, release) = (scratch().join("program"), release_folder());
    let mut build = command(compiler[0]);
    build.current_dir(env!("CARGO_MANIFEST_DIR")).args(&compiler[1..]);
    build.args(["-Wall", "-Wextra", "-Werror", "-pthread"]);
    build.args(["-I../../include", "-I../../tools/stand-in/include"]);
    build.arg(Path::new("c").join(source)).arg("-o").arg(&program);
    build.arg("-L").arg(&release).arg("-L").arg(release.join("sim")).args(flags);
    output_of(build);
    program
}

/// The program with the library, and then these folders, on its path.
fn with_path(program: impl AsRef<Path>, folders: &[PathBuf]) -> Command {
    let path = [process::library().parent().unwrap().into()].into_iter().chain(folders.to_vec());
    let mut command = command(program.as_ref());
    command.env("LD_LIBRARY_PATH", std::env::join_paths(path).unwrap());
    command
}

fn on_stand_in(program: impl AsRef<Path>) -> Command {
    with_path(program, &[release_folder().join("sim")])
}

/// A folder where `name` is a driver whose every call returns `result`.
fn folder_with_stub(name: &str, result: i32) -> PathBuf {
    let stub = build(C99, "stub.c", &["-shared", "-fPIC", &format!("-DRESULT={result}")]);
    let folder = scratch().join(format!("{name}-{result}"));
    fs::create_dir_all(&folder).unwrap();
    fs::rename(stub, folder.join(name)).unwrap();
    folder
}

fn first_call(folders: &[PathBuf]) -> Command {
    with_path(build(C99, "first_call.c", &["-lvmmpool"]), folders)
}

#[test]
fn the_header_works_as_c99_and_as_cpp() {
    for compiler in [C99, CPP] {
        assert_eq!(output_of(on_stand_in(build(compiler, "header.c", BOTH))), "");
    }
}

#[test]
fn null_is_the_threads_own_stream_in_code_built_for_that() {
    for (compiler, define) in [
        (C99, "-DCUDA_API_PER_THREAD_DEFAULT_STREAM"),
        (CPP, "-D__CUDA_API_PER_THREAD_DEFAULT_STREAM"),
    ] {
        output_of(on_stand_in(build(compiler, "per_thread.c", &[define, BOTH[0], BOTH[1]])));
    }
}

#[test]
fn a_forked_child_fails_cleanly_and_never_hangs() {
    let program = build(C99, "fork.c", BOTH);
    for idle in ["", "1G"] {
        let mut command = on_stand_in(&program);
        command.env("VMMPOOL_MAX_IDLE", idle);
        assert_eq!(output_of(command), "");
    }
}

/// Only the `check` build's locks can be seen from outside.
#[test]
#[ignore = "make test-checked"]
fn a_warm_pair_takes_only_its_heaps_lock_and_its_streams() {
    let mut command = on_stand_in(build(GNU, "locks.c", &[BOTH[0], BOTH[1], "-ldl"]));
    command.env("CUDASIM_DEVICES", "2");
    assert_eq!(output_of(command), "");
}

/// RMM #2366.
#[test]
fn calls_from_exit_handlers_and_destructors_are_silent() {
    let program = build(CPP, "teardown.cpp", BOTH);
    for arguments in [&[][..], &["registered"]] {
        for (name, value) in
            [("VMMPOOL_LOG", ""), ("VMMPOOL_FIXED", "1"), ("VMMPOOL_MAX_IDLE", "0")]
        {
            let mut command = on_stand_in(&program);
            command.args(arguments).env(name, value);
            assert_eq!(output_of(command), "");
        }
    }
    let mut logging = on_stand_in(&program);
    logging.env("VMMPOOL_LOG", "trace");
    assert!(!output_of(logging).contains("panic"));
}

#[test]
fn loading_starts_nothing_and_closing_unloads_nothing() {
    let mut command = on_stand_in(build(GNU, "dlclose.c", &["-ldl"]));
    command.arg(process::library()).env("VMMPOOL_IDLE_TIMEOUT", "1s");
    output_of(command);
}

#[test]
fn a_green_context_is_not_taken_for_the_primary() {
    output_of(on_stand_in(build(C99, "green.c", BOTH)));
}

#[test]
fn a_missing_stub_or_old_driver_is_named() {
    // The first is no library at all, and hides any real driver that the machine has.
    let unloadable = scratch().join("unloadable");
    fs::create_dir_all(&unloadable).unwrap();
    fs::write(unloadable.join("libcuda.so.1"), "").unwrap();
    for (folder, word) in [
        (unloadable, "libcuda.so.1"),
        (folder_with_stub("libcuda.so.1", 34), "libcuda.so.1"),
        (folder_with_stub("libcuda.so.1", 0), "12.0"),
    ] {
        let output = output_of(first_call(&[folder]));
        assert!(output.starts_with("status 6: ") && output.contains(word), "{output}");
    }
}

#[test]
fn a_machine_with_no_device_says_so() {
    let mut command = first_call(&[release_folder().join("sim")]);
    command.env("CUDASIM_DEVICES", "0");
    let output = output_of(command);
    assert!(output.starts_with("status 4: ") && output.contains("device"), "{output}");
}

#[test]
fn a_toolkits_stub_earlier_on_the_path_is_passed_over() {
    let folders = [folder_with_stub("libcuda.so", 34), release_folder().join("sim")];
    assert_eq!(output_of(first_call(&folders)), "status 0: \n");
}

#[test]
fn it_exports_only_pool_names_and_links_no_cuda_library() {
    let inspect = |tool: &str, flags: &[&str]| {
        let mut command = command(tool);
        command.args(flags).arg(process::library());
        output_of(command)
    };
    let exports = inspect("nm", &["--dynamic", "--defined-only", "--format=just-symbols"]);
    assert!(exports.contains("pool_malloc\n"));
    assert!(exports.lines().all(|name| name.starts_with("pool_")), "{exports}");

    let dynamic = inspect("readelf", &["--dynamic"]);
    assert!(dynamic.contains("[libvmmpool.so.1]") && !dynamic.contains("[libcu"), "{dynamic}");
    assert!(!inspect("nm", &["--dynamic", "--undefined-only"]).contains(" cu"));
}

#[test]
fn warm_calls_do_not_touch_the_hosts_heap() {
    let mut command = on_stand_in(build(GNU, "warm.c", BOTH));
    command.args(["1000", "1"]);
    output_of(command);
}

/// cumo #474. Instructions, unlike seconds, do not depend on what else the machine is doing.
#[test]
fn thousands_of_holes_that_do_not_fit_cost_no_more_than_ten() {
    let program = build(GNU, "warm.c", BOTH);
    for registered in ["0", "1"] {
        let [few, many] = ["20", "6000"].map(|holes| {
            let mut command = on_stand_in("valgrind");
            command.args([
                "--tool=callgrind",
                "--toggle-collect=measured",
                "--callgrind-out-file=counts",
            ]);
            command.current_dir(scratch()).arg(&program).args([holes, registered]);
            let output = output_of(command);
            let count = output.lines().find_map(|line| line.split_once("Collected : "));
            count.unwrap().1.parse::<u64>().unwrap()
        });
        println!("{few} and {many} instructions");
        assert!(few > 100_000 && many < few + few / 4, "{few} and {many} instructions");
    }
}
