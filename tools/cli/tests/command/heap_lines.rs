//! How a trace's heaps are read.

use vmmpool_cli::trace::Event;

use crate::support::{assert_has, parse};

pub const WITH_HEAPS: &str = "v 1\nh 1 weights\nh 12 kv%20cache\nh 3 weights device=1\n\
    a 1 100 0 heap=1\na 2 200 0\nl 4096 heap=12\nx 5000 0 heap=12 available=9\nr 1\nf 1 0\n\
    h 14 weights\na 3 300 0 tag=5 heap=14\nh 5 default\nl 77 heap=5\nl 99\na 4 1 0 heap=5\n\
    a 5 400 0 heap=3 device=1\nl 8 device=1 heap=3\nh 6 default%C3%A9\nr 12\n";

#[test]
fn every_heap_line_is_read() {
    use Event::*;
    let [first, second] = &parse(WITH_HEAPS).unwrap()[..] else { panic!("not two devices") };
    assert_eq!(first.heaps, ["default", "weights", "kv cache", "weights", "defaulté"]);
    #[rustfmt::skip]
    assert_eq!(first.events, [
        DeclareHeap(0), DeclareHeap(1), DeclareHeap(2), Allocate(0), Allocate(1), LimitHeap(2, 4096),
        Refused(2), ReleaseHeap(1), Free(0, Some(0)), DeclareHeap(3), Allocate(3), LimitHeap(0, 77),
        Limit(99), Allocate(4), DeclareHeap(4), ReleaseHeap(2),
    ]);
    assert_eq!(first.blocks.iter().map(|block| block.heap).collect::<Vec<_>>(), [1, 0, 2, 3, 0]);
    assert_eq!(second.heaps, ["default", "weights"]);
    assert_eq!(second.events, [DeclareHeap(0), DeclareHeap(1), Allocate(0), LimitHeap(1, 8)]);
}

#[test]
fn a_name_may_be_escaped_or_typed_as_it_is() {
    let longest = "é".repeat(31) + "x";
    for (word, name) in [
        ("%E9%87%8D%e3%81%bf", "重み"),
        ("重み", "重み"),
        ("a%23%25%3D%20b", "a#%= b"),
        ("%2541", "%41"),
        ("layer/0", "layer/0"),
        ("%EF%BF%BD", "\u{fffd}"),
        (&longest, &longest),
    ] {
        assert_eq!(parse(format!("h 1 {word}\r\na 1 1 0 heap=1\r\n")).unwrap()[0].heaps[1], name);
    }
}

#[test]
fn a_bad_heap_line_is_named_with_its_cause() {
    let start = b"v 1\nh 1 kept\nh 2 gone\nr 2\nh 3 far device=1\nh 4 default\n";
    let too_long = format!("h 9 {}", "é".repeat(32));
    for (line, cause) in [
        (&b"h"[..], "NUMBER is missing"),
        (b"h 9", "NAME is missing"),
        (b"h 9 device=1", "NAME is missing"),
        (b"h weights", "NUMBER must be a whole number"),
        (b"h 0 zero", "at least 1"),
        (b"h 1 again", "heap 1 is already declared"),
        (b"h 2 again", "heap 2 is already declared"),
        (b"h 3 again", "heap 3 is already declared"),
        (b"h 9 kept", "heap 1 of device 0 is already named \"kept\""),
        (b"h 9 two words", "\"words\" does not belong"),
        (b"h 9 100%", "two hex digits"),
        (b"h 9 %4", "two hex digits"),
        (b"h 9 %+1", "two hex digits"),
        ("h 9 %4é".as_bytes(), "two hex digits"),
        (b"h 9 %C3", "must be UTF-8"),
        (b"h 9 caf\xe9", "must be UTF-8"),
        (b"h 9 a%00", "control character"),
        (b"h 9 \x1b[2J", "\"\\u{1b}[2J\" has a control character"),
        (too_long.as_bytes(), "1 to 63 bytes, not 64"),
        (b"a 1 1 0 heap=9", "heap 9 is not declared"),
        (b"a 1 1 0 heap=0", "heap 0 is not declared"),
        (b"a 1 1 0 heap=kept", "heap must be a whole number"),
        (b"a 1 1 0 heap=2", "heap 2, \"gone\", is already released"),
        (b"x 1 0 heap=2", "already released"),
        (b"l 1 heap=2", "already released"),
        (b"a 1 1 0 heap=3", "heap 3 is on device 1, not 0"),
        (b"l 1 heap=1 device=1", "heap 1 is on device 0, not 1"),
        (b"t 0 heap=1", "\"heap=1\" does not belong"),
        (b"r", "NUMBER is missing"),
        (b"r 9", "heap 9 is not declared"),
        (b"r 2", "already released"),
        (b"r 3 device=1", "does not belong"),
        (b"r 4", "the default heap cannot be released"),
    ] {
        let error = parse([start, line, b"\n"].concat()).unwrap_err();
        assert!(error.starts_with("line 7: "), "{error}");
        assert_has(&error, cause);
    }
}

#[test]
fn a_recording_with_heaps_may_stop_at_any_byte() {
    let with_a_block = WITH_HEAPS.find("a 2").unwrap();
    for length in with_a_block..WITH_HEAPS.len() {
        let cut = &WITH_HEAPS[..length];
        assert!(parse(cut).is_ok(), "{cut}");
    }
}
