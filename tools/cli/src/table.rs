//! A table for the terminal.

use std::io::{self, Write};

/// Prints rows of (heading, cell). The first column is flush left, and one that is empty in every
/// row is left out.
pub fn print(out: &mut impl Write, rows: &[Vec<(&str, Option<String>)>]) -> io::Result<()> {
    let mut lines = vec![String::new(); rows.len() + 1];
    for column in 0..rows.first().map_or(0, Vec::len) {
        if rows.iter().all(|row| row[column].1.is_none()) {
            continue;
        }
        let cells = rows.iter().map(|row| row[column].1.as_deref().unwrap_or("-"));
        let cells: Vec<_> = [rows[0][column].0].into_iter().chain(cells).collect();
        let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
        for (line, cell) in lines.iter_mut().zip(cells) {
            *line +=
                &if column == 0 { format!("{cell:width$}") } else { format!("  {cell:>width$}") };
        }
    }
    lines.iter().try_for_each(|line| writeln!(out, "{line}"))
}
