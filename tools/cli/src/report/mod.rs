//! `vmmpool report`: one HTML page that says where the memory went.

mod chart;
mod finding;
mod headline;
mod html;
mod map;
mod page;
mod part;
mod state;
mod verdict;

use std::cmp::Reverse;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use vmmpool_cli::escape;
use vmmpool_cli::size::show;
use vmmpool_cli::state::HOW_TO_RECORD;

use crate::EXIT_ERROR;
use crate::dry_run::Method;
use crate::gather::gather;
use part::{Content, Part};

#[derive(clap::Args)]
#[command(after_help = "VMMPOOL_* settings apply to the replay.\n\
    Exit status: 0 once the page is written, whatever it says; 2 on an error, in any file.")]
pub struct Args {
    /// A trace, a snapshot, PyTorch's profile, RMM's log, or a folder or a zip file of them
    file: PathBuf,
    /// The page to write [default: the file's name with .html added, in the current folder]
    #[arg(short, long, value_name = "PAGE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    method: Method,
}

pub fn main(args: Args) -> Result<u8> {
    let input = args.file.canonicalize().unwrap_or_else(|_| args.file.clone());
    let name = args.file.file_name().or(input.file_name()).unwrap_or_default();
    let output = args.output.unwrap_or_else(|| [name, ".html".as_ref()].join("".as_ref()).into());
    if let Ok(old) = output.canonicalize() {
        let is_member = old.parent() == Some(&input) && old.extension() != Some("html".as_ref());
        let output = output.display();
        ensure!(
            old != input && !is_member,
            "the page would replace {output}: give another --output"
        );
    }
    let method = &args.method;
    let mut gathered =
        gather(&args.file, method.device, |file, input| Part::of_each_device(file, input, method));
    let (parts, are_ranks) = (&mut gathered.results, gathered.files > 1);
    if parts.is_empty() {
        return Ok(EXIT_ERROR);
    }
    if are_ranks {
        parts.sort_by_key(|part| Reverse(part.severity()));
    }
    let page = page::render(&escape::bytes(name.as_bytes()), parts, are_ranks, &gathered.errors);
    fs::write(&output, page).with_context(|| format!("cannot write {}", output.display()))?;

    let mut out = io::stdout();
    for part in parts.iter() {
        let (bytes, figure) = part.need();
        let need = if are_ranks { format!(" ({figure} {})", show(bytes)) } else { String::new() };
        writeln!(out, "{}: {}{need}", escape::text(&part.label("device")), part.headline())?;
        let Content::Pool(finding) = &part.content else { continue };
        for caveat in verdict::caveats(finding) {
            writeln!(out, "  {}", escape::text(&caveat))?;
        }
        if let Some(heaps) = finding.heap_table() {
            heaps.print(&mut out)?;
        }
    }
    if parts.iter().any(|part| matches!(part.content, Content::PyTorch(_))) {
        writeln!(out, "{HOW_TO_RECORD}")?;
    }
    writeln!(out, "Wrote {}", escape::text(&escape::bytes(output.as_os_str().as_bytes())))?;
    Ok(if gathered.errors.is_empty() { 0 } else { EXIT_ERROR })
}
