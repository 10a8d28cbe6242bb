//! Programs with named heaps: recorded by the library, then replayed and reported.

use serde_json::{Value, json};
use vmmpool_cli::snapshot::Snapshot;

use crate::report::inspect;
use crate::support::{Folder, MIB, assert_has, parse};

const RECORDING: &str = "VMMPOOL_TRACE=job.trace VMMPOOL_OOM_SNAPSHOT=oom.json";

/// Three heaps, of which "scratch" is released while it has a block, and then named again.
const JOB: &str = "
weights, scratch = heap('weights'), heap('scratch')
set_heap_limit(scratch, 480 * MIB)
malloc(MIB)
malloc_ex(240 * MIB, heap=weights)
free(malloc_ex(96 * MIB, heap=scratch))
kept = malloc_ex(48 * MIB, heap=scratch)
release_heap(scratch)
malloc_ex(72 * MIB, heap=heap('scratch'))
json.dump(snapshot(), open('saved.json', 'w'))
free(kept)";

/// The heap is refused 100 MiB, on a device with much more free.
const OVER_ITS_LIMIT: &str = "
cache = heap('kv cache')
set_heap_limit(cache, 120 * MIB)
assert malloc(240 * MIB) and malloc_ex(48 * MIB, heap=cache)
assert not malloc_ex(100 * MIB, heap=cache)";

