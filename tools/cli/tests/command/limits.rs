//! Large files: the stated limit, a cap on host memory, and progress.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use crate::support::{Folder, VMMPOOL, assert_has};

/// Only its start takes room on the disk.
fn sparse(folder: &Folder, start: &[u8], length: u64) {
    let mut file = File::create(folder.0.join("large")).unwrap();
    file.write_all(start).unwrap();
    file.set_len(length).unwrap();
}

fn report_in_100_mib(folder: &Folder) -> String {
    let script = "ulimit -c 0; ulimit -v 102400; exec \"$0\" report large";
    folder.run(Command::new("sh").args(["-c", script, VMMPOOL]), "").exits(2).err
}

#[test]
fn a_file_past_the_limit_is_refused_unread() {
    let folder = Folder::new();
    for start in [&b"\x80\x04"[..], b"{"] {
        sparse(&folder, start, (2 << 30) + 1);
        assert_has(&report_in_100_mib(&folder), "at most 2 GiB");
    }
    fs::remove_file(folder.0.join("large")).unwrap();
}

#[test]
fn running_out_of_host_memory_is_explained() {
    let folder = Folder::new();
    folder.write("large", [&b"\x80\x04"[..], &vec![b'N'; 8 << 20]].concat());
    assert_has(&report_in_100_mib(&folder), "ulimit caps host memory at 100.00 MiB");
}

#[test]
fn progress_is_drawn_only_on_a_terminal() {
    let folder = Folder::new();
    folder.write("job", "a 1 4096 0\n");
    let script = "import pty, sys; pty.spawn([sys.argv[1], 'replay', 'job', '--quick'])";
    let out = folder.run(Command::new("python3").args(["-c", script, VMMPOOL]), "TERM=xterm").out;
    assert_has(&out, "reading [");
    assert_has(&out, "trying 80.00 GiB [");
    assert_eq!(folder.vmmpool("", "replay job --quick").exits(0).err, "");
}
