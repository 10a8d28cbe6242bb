//! The `VMMPOOL_*` variables.

use crate::support::api::refused;
use crate::support::*;

#[test]
fn sizes_are_read_as_people_type_them() {
    for (text, bytes) in [
        ("4194304", 4 * MIB),
        ("4096B", 4096),
        ("64k", 64 * KIB),
        ("512M", 512 * MIB),
        ("512 MB", 512 * MIB),
        ("512Mi", 512 * MIB),
        ("2 GiB", 2 * GIB),
        ("1.5gb", 1536 * MIB),
        (".5G", 512 * MIB),
        (" 1T\r\n", 1024 * GIB),
        ("80%", 8 * GIB),
        ("12.5 %", 1280 * MIB),
        ("none", u64::MAX),
        ("", u64::MAX),
    ] {
        let setup = Setup::pages().ordinary().capacity(10 * GIB).env("VMMPOOL_LIMIT", text);
        setup.run(|rig| assert_eq!(rig.stats().limit_bytes, bytes));
    }
}

#[test]
fn a_bad_value_fails_each_call_with_the_name_and_the_accepted_forms() {
    let sizes =
        ["lots", "-1G", "1,5G", "1.2.3M", "5 XB", "G", "nan", "inf", "101%", "99999999999T"];
    let others = [
        ("PAGE_SIZE", "big", "MiB"),
        ("PAGE_SIZE", "0", "MiB"),
        ("RESERVATION_SIZE", "?", "64G"),
        ("PREALLOCATE", "yes", "GiB"),
        ("MAX_IDLE", "30s", "GiB"),
        ("HEADROOM", "some", "GiB"),
        ("IDLE_TIMEOUT", "1G", "ms"),
        ("IDLE_TIMEOUT", "-5s", "ms"),
        ("IDLE_TIMEOUT", "30", "ms"),
        ("REMAP", "sometimes", "always"),
        ("STREAM_WAITS", "maybe", "never"),
        ("FIXED", "perhaps", "1"),
        ("SANITIZE", "2", "1"),
        ("LOG", "vmmpool=loud", "debug"),
    ];
    for (name, value, form) in sizes.map(|value| ("LIMIT", value, "GiB")).into_iter().chain(others)
    {
        let name = format!("VMMPOOL_{name}");
        Setup::pages().ordinary().env(&name, value).run(|rig| {
            let failure = refused(rig.try_malloc(1, Stream::NULL), Status::INVALID_SETTING);
            failure.says(&[&name, value, form]);
            assert_eq!(rig.pool.stats(0), Err(failure));
            rig.pool.free(0, Stream::NULL).unwrap();
        });
    }
}

#[test]
fn words_and_durations_are_read_in_any_case_and_spacing() {
    for (name, value) in [
        ("REMAP", " Always "),
        ("STREAM_WAITS", "NEVER"),
        ("FIXED", "0"),
        ("FIXED", "True"),
        ("SANITIZE", "off"),
        ("IDLE_TIMEOUT", "500ms"),
        ("IDLE_TIMEOUT", "1.5 S"),
        ("IDLE_TIMEOUT", "5min"),
    ] {
        Setup::pages().ordinary().env(&format!("VMMPOOL_{name}"), value).run(|rig| {
            rig.churn(MIB, Stream::NULL);
        });
    }
}

#[test]
fn pool_set_limit_replaces_the_variable() {
    Setup::pages().limit(PAGE).run(|rig| {
        rig.pool.set_limit(0, u64::MAX).unwrap();
        rig.malloc(GIB, rig.stream());
    });
}

#[test]
fn the_page_size_is_the_size_of_each_handle() {
    for (text, bytes) in [("2M", 2 * MIB), ("64 MiB", 64 * MIB)] {
        Setup::pages().env("VMMPOOL_PAGE_SIZE", text).run(|rig| {
            rig.malloc(3 * bytes - 512, rig.stream());
            let counts = rig.sim.counts();
            assert_eq!((counts.handles, counts.held_bytes), (3, 3 * bytes));
        });
    }
}

