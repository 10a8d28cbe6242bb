//! `VMMPOOL_TRACE`.

use crate::support::{Folder, MIB, assert_has, parse};

const ON: &str = "VMMPOOL_TRACE=job.trace";

fn events(text: &str) -> Vec<&str> {
    text.lines().filter(|line| !line.starts_with('#')).collect()
}

#[test]
fn every_call_is_recorded_and_replays() {
    let folder = Folder::new();
    let script = "
use_device(0)
side = new_stream()
a, b = malloc(1000), malloc(5 * MIB, side)
assert pool.pool_record_stream(a, side) == 0
free(a)
assert pool.pool_free(a, None) != 0
free(b, side)
free(malloc(0))
c = c_void_p(pool.pool_malloc_sync(c_size_t(300)))
assert pool.pool_free_sync(c) == 0
malloc_ex(64, alignment=4096, tag=9, kind=1)
assert pool.pool_trim(0, c_size_t(0)) == 0
assert pool.pool_set_limit(0, c_size_t(900 * MIB)) == 0
use_device(1)
free(malloc(77))";
    folder.host(&format!("{ON} CUDASIM_DEVICES=2 CUDASIM_CAPACITY=1G"), script).exits(0);
    #[rustfmt::skip]
    assert_eq!(events(&folder.read("job.trace")), [
        "v 1", "d 0 1073741824", "a 1 1000 0", "a 2 5242880 1", "u 1 1", "f 1 0", "f 2 1",
        "a 3 300 *", "f 3 *", "a 4 64 0 kind=managed align=4096 tag=9", "t 0", "l 943718400",
        "d 1 1073741824", "a 5 77 0 device=1", "f 5 0",
    ]);
    let rows = folder.vmmpool("", "replay job.trace --json --quick").exits(0).json_lines();
    assert_eq!(rows[0]["peak_requested_bytes"], 5 * MIB + 1000);
    assert_eq!(rows[1]["peak_requested_bytes"], 77);
}

#[test]
fn a_job_that_is_killed_after_running_out_of_memory_replays_to_the_same_failure() {
    let folder = Folder::new();
    let script = "
import os
use_device(0)
assert cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(600 * MIB)) == 0
assert malloc(200 * MIB) and not malloc(400 * MIB)
os.kill(os.getpid(), 9)";
    assert_eq!(folder.host(&format!("{ON} CUDASIM_CAPACITY=1G"), script).code, None);
    let row = folder.vmmpool("", "replay job.trace --json").exits(1).json();
    assert_eq!(row["capacity_bytes"], 424 * MIB);
    folder.vmmpool("", "replay job.trace --capacity 1G --overhead 0").exits(0);
    assert_has(&folder.vmmpool("", "report job.trace").out, "held outside the pool");
}

#[test]
fn the_network_kind_is_recorded_replayed_and_reported() {
    let folder = Folder::new();
    let script = "
use_device(0)
malloc_ex(64, kind=3), malloc_ex(64, kind=3)
json.dump(snapshot(), open('job.json', 'w'))";
    folder.host(ON, script).exits(0);
    assert_has(&folder.read("job.trace"), "a 2 64 0 kind=network");
    let row = folder.vmmpool("", "replay job.trace --json --quick").exits(0).json();
    assert_eq!(row["peak_held_bytes"], 4 * MIB);
    let snapshot: serde_json::Value = serde_json::from_str(&folder.read("job.json")).unwrap();
    let region = &snapshot["devices"][0]["regions"][0];
    assert!(region["kind"] == "network" && region["page_bytes"].is_null(), "{region}");
    folder.vmmpool("", "report job.json").exits(0);
    assert_has(&folder.read("job.json.html"), "The pool held 4.00 MiB");
}

#[test]
fn a_limit_from_the_environment_is_part_of_the_trace() {
    let folder = Folder::new();
    folder
        .host(&format!("{ON} VMMPOOL_LIMIT=100M"), "assert malloc(MIB) and not malloc(200 * MIB)")
        .exits(0);
    assert_has(&folder.vmmpool("", "report job.trace").out, "The limit is too low");
}

#[test]
fn each_process_has_its_own_file_and_none_is_overwritten() {
    let folder = Folder::new();
    let script = "
import os
def in_child(work):
    if os.fork() == 0:
        work()
        os._exit(0)
    assert os.wait()[1] == 0
in_child(lambda: malloc(1))
in_child(lambda: malloc(2))
block = malloc(3)
in_child(lambda: (malloc(4), pool.pool_free(block, None)))
malloc(5)";
    assert_has(&folder.host(ON, script).exits(0).err, "job.trace exists");
    let sizes = |name: &String| -> Vec<_> {
        parse(folder.read(name)).unwrap()[0].blocks.iter().map(|block| block.bytes).collect()
    };
    let mut files: Vec<_> = folder.names().iter().map(sizes).collect();
    assert_eq!(sizes(&"job.trace".into()), [1]);
    files.sort();
    assert_eq!(files, [&[1][..], &[2], &[3, 5]]);
}

#[test]
fn a_name_can_hold_the_process_id_and_an_empty_file_is_used() {
    let folder = Folder::new();
    let pid = folder
        .host("VMMPOOL_TRACE=%p.trace", "import os; malloc(1); print(os.getpid())")
        .exits(0)
        .out;
    folder.write("job.trace", "");
    folder.host(ON, "malloc(1)").exits(0);
    assert_eq!(folder.names(), [format!("{}.trace", pid.trim()), "job.trace".into()]);
    assert_has(&folder.read("job.trace"), "a 1 1 0");
}

#[test]
fn a_file_that_cannot_be_written_stops_the_trace_and_never_the_program() {
    let folder = Folder::new();
    let work = "
for _ in range(500):
    block = malloc(1000)
    assert block
    free(block)";
    let fatal_signals = "
import os, resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)";
    let capped = "resource.setrlimit(resource.RLIMIT_FSIZE, (1001, 1001))";
    let closed_pipe = "r, w = os.pipe(); os.dup2(w, 99); malloc(1); os.close(r)";
    for (setting, before) in [
        ("VMMPOOL_TRACE=/dev/full", ""),
        ("VMMPOOL_TRACE=no/such/folder", ""),
        ("VMMPOOL_TRACE=/dev/fd/99", closed_pipe),
        (ON, capped),
    ] {
        let ran = folder.host(setting, &format!("{fatal_signals}\n{before}{work}")).exits(0);
        assert_eq!(ran.err.matches("VMMPOOL_TRACE").count(), 1, "{setting}: {}", ran.err);
    }
    let text = folder.read("job.trace");
    assert!(text.len() > 950 && text.ends_with('\n'), "{text}");
    folder.vmmpool("", "replay job.trace --quick").exits(0);
}

#[test]
fn threads_that_pass_addresses_to_each_other_leave_a_consistent_trace() {
    let folder = Folder::new();
    let script = "
from concurrent.futures import ThreadPoolExecutor
def work(_):
    for _ in range(2000):
        free(malloc(4096))
list(ThreadPoolExecutor(4).map(work, range(4)))";
    folder.host(ON, script).exits(0);
    let row = folder.vmmpool("", "replay job.trace --json --quick").exits(0).json();
    assert_eq!((&row["total_allocations"], &row["total_frees"]), (&8000.into(), &8000.into()));
}
