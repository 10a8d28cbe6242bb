//! Names and metadata may hold any bytes, and stay text wherever they are shown.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use crate::support::{Folder, VMMPOOL, assert_has, parse};

const ACTIVE: [char; 4] = ['\x1b', '\r', '\u{9b}', '\u{202e}'];

#[test]
fn control_characters_reach_neither_the_terminal_nor_json_nor_the_page() {
    let folder = Folder::new();
    folder.python(
        r"
import os
odd = 'e\u0301\x1b[2J\r\n\x9b\u202e<b>'
os.mkdir('ranks')
job = fragmented(300, [{'name': odd, 'filename': 'a.py', 'line': 3}])
job['allocator_settings']['PYTORCH_CUDA_ALLOC_CONF'] = odd + ':1'
pickle.dump(job, open('ranks/' + odd, 'wb'))
pickle.dump(snapshot([], [entry('alloc', 0, 1) | {'size': odd}]), open('ranks/bad' + odd, 'wb'))",
    );
    let shown = "e\u{301}\\u{1b}[2J\\r\\n\\u{9b}\\u{202e}";
    for command in ["replay ranks --quick", "report ranks"] {
        let ran = folder.vmmpool("", command).exits(2);
        for stream in [&ran.out, &ran.err] {
            assert_has(stream, shown);
            assert!(!stream.contains(ACTIVE), "{stream:?}");
        }
    }
    let page = folder.read("ranks.html");
    assert_has(&page, &format!("a.py:3 {shown}&lt;b&gt;"));
    assert!(!page.contains(ACTIVE) && !page.contains("<b>"));

    let ran = folder.vmmpool("", "replay ranks --quick --json");
    assert!(!ran.out.contains(ACTIVE));
    assert_eq!(ran.json()["file"], "ranks/e\u{301}\x1b[2J\r\n\u{9b}\u{202e}<b>");
}

#[test]
fn names_and_metadata_need_not_be_utf8() {
    let folder = Folder::new();
    folder.python(
        r"
job = fragmented(130, [{'name': 'step', 'filename': 'caf\udce9.py', 'line': 3}])
job['allocator_settings']['PYTORCH_CUDA_ALLOC_CONF'] = job['note'] = '\udce9'
pickle.dump(job, open(b'm\xe9moire', 'wb'))
json.dump(job, open('escaped', 'w'))
json.dump(job, open('raw', 'w', encoding='utf-8', errors='surrogateescape'), ensure_ascii=False)",
    );
    let name = OsStr::from_bytes(b"m\xe9moire");
    for file in [name, "escaped".as_ref(), "raw".as_ref()] {
        let traces = parse(fs::read(folder.0.join(file)).unwrap()).unwrap();
        let line = &traces[0].blocks[0].frames.as_ref().unwrap()[0];
        assert!(line.starts_with("caf\u{fffd}") && line.ends_with(".py:3 step"), "{line}");
    }
    let ran = folder.run(Command::new(VMMPOOL).arg("report").arg(name), "").exits(0);
    assert_has(&ran.out, "Wrote m\\xe9moire.html");
    assert!(folder.0.join(name).with_extension("html").exists());
}
