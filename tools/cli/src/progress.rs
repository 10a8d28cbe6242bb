//! The progress bar. It is drawn only on a terminal, and leaves nothing behind.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn bar(doing: &str, length: u64) -> ProgressBar {
    styled("{msg} [{bar:30}] {percent}%", doing, length)
}

/// For work whose length is not known.
pub struct Counter {
    bar: ProgressBar,
    count: u64,
}

impl Counter {
    pub fn new(things: &str) -> Self {
        Self { bar: styled("{human_pos} {msg}", things, 0), count: 0 }
    }

    pub fn tick(&mut self) {
        self.count += 1;
        // The bar reads the clock at each call.
        if self.count.is_multiple_of(4096) {
            self.bar.set_position(self.count);
        }
    }
}

fn styled(template: &str, message: &str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template);
    ProgressBar::new(length)
        .with_style(style.expect("the template is valid").progress_chars("=> "))
        .with_message(message.to_owned())
        .with_finish(ProgressFinish::AndClear)
}
