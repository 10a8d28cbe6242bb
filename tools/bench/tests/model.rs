//! The command's model of PyTorch's allocators, against the real ones on the stand-in.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::Value;
use vmmpool_cli::trace::{Event, TorchAllocator};
use vmmpool_cli::{input, model, replay};

const TOLERANCE: f64 = 0.02;
const ROOMY: u64 = 80 << 30;

/// Compares the peak reserved on a roomy device, and the smallest device. Returns the misses.
fn compare(trace: &Path) -> Vec<String> {
    let name = trace.file_name().unwrap().to_str().unwrap().trim_end_matches(".trace.gz");
    let json = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("model {name}.json"));
    let output = Command::new(env!("CARGO_BIN_EXE_vmmpool-bench"))
        .args("compare --stand-in --allocators default,expandable --figures smallest".split(' '))
        .args(["--torch-peer", &env::var("TORCH_PEER").expect("run `make test-bench`"), "--json"])
        .args([&json, trace])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let real: Value = serde_json::from_slice(&fs::read(json).unwrap()).unwrap();

    let mut trace = input::read(trace).unwrap().remove(0);
    // The benchmark leaves these out.
    trace.events.retain(|event| !matches!(event, Event::Trim(_) | Event::Refused(_)));
    let mut misses = Vec::new();
    for (allocator, key) in
        [(TorchAllocator::Default, "default"), (TorchAllocator::Expandable, "expandable")]
    {
        let real = &real["traces"][0]["figures"][key];
        let held = model::peak_reserved(&trace, allocator, ROOMY, replay::LAG);
        // Fitting is not monotonic, so only the benchmark's own search tries the same devices.
        let fits =
            |bytes| Ok(model::peak_reserved(&trace, allocator, bytes, replay::LAG).is_some());
        let smallest = replay::smallest_device(trace.peak().0, 0, held.unwrap(), fits).unwrap();
        for (figure, modelled, real) in [
            ("held", held, &real["roomy"]["held_bytes"]),
            ("smallest", smallest, &real["smallest_bytes"]),
        ] {
            let error = modelled.unwrap() as f64 / real.as_f64().unwrap() - 1.0;
            let line = format!("{name:24}{key:12}{figure:10}{:+.2}%", 100.0 * error);
            println!("{line}");
            misses.extend((error.abs() > TOLERANCE).then_some(line));
        }
    }
    misses
}

fn traces() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/traces"))
}

#[test]
fn the_model_is_close_on_a_trace_with_holes_and_one_with_streams() {
    for name in ["survivors/survivors-outputs", "tuned-on/offload-train"] {
        assert_eq!(compare(&traces().join(format!("{name}.trace.gz"))), [""; 0]);
    }
}

#[test]
#[ignore = "it takes minutes: run `make check-model`"]
fn the_model_is_close_on_every_trace() {
    let folders = ["", "survivors", "tuned-on", "held-out"];
    let files = folders.iter().flat_map(|folder| fs::read_dir(traces().join(folder)).unwrap());
    let files = files.map(|file| file.unwrap().path());
    let misses: Vec<_> = files
        .filter(|file| file.extension() == Some("gz".as_ref()))
        .flat_map(|file| compare(&file))
        .collect();
    assert_eq!(misses, [""; 0]);
}
