//! The README's picture: the timeline that `node-watcher report --json` printed, as SVG.

use anyhow::{Context, Result};
use serde_json::Value;

use super::super::items;

const LABELS: f64 = 290.0;
const BARS: f64 = 540.0;
const TOP: f64 = 64.0;
const ROW: f64 = 22.0;
const WORKING: &str = "#1f6feb";
const QUEUED: &str = "#d0d7de";

pub fn of(report: &Value) -> Result<String> {
    let seconds = report["seconds"].as_f64().context("the report has no length")?;
    let gates = items(&report["gates"]);
    let x = |at: f64| LABELS + BARS * at / seconds;
    let bottom = TOP + ROW * gates.len() as f64;
    let title = format!(
        "The {} of node {}: {} after {seconds:.1} s",
        escaped(&report["trigger"]),
        escaped(&report["node"]),
        escaped(&report["outcome"])
    );
    let mut shapes = vec![format!(r#"<text x="16" y="28" font-weight="bold">{title}</text>"#)];
    for at in (0..=seconds as usize).step_by(5 * (seconds as usize).div_ceil(50).max(1)) {
        let x = x(at as f64);
        shapes.push(format!(
            r##"<path d="M{x:.0} {TOP}V{bottom}" stroke="#eaeef2"/><text x="{x:.0}" y="56" text-anchor="middle">{at} s</text>"##
        ));
    }
    for (row, gate) in gates.iter().enumerate() {
        let y = TOP + ROW * row as f64;
        shapes.push(text(16.0, y, &escaped(&gate["title"])));
        let steps = items(&gate["steps"]);
        let at = |step: &Value| x(step["at"].as_f64().unwrap_or_default());
        for pair in steps.windows(2).filter(|it| it[0]["state"] != "passed") {
            let colour = if pair[0]["queued"] == true { QUEUED } else { WORKING };
            shapes.push(bar(at(&pair[0]), y, at(&pair[1]) - at(&pair[0]), colour));
        }
    }
    for (x, colour, meaning) in [
        (LABELS, WORKING, "the step's own work"),
        (LABELS + 200.0, QUEUED, "waiting for another step"),
    ] {
        shapes
            .extend([bar(x, bottom + 12.0, 14.0, colour), text(x + 20.0, bottom + 12.0, meaning)]);
    }
    let (width, height) = (LABELS + BARS + 30.0, bottom + 44.0);
    Ok(format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         font-family=\"sans-serif\" font-size=\"13\" fill=\"#1f2328\">\n<title>{title}</title>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}\n</svg>\n",
        shapes.join("\n")
    ))
}

fn bar(x: f64, y: f64, width: f64, colour: &str) -> String {
    let (y, width) = (y + 4.0, width.max(2.0));
    format!(r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="14" fill="{colour}"/>"#)
}

fn text(x: f64, y: f64, content: &str) -> String {
    format!(r#"<text x="{x}" y="{}">{content}</text>"#, y + 16.0)
}

fn escaped(text: &Value) -> String {
    text.as_str().unwrap_or_default().replace('&', "&amp;").replace('<', "&lt;")
}
