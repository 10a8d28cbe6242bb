//! Finds the files at a path: the path itself, or those in a folder or a zip archive.

use std::fs;
use std::io::{BufRead, BufReader, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use zip::ZipArchive;

use super::{Input, OtherFormat, ZIP_MAGIC, parse};
use crate::{escape, progress};

const LOG_ENDINGS: [&str; 4] = [".log", ".out", ".err", ".txt"];

/// Where an input came from. Bytes that are not UTF-8 are written as `\xe9`.
pub struct File {
    pub path: String,
    /// Its name in the folder or the archive, if it is in one.
    pub member: Option<String>,
}

impl File {
    fn inside(&self, name: &[u8]) -> Self {
        let name = escape::bytes(name);
        let path = format!("{}/{name}", self.path.trim_end_matches('/'));
        let member = self.member.iter().map(|outer| format!("{outer}/")).collect::<String>();
        Self { path, member: Some(member + &name) }
    }

    fn read(&self, reader: impl Read, length: u64) -> Result<Input> {
        // Any other empty file may be a rank that died as it wrote its recording.
        let is_log = |name: &String| LOG_ENDINGS.iter().any(|ending| name.ends_with(ending));
        if length == 0 && self.member.as_ref().is_some_and(is_log) {
            bail!(OtherFormat("it is an empty log"));
        }
        let name = self.member.iter().map(|name| format!(" {}", escape::text(name)));
        let doing = format!("reading{}", name.collect::<String>());
        parse(progress::bar(&doing, length).wrap_read(reader), length)
    }
}

type Visit<'a> = dyn FnMut(File, Result<Input>) + 'a;

/// Reads one file at a time, so that a folder takes no more memory than its largest file.
pub fn each_file(path: &Path, visit: &mut Visit) {
    let file = File { path: escape::bytes(path.as_os_str().as_bytes()), member: None };
    if !path.is_dir() {
        return open(path, file, visit);
    }
    let names = fs::read_dir(path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<_> = match names {
        Ok(names) => names,
        Err(error) => return visit(file, Err(error.into())),
    };
    names.sort();
    for name in names.iter().filter(|name| !is_hidden(name.as_bytes())) {
        let (path, member) = (path.join(name), file.inside(name.as_bytes()));
        // Opening a named pipe would wait for ever.
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            visit(member, Err(anyhow!(OtherFormat("only the folder's own files are read"))));
        } else {
            open(&path, member, visit);
        }
    }
}

fn open(path: &Path, file: File, visit: &mut Visit) {
    let mut read = || -> Result<Option<Input>> {
        let mut reader = BufReader::new(fs::File::open(path)?);
        let length = reader.get_ref().metadata()?.len();
        if !reader.fill_buf()?.starts_with(ZIP_MAGIC) {
            return file.read(reader, length).map(Some);
        }
        let mut archive =
            ZipArchive::new(reader).context("the zip file is damaged or cut short")?;
        if let Some(index) = saved_object(&archive) {
            return read_member(&mut archive, index, &file).map(Some);
        }
        for index in 0..archive.len() {
            let name = archive.by_index_raw(index)?.name_raw().to_vec();
            if !name.ends_with(b"/") && !is_hidden(&name) {
                let member = file.inside(&name);
                let input = read_member(&mut archive, index, &member);
                visit(member, input);
            }
        }
        Ok(None)
    };
    if let Some(input) = read().transpose() {
        visit(file, input);
    }
}

fn read_member(
    archive: &mut ZipArchive<impl Read + Seek>,
    index: usize,
    file: &File,
) -> Result<Input> {
    let member = archive.by_index(index)?;
    let length = member.size();
    file.read(member, length)
}

/// The index of the pickle, if `torch.save` wrote the archive.
pub fn saved_object(archive: &ZipArchive<impl Read + Seek>) -> Option<usize> {
    let folder = archive.name_for_index(0)?.split_once('/')?.0;
    archive.index_for_name(&format!("{folder}/version"))?;
    archive.index_for_name(&format!("{folder}/data.pkl"))
}

/// macOS adds such a file to an archive for each one that was asked for.
fn is_hidden(path: &[u8]) -> bool {
    path.rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(b"."))
}
