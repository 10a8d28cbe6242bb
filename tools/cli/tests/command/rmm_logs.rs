//! The CSV that RMM's logging adaptor writes.

use vmmpool_cli::trace::Event::{Allocate, Free, Refused};

use crate::support::{assert_has, parse};

pub const LOG: &str = "\
Thread,Time,Action,Pointer,Size,Stream
71,09:00:00.000001,allocate,0x7f00,100,0x0
71,09:00:00.000002,allocate,(nil),0,0
71,09:00:00.000003,allocate,0x8f00,200,0x2
72,09:00:00.000004,allocate,0x9f00,300,0x2
72,09:00:00.000005,free,0x7f00,100,0x55d0
71,09:00:00.000006,allocate failure,(nil),4000,0x1
";

#[test]
fn each_thread_has_its_own_per_thread_stream() {
    let [trace] = &parse(LOG).unwrap()[..] else { panic!("not one device") };
    assert_eq!(trace.events, [Allocate(0), Allocate(1), Allocate(2), Free(0, Some(3)), Refused(3)]);
    let blocks = trace.blocks.iter().map(|block| (block.bytes, block.stream.unwrap()));
    assert!(blocks.eq([(100, 0), (200, 1), (300, 2), (4000, 0)]));
    assert!(trace.recorded.caveats.is_empty());
    for same in [LOG.replace('\n', "\r\n"), LOG.replace(',', " , "), LOG.trim_end().into()] {
        assert_eq!(&parse(same).unwrap()[0], trace);
    }
}

#[test]
fn a_late_start_and_a_cut_end_are_told() {
    let late = parse(format!("{LOG}71,09:00:01,free,0xaf00,50,0x0\n")).unwrap();
    assert_eq!(late[0].peak().0, 4550);
    assert_has(&late[0].recorded.caveats[0], "began late: it frees 50 B");
    for cut in ["71,09:0", "71,09:00:01,allocate,0xaf00,5", "71,09:00:01,allocate,0xaf00,50,"] {
        let traces = parse(format!("{LOG}{cut}")).unwrap();
        assert_eq!(traces[0].blocks.len(), 4);
        assert_has(&traces[0].recorded.caveats[0], "Line 8, the last, is cut short");
    }
}

#[test]
fn a_bad_row_is_refused_with_its_line() {
    for (old, new, cause) in [
        (",200,", ",2e2,", "line 4: Size must be a whole number"),
        (",200,", ",2,000,", "line 4: a row must have the header's 6 fields"),
        (",200,0x2", "", "line 4: a row must have"),
        ("0x8f00", "36608", "line 4: Pointer must be hexadecimal"),
        ("0x8f00", "0x7f00", "line 4: 0x7f00 is already live"),
        ("free", "release", "line 6: Action must be"),
        ("Size", "Bytes", "there is no column Size"),
    ] {
        assert_has(&parse(LOG.replace(old, new)).unwrap_err(), cause);
    }
}
