//! A trace, reduced to the calls that every allocator has.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use vmmpool_cli::input;
use vmmpool_cli::trace::{Block, Event, Trace};

pub struct Workload {
    pub name: String,
    pub trace: Trace,
    pub peak_live: u64,
}

impl Workload {
    /// The same loop, if it called `empty_cache` between its steps. `None` unless it has two steps.
    pub fn with_empty_cache(&self) -> Option<Trace> {
        let (mut events, mut steps) = (Vec::new(), 0);
        for &event in &self.trace.events {
            if matches!(event, Event::Step) {
                events.extend((steps > 0).then_some(Event::Trim(0)));
                steps += 1;
            }
            events.push(event);
        }
        (steps > 1).then(|| Trace { events, ..self.trace.clone() })
    }
}

/// The files among `paths`, and the traces and snapshots in the folders among them.
pub fn files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            ensure!(path.exists(), "{} does not exist", path.display());
            files.push(path.clone());
            continue;
        }
        let entries = fs::read_dir(path).with_context(|| path.display().to_string())?;
        let mut found: Vec<_> = entries.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
        found.retain(|file| name(file).is_some());
        ensure!(
            !found.is_empty(),
            "{} has no *.trace or *.pickle file, plain or gzipped",
            path.display()
        );
        found.sort();
        files.append(&mut found);
    }
    Ok(files)
}

/// The traces and snapshots in a folder and in every folder below it, in no order.
pub fn files_below(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| folder.display().to_string())? {
        let path = entry?.path();
        if path.is_dir() {
            files.append(&mut files_below(&path)?);
        } else if name(&path).is_some() {
            files.push(path);
        }
    }
    Ok(files)
}

fn name(file: &Path) -> Option<&str> {
    let name = file.file_name()?.to_str()?.trim_end_matches(".gz");
    name.strip_suffix(".trace").or(name.strip_suffix(".pickle"))
}

/// One workload for each device in the file, cut to its first `events`.
pub fn read(file: &Path, events: Option<usize>) -> Result<Vec<Workload>> {
    let traces = input::read(file)?;
    let several = traces.len() > 1;
    let name = name(file).map_or_else(|| file.display().to_string(), str::to_owned);
    let workloads = traces.into_iter().map(|mut trace| {
        trace.events.truncate(events.unwrap_or(usize::MAX));
        let trace = reduce(trace);
        Workload {
            name: match several {
                true => format!("{name}, device {}", trace.device),
                false => name.clone(),
            },
            peak_live: trace.peak().0,
            trace,
        }
    });
    Ok(workloads.filter(|workload| workload.peak_live > 0).collect())
}

/// PyTorch's allocator frees only on a block's own stream, and has no kinds, heaps, limits, sleep or
/// `_sync` calls, and its peer makes no captures. So that all get the same calls, none gets those.
fn reduce(mut trace: Trace) -> Trace {
    for block in &mut trace.blocks {
        *block = Block { bytes: block.bytes, stream: block.stream.or(Some(0)), ..Block::default() };
    }
    let mut events = Vec::with_capacity(trace.events.len());
    for &event in &trace.events {
        match event {
            Event::Allocate(id) | Event::Use(id, _) | Event::Release(id) | Event::Free(id, _)
                if trace.block(id).bytes == 0 => {}
            Event::Free(id, order) => {
                let home = trace.block(id).stream;
                match order {
                    None => events.push(Event::Synchronize(None)),
                    Some(stream) if order != home => events.push(Event::Use(id, stream)),
                    Some(_) => {}
                }
                events.push(Event::Free(id, home));
            }
            Event::Refused(_) | Event::Trim(_) | Event::Limit(_) => {}
            Event::DeclareHeap(_) | Event::LimitHeap(..) | Event::ReleaseHeap(_) => {}
            Event::Capture(..) | Event::EndCapture | Event::DestroyGraph(_) | Event::Scratch(_) => {
            }
            Event::Sleep { .. } | Event::Wake(..) | Event::RefusedWake(..) => {}
            _ => events.push(event),
        }
    }
    Trace { events, ..trace }
}
