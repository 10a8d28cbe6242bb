//! Putting text into HTML.

use vmmpool_cli::escape;

/// Appends formatted markup to a `String`.
macro_rules! put {
    ($out:expr, $($format:tt)*) => {
        $out.push_str(&format!($($format)*))
    };
}
pub(super) use put;

/// Text that stays text, in an element or in a quoted attribute.
pub fn text(raw: &str) -> String {
    let raw = raw.split('\n').map(escape::text).collect::<Vec<_>>().join("\n");
    raw.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A key to colours: each entry is a style class and its label.
pub fn legend<'a>(entries: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let entry = |(class, label)| format!("<li><i class=\"{class}\"></i>{label}</li>");
    format!("<ul class=\"legend\">{}</ul>", entries.into_iter().map(entry).collect::<String>())
}
