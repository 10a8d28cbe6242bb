//! Jobs that sleep: recorded by the library, then replayed and reported.

use vmmpool_cli::snapshot::{Snapshot, State};

use crate::support::{Folder, MIB, assert_has, parse};

const RECORDING: &str = "VMMPOOL_TRACE=job.trace VMMPOOL_OOM_SNAPSHOT=oom.json CUDASIM_CAPACITY=1G";

/// An engine of 600 MiB falls asleep, and a trainer takes 700.
const TURN: &str = "
use_device(0)
engine = heap('engine')
weights = malloc_ex(600 * MIB, heap=engine)
assert pool.pool_heap_sleep(engine, 0) == 0
trainer = malloc(700 * MIB)
";

#[test]
fn a_job_that_takes_turns_fits_a_device_that_holds_only_one_side() {
    let folder = Folder::new();
    let rest = "
assert pool.pool_heap_wake(engine) == 1
free(trainer)
assert pool.pool_heap_wake(engine) == 0
assert pool.pool_sleep(-1, 1) == 0
assert pool.pool_record_stream(weights, new_stream()) == 0
free(weights)
assert malloc(800 * MIB) and pool.pool_wake(0) == 0";
    folder.host(RECORDING, &format!("{TURN}{rest}")).exits(0);
    let trace = folder.read("job.trace");
    let lines: Vec<_> = trace.lines().filter(|line| line.starts_with(['z', 'w'])).collect();
    let refused = "w heap=1 available=1073741824";
    assert_eq!(lines, ["z heap=1", refused, "w heap=1", "z contents=discard", "w"]);

    let row = folder.vmmpool("", "replay job.trace --json").exits(0).json();
    assert_eq!(row["peak_live_bytes"], 800 * MIB);
    assert!(row["smallest_device_bytes"].as_u64().unwrap() < 820 * MIB, "{row}");
    assert_has(&folder.vmmpool("", "report job.trace").exits(0).out, "It fits");
    folder.write("awake", trace.replace("\nz", "\n#"));
    folder.vmmpool("", "replay awake --quick").exits(1);
}

#[test]
fn a_job_that_dies_in_a_wake_replays_to_the_same_failure() {
    let folder = Folder::new();
    folder.host(RECORDING, &format!("{TURN}assert pool.pool_wake(0) == 1")).exits(0);
    let row = folder.vmmpool("", "replay job.trace --json").exits(1).json();
    assert_has(row["failure"].as_str().unwrap(), "waking needs 600");
    assert_eq!(row["peak_live_bytes"], 1300 * MIB);
    folder.vmmpool("", "replay job.trace --quick --capacity 1400M --overhead 0").exits(0);
    for (file, page) in [("job.trace", "job.html"), ("oom.json", "oom.html")] {
        let out = folder.vmmpool("", &format!("report {file} --output {page}")).exits(0).out;
        assert_has(&out, "Too much live data");
        assert_has(&folder.read(page), "600.00 MiB failed with 700.00 MiB live");
    }
}

#[test]
fn a_report_does_not_blame_what_is_asleep() {
    let folder = Folder::new();
    let rest = "
assert cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(200 * MIB)) == 0
set_heap_limit(engine, 640 * MIB)
assert not malloc_ex(200 * MIB, heap=engine)";
    folder.host(RECORDING, &format!("{TURN}{rest}")).exits(0);
    let snapshot = Snapshot::parse(folder.read("oom.json").as_bytes()).unwrap();
    let live = snapshot.devices[0].ranges().filter(|(range, _)| range.state == State::Live);
    let mut live: Vec<_> = live.map(|(range, _)| [range.bytes, range.sleeping_bytes]).collect();
    live.sort_unstable();
    assert_eq!(live, [[600 * MIB; 2], [700 * MIB, 0]]);

    assert_has(
        &folder.vmmpool("", "report oom.json --output oom.html").exits(0).out,
        "held outside the pool",
    );
    let page = folder.read("oom.html");
    for part in ["live 700.00 MiB", "asleep 600.00 MiB", "(600.00 MiB asleep)", "<td>asleep</td>"] {
        assert_has(&page, part);
    }
}

#[test]
fn the_peak_counts_what_is_awake() {
    let peak = |lines: &str| parse(format!("h 1 one\n{lines}")).unwrap()[0].peak().0;
    assert_eq!(peak("a 1 10 0\nz\na 2 20 0\n"), 20);
    assert_eq!(peak("a 1 10 0\nz\na 2 20 0\nw\n"), 30);
    assert_eq!(peak("a 1 10 0\nz\na 2 20 0\nf 1 0\nw\n"), 20);
    assert_eq!(peak("a 1 10 0 kind=fixed\nz\na 2 20 0\nf 1 0\n"), 30);
    assert_eq!(peak("a 1 10 0\nz heap=1\na 2 20 0\n"), 30);
    assert_eq!(peak("a 1 10 0\na 2 5 0 heap=1\nz\nw heap=1\na 3 20 0\n"), 25);
    assert_has(&parse("z heap=1\n").unwrap_err(), "heap 1 is not declared");
    assert_has(&parse("w contents=discard\n").unwrap_err(), "does not belong");
}
