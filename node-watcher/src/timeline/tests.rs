use facts::gate::GateState::{Passed, Waiting};
use facts::gate::{Gate, GateState};
use serde_json::json;

use super::record::{MOST_STEPS, Reading, Timeline};
use super::*;

const HOSTILE: &str = "<script>\"\u{1b}[2J 数据";

/// A writer takes 15 s, and its volume is then held until the deadline.
fn timeline() -> Timeline {
    let mut timeline = Timeline { trigger: "poweroff".into(), number: 1, ..Timeline::default() };
    let mut note = |at, gates: &[(&str, GateState, &str)]| {
        let gate = |(name, state, detail): &(&str, _, &str)| Reading {
            gate: Gate { name: name.to_string().into(), state: *state, detail: detail.to_string() },
            title: format!("{name}{HOSTILE}"),
            is_queued: detail.contains("waits for"),
        };
        timeline.note(at, gates.iter().map(gate).collect());
    };
    let publish = ("publish", Waiting, "waits for the other gates");
    note(
        0.0,
        &[("stop:db", Waiting, "stopping"), ("volume:a", Waiting, "/a waits for db"), publish],
    );
    note(15.0, &[("stop:db", Passed, "stopped"), ("volume:a", Waiting, HOSTILE), publish]);
    note(20.0, &[("stop:db", Passed, "stopped"), ("volume:a", Waiting, HOSTILE), publish]);
    timeline
}

#[test]
fn a_wait_for_another_gate_is_not_what_took_longest() {
    let mut released = timeline();
    released.gates.iter_mut().flat_map(|lane| &mut lane.steps).for_each(|step| step.queued = None);
    for json in [timeline().to_json(), released.to_json()] {
        assert_eq!((&json["longest"], &json["blocked"]), (&json!("stop:db"), &json!(["volume:a"])));
        assert_eq!(json["gates"][1]["steps"][0]["queued"], true);
    }
}

#[test]
fn a_replacements_own_time_begins_when_the_old_workload_has_stopped() {
    let mut timeline = Timeline::default();
    for (at, stop, replacement) in
        [(0.0, Waiting, Waiting), (4.0, Passed, Waiting), (10.0, Passed, Passed)]
    {
        let gate = |(name, state): (&str, GateState)| Reading {
            gate: Gate { name: name.to_owned().into(), state, detail: String::new() },
            title: name.to_owned(),
            is_queued: false,
        };
        timeline.note(at, [("stop:db", stop), ("replacement:db", replacement)].map(gate).into());
    }
    assert_eq!(timeline.own_seconds(&timeline.gates[1]), 6.0);
    let step = &timeline.to_json()["gates"][1]["steps"][1];
    assert_eq!((&step["at"], &step["queued"]), (&json!(4.0), &json!(false)));
}

#[test]
fn the_chart_fits_any_terminal_and_outside_text_stays_text() {
    for width in 36..120 {
        let chart = chart::draw(&timeline(), width);
        assert!(
            chart.lines().all(|line| console::measure_text_width(line) <= width),
            "{width}:\n{chart}"
        );
        assert!(!chart.contains("\u{1b}[2J") && chart.contains('█'));
    }
    let page = page::render(&timeline());
    assert!(!page.contains("<script") && page.contains("&lt;script&gt;&quot;"));
}

#[test]
fn a_chatty_gate_keeps_its_last_word_and_a_bounded_size() {
    let mut timeline = Timeline::default();
    for count in 0..1000 {
        let gate = Gate {
            name: "traffic:web".to_owned().into(),
            state: Waiting,
            detail: format!("{count} open"),
        };
        timeline
            .note(f64::from(count), vec![Reading { gate, title: String::new(), is_queued: false }]);
    }
    assert_eq!(
        (timeline.gates[0].steps.len(), timeline.gates[0].last().detail.as_str()),
        (MOST_STEPS, "999 open")
    );
}

#[test]
fn the_latest_hundred_are_kept_and_a_newer_format_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    for number in 1..=102 {
        archive::store(dir.path(), &Timeline { number, ..timeline() }).unwrap();
    }
    assert_eq!(archive::numbers(dir.path()).unwrap(), Vec::from_iter(3..=102));
    assert_eq!(archive::load(dir.path(), 3).unwrap(), Timeline { number: 3, ..timeline() });
    let file = dir.path().join("timelines/3.json");
    let newer =
        std::fs::read_to_string(&file).unwrap().replace("{\"version\":1,", "{\"version\":2,");
    std::fs::write(file, newer).unwrap();
    assert!(
        archive::load(dir.path(), 3).unwrap_err().to_string().contains("newer than this program")
    );
}
