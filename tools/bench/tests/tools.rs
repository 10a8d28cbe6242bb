//! The benchmarks, run on a trace whose figures can be worked out on paper. No time is judged.
//! `make test-bench` builds the libraries that they need.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

const BENCH: &str = env!("CARGO_BIN_EXE_vmmpool-bench");
const MIB: u64 = 1 << 20;

/// 100 MiB, and after it 200 MiB again and again. The last is also used on a second stream.
const GROWING: &str = "a 1 104857600 0\nf 1 0\n\
    a 2 209715200 0\nf 2 0\na 3 209715200 0\nf 3 0\na 4 209715200 0\nu 4 1\nf 4 0\n";

struct Folder(PathBuf);

impl Folder {
    fn new(name: &str) -> Self {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("bench {name}"));
        fs::create_dir_all(path.join("empty")).unwrap();
        fs::write(path.join("growing.trace"), GROWING).unwrap();
        fs::write(path.join("README.md"), "Not a trace.").unwrap();
        Self(path)
    }

    fn bench(&self, words: &str) -> Command {
        let mut command = Command::new(BENCH);
        command.current_dir(&self.0).args(words.split(' '));
        command
    }

    fn figures(&self) -> Value {
        serde_json::from_slice(&fs::read(self.0.join("out.json")).unwrap()).unwrap()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn built(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run `make test-bench`"))
}

fn output(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

/// The cells of the first table row that is called `name`, after that name.
fn row<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    let cells = |line: &'a str| line.trim_matches('|').split('|').map(str::trim).collect();
    let mut rows = text.lines().map(cells);
    let found: Option<Vec<_>> = rows.find(|cells: &Vec<_>| cells[0] == name);
    found.unwrap_or_else(|| panic!("no row `{name}` in\n{text}"))[1..].to_vec()
}

#[test]
fn compares_the_pool_with_pytorchs_real_allocators() {
    let folder = Folder::new("peers");
    let mut command = folder.bench("compare --stand-in --json out.json --chart out.svg .");
    command.args(["--torch-peer", &built("TORCH_PEER")]);
    // The caller's own settings must not reach the peers.
    command.env("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True");
    let text = output(command.env("VMMPOOL_REMAP", "auto")).unwrap();
    assert!(text.starts_with("Every figure is from the stand-in driver, not a GPU"));
    assert!(text.contains("Not the default settings: VMMPOOL_REMAP=auto"));

    let all = folder.figures();
    let of = |name: &str| &all["traces"][0]["figures"][name];
    // The default keeps both segments, the others grow in place: by 20 MiB, and by the pool's page.
    assert_eq!(of("default")["roomy"]["held_bytes"], 300 * MIB);
    assert_eq!(of("expandable")["roomy"]["held_bytes"], 200 * MIB);
    let held = of("pool")["roomy"]["held_bytes"].as_u64().unwrap();
    assert!((200 * MIB..264 * MIB).contains(&held), "{held}");
    for name in ["pool", "default", "expandable"] {
        assert_eq!(of(name)["smallest_bytes"], 200 * MIB, "{name}");
        assert!(of(name)["time"]["warm_ns"].is_f64(), "{name}");
    }
    // Two calls of cudaMalloc, at 88 us and 0.1 us for each MiB.
    assert_eq!(of("default")["roomy"]["counts"]["modelled_ms"], 0.206);
    assert_eq!(row(&text, "Tight: completes")[2], "met");
    assert_eq!(row(&text, "Held, `llama7b-fsdp`")[2], "not measured");
    let verdict = if held > 204 * MIB { "MISSED" } else { "met" };
    assert_eq!(row(&text, "Held, median")[2], verdict);

    let chart = fs::read_to_string(folder.0.join("out.svg")).unwrap();
    assert!(chart.contains(">growing<") && chart.contains("not a GPU"));
}

#[test]
fn a_loop_that_empties_the_cache_pays_again_at_each_step() {
    let folder = Folder::new("empty_cache");
    let step = |id| format!("m step\na {id} 104857600 0\nf {id} 0\ns 0\n");
    fs::write(folder.0.join("loop.trace"), [1, 2, 3].map(step).concat()).unwrap();
    let mut command = folder.bench("compare --stand-in --figures empty-cache --json out.json .");
    let text = output(command.args(["--torch-peer", &built("TORCH_PEER")])).unwrap();

    let all = folder.figures();
    let [growing, looping] = [0, 1].map(|index| &all["traces"][index]["figures"]);
    assert!(growing["pool"]["empty_cache"].is_null(), "a trace without steps is no loop");
    let ms = |name: &str, run: &str| looping[name][run]["counts"]["modelled_ms"].as_f64().unwrap();
    // Three calls of cudaMalloc at 98 us, and two of cudaFree at 112 us.
    assert_eq!(ms("default", "empty_cache"), 0.518);
    for name in ["pool", "expandable"] {
        assert!(ms(name, "empty_cache") > 2.0 * ms(name, "roomy"), "{name}");
    }
    let verdict = if ms("pool", "empty_cache") > 2.0 * 0.518 { "MISSED" } else { "met" };
    assert_eq!(row(&text, "The same with `empty_cache` at each step")[2], verdict);
}

#[test]
fn on_a_gpu_it_adds_cudas_allocators_and_counts_by_free_memory() {
    let folder = Folder::new("gpu");
    output(&mut folder.bench("compare --stand-in --json out.json .")).unwrap();
    let counted = folder.figures();
    let mut command = folder.bench("compare --json out.json .");
    command.env("LD_LIBRARY_PATH", Path::new(BENCH).with_file_name("sim"));
    let text = output(&mut command).unwrap();
    assert!(text.starts_with("Every figure is from the stand-in driver, used as a GPU"));

    let all = folder.figures();
    let of = |all: &Value, name: &str| all["traces"][0]["figures"][name].clone();
    for figure in ["/roomy/held_bytes", "/smallest_bytes"] {
        let (asked, counted) = (of(&all, "pool"), of(&counted, "pool"));
        assert_eq!(asked.pointer(figure).unwrap(), counted.pointer(figure).unwrap());
        assert_eq!(*of(&all, "malloc").pointer(figure).unwrap(), 200 * MIB);
    }
    assert!(of(&all, "malloc-async")["time"]["all_ns"].is_f64());
}

#[test]
fn a_sweep_changes_the_library() {
    let folder = Folder::new("sweep");
    let sweep = |library: &Path| {
        let mut command = folder.bench("sweep --vary first_page_mib=2,128 . --library");
        command.arg(library).args(["--torch-peer", &built("TORCH_PEER")]);
        let tuning = concat!(env!("CARGO_MANIFEST_DIR"), "/../../src/tuning.rs");
        output(command.args(["--tuning", tuning]))
    };
    let text = sweep(built("SWEEP_LIBRARY").as_ref()).unwrap();
    assert_eq!(row(&text, "first_page_mib = 2")[0], "1.0000");
    assert_eq!(row(&text, "first_page_mib = 128")[0], "1.2800 !");

    let error = sweep(&Path::new(BENCH).with_file_name("libvmmpool.so")).unwrap_err();
    assert!(error.contains("without `--features sweep`"), "{error}");
}

#[test]
fn bounds_name_the_trace_and_the_figure_that_moved() {
    let folder = Folder::new("bounds");
    let write = |name: &str, mebibytes: &[u64]| {
        let lines =
            mebibytes.iter().zip(1..).map(|(size, id)| format!("a {id} {} 0\n", size * MIB));
        fs::write(folder.0.join(name), lines.collect::<String>()).unwrap();
    };
    let check = || output(&mut folder.bench("bounds ."));
    let fails_with = |part: &str| {
        let error = check().unwrap_err();
        assert!(error.contains(part) && !error.contains("growing"), "{part}: {error}");
    };
    write("empty/below.trace", &[1024; 2]);
    output(&mut folder.bench("bounds --record .")).unwrap();
    // The caller's own settings must not reach the pool.
    let text = output(folder.bench("bounds .").env("VMMPOOL_LIMIT", "1G")).unwrap();
    assert!(text.contains("all 4 replays"), "{text}");

    for (blocks, way) in [(4, "rose"), (1, "fell")] {
        write("empty/below.trace", &vec![1024; blocks]);
        for rule in ["ordinary", "stream-bound"] {
            for figure in ["held MiB", "driver memory calls", "smallest device MiB"] {
                fails_with(&format!("empty/below, {rule}: {figure} {way} from"));
            }
        }
    }
    fs::rename(folder.0.join("empty/below.trace"), folder.0.join("new.trace")).unwrap();
    fails_with("empty/below, ordinary: the trace is gone");
    fails_with("new, ordinary: has no bounds");
    fs::write(folder.0.join("bounds.txt"), "new ordinary 1 2\n").unwrap();
    fails_with("`new ordinary 1 2` is no record");
}

#[test]
fn every_microbenchmark_runs_and_those_that_count_meet_their_targets() {
    let text = output(&mut Folder::new("micro").bench("micro --quick")).unwrap();
    for claim in ["The most blocks cost", "No miss makes", "Once they are known", "At most 128"] {
        let line = text.lines().find(|line| line.starts_with(claim));
        assert!(line.is_some_and(|line| line.ends_with(": met.")), "{text}");
    }
    assert_eq!(row(&text, "registered")[..2], ["none", "none"]);
    assert!(row(&text, "ordinary")[1].contains("cuEventRecord"));
}

#[test]
fn says_what_is_wrong_with_its_arguments() {
    let folder = Folder::new("errors");
    for (words, cause) in [
        ("compare missing", "missing does not exist"),
        ("compare empty", "empty has no *.trace"),
        ("compare --stand-in README.md", "README.md"),
        ("compare --stand-in --allocators default .", "--torch-peer"),
    ] {
        let error = output(&mut folder.bench(words)).unwrap_err();
        assert!(error.contains(cause), "{words}: {error}");
    }
}

#[test]
fn a_models_sleep_costs_no_more_than_with_one_handle_for_each_tensor() {
    let text = output(&mut Folder::new("sleep").bench("sleep")).unwrap();
    for cycle in ["first, total", "later, total"] {
        assert_eq!(row(&text, cycle)[4], "met", "{text}");
    }
    // Llama 2 7B has 6,738,415,616 parameters. Each has two bytes, which go both ways.
    assert!(row(&text, "later, weights")[2].starts_with("25705 / "), "{text}");
    // Seven calls for each of 32 tensors.
    assert!(row(&text, "later, cache")[0].ends_with(" / 224"), "{text}");
}
