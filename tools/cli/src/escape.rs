//! Keeps text from a file from acting on a terminal, or from hiding or reordering what is around it.

use std::fmt::Write;

const EXCERPT_CHARACTERS: usize = 200;

/// Writes control and invisible characters as `\n` or `\u{202e}`. Doing it twice changes nothing.
pub fn text(raw: &str) -> String {
    replacing_invisible(raw, |out, character| out.extend(character.escape_debug()))
}

/// The same for a message that may quote any amount of a file. Its end often says where.
pub fn excerpt(raw: &str) -> String {
    let length = raw.chars().count();
    if length <= EXCERPT_CHARACTERS {
        return text(raw);
    }
    let start = raw.chars().take(EXCERPT_CHARACTERS / 2);
    let end = raw.chars().skip(length - EXCERPT_CHARACTERS / 2);
    text(&start.chain(['…']).chain(end).collect::<String>())
}

/// Escapes the invisible characters that JSON allows in a string. The value stays the same.
pub fn json(line: &str) -> String {
    replacing_invisible(line, |out, character| {
        for unit in character.encode_utf16(&mut [0; 2]) {
            let _ = write!(out, "\\u{unit:04x}");
        }
    })
}

/// A file's name, with each byte that is not UTF-8 as `\xe9`, so that two names stay apart.
pub fn bytes(name: &[u8]) -> String {
    name.utf8_chunks().fold(String::new(), |text, chunk| {
        format!("{text}{}{}", chunk.valid(), chunk.invalid().escape_ascii())
    })
}

fn replacing_invisible(raw: &str, replace: impl Fn(&mut String, char)) -> String {
    // After a letter, the standard library leaves a combining mark alone.
    let is_visible = |character: char| {
        matches!(character, ' '..='~') || format!("a{character}").escape_debug().count() == 2
    };
    let mut out = String::with_capacity(raw.len());
    for character in raw.chars() {
        if is_visible(character) { out.push(character) } else { replace(&mut out, character) }
    }
    out
}
