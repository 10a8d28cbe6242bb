//! Draws requested, used and held bytes over time.

use vmmpool_cli::size::show;

use super::finding::{Finding, History, Point};
use super::html::{legend, put};

const LEFT: f64 = 78.0;
const WIDTH: f64 = 910.0;
const TOP: f64 = 24.0;
const HEIGHT: f64 = 260.0;

type Series = (&'static str, &'static str, fn(&Point) -> u64);

pub fn render(finding: &Finding, history: &History) -> String {
    let mut series: Vec<Series> = vec![
        ("held", "held", |point| point.held),
        ("used", "used", |point| point.used),
        ("requested", "requested", |point| point.requested),
    ];
    if history.pytorch_peak_bytes.is_some() {
        series.push(("pytorch", "PyTorch reserved", |point| point.pytorch));
    }
    let points = &history.points;
    let highest = points.iter().map(|point| point.held.max(point.pytorch)).max().unwrap_or(0);
    let (ceiling_name, ceiling) = match finding.limit_bytes() {
        Some(limit) if limit < finding.available_bytes => ("limit", limit),
        _ => ("device", finding.available_bytes),
    };
    // A far larger device would flatten the curves.
    let show_ceiling = finding.failure.is_some() || ceiling / 3 <= highest / 2;
    let top = if show_ceiling { highest.max(ceiling) } else { highest }.max(1024);
    let y = |bytes: u64| TOP + HEIGHT * (1.0 - bytes as f64 / top as f64);
    let step = WIDTH / points.len() as f64;
    let (right, bottom) = (LEFT + WIDTH, TOP + HEIGHT);

    let mut out = String::from(
        "<div class=\"scroll\"><svg class=\"chart\" viewBox=\"0 0 1000 312\" role=\"img\" \
         aria-label=\"Memory over time\">",
    );
    let tick = (top / 6).next_power_of_two();
    for bytes in (0..=top / tick).map(|index| index * tick) {
        let (y, label) = (y(bytes), show(bytes).replace(".00", ""));
        put!(out, "<path class=\"grid\" d=\"M{LEFT} {y:.1}H{right}\"/>");
        put!(
            out,
            "<text x=\"{}\" y=\"{:.1}\" text-anchor=\"end\">{label}</text>",
            LEFT - 8.0,
            y + 4.0
        );
    }
    for &(class, _, value) in &series {
        let filled = class != "pytorch";
        put!(
            out,
            "<path class=\"{class}\" d=\"M{LEFT} {:.1}",
            if filled { bottom } else { y(points[0].pytorch) }
        );
        for (index, point) in points.iter().enumerate() {
            put!(out, "V{:.1}H{:.1}", y(value(point)), LEFT + step * (index + 1) as f64);
        }
        put!(out, "{}\"/>", if filled { format!("V{bottom}Z") } else { String::new() });
    }
    if show_ceiling {
        put!(out, "<path class=\"ceiling\" d=\"M{LEFT} {:.1}H{right}\"/>", y(ceiling));
    }
    let marked = LEFT + step * ((history.shown_at / history.events_a_point) as f64 + 0.5);
    let anchor = if marked > LEFT + WIDTH / 2.0 { "end" } else { "start" };
    let mark = if finding.failure.is_some() { "failure" } else { "peak" };
    put!(out, "<path class=\"mark\" d=\"M{marked:.1} {}V{bottom}\"/>", TOP - 6.0);
    put!(out, "<text x=\"{marked:.1}\" y=\"12\" text-anchor=\"{anchor}\">{mark}</text>");

    let end = if finding.failure.is_some() { history.shown_at + 1 } else { history.events };
    put!(out, "<text x=\"{LEFT}\" y=\"304\">event 1</text>");
    put!(
        out,
        "<text x=\"{right}\" y=\"304\" text-anchor=\"end\">event {end} of {}</text>",
        history.events
    );
    for (index, point) in points.iter().enumerate() {
        let x = LEFT + step * index as f64;
        put!(
            out,
            "<rect class=\"hover\" x=\"{x:.1}\" y=\"{TOP}\" width=\"{step:.2}\" height=\"{HEIGHT}\">"
        );
        put!(out, "<title>event {}", index * history.events_a_point + 1);
        for (_, label, value) in &series {
            put!(out, "\n{label} {}", show(value(point)));
        }
        out += "</title></rect>";
    }
    out += "</svg></div>";

    let entries = series.iter().map(|&(class, label, _)| (class, label.to_owned()));
    let ceiling = show_ceiling.then(|| ("ceiling", format!("{ceiling_name} {}", show(ceiling))));
    out + &legend(entries.chain(ceiling))
}
