//! A folder with a file for each rank.

use serde_json::json;

use crate::report::inspect;
use crate::support::{Folder, assert_has};

/// Rank 1 does not fit, rank 3 died though the pool would serve it, and rank 2 needs the most.
fn ranks() -> Folder {
    let folder = Folder::new();
    folder.python(
        "
import os
os.makedirs('ranks/logs')
large = snapshot([], [], [], [entry('alloc', 0, 900), *free(0, 900)])
for rank, job in enumerate([training(), fragmented(300), large, fragmented(130)]):
    pickle.dump(job, open(f'ranks/rank{rank}', 'wb'))
open('ranks/train.log', 'w').write('epoch 1')
open('ranks/config.json', 'w').write('{}')",
    );
    folder
}

#[test]
fn the_worst_comes_first_and_other_files_are_passed_over() {
    let folder = ranks();
    let ran = folder.vmmpool("", "replay ranks/ --quick --json").exits(1);
    let order = ["ranks/rank1", "ranks/rank3", "ranks/rank2", "ranks/rank0"];
    assert!(ran.json_lines().iter().map(|row| &row["file"]).eq(order), "{}", ran.out);
    for other in ["config.json", "logs", "train.log"] {
        assert_has(&ran.err, &format!("passed over ranks/{other}"));
    }
    let one = folder.vmmpool("", "replay ranks --quick --json --device 2").exits(0);
    assert_eq!(one.json()["file"], "ranks/rank2");
    assert_has(&folder.vmmpool("", "replay ranks/logs").exits(2).err, "there is no recording");
    assert_has(&folder.vmmpool("", "report ranks -o ranks/rank0").exits(2).err, "would replace");
}

#[test]
fn a_damaged_rank_is_an_error_that_hides_no_other() {
    let folder = ranks();
    folder.write("ranks/rank4", b"\x80\x04}");
    let ran = folder.vmmpool("", "report ranks -o page.html").exits(2);
    assert_has(&ran.err, "ranks/rank4: the pickle is cut short");
    assert!(ran.out.starts_with("rank1, device 0: Too much live data"), "{}", ran.out);
    assert_has(&folder.read("page.html"), "Left out: ranks/rank4");
    let page = inspect(&folder);
    let verdicts = ["Too much live data", "The pool gets past this request", "It fits", "It fits"];
    assert_eq!((&page["verdicts"], &page["overflows"]), (&json!(verdicts), &json!(false)));
}

#[test]
fn a_runs_logs_and_notes_are_no_damaged_ranks() {
    let folder = Folder::new();
    folder.python("import os, tarfile\nos.mkdir('run')\nwith tarfile.open('run/old.tgz', 'w:gz') as tar: tar.addfile(tarfile.TarInfo('a'))");
    folder.write("run/rank0", "a 1 4096 0\n");
    let others = [
        ("stdout.log", "[rank0]: Traceback\n"),
        ("stderr.log", ""),
        ("metrics.jsonl", "{\"loss\": 2}\n{\"loss\": 1}\n"),
        ("loss.txt", "0 1.5\n"),
        ("README.md", "# Notes\nA run that died\n"),
    ];
    for (name, text) in others {
        folder.write(&format!("run/{name}"), text);
    }
    let ran = folder.vmmpool("", "replay run --quick").exits(0);
    for (name, _) in others {
        assert_has(&ran.err, &format!("passed over run/{name}"));
    }
    assert_has(&ran.err, "old.tgz: this is a tar archive");
    for damaged in ["", "{\"segments\": []}{\"segments\": []}"] {
        folder.write("run/rank1", damaged);
        assert_has(&folder.vmmpool("", "replay run --quick").exits(2).err, "vmmpool: run/rank1: ");
    }
}
