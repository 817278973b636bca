//! A timeline as one HTML page, which loads nothing and runs no script.

use super::record::{Lane, Span, Timeline, said};

const STYLE: &str = include_str!("page.css");

pub fn render(timeline: &Timeline) -> String {
    let Timeline { trigger, node, boot_id, number, .. } = timeline;
    let (title, headline) = (
        escaped(&format!("{trigger} of {node}: {}", timeline.ending())),
        escaped(&timeline.headline()),
    );
    let mood = if timeline.ending() == "drained" { "passed" } else { "failed" };
    let summary = timeline
        .summary()
        .into_iter()
        .map(|(label, text)| format!("<dt>{label}<dd>{}", escaped(&text)));
    let summary: String = summary.collect();
    let ticks: String = (0..=4)
        .map(|it| format!("<span>{}</span>", said(timeline.seconds * f64::from(it) / 4.0)))
        .collect();
    let group = |(heading, lanes): (&str, Vec<&Lane>)| {
        format!(
            "<h2>{heading}</h2>\n{}",
            lanes.iter().map(|it| lane(timeline, it)).collect::<String>()
        )
    };
    let groups: String = timeline.groups().into_iter().map(group).collect();
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{STYLE}</style>
<h1 class="{mood}">{title}</h1>
<p>{headline}.
<dl>{summary}</dl>
<div class="row axis"><span></span><span class="ticks">{ticks}</span></div>
{groups}
<footer>A solid bar is a gate's own work; a pale one is its wait for another gate. Open a gate for its steps.
<br>node-watcher report {number}, boot {}</footer>
</html>
"#,
        escaped(boot_id)
    )
}

fn lane(timeline: &Timeline, lane: &Lane) -> String {
    let percent = |seconds: f64| 100.0 * seconds / timeline.seconds.max(0.001);
    let bar = |span: Span<'_>| {
        let (class, left, width) = (
            if span.is_queued { "queued" } else { "own" },
            percent(span.from),
            percent(span.to - span.from),
        );
        format!(
            r#"<i class="{class}" style="left:{left:.2}%;width:{width:.2}%" title="{}"></i>"#,
            escaped(span.detail)
        )
    };
    let bars: String = timeline.spans(lane).into_iter().map(bar).collect();
    let steps = lane
        .steps
        .iter()
        .map(|it| format!("<tr><td>{:.1}s<td>{}<td>{}", it.at, it.state, escaped(&it.detail)));
    let (state, steps) = (lane.last().state, steps.collect::<String>());
    let is_telling =
        timeline.blockers().chain(timeline.longest().map(|it| it.0)).any(|it| it == lane);
    format!(
        "<details class=\"{state}\"{}><summary class=\"row\"><span>{}</span><span class=\"track\">{bars}</span>\
         <span class=\"time\">{}</span><b>{state}</b></summary><table>{steps}</table></details>\n",
        if is_telling { " open" } else { "" },
        escaped(&lane.title),
        said(timeline.own_seconds(lane))
    )
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
