//! State that release 0.1.0 has stored.

use serde_json::Value;

use super::*;

macro_rules! fixture {
    ($name:literal) => {
        include_str!(concat!(
            "../../../../node-watcher/tests/release/stored/",
            $name,
            "/runtime/state.json"
        ))
    };
}

/// The places at which `now` lacks something that `before` has.
fn losses(before: &Value, now: &Value, path: &str) -> Vec<String> {
    match before {
        Value::Object(fields) => fields
            .iter()
            // A withdrawal that is over has no use for its timer and its samples.
            .filter(|(name, _)| {
                before["over"] != true || !["began", "evidence"].contains(&name.as_str())
            })
            .flat_map(|(name, it)| losses(it, &now[name], &format!("{path}.{name}")))
            .collect(),
        Value::Array(items) if now.as_array().is_some_and(|it| it.len() == items.len()) => items
            .iter()
            .enumerate()
            .flat_map(|(index, it)| losses(it, &now[index], &format!("{path}[{index}]")))
            .collect(),
        _ if before == now => Vec::new(),
        _ => vec![format!("{path}: {before} has become {now}")],
    }
}

#[test]
fn version_1_loses_nothing_on_its_way_through_the_model() {
    let files = [
        include_str!("state-1.json"),
        fixture!("bypassed"),
        fixture!("draining"),
        fixture!("fenced"),
        fixture!("holding"),
        fixture!("next-boot"),
        fixture!("nomad"),
        fixture!("trimmed"),
    ];
    for (number, file) in files.into_iter().enumerate() {
        let stored = &serde_json::from_str::<Value>(file).unwrap()["content"];
        let (volumes, drain, _, cluster) =
            serde_json::from_value::<SavedState>(stored.clone()).unwrap().load();
        assert_eq!(drain.is_some(), stored["drain"].is_object());
        let saved =
            serde_json::to_value(SavedState::new(&volumes, drain.as_ref(), &[], &cluster)).unwrap();
        assert_eq!(losses(stored, &saved, ""), [""; 0], "file {number}");
    }
}
