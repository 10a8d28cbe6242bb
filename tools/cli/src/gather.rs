//! Works through the files at a path. One bad rank does not hide the others, and is never silent.

use std::path::Path;

use anyhow::{Result, anyhow};
use vmmpool_cli::input::{self, File, Input, OtherFormat};

use crate::complain;

pub struct Gathered<T> {
    pub results: Vec<T>,
    /// How many files gave them.
    pub files: usize,
    /// The errors, which have been printed. A folder's other files, such as logs, are none.
    pub errors: Vec<String>,
}

/// In a folder, `device` picks the ranks that have it.
pub fn gather<T>(
    path: &Path,
    device: Option<u32>,
    mut work: impl FnMut(&File, Input) -> Result<Vec<T>>,
) -> Gathered<T> {
    let (mut results, mut files, mut errors) = (Vec::new(), 0, Vec::new());
    let mut fail = |error: anyhow::Error| {
        complain(&error);
        errors.push(format!("{error:#}"));
    };
    let mut has_failed = false;
    input::each_file(path, &mut |file, input| {
        let is_member = file.member.is_some();
        if let (true, Some(device), Ok(input)) = (is_member, device, &input)
            && !input.has_device(device)
        {
            return;
        }
        match input.and_then(|input| work(&file, input)) {
            Ok(new) => {
                results.extend(new);
                files += 1;
            }
            Err(error) if is_member && error.is::<OtherFormat>() => {
                complain(&anyhow!("passed over {}: {error}", file.path));
            }
            Err(error) => {
                has_failed = true;
                fail(error.context(file.path));
            }
        }
    });
    if files == 0 && !has_failed {
        let which = device.map(|device| format!(" of device {device}")).unwrap_or_default();
        fail(anyhow!("{}: there is no recording{which} in it", path.display()));
    }
    Gathered { results, files, errors }
}
