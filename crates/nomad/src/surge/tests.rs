use serde_json::{Value, json};

use super::begin::{busy, obstacle};
use super::end::{Step, next_step};
use super::intent::Intent;
use super::job::{Count, JobState};
use crate::records::Allocation;

fn intent() -> Intent {
    Intent {
        allocation: "old".into(),
        group: "app".into(),
        count: 1,
        job_version: 4,
        job_index: 40,
        ..Intent::default()
    }
}

/// `health` is "yes", "no", "unknown" or "failed".
fn allocation(id: &str, index: u32, health: &str) -> Allocation {
    let healthy = match health {
        "unknown" => Value::Null,
        other => json!(other == "yes"),
    };
    let status = if health == "failed" { "failed" } else { "running" };
    serde_json::from_value(json!({
        "ID": id, "Name": format!("web.app[{index}]"), "TaskGroup": "app", "JobVersion": 5,
        "DesiredStatus": "run", "ClientStatus": status, "DeploymentStatus": {"Healthy": healthy},
    }))
    .unwrap()
}

/// The job as our scaling has left it, at version 5.
fn raised(allocations: Vec<Allocation>) -> JobState {
    let group = json!({"Name": "app", "Count": 2, "ReschedulePolicy": {"Unlimited": true}});
    let job = json!({"Type": "service", "Version": 5, "SubmitTime": 5, "JobModifyIndex": 50, "TaskGroups": [group]});
    let ours = json!([{"Time": 5, "Count": 2, "Meta": {"node-watcher": intent().id()}}]);
    let mut state = JobState::default();
    state.current.job = serde_json::from_value(job).unwrap();
    state.current.allocations = allocations;
    state.versions.extend(state.current.job.clone());
    state.events.insert("app".into(), serde_json::from_value(ours).unwrap());
    state
}

/// One more version, made by scaling `group`, or else by a submission.
fn changed(mut state: JobState, group: Option<&str>, count: usize) -> JobState {
    let job = state.current.job.as_mut().unwrap();
    (job.version, job.submit_time, job.job_modify_index) =
        (job.version + 1, job.submit_time + 1, 60);
    job.task_groups[0].count = count;
    state.versions.push(job.clone());
    if let Some(group) = group {
        let event =
            serde_json::from_value(json!({"Time": job.submit_time, "Count": count})).unwrap();
        state.events.entry(group.into()).or_default().insert(0, event);
    }
    state
}

#[test]
fn only_our_own_change_is_undone() {
    let count = |state: JobState| state.count(&intent());
    let ours = || raised(Vec::new());
    assert_eq!(count(ours()), Count::Raised);
    assert_eq!(count(changed(ours(), Some("other"), 2)), Count::Raised);
    assert_eq!(count(changed(ours(), Some("app"), 2)), Count::Superseded(2));
    assert_eq!(count(changed(ours(), Some("app"), 7)), Count::Superseded(7));
    assert_eq!(count(changed(ours(), None, 2)), Count::Superseded(2));
    assert_eq!(count(changed(changed(ours(), None, 2), Some("other"), 2)), Count::Superseded(2));
    assert_eq!(count(changed(ours(), None, 1)), Count::Back);
    let mut namesake = ours();
    namesake.current.job.as_mut().unwrap().create_index = 45;
    assert_eq!(count(namesake), Count::Back);
}

#[test]
fn the_count_goes_back_only_if_what_nomad_stops_can_be_spared() {
    let step = |first: &str, second: &str| {
        let all = [(0, first), (1, second)].into_iter().filter(|(_, health)| *health != "none");
        next_step(
            &intent(),
            &raised(all.map(|(index, it)| allocation(&index.to_string(), index, it)).collect()),
        )
    };
    assert_eq!(step("yes", "yes"), Step::ScaleDown(Some("1".into())));
    for (first, second) in [("yes", "unknown"), ("yes", "no"), ("unknown", "none"), ("none", "yes")]
    {
        assert_eq!(step(first, second), Step::ScaleDown(None), "{first}, {second}");
    }
    for (first, second) in [("unknown", "yes"), ("no", "yes"), ("failed", "yes"), ("no", "unknown")]
    {
        assert!(matches!(step(first, second), Step::Wait(_)), "{first}, {second}");
    }
    assert_eq!(step("yes", "failed"), Step::Reschedule);
}

#[test]
fn an_old_allocation_that_the_scheduler_has_yet_to_replace_keeps_the_count() {
    let mut state = raised(vec![allocation("old", 0, "yes"), allocation("extra", 1, "yes")]);
    state.current.allocations[0].node_id = "one".into();
    let down = JobState { down_node: Some("one".into()), ..state.clone() };
    state.current.allocations[0].desired_transition.migrate = true;
    for state in [state, down] {
        assert!(matches!(next_step(&intent(), &state), Step::Wait(_)));
    }
}

#[test]
fn only_our_own_deployment_is_failed() {
    let step = |version: u64| {
        let mut state = changed(raised(vec![allocation("old", 0, "yes")]), Some("other"), 2);
        state.deployment =
            serde_json::from_value(json!({"ID": "d", "Status": "running", "JobVersion": version}))
                .unwrap();
        next_step(&intent(), &state)
    };
    assert_eq!(step(5), Step::FailDeployment("d".into()));
    assert!(matches!(step(6), Step::Wait(_)));
}

#[test]
fn what_must_not_run_twice_never_surges() {
    let refuses = |more: Value| {
        let mut group = json!({"Name": "app", "Count": 2, "ReschedulePolicy": {"Unlimited": true}});
        group.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let mut state = raised(Vec::new());
        state.current.job.as_mut().unwrap().task_groups =
            vec![serde_json::from_value(group).unwrap()];
        obstacle(&allocation("old", 0, "yes"), &state).is_some()
    };
    let volume = |volume: Value| json!({"Volumes": {"v": volume}});
    for group in [
        volume(json!({"Type": "csi", "AccessMode": "single-node-writer"})),
        volume(json!({"Type": "csi", "AccessMode": "multi-node-single-writer"})),
        volume(json!({"Type": "csi", "AccessMode": "multi-node-multi-writer", "PerAlloc": true})),
        volume(json!({"Type": "host"})),
        json!({"EphemeralDisk": {"Migrate": true}}),
        json!({"Scaling": {"Max": 2}}),
        json!({"ReschedulePolicy": {"Attempts": 0}}),
    ] {
        assert!(refuses(group.clone()), "{group}");
    }
    assert!(!refuses(volume(json!({"Type": "csi", "AccessMode": "multi-node-multi-writer"}))));
    assert!(!refuses(volume(json!({"Type": "host", "ReadOnly": true}))));
}

#[test]
fn a_job_whose_other_allocations_would_restart_is_not_scaled() {
    let (old, mut other) = (allocation("old", 0, "yes"), allocation("other", 1, "yes"));
    assert_eq!(busy(&old, &raised(vec![old.clone(), other.clone()])), None);
    other.job_version = 4;
    assert!(busy(&old, &raised(vec![old.clone(), other])).is_some());
}

#[test]
fn a_record_begins_with_its_version_and_a_later_one_is_refused() {
    let text = serde_json::to_string(&Intent::lasting(std::time::Duration::ZERO)).unwrap();
    assert!(text.starts_with(r#"{"version":1,"#) && Intent::parse(&text).is_ok());
    assert!(Intent::parse(&text.replace(r#""version":1"#, r#""version":2"#)).is_err());
}