/// The text with one space between words, so that a table's rows can be looked for.
fn unaligned(text: &str) -> String {
    text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_replay_gives_each_heap_what_the_job_gave_it() {
    let folder = Folder::new();
    folder.host(RECORDING, JOB).exits(0);
    let row = folder.vmmpool("", "replay job.trace --json").exits(0).json();
    let summary = |heap: &Value| {
        let stats = &heap["stats"];
        json!([heap["name"], heap["released"], stats["peak_requested_bytes"], stats["limit_bytes"]])
    };
    let mut heaps: Vec<_> = row["heaps"].as_array().unwrap().iter().map(summary).collect();
    heaps.sort_by_key(|heap| heap[2].as_u64());
    assert_eq!(
        heaps,
        [
            json!(["default", false, MIB, u64::MAX]),
            json!(["scratch", false, 72 * MIB, u64::MAX]),
            json!(["scratch", true, 96 * MIB, 480 * MIB]),
            json!(["weights", false, 240 * MIB, u64::MAX]),
        ]
    );
    assert!(row["smallest_device_bytes"].as_u64().unwrap() < 400 * MIB, "{row}");

    for command in ["replay job.trace --quick", "report job.trace"] {
        let out = unaligned(&folder.vmmpool("", command).exits(0).out);
        assert_has(
            &out,
            "heap peak requested peak held limit\nweights 240.00 MiB 240.00 MiB none\n",
        );
        assert_has(&out, "scratch (released) 96.00 MiB 96.00 MiB 480.00 MiB\n");
    }
}

#[test]
fn a_snapshots_regions_add_up_to_their_heaps() {
    let folder = Folder::new();
    folder.host("", JOB).exits(0);
    let device = &Snapshot::parse(folder.read("saved.json").as_bytes()).unwrap().devices[0];
    assert_eq!(device.heaps.len(), 4);
    assert!(device.heaps[0].answers_to("default"));
    for (index, heap) in device.heaps.iter().enumerate() {
        let ranges = device.ranges().filter(|&(_, heap)| heap == index);
        let requested: u64 = ranges.filter_map(|(range, _)| range.requested_bytes).sum();
        assert_eq!(requested, heap.stats.requested_bytes, "{}", heap.name);
    }
    let out = unaligned(&folder.vmmpool("", "report saved.json").exits(0).out);
    assert_has(&out, "heap requested held limit\nweights 240.00 MiB 240.00 MiB none\n");
    assert_has(&out, "scratch (released) 48.00 MiB");
}

#[test]
fn a_graph_heap_is_told_from_a_named_heap_with_its_name() {
    let script = "
use_device(0)
shared, stream = graph_heap(), new_stream()
namesake = heap(f'graph heap {shared.value:#x}')
for size in 48, 96, 144:
    free(malloc_ex(MIB, heap=namesake))
    with capturing(stream):
        malloc_ex(24 * MIB, stream, heap=shared)
        free(malloc_ex(size * MIB, stream, heap=shared), stream)
json.dump(snapshot(), open('saved.json', 'w'))
release_heap(shared)
malloc_ex(2 * MIB, heap=namesake)";
    let folder = Folder::new();
    folder.host(RECORDING, script).exits(0);
    let row = folder.vmmpool("", "replay job.trace --json --quick").exits(0).json();
    let summary = |heap: &Value| json!([heap["released"], heap["stats"]["peak_requested_bytes"]]);
    let mut heaps: Vec<_> = row["heaps"].as_array().unwrap()[1..].iter().map(summary).collect();
    heaps.sort_by_key(|heap| heap[1].as_u64());
    assert_eq!(heaps, [json!([false, 2 * MIB]), json!([true, 216 * MIB])]);
    assert_has(&folder.vmmpool("", "report job.trace").exits(0).out, "graph heap 0x");

    let device = &Snapshot::parse(folder.read("saved.json").as_bytes()).unwrap().devices[0];
    let ranges = device.ranges().filter(|&(_, heap)| heap == 2);
    assert_eq!(ranges.filter_map(|(range, _)| range.requested_bytes).sum::<u64>(), 72 * MIB);
    let out = unaligned(&folder.vmmpool("", "report saved.json").exits(0).out);
    assert_has(&out, &format!("{} 72.00 MiB", device.heaps[2].name));
}

#[test]
fn each_device_has_its_own_heaps() {
    let folder = Folder::new();
    let script = "
malloc_ex(100, heap=heap('weights', 0))
malloc_ex(200, heap=heap('weights', 1))";
    folder.host(&format!("{RECORDING} CUDASIM_DEVICES=2"), script).exits(0);
    let rows = folder.vmmpool("", "replay job.trace --json --quick").exits(0).json_lines();
    let requested = rows.iter().map(|row| &row["heaps"][1]["stats"]["requested_bytes"]);
    assert_eq!(requested.collect::<Vec<_>>(), [100, 200]);
}

#[test]
fn a_heaps_limit_is_blamed_and_not_the_device() {
    let folder = Folder::new();
    folder.host(RECORDING, OVER_ITS_LIMIT).exits(0);
    for options in ["", " --quick"] {
        let out = folder.vmmpool("", &format!("replay job.trace{options}")).exits(1).out;
        assert_has(
            &out,
            "No larger device would fit it: the limit of heap \"kv cache\" is too low",
        );
    }
    let row = folder.vmmpool("", "replay job.trace --json").exits(1).json();
    assert_eq!(row["limiting_heap"], "kv cache");
    assert!(row["smallest_device_bytes"].is_null());
    for file in ["job.trace", "oom.json"] {
        let out =
            unaligned(&folder.vmmpool("", &format!("report {file} -o page.html")).exits(0).out);
        assert!(out.starts_with("device 0: The limit of heap \"kv cache\" is too low\n"), "{out}");
        assert_has(&out, "limit\nkv cache 48.00 MiB");
        let cause = "48.00 MiB live in this heap: together 148.00 MiB. The heap is limited to 120";
        assert_has(&folder.read("page.html"), cause);
    }
}

#[test]
fn a_device_that_is_too_small_does_not_hide_a_later_limit() {
    let folder = Folder::new();
    folder.host(RECORDING, OVER_ITS_LIMIT).exits(0);
    let row =
        folder.vmmpool("", "replay job.trace --json --capacity 200M --overhead 0").exits(1).json();
    assert_eq!(row["limiting_heap"], "kv cache");
    let out = folder.vmmpool("", "report job.trace --capacity 200M --overhead 0").exits(0).out;
    assert_has(&out, "Too much live data");
    assert_has(&folder.read("job.trace.html"), "Raise the limit of heap &quot;kv cache&quot; too");
}

#[test]
fn a_limit_with_room_to_spare_is_not_blamed_for_a_full_device() {
    let folder = Folder::new();
    let script = "
cache = heap('cache')
set_heap_limit(cache, 110 * MIB)
assert malloc(240 * MIB) and not malloc_ex(96 * MIB, heap=cache)";
    folder.host(&format!("{RECORDING} CUDASIM_CAPACITY=300M"), script).exits(0);
    for file in ["job.trace", "oom.json"] {
        assert_has(&folder.vmmpool("", &format!("report {file}")).out, "Too much live data");
    }
    let row = folder.vmmpool("", "replay job.trace --json --quick").exits(1).json();
    assert!(row["limiting_heap"].is_null());
}

#[test]
fn holes_can_take_a_heap_to_its_limit() {
    let folder = Folder::new();
    let script = "
sieve = heap('sieve')
set_heap_limit(sieve, 420 * MIB)
for block in [malloc_ex(MIB + 512, heap=sieve) for _ in range(400)][::2]:
    free(block)
assert not malloc_ex(150 * MIB, heap=sieve)";
    folder.host(RECORDING, script).exits(0);
    for file in ["job.trace", "oom.json"] {
        let out = folder.vmmpool("", &format!("report {file} -o page.html")).exits(0).out;
        assert_has(&out, "The limit of heap \"sieve\" is too low");
        assert_has(&folder.read("page.html"), "the limit counts whole pages");
    }
}

#[test]
fn the_default_heap_can_have_a_limit_of_its_own() {
    let folder = Folder::new();
    let script = "set_heap_limit(heap('default'), 48 * MIB); assert not malloc(96 * MIB)";
    folder.host(RECORDING, script).exits(0);
    for file in ["job.trace", "oom.json"] {
        assert_eq!(
            folder.vmmpool("", &format!("report {file} -o page.html")).exits(0).out,
            "device 0: The limit of heap \"default\" is too low\nWrote page.html\n"
        );
    }
}

#[test]
fn a_name_stays_text_in_the_trace_in_json_on_the_terminal_and_in_chromium() {
    let folder = Folder::new();
    let name = "</text></title><img src=x>&amp;\"' #%41=é\u{202e}";
    let shown = name.replace('\u{202e}', "\\u{202e}");
    let script = OVER_ITS_LIMIT.replace("'kv cache'", &json!(name).to_string());
    folder.host(RECORDING, &script).exits(0);
    assert_eq!(parse(folder.read("job.trace")).unwrap()[0].heaps, ["default", name]);
    let row = folder.vmmpool("", "replay job.trace --json --quick").exits(1).json();
    assert_eq!((&row["heaps"][1]["name"], &row["limiting_heap"]), (&json!(name), &json!(name)));
    for file in ["job.trace", "oom.json"] {
        let out = folder.vmmpool("", &format!("report {file} -o page.html")).exits(0).out;
        assert!(out.contains(&shown) && !out.contains('\u{202e}'), "{out}");
        let page = inspect(&folder);
        assert_eq!(page["verdicts"], json!([format!("The limit of heap \"{shown}\" is too low")]));
        assert_eq!(page["heaps"], json!([shown, "default"]));
        assert_eq!(page["mapLabels"], json!(["default", shown]));
        assert_eq!((&page["foreign"], &page["overflows"]), (&0.into(), &false.into()));
    }
}

#[test]
fn ten_thousand_heaps_give_a_short_table_and_a_small_page() {
    let folder = Folder::new();
    // A trace has only the heaps that were used, and a limit is the quickest use.
    let script = "
for number in range(10_000):
    request = heap(f'request-{number}')
    set_heap_limit(request, 8 * MIB)
    assert number >= 1000 or malloc_ex(512, heap=request)
malloc_ex(4800 * MIB, heap=heap('weights'))
json.dump(snapshot(), open('saved.json', 'w'))";
    folder.host(RECORDING, script).exits(0);
    for command in ["replay job.trace --quick", "report saved.json -o page.html"] {
        let out = unaligned(&folder.vmmpool("", command).exits(0).out);
        assert_has(&out, "limit\nweights 4.69 GiB");
        assert_has(&out, "15 of 10002 heaps. None of the others held more than 2.00 MiB.");
        assert!(out.lines().count() < 30, "{out}");
    }
    assert!(folder.read("page.html").len() < 1 << 20);
    let page = inspect(&folder);
    assert_eq!(page["heaps"].as_array().unwrap().len(), 15);
    assert_eq!((&page["mapLabels"], &page["overflows"]), (&json!(["weights"]), &false.into()));
}

#[test]
fn a_snapshot_with_a_bad_heap_is_refused() {
    let folder = Folder::new();
    folder.host("", JOB).exits(0);
    for (field, value, cause) in [
        ("/regions/0/heap", json!(4), "belongs to heap 4, which \"heaps\" does not list"),
        ("/heaps/1/name", json!("\u{1b}[2J"), "\"\\u{1b}[2J\" has a control character"),
        ("/heaps/1/name", json!(""), "1 to 63 bytes"),
    ] {
        let mut snapshot: Value = serde_json::from_str(&folder.read("saved.json")).unwrap();
        *snapshot["devices"][0].pointer_mut(field).unwrap() = value;
        folder.write("bad.json", snapshot.to_string());
        assert_has(&folder.vmmpool("", "report bad.json").exits(2).err, cause);
    }
}
