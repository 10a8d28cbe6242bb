//! What a verdict follows, allows for, and admits that it does not know.

use serde_json::Value;
use vmmpool_cli::replay::LAG;
use vmmpool_cli::trace::TorchAllocator;
use vmmpool_cli::{input, model};

use crate::support::{Folder, MIB, assert_has, parse, pickle};

fn replay(contents: impl AsRef<[u8]>, options: &str) -> Value {
    let folder = Folder::new();
    folder.write("job", contents);
    folder.vmmpool("", &format!("replay job --json{options}")).json()
}

fn smallest_mib(row: &Value) -> u64 {
    row["smallest_device_bytes"].as_u64().unwrap() / MIB
}

#[test]
fn a_recorded_graph_keeps_its_memory_until_it_is_destroyed() {
    for (then, needed) in
        [("", 480), ("cuda.cuGraphDestroy(graph); cuda.cudasim_wait_callbacks()", 240)]
    {
        let script = format!(
            "
use_device(0)
stream, graph = new_stream(), c_void_p()
assert cuda.cuStreamBeginCapture_v2(stream, 0) == 0
free(malloc(240 * MIB, stream), stream)
assert cuda.cuStreamEndCapture(stream, byref(graph)) == 0
{then}
malloc(240 * MIB)"
        );
        let folder = Folder::new();
        folder.host("VMMPOOL_TRACE=job", &script).exits(0);
        assert_eq!(smallest_mib(&replay(folder.read("job"), "")), needed, "{then}");
        let fits = |mib| {
            folder.host(&format!("CUDASIM_CAPACITY={mib}M"), &format!("{script}.value.real")).code
        };
        assert_eq!((fits(needed), fits(needed - 2)), (Some(0), Some(1)), "{then}");
    }
}

#[test]
fn graphs_from_before_a_history_keep_their_scratch() {
    let pool = "{**segment(0, [(300, 0, 'inactive')]), 'segment_pool_id': (1, 0), 'stream': 7}";
    let job = format!(
        "snapshot([{pool}, segment(400, [(100, 100, 'active_allocated')])], \
         [entry('segment_alloc', 400, 100), entry('alloc', 400, 100)])"
    );
    let row = replay(pickle(&job, 4), "");
    assert_eq!((&row["peak_live_bytes"], smallest_mib(&row)), (&(100 * MIB).into(), 400));
}

#[test]
fn a_history_with_skipped_actions_is_read_with_a_caveat_or_refused() {
    let without = |actions: &str| {
        let history = "[entry('segment_alloc', 0, 50), entry('alloc', 0, 50), *free(0, 50), \
            entry('segment_free', 0, 50), entry('segment_alloc', 0, 40), entry('alloc', 0, 40)]";
        parse(pickle(
            &format!(
                "snapshot([segment(0, [(40, 40, 'active_allocated')])], \
             [e for e in {history} if e['action'] not in '{actions}'.split()])"
            ),
            4,
        ))
    };
    assert_eq!(without("").unwrap()[0].recorded.caveats, [""; 0]);
    for action in ["free_requested", "free_completed", "segment_alloc", "segment_free"] {
        let trace = without(action).unwrap().remove(0);
        assert_eq!(trace.peak().0, 50 * MIB);
        assert_has(
            &trace.recorded.caveats.concat(),
            action.trim_end_matches("alloc").trim_end_matches("free"),
        );
        assert_eq!(trace.peak_reserved(), action.starts_with("free").then_some(50 * MIB));
    }
    assert_has(&without("alloc").unwrap_err(), "no \"alloc\" entry");
    assert_has(&without("free_requested free_completed").unwrap_err(), "skip_actions");
}

#[test]
fn a_late_start_and_a_cut_line_are_told_in_every_output() {
    let folder = Folder::new();
    folder.write("late", pickle("training()", 4));
    // The limit has lost its last digits, and would refuse the block that was served.
    folder.write("cut", "# Recorded by vmmpool 0.1.0 in process 1.\nv 1\na 1 9 0\nl 9");
    for (file, caveat) in
        [("late", "27.00 MiB live: recording began late"), ("cut", "cut short in line 4")]
    {
        for command in ["replay", "replay --json", "report -o page"] {
            assert_has(&folder.vmmpool("", &format!("{command} {file}")).exits(0).out, caveat);
        }
        assert_has(&folder.read("page"), caveat);
    }
    assert_eq!(parse(folder.read("cut")).unwrap()[0].events.len(), 1);
}

