//! `vmmpool report`: its verdicts, and its page in Chromium.

use std::process::Command;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::fuzz::rounds;
use crate::support::{Folder, MIB, VMMPOOL, assert_has, pickle};

/// What `inspect.html` finds in the folder's `page.html`.
pub fn inspect(folder: &Folder) -> Value {
    folder.write("inspect.html", include_str!("inspect.html"));
    let flags = "--headless --no-sandbox --disable-gpu --no-first-run --disable-sync \
        --disable-background-networking --disable-component-update --allow-file-access-from-files \
        --user-data-dir=profile --timeout=60000 --dump-dom";
    let url = format!("file://{}/inspect.html", folder.0.display());
    let dom = folder
        .run(Command::new("chromium").args(flags.split_whitespace()).arg(url), "")
        .exits(0)
        .out;
    let result = dom.split("<pre id=\"result\">").nth(1).unwrap().split("</pre>").next().unwrap();
    serde_json::from_str(result).unwrap_or_else(|_| panic!("{dom}"))
}

/// Keeps every other one of 100 blocks of 4 MiB, and asks for 150 MiB.
fn sieve() -> String {
    let allocations = (0..100).map(|id| format!("a {id} {} 0\n", 4 * MIB));
    let frees = (0..100).step_by(2).map(|id| format!("f {id} 0\n"));
    allocations.chain(frees).collect::<String>() + &format!("a 100 {} 0\n", 150 * MIB)
}

/// A graph uses a block of 100 MiB that is then freed, and as much is asked for again.
const PINNED: &str = "a 1 104857600 1\nf 1 1 graph=7\na 2 104857600 0\n";

#[test]
fn each_cause_gets_its_verdict() {
    let folder = Folder::new();
    folder.write("sieve", sieve());
    folder.write("growing", sieve() + &format!("a 101 {} 0\n", 900 * MIB));
    folder.write("pinned", PINNED);
    folder.write("rescued", pickle("fragmented(130)", 4));
    folder.write("full", pickle("fragmented(300)", 4));
    folder.write("crowded", "d 0 1073741824\na 1 100 0\nx 536870912 0 available=268435456\n");
    for (settings, arguments, verdict) in [
        ("", "sieve", "It fits"),
        ("", "rescued", "The pool gets past this request"),
        ("", "full", "Too much live data"),
        (
            "VMMPOOL_PAGE_SIZE=24M",
            "sieve --capacity 420M --overhead 0",
            "Holes smaller than a page",
        ),
        ("", "growing --capacity 420M --overhead 0", "Too much live data"),
        // The advice for such holes works.
        ("VMMPOOL_PAGE_SIZE=2M", "sieve --capacity 420M --overhead 0", "It fits"),
        ("CUDASIM_VMM=0", "sieve --capacity 450M --overhead 0", "Holes in memory that cannot move"),
        ("", "pinned --capacity 150M --overhead 0", "Work is pending on another stream"),
        ("VMMPOOL_LIMIT=300M", "sieve", "The limit is too low"),
        ("", "crowded", "Memory is held outside the pool"),
    ] {
        let out =
            folder.vmmpool(settings, &format!("report {arguments} -o page.html")).exits(0).out;
        let headline = format!("device 0: {verdict}");
        assert_eq!(out.lines().next(), Some(&*headline), "{settings} {arguments}");
    }
}

#[test]
fn chromium_shows_the_page_and_text_from_the_file_stays_text() {
    let folder = Folder::new();
    let markup = "</pre></title><img src=x onerror=alert(1)>&amp;\"<script>";
    let frames = format!("[{{'name': '{markup}', 'filename': 'a.py', 'line': 3}}]");
    folder.write("<img src=x>", pickle(&format!("fragmented(300, {frames})"), 4));
    folder
        .run(Command::new(VMMPOOL).args(["report", "<img src=x>", "-o", "page.html"]), "")
        .exits(0);
    let page = inspect(&folder);
    assert_eq!(page["title"], "<img src=x>");
    assert_eq!(page["stacks"][0], format!("a.py:3 {markup}"));
    assert_eq!(page["foreign"], 0);
    assert_eq!(page["verdicts"], json!(["Too much live data"]));
    assert_eq!(page["figures"][0], "Peak live 500.00 MiB");
    assert_eq!(page["figures"][3], "PyTorch reserved 400.00 MiB");
    assert_eq!(page["sizes"], json!(["100.00 MiB", "100.00 MiB"]));
    assert_eq!((&page["unfolds"], &page["overflows"]), (&true.into(), &false.into()));
    let curves: Vec<f64> = serde_json::from_value(page["curves"].clone()).unwrap();
    assert!(curves[0] >= curves[1] && curves[1] >= curves[2] && curves[2] > 200.0, "{curves:?}");
}

