//! `vmmpool replay` and the demo.

use std::fs;
use std::process::Command;

use vmmpool_cli::stats::Stats;

use crate::support::{Folder, MIB, VMMPOOL, assert_has, project, release};

/// 300 MiB at its peak.
const JOB: &str = "m step\na 1 104857600 0\na 2 209715200 1\nu 2 0\nf 2 1\nf 1 1\ns 0\n\
                   m step\na 3 512 *\nf 3 *\na 4 0 0\nf 4 0\n";

fn job() -> Folder {
    let folder = Folder::new();
    folder.write("job.trace", JOB);
    folder
}

#[test]
fn json_has_the_headers_statistics_in_its_order() {
    let header = fs::read_to_string(project().join("include/vmmpool.h")).unwrap();
    let body = header.split("struct pool_stats_t {").nth(1).unwrap().split('}').next().unwrap();
    let fields = body.lines().filter_map(|line| line.trim().strip_prefix("uint64_t "));
    let zeros: Vec<_> =
        fields.map(|field| format!("\"{}\":0", field.trim_end_matches(';'))).collect();
    assert_eq!(
        serde_json::to_string(&Stats::default()).unwrap(),
        format!("{{{}}}", zeros.join(","))
    );

    let row = job().vmmpool("", "replay job.trace --json").exits(0).json();
    assert_eq!(row["peak_requested_bytes"], 300 * MIB);
    assert_eq!(row["total_allocations"], 3);
    assert_eq!(row["ran_on"], "stand-in");
    assert_eq!(row["driver"]["peak_held_bytes"], row["peak_held_bytes"]);
}

#[test]
fn the_smallest_device_fits_and_a_smaller_one_does_not() {
    let folder = job();
    let row = folder.vmmpool("", "replay job.trace --json").json();
    let smallest = row["smallest_device_bytes"].as_u64().unwrap();
    folder
        .vmmpool("", &format!("replay job.trace --quick --capacity {smallest} --overhead 0"))
        .exits(0);
    let smaller = smallest - 2 * MIB;
    let ran = folder
        .vmmpool("", &format!("replay job.trace --json --capacity {smaller} --overhead 0"))
        .exits(1);
    assert_eq!(ran.json()["fits"], false);
    assert_eq!(ran.json()["smallest_device_bytes"], smallest);
}

#[test]
fn exit_codes_tell_not_fitting_from_an_error() {
    let folder = job();
    assert_has(
        &folder.vmmpool("", "replay job.trace --capacity 0.2gb --overhead 0").exits(1).out,
        "does not fit",
    );
    assert_has(&folder.vmmpool("", "replay job.trace --capacity 24").exits(2).err, "24G");
    assert_has(
        &folder.vmmpool("VMMPOOL_REMAP=maybe", "replay job.trace").exits(2).err,
        "VMMPOOL_REMAP",
    );
    let ran =
        folder.vmmpool("", "replay missing job.trace --capacity 200M --overhead 0 --json").exits(2);
    assert_has(&ran.err, "missing: No such file");
    assert_eq!(ran.json()["file"], "job.trace");
}

#[test]
fn only_a_failure_that_the_job_died_of_must_be_served() {
    let folder = Folder::new();
    folder.write("probe", "d 0 104857600\nx 999999999999 0\na 1 1000 0\n");
    let row = folder.vmmpool("", "replay probe --json").exits(0).json();
    assert_eq!(
        (&row["recorded_failures"], &row["recorded_failures_served"]),
        (&1.into(), &0.into())
    );
    folder.write("crowded", "d 0 104857600\nx 9999999 0 available=1000\na 1 9999999 0\n");
    assert_eq!(
        folder.vmmpool("", "replay crowded --json").exits(0).json()["capacity_bytes"],
        100 * MIB
    );
    folder.write("death", "d 0 104857600\na 1 1000 0\nx 999999999999 0\nf 1 0\n");
    folder.vmmpool("", "replay death --quick").exits(1);
}