#[test]
fn a_capacity_is_a_whole_card() {
    let folder = Folder::new();
    for (mib, options, code, said) in [
        (20_000, "", 0, "leaves the pool 22.77 GiB after 1.23 GiB"),
        (23_000, "", 0, "The margin is thin"),
        (24_000, "", 1, "out of memory on device 3"),
        (24_000, " --overhead 0", 0, " yes "),
        (23_000, " --overhead 2G", 1, "22.00 GiB after 2.00 GiB"),
    ] {
        folder.write("job", format!("a 1 {} 0 device=3\n", mib * MIB));
        let out =
            folder.vmmpool("", &format!("replay job --capacity 24G{options}")).exits(code).out;
        assert_has(&out, said);
        assert_eq!(out.contains("thin"), said.contains("thin"), "{out}");
    }
    assert_has(&folder.vmmpool("", "replay job --capacity 512M").exits(2).err, "--overhead 0");
}

#[test]
fn the_advice_is_the_least_change_that_fits() {
    // Two quarters of a segment are freed, and then a request is larger than both together.
    let job = |first: u64, second: u64| {
        let live = [0, 200, 400, 600].map(|at| match at == first || at == second {
            true => "(200, 0, 'inactive')",
            false => "(200, 200, 'active_allocated')",
        });
        pickle(
            &format!(
                "snapshot([segment(0, [{}]), segment(800, [(600, 600, 'active_allocated')])], \
             [entry('segment_alloc', 0, 800), entry('alloc', 0, 800), *free(0, 800), \
              *(entry('alloc', at, 200) for at in (0, 200, 400, 600)), *free({first}, 200), *free({second}, 200), \
              entry('segment_alloc', 800, 600), entry('alloc', 800, 600)])",
                live.join(",")
            ),
            4,
        )
    };
    for (capacity, advice) in [(1500, "no_change"), (1100, "expandable_segments"), (900, "nothing")]
    {
        let row = replay(job(0, 400), &format!(" --capacity {capacity}M --overhead 0"));
        assert_eq!(row["remedies"]["advice"], advice, "{row}");
        assert_eq!(row["remedies"]["unchanged_bytes"], 1400 * MIB);
        assert_eq!(row["remedies"]["options"][0]["saved_bytes"], 400 * MIB);
    }
}

#[test]
fn no_need_is_below_a_device_that_does_not_fit() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/traces/bert-serve.trace.gz");
    let trace = input::read(path.as_ref()).unwrap().remove(0);
    let need = |device| {
        model::smallest_device(&trace, TorchAllocator::Default, device, LAG).unwrap().unwrap()
    };
    // PyTorch's real allocator fails on this device, and fits some that are a tenth smaller.
    let fails = 9036 * MIB;
    assert!(need(None) < fails);
    assert!(need(Some(fails)) > fails);
    assert_eq!(need(Some(24_000 * MIB)), need(None));
}

#[test]
fn a_graph_that_may_have_been_destroyed_is_told() {
    let caveats = |state: &str, then: &str| {
        let pool = format!("{{**segment(0, [{state}]), 'segment_pool_id': (1, 0), 'stream': 7}}");
        let job = format!(
            "snapshot([{pool}, segment(400, [(100, 100, 'active_allocated')])], \
             [*({{**entry(action, 0, 300), 'stream': 7}} for action in ('segment_alloc', 'alloc')), \
              {then} entry('segment_alloc', 400, 100), entry('alloc', 400, 100)])"
        );
        parse(pickle(&job, 4)).unwrap()[0].recorded.caveats.concat()
    };
    assert_has(&caveats("(300, 0, 'inactive')", "*free(0, 300),"), "about 300.00 MiB less");
    assert_eq!(caveats("(300, 300, 'active_allocated')", ""), "");
}
