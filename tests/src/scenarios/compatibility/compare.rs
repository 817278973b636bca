//! The rule of compatibility: all that the release printed is still printed, with the same type and
//! the same value. Fields and list items may be added.

use serde_json::Value;

/// Fields whose values differ from run to run, or are sentences for people. Only the type counts.
#[rustfmt::skip]
const VARYING: &[&str] = &[
    // Identities, and numbers that are handed out in turn.
    "boot_id", "ended_boot_id", "key", "new_key", "signature", "uuid", "id", "diskseq", "pid", "ppid",
    "seq", "next", "last_fact", "last_delivered", "NW_SEQ", "version",
    "NODE_WATCHER_NODE_ID", "NODE_WATCHER_INSTANCE", "NODE_WATCHER_LOCK", "ancestry",
    // Times and sizes.
    "time", "began", "at", "seconds", "milliseconds", "seconds_left", "seconds_elapsed",
    "NODE_WATCHER_SECONDS_LEFT", "started", "processes", "count", "events", "facts", "last",
    // Sentences.
    "message", "detail", "reason", "error", "fix", "title", "longest",
];

/// What `old` has and `new` lacks, a line for each.
pub fn losses(path: &str, old: &Value, new: &Value) -> Vec<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(fields)) => {
            let field = |(name, old): (&String, &Value)| {
                let path = format!("{path}.{name}");
                match fields.get(name) {
                    None => vec![format!("{path} is missing")],
                    Some(now) if may_differ(name, old, now, new) => Vec::new(),
                    // The release raised no fence in a shutdown.
                    Some(Value::Bool(true)) if is_fence_in_final(&path) => Vec::new(),
                    Some(now) => losses(&path, old, now),
                }
            };
            old.iter().flat_map(field).collect()
        }
        (Value::Array(old), Value::Array(new)) => {
            let item = |(index, old): (usize, &Value)| {
                let path = format!("{path}[{index}]");
                let candidates = new.iter().filter(|it| old.is_object() || is_same(it, old));
                let nearest = candidates.map(|new| losses(&path, old, new)).min_by_key(Vec::len);
                nearest.unwrap_or_else(|| vec![format!("{path} is missing: {old}")])
            };
            old.iter().enumerate().filter(|it| !is_short_wait(path, it.1)).flat_map(item).collect()
        }
        _ if is_same(old, new) => Vec::new(),
        _ => vec![format!("{path} was {old}, and is {new}")],
    }
}

/// An allocation's name ends in its random id: `JOB.GROUP[N]/ID`.
fn is_same(old: &Value, new: &Value) -> bool {
    fn around_id(value: &Value) -> Option<(&str, &str)> {
        let (name, rest) = value.as_str()?.split_once("]/")?;
        Some((name, rest.get(8..)?))
    }
    old == new || around_id(old).is_some_and(|it| Some(it) == around_id(new))
}

/// `drain` prints the gates as it finds them, so it may miss a short wait.
fn is_short_wait(path: &str, line: &Value) -> bool {
    path.ends_with("drain (drained).json") && line["state"] == "waiting"
}

fn is_fence_in_final(path: &str) -> bool {
    path.contains("fact") && path.contains(".volumes[") && path.ends_with(".fenced")
}

/// Whether the field `name` of `parent` may have gone from `old` to `new`.
fn may_differ(name: &str, old: &Value, new: &Value, parent: &Value) -> bool {
    let is_same_type = match (old, new) {
        (Value::String(_), Value::String(_)) => true,
        (Value::Number(old), Value::Number(new)) => old.is_f64() || !new.is_f64(),
        (Value::Array(_), Value::Array(new)) if name == "ancestry" => !new.is_empty(),
        _ => false,
    };
    // The release gave a partition its disk's identity, so that its fact could read as the disk's.
    let is_withheld = matches!(name, "serial" | "wwid") && new.is_null();
    (is_same_type && VARYING.contains(&name)) || (is_withheld && !parent["partition"].is_null())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::losses;

    #[test]
    fn additions_and_varying_values_are_no_loss() {
        let old = json!({"seq": 1, "volumes": [{"verdict": "gone"}]});
        let new = json!({"seq": 9, "more": 1, "volumes": [{"verdict": "held"}, {"verdict": "gone", "more": 1}]});
        assert!(losses("", &old, &new).is_empty());
    }

    #[test]
    fn a_missing_field_or_item_and_another_type_or_value_are_each_a_loss() {
        let old = json!({"seq": 1, "fenced": true, "wwid": null, "kinds": ["final"]});
        for (name, changed) in [
            ("seq", Some(json!("1"))),
            ("seq", Some(json!(1.5))),
            ("fenced", Some(json!(false))),
            ("wwid", None),
            ("kinds", Some(json!(["volume"]))),
        ] {
            let mut new = old.clone();
            match changed {
                Some(value) => new[name] = value,
                None => drop(new.as_object_mut().unwrap().remove(name)),
            }
            assert_eq!(losses("", &old, &new).len(), 1, "{new}");
        }
    }

    #[test]
    fn only_a_partition_may_lose_its_serial() {
        let old = json!({"serial": "data"});
        assert!(losses("", &old, &json!({"serial": null, "partition": 1})).is_empty());
        assert_eq!(losses("", &old, &json!({"serial": null})).len(), 1);
    }
}
