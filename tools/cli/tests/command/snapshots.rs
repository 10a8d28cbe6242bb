//! `pool_snapshot` and `VMMPOOL_OOM_SNAPSHOT`.

use vmmpool_cli::snapshot::{Range, Snapshot, State};

use crate::support::{Folder, MIB, assert_has};

#[test]
fn ranges_fill_their_regions_and_agree_with_the_statistics() {
    let script = "
use_device(0)
main, side = new_stream(), new_stream()
def write(block, stream):
    assert cuda.cudasim_write(stream, block, c_size_t(512)) == 0
blocks = [malloc_ex(96 * MIB, main, tag=tag) for tag in range(1, 8)]
malloc_ex(100, tag=11), malloc_ex(100, tag=12, kind=1), malloc_ex(100, tag=13, kind=2)
for block in blocks[0:6:2]:
    write(block, main)
    free(block, main)
malloc_ex(150 * MIB, main, tag=14)
malloc_ex(90 * MIB, main, tag=15, heap=heap('taker'))
write(blocks[6], side)
assert pool.pool_record_stream(blocks[6], side) == 0
free(blocks[6], main)
print(main.value, json.dumps(snapshot()))";
    let out =
        Folder::new().host("CUDASIM_LATENCY=forever VMMPOOL_REMAP=always", script).exits(0).out;
    let (stream, json) = out.split_once(' ').unwrap();
    let snapshot = Snapshot::parse(json.as_bytes()).unwrap();
    assert_eq!(snapshot.settings["VMMPOOL_REMAP"], "always");
    let [device] = &snapshot.devices[..] else { panic!("not one device") };
    for region in &device.regions {
        let end = region.ranges.iter().fold(region.address, |at, range| {
            assert_eq!(range.address, at);
            at + range.bytes
        });
        assert_eq!(end, region.address + region.bytes);
    }
    let ranges = |state| -> Vec<&Range> {
        device
            .regions
            .iter()
            .flat_map(|region| &region.ranges)
            .filter(|r| r.state == state)
            .collect()
    };
    let stats = device.stats;
    for (state, bytes) in [
        (State::Live, stats.used_bytes),
        (State::Free, stats.free_bytes),
        (State::Pending, stats.pending_bytes),
        (State::Retiring, stats.retiring_bytes),
    ] {
        assert!(bytes > 0, "{state:?}");
        assert_eq!(ranges(state).iter().map(|range| range.bytes).sum::<u64>(), bytes, "{state:?}");
    }
    let mut live = ranges(State::Live);
    live.sort_by_key(|range| range.tag);
    assert_eq!(
        live.iter().map(|range| range.tag.unwrap()).collect::<Vec<_>>(),
        [2, 4, 6, 11, 12, 13, 14, 15]
    );
    assert_eq!((live[0].stream, live[0].requested_bytes), (stream.parse().ok(), Some(96 * MIB)));
    assert!(live[0].age_ns.is_some() && ranges(State::Free).iter().any(|range| range.busy));
    assert!(!ranges(State::Unmapped).is_empty());
}

#[test]
fn a_short_buffer_is_no_failure_and_is_not_overrun() {
    let script = "
malloc(1)
buffer, length = ctypes.create_string_buffer(b'x' * 20, 20), c_size_t()
assert pool.pool_snapshot(0, buffer, c_size_t(10), byref(length)) == 0
assert length.value > 20 and buffer.raw == b'\\0' + b'x' * 19
assert pool.pool_snapshot(0, buffer, c_size_t(10), None) == 3
assert pool.pool_snapshot(2, None, c_size_t(0), byref(length)) == 4
assert [device['device'] for device in snapshot()['devices']] == [0]
assert snapshot(1)['devices'][0]['regions'] == []";
    Folder::new().host("CUDASIM_DEVICES=2", script).exits(0);
}

#[test]
fn only_the_first_out_of_memory_error_is_saved() {
    let folder = Folder::new();
    let settings = "VMMPOOL_OOM_SNAPSHOT=oom.json CUDASIM_CAPACITY=256M";
    folder.host(settings, "assert malloc(200 * MIB)").exits(0);
    assert!(folder.names().is_empty());

    let script = "assert malloc(200 * MIB) and not malloc(100 * MIB) and not malloc(90 * MIB)";
    folder.host(settings, script).exits(0);
    assert_eq!(folder.names(), ["oom.json"]);
    let failure = Snapshot::parse(folder.read("oom.json").as_bytes()).unwrap().failure.unwrap();
    assert_eq!(failure.requested_bytes, 100 * MIB);
    assert_has(&folder.vmmpool("", "report oom.json").exits(0).out, "Too much live data");
    assert_has(&folder.vmmpool("", "replay oom.json").exits(2).err, "VMMPOOL_TRACE");

    let ran = folder.host("VMMPOOL_OOM_SNAPSHOT=/dev/full CUDASIM_CAPACITY=256M", script).exits(0);
    assert_has(&ran.err, "VMMPOOL_OOM_SNAPSHOT");
}