#[test]
fn preallocated_memory_serves_any_stream_in_place() {
    Setup::on(&[Backend::Pages, Backend::Slabs]).env("VMMPOOL_PREALLOCATE", 10 * PAGE).run(|rig| {
        rig.malloc(2 * MIB, rig.stream());
        assert_eq!(rig.held(), 10 * PAGE);
        let streams: [Stream; 4] = rig.streams();
        rig.sim.reset_counts();
        for stream in streams {
            rig.malloc(2 * PAGE, stream);
        }
        assert_eq!((rig.sim.counts().memory_calls, rig.stats().stream_waits), (0, 0));
    });
}

#[test]
fn preallocation_stops_at_the_limit_or_the_device() {
    for setup in [Setup::pages().limit(4 * PAGE), Setup::pages().capacity(4 * PAGE)] {
        setup.env("VMMPOOL_PREALLOCATE", GIB).run(|rig| {
            rig.churn(KIB, rig.stream());
            rig.churn(4 * PAGE, rig.stream());
            assert_eq!(rig.sim.counts().peak_held_bytes, 4 * PAGE);
        });
    }
}

#[test]
fn remap_always_moves_before_growing() {
    Setup::pages().env("VMMPOOL_REMAP", "always").run(|rig| {
        let stream = rig.stream();
        rig.fragment(8, 2 * PAGE, stream);
        rig.malloc(8 * PAGE, stream);
        assert_eq!(rig.held(), 16 * PAGE);
    });
}

#[test]
fn remap_never_releases_and_creates_in_place_of_a_move() {
    Setup::pages().capacity(16 * PAGE).env("VMMPOOL_REMAP", "never").run(|rig| {
        let stream = rig.stream();
        rig.fragment(8, 2 * PAGE, stream);
        rig.malloc(8 * PAGE, stream);
        assert_eq!(rig.stats().moves, 0);
    });
}

#[test]
fn stream_waits_always_waits_before_growing() {
    Setup::caching().env("VMMPOOL_STREAM_WAITS", "always").run(|rig| {
        let [one, other] = rig.streams();
        let block = rig.churn(2 * PAGE, one);
        assert_eq!(rig.without_stall(|| rig.malloc(2 * PAGE, other)), block);
        assert_eq!(rig.stats().stream_waits, 1);
    });
}

#[test]
fn stream_waits_never_blocks_the_host_instead() {
    Setup::all().limit(2 * PAGE).env("VMMPOOL_STREAM_WAITS", "never").run(|rig| {
        let [one, other] = rig.streams();
        rig.churn(2 * PAGE, one);
        rig.malloc(2 * PAGE, other);
        assert_eq!(rig.sim.calls("cuStreamWaitEvent"), 0);
        assert!(rig.stats().host_stalls > 0);
    });
}

#[test]
fn busy_streams_wait_before_the_pool_holds_far_more_than_is_used() {
    Setup::caching().run(|rig| {
        for stream in rig.streams::<16>() {
            rig.without_stall(|| rig.churn(GIB, stream));
        }
        assert!(rig.held() <= 3 * GIB + 3 * PAGE, "{:?}", rig.stats());
    });
}

#[test]
fn the_log_is_silent_unless_asked_for() {
    for (filter, speaks) in [
        ("", false),
        ("off", false),
        ("debug", true),
        ("vmmpool=trace", true),
        ("vmmpool::pool=debug", true),
        ("other=trace,vmmpool=off", false),
    ] {
        let outputs = Setup::pages().ordinary().env("VMMPOOL_LOG", filter).run(|rig| {
            eprint!("<log>");
            rig.churn(GIB, rig.stream());
            refused(rig.try_malloc(1000 * GIB, Stream::NULL), Status::OUT_OF_MEMORY);
            rig.trim();
            eprint!("</log>");
        });
        for output in outputs {
            assert_eq!(!output.contains("<log></log>"), speaks, "{filter:?}: {output}");
        }
    }
}

#[test]
fn a_misspelled_name_is_reported_once_with_the_nearest_real_one() {
    let setup = Setup::pages().ordinary().env("VMMPOOL_LIMT", "4G").env("VMMPOOL_REMAP", "auto");
    for output in setup.run(|rig| drop(rig.malloc_many(2, PAGE, rig.stream()))) {
        let said: Vec<_> = output.lines().filter(|line| line.contains("vmmpool:")).collect();
        assert_eq!(said.len(), 1, "{output}");
        assert!(said[0].contains("VMMPOOL_LIMT") && said[0].ends_with("VMMPOOL_LIMIT?"));
    }
}
