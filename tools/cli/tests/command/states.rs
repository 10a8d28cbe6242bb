//! The report on a PyTorch snapshot that has no history.

use crate::support::{Folder, assert_has};

#[test]
fn each_reserved_byte_is_accounted_for() {
    let folder = Folder::new();
    folder.python(
        "
segments = [
    segment(0, [(8, 7, 'active_allocated'), (22, 0, 'inactive'), (3, 3, 'active_pending_free')]),
    segment(100, [(40, 0, 'inactive')]),
    segment(200, [(50, 0, 'inactive')]) | {'segment_pool_id': (1, 0)},
    segment(300, [(2, 2, 'active_allocated'), (60, 0, 'inactive')]) | {'is_expandable': True},
    segment(0, [(5, 5, 'active_allocated')], device=3),
]
pickle.dump(snapshot(segments, []), open('state', 'wb'))
json.dump(segments, open('list', 'w'))
json.dump([segments[0] | {'total_size': 1}], open('odd', 'w'))",
    );
    for name in ["state", "list"] {
        let out = folder.vmmpool("", &format!("report {name} -o page.html")).exits(0).out;
        assert_has(&out, "device 0: No history: 10.00 MiB live of 185.00 MiB reserved");
        assert_has(&out, "device 3: No history: 5.00 MiB live of 5.00 MiB reserved");
        assert_has(&out, "_record_memory_history()");
        let page = folder.read("page.html");
        for part in [
            "40.00 MiB is in idle segments",
            "60.00 MiB is free in expandable segments",
            "22.00 MiB is in holes",
            "50.00 MiB is free in the pools of graphs",
            "3.00 MiB is freed, but waits",
            "<td>7.00 MiB</td>",
            "<summary><code>train.py:42 step",
            "_record_memory_history()",
        ] {
            assert_has(&page, part);
        }
    }
    assert_has(
        &folder.vmmpool("", "replay state").exits(2).err,
        "`vmmpool report` shows its state",
    );
    assert_has(&folder.vmmpool("", "report odd").exits(2).err, "but its blocks have");
}
