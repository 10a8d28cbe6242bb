//! The trace that PyTorch's profiler exports.

use serde_json::{Value, json};
use vmmpool_cli::trace::Event;

use crate::support::{assert_has, parse};

fn memory(thread: u32, time: f64, address: u64, bytes: i64, total: u64) -> Value {
    json!({"ph": "i", "name": "[memory]", "tid": thread, "ts": time, "args": {
        "Device Type": 1, "Device Id": 1, "Addr": address, "Bytes": bytes,
        "Total Allocated": total, "Total Reserved": total.next_multiple_of(1000),
    }})
}

fn span(category: &str, name: &str, start: f64, duration: f64) -> Value {
    json!({"ph": "X", "cat": category, "name": name, "tid": 1, "ts": start, "dur": duration})
}

fn trace_of(events: &[Value]) -> String {
    let devices = json!([{"id": 0, "totalGlobalMem": 1}, {"id": 1, "totalGlobalMem": 5000}]);
    json!({"deviceProperties": devices, "traceEvents": events}).to_string()
}

/// 700 bytes precede it, of which it frees 200. As in a real file, threads come one after another.
pub fn profile() -> String {
    let mut on_host = memory(1, 2.5, 0x90, 9999, 9999);
    on_host["args"]["Device Type"] = 0.into();
    let mut refused = memory(1, 7.0, 0, 4900, 800);
    refused["name"] = "[OutOfMemory]".into();
    trace_of(&[
        memory(2, 4.0, 0x30, 400, 1200),
        memory(2, 5.0, 0x30, -400, 800),
        memory(1, 2.0, 0x10, 300, 1000),
        on_host,
        memory(1, 3.0, 0x20, -200, 800),
        refused,
        span("cpu_op", "aten::empty", 1.5, 1.0),
        span("python_function", "train.py(42): step", 1.0, 9.0),
        span("user_annotation", "ProfilerStep#1", 0.5, 10.0),
    ])
}

#[test]
fn events_are_put_in_order_on_top_of_what_was_live() {
    let [trace] = &parse(profile()).unwrap()[..] else { panic!("not one device") };
    assert!(trace.blocks.iter().map(|block| block.bytes).eq([200, 500, 300, 400, 4900]));
    assert_eq!((trace.device, trace.recorded.total_bytes), (1, Some(5000)));
    assert_eq!((trace.peak().0, trace.peak_reserved()), (5700, Some(2000)));
    assert_eq!(trace.events[2], Event::Step);
    assert_has(&trace.recorded.caveats[0], "700 B was live");
    let stack = |block: usize| trace.blocks[block].frames.as_ref().map(|lines| lines.join("|"));
    assert_eq!(stack(2).as_deref(), Some("aten::empty|train.py:42 step"));
    assert_eq!((stack(3), stack(4).as_deref()), (None, Some("train.py:42 step")));
}

#[test]
fn what_an_unprofiled_thread_holds_is_taken_from_the_totals() {
    let events = [
        memory(1, 1.0, 0x10, 100, 100),
        memory(1, 2.0, 0x20, 100, 900),
        memory(1, 3.0, 0x30, 750, 1000),
    ];
    assert_eq!(parse(trace_of(&events[..2])).unwrap()[0].peak().0, 900);
    assert_eq!(parse(trace_of(&events)).unwrap()[0].peak().0, 1000);
}

#[test]
fn one_without_memory_events_says_how_to_get_them() {
    let without = trace_of(&[span("cpu_op", "aten::empty", 1.0, 1.0)]);
    assert_has(&parse(without).unwrap_err(), "profile_memory=True");
    assert_has(&parse(profile().replace("Addr", "At")).unwrap_err(), "missing field `Addr`");
}
