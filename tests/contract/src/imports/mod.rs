//! Imports in the library's `src/` run one way: down the layers, and in no circle.

mod examples;
mod scan;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use tree::{Import, Tree};

/// The top-level modules, from the top. Each may use those below it and those beside it.
const LAYERS: &[&[&str]] = &[
    &["buffer"],
    &["ffi"],
    &["torch"],
    &["api"],
    &["sharing"],
    &["background"],
    &["process"],
    &["record", "snapshot"],
    &["device"],
    &["heap"],
    INDEPENDENT,
    &["driver"],
    &[
        "config",
        "error",
        "fence",
        "hash",
        "lock_free",
        "log",
        "output",
        "stats_fields",
        "sync",
        "tuning",
    ],
    &["abi"],
];

/// These may not use each other.
const INDEPENDENT: &[&str] = &["order", "blocks", "pages"];

#[test]
fn the_librarys_imports_run_one_way() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../src");
    let files = read_sources(&src, &src);
    let tree = Tree::new(files.iter().map(|(name, text)| (name.as_str(), text.as_str())));
    let faults = faults(&tree);
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
    for module in LAYERS.concat() {
        assert!(tree.top_level_modules().any(|name| name == module), "src/ has no {module}");
    }
}

/// Each Rust file's name, relative to `root`, and its text.
fn read_sources(root: &Path, folder: &Path) -> Vec<(String, String)> {
    let mut files = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(read_sources(root, &path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let name = path.strip_prefix(root).unwrap().display().to_string();
            files.push((name, fs::read_to_string(&path).unwrap()));
        }
    }
    files
}

fn faults(tree: &Tree) -> Vec<String> {
    let unlisted = tree.top_level_modules().filter(|module| layer(module).is_none());
    let mut faults: Vec<_> = unlisted.map(|module| format!("{module} is in no layer")).collect();
    let imports = tree.imports();
    faults.extend(imports.iter().filter_map(against_the_layers));
    faults.extend(circles(&imports));
    faults
}

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

fn against_the_layers(import: &Import) -> Option<String> {
    let from = import.from.first()?.as_str();
    let way = match import.through.as_deref() {
        None if import.to.is_empty() => "up to lib.rs".into(),
        Some(to) if layer(to)? < layer(from)? => format!("up to {to}"),
        Some(to) if INDEPENDENT.contains(&from) && INDEPENDENT.contains(&to) => {
            format!("sideways to {to}")
        }
        _ => return None,
    };
    Some(format!("{}: {} runs {way}", import.file, import.path.join("::")))
}

/// The entries of a folder, files and sub-folders alike, with those that each one imports and an
/// example of such an import.
type Graph<'a> = BTreeMap<&'a [String], BTreeMap<&'a [String], &'a Import<'a>>>;

/// Describes a circle through each entry that is in one.
fn circles(imports: &[Import]) -> Vec<String> {
    let mut graph = Graph::new();
    for import @ Import { from, to, .. } in imports {
        // Where one path is the start of the other, the import is between a folder's `mod.rs` and
        // a file in that folder, which may go both ways.
        if let Some(fork) = from.iter().zip(to).position(|(from, to)| from != to) {
            graph.entry(&from[..=fork]).or_default().entry(&to[..=fork]).or_insert(import);
        }
    }
    let mut reported = BTreeSet::new();
    let mut circles = Vec::new();
    for &start in graph.keys() {
        if !reported.contains(start)
            && let Some(steps) = way_between(&graph, start, start, &mut BTreeSet::new())
        {
            reported.extend(steps.iter().map(|step| &step.from[..start.len()]));
            let step = |step: &&Import| format!("{} uses {}", step.file, step.path.join("::"));
            let steps: Vec<_> = steps.iter().rev().map(step).collect();
            circles.push(format!("a circle: {}", steps.join(", ")));
        }
    }
    circles
}

/// The imports that lead from one entry to another, last first.
fn way_between<'a>(
    graph: &Graph<'a>,
    from: &[String],
    goal: &[String],
    seen: &mut BTreeSet<&'a [String]>,
) -> Option<Vec<&'a Import<'a>>> {
    graph.get(from)?.iter().find_map(|(&next, &import)| {
        let mut steps = match next == goal {
            true => Vec::new(),
            false if seen.insert(next) => way_between(graph, next, goal, seen)?,
            false => return None,
        };
        steps.push(import);
        Some(steps)
    })
}
