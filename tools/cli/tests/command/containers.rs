//! One snapshot, saved in each way that people save them.

use std::fs;

use crate::support::{Folder, MIB, assert_has, parse};

/// The two layouts of `torch.save` are written by hand, because importing PyTorch takes seconds.
const SAVE: &str = r#"
import gzip, zipfile
job = training()
def archive(name, members):
    with zipfile.ZipFile(name, 'w', zipfile.ZIP_DEFLATED) as out:
        for member, contents in members.items():
            out.writestr(member, contents)
pickle.dump(job, open('clean', 'wb'))
json.dump(job, open('json', 'w'), indent=1, sort_keys=True)
json.dump(job, gzip.open('json.gz', 'wt'))
archive('saved', {'job/data.pkl': pickle.dumps(job, 2), 'job/byteorder': 'little', 'job/version': '3'})
parts = (0x1950A86A20F9469CFC6C, 1001, {'little_endian': True}, job, [])
open('old', 'wb').write(b''.join(pickle.dumps(part, 2) for part in parts))
archive('zip', {'a/': '', 'a/job': pickle.dumps(job), '__MACOSX/a/._job': b'\0\5\x16\7'})
archive('nested', {'job.pt': open('saved', 'rb').read()})
open('cut', 'wb').write(open('zip', 'rb').read()[:300])
zipped = bytearray(gzip.compress(pickle.dumps(job)))
zipped[-8] ^= 1
open('checksum', 'wb').write(zipped)"#;

#[test]
fn each_gives_what_the_pickle_gives() {
    let folder = Folder::new();
    folder.python(SAVE);
    let read = |name: &str| parse(fs::read(folder.0.join(name)).unwrap());
    let clean = read("clean").unwrap();
    for name in ["json", "json.gz", "saved", "old"] {
        assert_eq!(read(name).as_ref(), Ok(&clean), "{name}");
    }
    let ran = folder.vmmpool("", "replay saved zip nested --quick --json").exits(0);
    let rows = ran.json_lines();
    assert!(rows.iter().map(|row| &row["file"]).eq(["saved", "zip/a/job", "nested/job.pt"]));
    assert!(rows.iter().all(|row| row["peak_live_bytes"] == 127 * MIB));
    assert_eq!(ran.err, "");

    assert_has(&folder.vmmpool("", "replay cut").exits(2).err, "cut short");
    assert_has(&read("checksum").unwrap_err(), "checksum");
}

#[test]
fn other_json_is_refused_with_the_cause() {
    for (json, cause) in [
        ("{\"weights\": []}", "it has no \"format\", \"segments\" or \"traceEvents\""),
        ("[1, 2]", "not a list of segments"),
        ("{\"segments\": [", "cut short"),
        ("{\"segments\": [], \"device_traces\": [[{\"size\": 1}]]}", "missing field `action`"),
    ] {
        assert_has(&parse(json).unwrap_err(), cause);
    }
}
