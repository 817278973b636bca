//! A timeline for the terminal. It reads the same without colour.

use console::{Alignment, Style, measure_text_width, pad_str};
use facts::gate::GateState;
use facts::text::one_line;

use super::record::{Lane, Timeline, said};
use crate::wrap::folded;

/// For a gate's time and state, after its bar.
const TAIL: usize = 17;
const NARROWEST: usize = 36;

pub fn draw(timeline: &Timeline, width: usize) -> String {
    let width = width.clamp(NARROWEST, 140);
    let titles = timeline.gates.iter().map(|lane| measure_text_width(&lane.title));
    let label = titles.max().unwrap_or(0).clamp(8, (width - TAIL) / 2);
    let cells = width - TAIL - label - 4;
    let mut lines = folded(&one_line(timeline.headline()), width);
    let end = said(timeline.seconds);
    lines.push(format!("\n{:indent$}0{end:>rest$}", "", indent = label + 4, rest = cells - 1));
    for (heading, lanes) in timeline.groups() {
        lines.push(Style::new().bold().apply_to(heading).to_string());
        for lane in lanes {
            let state = lane.last().state;
            let colour =
                if state == GateState::Passed { Style::new().green() } else { Style::new().red() };
            let (word, own) = (colour.apply_to(state), said(timeline.own_seconds(lane)));
            let title = shortened(&one_line(&lane.title), label);
            let title = pad_str(&title, label, Alignment::Left, None);
            lines.push(format!(
                "  {title}  {} {own:>7}  {word}",
                colour.apply_to(bar(timeline, lane, cells))
            ));
        }
    }
    lines.push(String::new());
    for (label, sentence) in timeline.summary() {
        let parts = folded(&one_line(sentence), width - 9).into_iter().enumerate();
        lines.extend(
            parts.map(|(index, part)| format!("{:9}{part}", if index == 0 { label } else { "" })),
        );
    }
    lines.extend(folded("█ its own work   · waiting for another gate", width));
    lines.join("\n")
}

/// Names differ at their ends, and begin with their kind.
fn shortened(title: &str, width: usize) -> String {
    let mut kept: Vec<char> = title.chars().collect();
    if measure_text_width(title) <= width {
        return title.to_owned();
    }
    let middle = (width / 3).min(kept.len() - 1);
    kept[middle] = '…';
    while kept.len() > middle + 1 && measure_text_width(&String::from_iter(&kept)) > width {
        kept.remove(middle + 1);
    }
    String::from_iter(kept)
}

fn bar(timeline: &Timeline, lane: &Lane, cells: usize) -> String {
    let place = |at: f64| at / timeline.seconds.max(0.001) * cells as f64;
    let (mut bar, mut spans) = (vec![' '; cells], timeline.spans(lane));
    // Own work is drawn last, so that it shows however short it was.
    spans.sort_by_key(|span| !span.is_queued);
    for span in spans {
        let first = (place(span.from) as usize).min(cells - 1);
        let end = (place(span.to).round() as usize).clamp(first + 1, cells);
        bar[first..end].fill(if span.is_queued { '·' } else { '█' });
    }
    String::from_iter(bar)
}
