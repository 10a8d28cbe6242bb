//! The trace reader.

use std::fs::File;
use std::io::{Read, Write, repeat};

use flate2::Compression;
use flate2::write::GzEncoder;
use vmmpool_cli::input;
use vmmpool_cli::trace::{Block, Event, Kind};

use crate::support::{Folder, assert_has, parse};

pub const CLEAN: &str = "# a comment\nv 1\nd 0 4096000\nm step\na 7 1000 0\na 9 2000 5\nu 9 0\nf 9 5\n\
    s 5\nx 500 0 available=4000\na 9 64 * kind=managed align=4096 tag=3\nf 9 *\ns *\nt 0\nl 99\n\
    a 1 10 0 device=2\nm other\nf 7 0\n";

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_line_is_read() {
    use Event::*;
    let [first, second] = &parse(CLEAN).unwrap()[..] else { panic!("not two devices") };
    #[rustfmt::skip]
    assert_eq!(first.events, [
        Step, Allocate(0), Allocate(1), Use(1, 0), Free(1, Some(1)), Synchronize(Some(1)), Refused(2),
        Allocate(3), Free(3, None), Synchronize(None), Trim(0), Limit(99), Free(0, Some(0)),
    ]);
    let (kind, stream) = (Kind::Managed, None);
    assert_eq!(
        first.blocks[3],
        Block { bytes: 64, stream, kind, alignment: 4096, tag: 3, ..Block::default() }
    );
    assert_eq!(first.streams, [0, 5]);
    assert_eq!(
        (first.recorded.total_bytes, first.recorded.available_bytes),
        (Some(4096000), Some(4000))
    );
    assert_eq!(first.peak(), (3000, 2));
    assert_eq!((second.device, &second.events[..]), (2, &[Allocate(0)][..]));
}

#[test]
fn the_way_a_file_was_saved_does_not_matter() {
    let clean = parse(CLEAN).unwrap();
    let (head, tail) = CLEAN.as_bytes().split_at(50);
    for variant in [
        CLEAN.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{CLEAN}").into_bytes(),
        CLEAN.replace(' ', "\t").into_bytes(),
        CLEAN.replace(' ', "   ").replace('\n', " \n\n\t\n ").into_bytes(),
        CLEAN.replace('\n', " # why\n").into_bytes(),
        [b"# caf\xe9\n", CLEAN.as_bytes()].concat(),
        gzip(format!("\u{feff}{CLEAN}").as_bytes()),
        [gzip(head), gzip(tail)].concat(),
    ] {
        assert_eq!(parse(&variant).as_ref(), Ok(&clean), "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    for (line, cause) in [
        ("a 2 100", "STREAM is missing"),
        ("a 2 1,000 0", "BYTES must be a whole number"),
        ("a 2 -5 0", "\"-5\""),
        ("a 2 99999999999999999999 0", "below 2^64"),
        ("a 2 18446744073709551615 0", "2^60"),
        ("a 1 100 0", "block 1 is already live"),
        ("f 2 0", "block 2 is not live"),
        ("u 2 0", "block 2 is not live"),
        ("a 2 100 0 7", "\"7\" does not belong"),
        ("a 2 100 0 kind=host", "\"kind=host\" does not belong"),
        ("a 2 100 0 align=3", "power of two"),
        ("a 2 100 0 device=256", "below 256"),
        ("v 2", "reads version 1, not 2"),
        ("alloc\x1b 2", "\"alloc\\u{1b}\" is no event"),
        ("a 2 100 0\ra 3 100 0", "CR alone"),
    ] {
        let error = parse(format!("a 1 100 0\r\n\r\n{line}\r\nf 1 0\r\n")).unwrap_err();
        assert!(error.starts_with("line 3: "), "{error}");
        assert_has(&error, cause);
    }
}

#[test]
fn other_files_are_told_apart() {
    assert_has(&parse("").unwrap_err(), "no allocation");
    assert_has(&parse(b"\xff\xfea\0").unwrap_err(), "UTF-16");
    assert_has(&parse(b"PK\x03\x04").unwrap_err(), "Zip archive");
    assert_has(&parse(r#"{"traceEvents": []}"#).unwrap_err(), "no memory event");
    assert_has(&parse(r#"{"format": "vmmpool-snapshot", "version": 2}"#).unwrap_err(), "version 1");
    let zipped = gzip(CLEAN.as_bytes());
    assert!(parse(&zipped[..zipped.len() - 10]).is_err());
}

#[test]
fn only_a_recording_may_stop_in_the_middle_of_a_line() {
    for (text, events, caveat) in
        [("v 1\na 1 100 0\na 2 1", 1, "cut short"), ("a 1 100 0\nf 1 0", 2, "read as it stands")]
    {
        let trace = parse(text).unwrap().remove(0);
        assert_eq!(trace.events.len(), events);
        assert_has(&trace.recorded.caveats.concat(), caveat);
    }
    assert_has(&parse("v 1\na 1 100 0\na 2 1\n").unwrap_err(), "line 3");
    assert_has(&parse("a 1 100 0\na 2 1").unwrap_err(), "line 2");
    assert_has(&parse("v 1\na 1 100 0\nf 2 0").unwrap_err(), "line 3");
}

#[test]
fn a_recording_may_stop_at_any_byte() {
    let start = "v 1\na 1 100 0\n";
    let rest =
        "a 12 64 * device=1 kind=managed align=4096 tag=3\nu 12 0\nf 12 0\nx 9 0 available=5\n";
    for length in 0..rest.len() {
        parse(format!("{start}{}", &rest[..length])).unwrap();
    }
}

#[test]
fn limits_are_enforced_without_reading_on() {
    let endless_line = b"a 1 1 0\n".chain(repeat(b'7'));
    let error = input::parse(endless_line, 0).map(drop).unwrap_err();
    assert_has(&format!("{error:#}"), "line 2: a line may have at most 64 KiB");

    let streams: String = (0..=8192).map(|stream| format!("s {stream}\n")).collect();
    assert_has(&parse(streams).unwrap_err(), "line 8193: a device may have at most 8192 streams");

    let folder = Folder::new();
    folder.write("sparse", [0x80]);
    let path = folder.0.join("sparse");
    File::options().write(true).open(&path).unwrap().set_len(3 << 30).unwrap();
    let error = input::read(&path).unwrap_err();
    std::fs::remove_file(path).unwrap();
    assert_has(&format!("{error:#}"), "at most 2 GiB");
}
