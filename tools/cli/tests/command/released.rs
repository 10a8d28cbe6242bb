//! Files that version 0.1.0 of the library wrote, for one job on two stand-in devices, still open
//! whole. They are kept as it wrote them.

use serde_json::Value;
use vmmpool_cli::snapshot::Snapshot;
use vmmpool_cli::trace::{DEFAULT_HEAP, Event};

use crate::support::{Folder, MIB, assert_has, parse};

const TRACE: &str = include_str!("released/0.1.0.trace");
const SNAPSHOT: &str = include_str!("released/0.1.0.json");
const VERDICTS: &str = "device 0: The limit is too low\ndevice 1: ";

#[test]
fn every_line_of_the_trace_is_read_and_replayed() {
    use Event::*;
    let [first, second] = &parse(TRACE).unwrap()[..] else { panic!("not two devices") };
    #[rustfmt::skip]
    assert_eq!(first.events, [
        Allocate(0), Allocate(1), Use(0, 1), Free(0, Some(0)), Allocate(2), Free(2, None),
        Allocate(3), Trim(0), Limit(100 * MIB), Refused(4),
    ]);
    assert_eq!(second.events, [Allocate(0)]);
    assert!(first.blocks.iter().all(|block| block.heap == DEFAULT_HEAP));

    let folder = Folder::new();
    folder.write("job", TRACE);
    let rows = folder.vmmpool("", "replay job --json").exits(1).json_lines();
    let saved = Snapshot::parse(SNAPSHOT.as_bytes()).unwrap();
    assert_eq!(rows.len(), 2);
    for (row, device) in rows.iter().zip(saved.devices) {
        assert_eq!(row["peak_requested_bytes"], device.stats.peak_requested_bytes);
        assert_eq!(row["failures"], device.stats.failures);
        assert!(row["limiting_heap"].is_null());
    }
    let out = folder.vmmpool("", "report job").exits(0).out;
    assert_eq!(out, format!("{VERDICTS}It fits\nWrote job.html\n"));
}

/// Every value that is in both must be the same.
fn assert_kept(file: &Value, read: &Value) {
    match (file, read) {
        (Value::Object(file), Value::Object(read)) => {
            let shared = file.iter().filter_map(|(name, value)| Some((value, read.get(name)?)));
            shared.for_each(|(file, read)| assert_kept(file, read));
        }
        (Value::Array(file), Value::Array(read)) => {
            assert_eq!(file.len(), read.len());
            file.iter().zip(read).for_each(|(file, read)| assert_kept(file, read));
        }
        _ => assert_eq!(file, read),
    }
}

#[test]
fn all_of_the_snapshot_is_the_default_heaps() {
    let snapshot = Snapshot::parse(SNAPSHOT.as_bytes()).unwrap();
    assert_kept(&serde_json::from_str(SNAPSHOT).unwrap(), &serde_json::json!(snapshot));
    assert_eq!(snapshot.failure.unwrap().heap, "default");
    for device in snapshot.devices {
        let [heap] = &device.heaps[..] else { panic!("not one heap") };
        assert!(heap.answers_to("default"));
        assert_eq!((heap.stats.held_bytes, heap.limit_bytes()), (device.stats.held_bytes, None));
        assert!(device.regions.iter().all(|region| region.heap == 0));
    }

    let folder = Folder::new();
    folder.write("oom", SNAPSHOT);
    let out = folder.vmmpool("", "report oom").exits(0).out;
    assert_eq!(out, format!("{VERDICTS}No request had failed\nWrote oom.html\n"));
    let page = folder.read("oom.html");
    assert_has(&page, "2 of 2 live blocks: 30.00 MiB");
    assert!(!page.split_once("<body>").unwrap().1.to_lowercase().contains("heap"));
}
