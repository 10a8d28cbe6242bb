//! The progress bar. It is drawn only on a terminal, and leaves nothing behind.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn bar(doing: &str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{bar:30}] {percent}%");
    ProgressBar::new(length)
        .with_style(style.expect("the template is valid").progress_chars("=> "))
        .with_message(doing.to_owned())
        .with_finish(ProgressFinish::AndClear)
}
