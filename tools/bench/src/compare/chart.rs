//! The chart: a row for each trace, a panel for each figure and a mark for each allocator.

use std::fmt::{self, Write};

use super::Contender;
use super::measure::Row;

const NAMES_WIDTH: f64 = 190.0;
const PANEL_WIDTH: f64 = 250.0;
const GAP: f64 = 30.0;
const TOP: f64 = 96.0;
const ROW_HEIGHT: f64 = 21.0;

struct Panel {
    title: &'static str,
    value: fn(&Row, Contender) -> Option<f64>,
    /// The first is the left end of a logarithmic axis, and the last its right end.
    ticks: &'static [f64],
    label: fn(f64) -> String,
}

const PANELS: [Panel; 3] = [
    Panel {
        title: "Held beyond peak live bytes",
        value: |row, of| Some((row.held(of)? - 1.0) * 100.0),
        ticks: &[0.1, 1.0, 10.0, 100.0, 400.0],
        label: |value| format!("{value}%"),
    },
    Panel {
        title: "Smallest device, beyond peak live bytes",
        value: |row, of| Some((row.smallest(of)? - 1.0) * 100.0),
        ticks: &[0.01, 0.1, 1.0, 10.0, 200.0],
        label: |value| format!("{value}%"),
    },
    Panel {
        title: "Warm time an operation",
        value: |row, of| Some(row.time(of)?.warm_ns).filter(|ns| ns.is_finite()),
        ticks: &[10.0, 30.0, 100.0, 300.0, 1000.0],
        label: |value| format!("{value} ns"),
    },
];

/// The shapes differ as well as the colours.
fn mark(svg: &mut String, contender: Contender, x: f64, y: f64) -> fmt::Result {
    let (path, paint) = match contender {
        Contender::Pool => ("m-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0", "fill='#0072b2'"),
        Contender::Default => ("m-4-4h8v8h-8z", "fill='#999'"),
        Contender::Expandable => ("m0-6l6 6l-6 6l-6-6z", "fill='#e69f00'"),
        Contender::Malloc => ("m0-5l5 9h-10z", "fill='#cc79a7'"),
        Contender::MallocAsync => ("m0 5l5-9h-10z", "fill='#009e73'"),
    };
    writeln!(svg, "<path d='M{x:.1} {y:.1}{path}' {paint}/>")
}

fn text(svg: &mut String, (x, y): (f64, f64), style: &str, words: &str) -> fmt::Result {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    writeln!(svg, "<text x='{x:.1}' y='{y:.1}' {style}>{words}</text>")
}

pub fn draw(rows: &[Row], contenders: &[Contender], driver: &str) -> Result<String, fmt::Error> {
    let has_values = |panel: &&Panel| {
        let mut cells = rows.iter().flat_map(|row| contenders.iter().map(move |&of| (row, of)));
        cells.any(|(row, of)| (panel.value)(row, of).is_some())
    };
    let panels: Vec<_> = PANELS.iter().filter(has_values).collect();
    let width = NAMES_WIDTH + panels.len().max(2) as f64 * (PANEL_WIDTH + GAP);
    let bottom = TOP + (rows.len() as f64 - 0.5) * ROW_HEIGHT;
    let row_y = |index: usize| TOP + index as f64 * ROW_HEIGHT;

    let mut out = String::new();
    let svg = &mut out;
    writeln!(
        svg,
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {}' font-family='sans-serif' \
         font-size='12' fill='#222'>\n<rect width='100%' height='100%' fill='#fff'/>",
        bottom + 28.0
    )?;
    let title = format!("Measured on {driver}. Left is better; the axes are logarithmic.");
    text(svg, (10.0, 22.0), "font-size='14'", &title)?;
    let mut x = 16.0;
    for &contender in contenders {
        let name = match contender {
            Contender::Pool => "vmmpool",
            Contender::Default => "PyTorch, default",
            Contender::Expandable => "PyTorch, expandable segments",
            other => other.name(),
        };
        mark(svg, contender, x, 42.0)?;
        text(svg, (x + 11.0, 46.0), "", name)?;
        x += 36.0 + 6.5 * name.len() as f64;
    }
    for (index, row) in rows.iter().enumerate() {
        let y = row_y(index);
        if index % 2 == 0 {
            let top = y - ROW_HEIGHT / 2.0;
            writeln!(svg, "<rect y='{top}' width='100%' height='{ROW_HEIGHT}' fill='#f4f4f4'/>")?;
        }
        text(svg, (10.0, y + 4.0), "", &row.name)?;
    }
    for (index, panel) in panels.into_iter().enumerate() {
        let left = NAMES_WIDTH + index as f64 * (PANEL_WIDTH + GAP);
        let (least, most) = (panel.ticks[0], panel.ticks[panel.ticks.len() - 1]);
        let place = |value: f64| {
            let share = (value.clamp(least, most) / least).ln() / (most / least).ln();
            left + 10.0 + share * (PANEL_WIDTH - 20.0)
        };
        text(svg, (left, TOP - 20.0), "font-weight='bold' font-size='11.5'", panel.title)?;
        for &tick in panel.ticks {
            let (x, top) = (place(tick), TOP - ROW_HEIGHT / 2.0);
            writeln!(svg, "<path d='M{x:.1} {top}V{bottom}' stroke='#ccc'/>")?;
            let style = "text-anchor='middle' font-size='10'";
            text(svg, (x, bottom + 15.0), style, &(panel.label)(tick))?;
        }
        for (index, row) in rows.iter().enumerate() {
            for &contender in contenders.iter().rev() {
                if let Some(value) = (panel.value)(row, contender) {
                    mark(svg, contender, place(value), row_y(index))?;
                }
            }
        }
    }
    Ok(out + "</svg>\n")
}