#[test]
fn no_device_is_large_enough_under_a_limit() {
    let row = job().vmmpool("VMMPOOL_LIMIT=200M", "replay job.trace --json").exits(1).json();
    assert!(row["smallest_device_bytes"].is_null());
}

#[test]
fn a_request_beyond_any_device_is_an_answer_not_an_error() {
    let folder = Folder::new();
    folder.write("typo", "a 1 1000 0\nx 300000000000000 0\n");
    for arguments in ["replay typo --json", "replay typo --json --tight"] {
        let row = folder.vmmpool("", arguments).exits(1).json();
        assert!(row["smallest_device_bytes"].is_null());
    }
    assert_has(&folder.vmmpool("", "report typo").exits(0).out, "Too much live data");
    folder.write("vast", "d 0 300000000000000\na 1 1000 0\n");
    assert_has(&folder.vmmpool("", "replay vast").exits(2).err, "at most 2 TiB");
}

#[test]
fn each_device_gets_a_row() {
    let folder = Folder::new();
    folder.write("two", "a 1 100 0\na 2 300 0 device=3\n");
    let rows = folder.vmmpool("", "replay two --json --quick").exits(0).json_lines();
    let peaks: Vec<_> = rows
        .iter()
        .map(|row| format!("{} {}", row["device"], row["peak_requested_bytes"]))
        .collect();
    assert_eq!(peaks, ["0 100", "3 300"]);
    assert_eq!(folder.vmmpool("", "replay two --json --device 3").json()["device"], 3);
    assert_has(&folder.vmmpool("", "replay two --device 1").exits(2).err, "[0, 3]");
}

#[test]
fn a_replay_does_not_record_itself() {
    let folder = job();
    folder
        .vmmpool(
            "VMMPOOL_TRACE=new VMMPOOL_OOM_SNAPSHOT=oom",
            "replay job.trace --capacity 64M --overhead 0",
        )
        .exits(1);
    assert_eq!(folder.names(), ["job.trace"]);
}

#[test]
fn an_installed_command_finds_its_files() {
    let folder = job();
    let at = |path| folder.0.join(path);
    fs::create_dir_all(at("bin")).unwrap();
    fs::create_dir_all(at("lib/vmmpool")).unwrap();
    fs::hard_link(VMMPOOL, at("bin/vmmpool")).unwrap();
    let replay = || folder.run(Command::new(at("bin/vmmpool")).args(["replay", "job.trace"]), "");
    assert_has(&replay().exits(2).err, "../lib/vmmpool/libcuda.so.1");
    fs::copy(release().join("sim/libcuda.so.1"), at("lib/vmmpool/libcuda.so.1")).unwrap();
    fs::copy(release().join("libvmmpool.so"), at("lib/libvmmpool.so.1")).unwrap();
    replay().exits(0);
}

#[test]
fn the_projects_traces_replay_with_no_race_on_either_sort_of_stream() {
    let folder = Folder::new();
    for trace in ["resnet50-train", "llama7b-fsdp", "bert-serve"] {
        fs::copy(project().join(format!("tests/traces/{trace}.trace.gz")), folder.0.join(trace))
            .unwrap();
        for options in ["--streams registered", "--streams ordinary", "--tight"] {
            let ran = folder.vmmpool("", &format!("replay {trace} --json --quick {options}"));
            let row = ran.exits(0).json();
            assert_eq!(row["peak_requested_bytes"], row["peak_live_bytes"]);
            if trace == "resnet50-train" {
                assert_eq!(row["driver"]["last_step_memory_calls"], 0, "{options}");
            }
        }
    }
}

#[test]
fn the_demo_needs_a_view() {
    let folder = job();
    let ran = folder.vmmpool("", "demo job.trace").exits(0);
    assert_has(&ran.out, "Running on ");
    assert_has(&ran.out, "read back intact");
    folder.vmmpool("VMMPOOL_REMAP=never", "demo job.trace").exits(2);
}
