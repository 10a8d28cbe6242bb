//! PyTorch's snapshots, read and replayed.

use crate::support::{Folder, MIB, assert_has, parse, pickle};
use crate::traces::gzip;

#[test]
fn blocks_from_before_the_history_count_in_every_protocol() {
    for protocol in 2..=5 {
        let bytes = pickle("training()", protocol);
        let traces = parse(&bytes).unwrap();
        let sizes: Vec<_> = traces[0].blocks.iter().map(|block| block.bytes / MIB).collect();
        assert_eq!(sizes, [7, 20, 100, 50]);
        assert_eq!(traces[0].peak().0, 127 * MIB);
        assert_eq!(traces[0].peak_reserved(), Some(140 * MIB));
        let frames = traces[0].blocks[2].frames.as_ref().unwrap().join("|");
        assert_eq!(frames, "/env/site-packages/torch/nn/linear.py:125 forward|train.py:42 step");
        assert_eq!(parse(gzip(&bytes)).unwrap(), traces);
    }
}

#[test]
fn the_result_stands_beside_what_pytorch_reserved() {
    let folder = Folder::new();
    folder.write("job.pickle", pickle("training()", 4));
    let row = folder.vmmpool("", "replay job.pickle --json").exits(0).json();
    assert_eq!(row["peak_requested_bytes"], 127 * MIB);
    assert_eq!(row["requested_bytes"], 57 * MIB);
    assert_eq!(row["pytorch_peak_reserved_bytes"], 140 * MIB);
    assert_has(&folder.vmmpool("", "replay job.pickle").exits(0).out, "140.00 MiB 1.102x");
}

#[test]
fn a_block_stops_counting_when_let_go_and_a_full_device_waits_for_it() {
    let folder = Folder::new();
    folder.write("job.pickle", pickle("pinned()", 4));
    let row = folder.vmmpool("", "replay job.pickle --json").exits(0).json();
    assert_eq!(row["peak_requested_bytes"], 100 * MIB);
    assert!(row["peak_held_bytes"].as_u64().unwrap() >= 200 * MIB);
    assert_eq!(row["smallest_device_bytes"], 100 * MIB);
}

#[test]
fn an_out_of_memory_error_is_replayed_on_the_memory_that_the_job_had() {
    let folder = Folder::new();
    folder.write("holes.pickle", pickle("fragmented(130)", 4));
    let row = folder.vmmpool("", "replay holes.pickle --json").exits(0).json();
    assert_eq!(row["capacity_bytes"], 410 * MIB);
    assert_eq!(
        (&row["ends_out_of_memory"], &row["recorded_failures_served"]),
        (&true.into(), &1.into())
    );
    assert_has(&folder.vmmpool("", "replay holes.pickle").out, "gets past this request");

    folder.write("full.pickle", pickle("fragmented(300)", 4));
    let row = folder.vmmpool("", "replay full.pickle --json").exits(1).json();
    assert_eq!(row["peak_live_bytes"], 500 * MIB);
    assert!(row["smallest_device_bytes"].as_u64().unwrap() >= 500 * MIB);
}

#[test]
fn devices_are_kept_apart_though_their_addresses_collide() {
    let two = "snapshot([segment(0, [(4, 4, 'active_allocated')], device=2)], \
               [entry('alloc', 0, 3), *free(0, 3)], [], [entry('alloc', 9, 5, stream=1 << 46), *free(9, 5)])";
    let traces = parse(pickle(two, 4)).unwrap();
    let peaks: Vec<_> = traces.iter().map(|trace| (trace.device, trace.peak().0 / MIB)).collect();
    assert_eq!(peaks, [(0, 3), (2, 9)]);
}

#[test]
fn a_snapshot_without_history_says_how_to_record_one() {
    let segments = "[segment(0, [(4, 4, 'active_allocated')])]";
    for snapshot in [
        format!("snapshot({segments}, [], [])"),
        format!("snapshot({segments}, [entry('snapshot', 0, 0)])"),
        format!("snapshot({segments}, [entry('free_completed', 8, 1)])"),
        format!("snapshot({segments}, [entry('alloc', 8, 1)])"),
        format!("{{'segments': {segments}}}"),
        segments.into(),
    ] {
        assert_has(&parse(pickle(&snapshot, 4)).unwrap_err(), "_record_memory_history()");
    }
}

#[test]
fn what_is_no_snapshot_is_refused() {
    let object = "type('Call', (), {'__reduce__': lambda self: (print, ('ran',))})()";
    for (expression, cause) in [
        (object.to_owned(), "holds Python objects"),
        ("{'weights': [1, 2]}".into(), "not a PyTorch memory snapshot"),
        (
            "snapshot([], [{'action': 'alloc', 'size': 1}])".into(),
            "history entry 0: it has no addr",
        ),
        ("snapshot([], [entry('alloc', 0, -1)])".into(), "not a PyTorch memory snapshot"),
        ("snapshot([], [entry('alloc', 0, 1 << 50)])".into(), "past 64 bits"),
        ("snapshot([], *[[entry('alloc', 0, 1)] * 10_000] * 200)".into(), "may expand to at most"),
    ] {
        assert_has(&parse(pickle(&expression, 4)).unwrap_err(), cause);
    }
    let whole = pickle("training()", 4);
    assert_has(&parse(&whole[..whole.len() / 2]).unwrap_err(), "cut short");
    assert_has(&parse(whole.repeat(2)).unwrap_err(), "goes on after");
}

#[test]
fn what_is_not_read_may_nest_repeat_and_contain_itself() {
    let fold =
        |step| format!("__import__('functools').reduce(lambda x, _: {step}, range(100), [])");
    let clean = parse(pickle("training()", 4));
    for extra in [fold("(x,)"), fold("[x] * 10"), "(lambda x: (x.append(x), x)[1])([])".into()] {
        assert_eq!(parse(pickle(&format!("training() | {{'extra': {extra}, 0: 1}}"), 4)), clean);
    }
}

#[test]
fn a_history_of_several_batches_keeps_its_order_and_its_stacks() {
    let history =
        "[entry('alloc', at * 4000, at + 1, frames=FRAMES[:2 + at % 2]) for at in range(2001)]";
    let traces = parse(pickle(&format!("snapshot([], {history})"), 4)).unwrap();
    let found = traces[0].blocks.iter().map(|it| (it.bytes, it.frames.as_ref().unwrap().len()));
    assert!(found.eq((0..2001).map(|at| ((at as u64 + 1) * MIB, 1 + at % 2))));
}