#[test]
fn chromium_draws_a_pool_snapshots_map_to_scale() {
    let folder = Folder::new();
    let script = "
holes = [(malloc(6 * MIB), malloc(18 * MIB))[1] for _ in range(20)]
for block in holes:
    free(block)
saved = snapshot()
saved['settings']['<img src=x>'] = saved['devices'][0]['backend'] = '<img src=x>'
json.dump(saved, open('saved.json', 'w'))";
    folder.host("", script).exits(0);
    folder.vmmpool("", "report saved.json -o page.html").exits(0);
    let page = inspect(&folder);
    assert_eq!(page["verdicts"], json!(["No request had failed"]));
    assert!((page["liveShare"].as_f64().unwrap() - 0.25).abs() < 0.05, "{page}");
    assert_eq!((&page["foreign"], &page["overflows"]), (&0.into(), &false.into()));
}

#[test]
fn a_rescued_job_is_told_why_pytorch_failed() {
    let folder = Folder::new();
    folder.write("job", pickle("fragmented(130)", 4));
    folder.vmmpool("", "report job").exits(0);
    let cause =
        "asking for 130.00 MiB with 200.00 MiB live. PyTorch had another 200.00 MiB reserved";
    assert_has(&folder.read("job.html"), cause);
    assert_has(&folder.read("job.html"), "The request came from");
}

#[test]
fn a_stack_of_the_backward_pass_is_folded_to_its_operation() {
    let folder = Folder::new();
    let node = "torch::autograd::generated::MmBackward0::apply";
    let frames =
        format!("[{{'name': name, 'filename': '??'}} for name in ('unwind', '{node}', 'clone')]");
    folder.write("job", pickle(&format!("fragmented(300, {frames})"), 4));
    folder.vmmpool("", "report job").exits(0);
    assert_has(&folder.read("job.html"), &format!("<summary><code>??:0 {node}"));
}

#[test]
fn a_block_that_a_graph_pins_is_pending_on_the_map() {
    let folder = Folder::new();
    folder.write("job", PINNED);
    folder.vmmpool("", "report job --capacity 150M --overhead 0").exits(0);
    let page = folder.read("job.html");
    assert_has(&page, "<path class=\"pending");
    assert!(!page.contains("<path class=\"live"));
}

#[test]
fn the_page_stays_small_for_many_blocks() {
    let folder = Folder::new();
    folder.write("many", (0..100_000).map(|id| format!("a {id} 512 0\n")).collect::<String>());
    folder.vmmpool("", "report many").exits(0);
    assert!(folder.read("many.html").len() < 1 << 20);
}

#[test]
fn the_input_is_never_overwritten() {
    let folder = Folder::new();
    folder.write("sieve", sieve());
    assert_has(&folder.vmmpool("", "report sieve -o ./sieve").exits(2).err, "would replace");
    assert_eq!(folder.read("sieve"), sieve());
}

#[test]
fn a_snapshot_with_absurd_numbers_gets_a_page_or_an_error() {
    let folder = Folder::new();
    let script = "
cache = heap('cache')
set_heap_limit(cache, 100 * MIB)
free(malloc(3 * MIB)); malloc(1); malloc_ex(1, heap=cache); malloc_ex(1 << 40, heap=cache)";
    folder.host("VMMPOOL_OOM_SNAPSHOT=oom.json", script).exits(0);
    let sample = folder.read("oom.json");
    let fields: Vec<_> = sample.split_inclusive(':').collect();
    for seed in 0..rounds(200).min(20_000) {
        let mut rng = Rng::with_seed(seed);
        let change = |field: &&str| match field.trim_start_matches(|c: char| c.is_ascii_digit()) {
            rest if rest.len() < field.len() && rng.u8(..8) == 0 => {
                format!("{}{rest}", rng.choice([0, 1, 1 << 40, 1 << 59, u64::MAX]).unwrap())
            }
            _ => field.to_string(),
        };
        folder.write("odd.json", fields.iter().map(change).collect::<String>());
        let ran = folder.vmmpool("", "report odd.json");
        assert!(matches!(ran.code, Some(0 | 2)), "seed {seed}: {}", ran.err);
    }
}
