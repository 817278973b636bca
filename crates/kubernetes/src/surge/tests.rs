use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};

use super::controller::{NodeRequests, judge};
use super::eligibility::{evident_obstacle, is_shared, owners_obstacle};
use super::messages::{REQUESTS, State, state_of};

fn pod(owner: &str, volumes: Value, status: Value) -> Pod {
    let owners = json!([{"apiVersion": "apps/v1", "kind": owner, "name": "web-1", "uid": "o", "controller": true}]);
    let metadata = json!({"name": "p", "uid": "u", "labels": {"pod-template-hash": "1"}, "ownerReferences": owners});
    let spec = json!({"containers": [], "nodeName": "one", "volumes": volumes});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

fn deployment(mut spec: Value) -> Deployment {
    (spec["selector"], spec["template"]) = (json!({}), json!({}));
    serde_json::from_value(json!({"metadata": {"name": "web"}, "spec": spec})).unwrap()
}

#[test]
fn what_must_not_run_twice_never_surges() {
    let refuses =
        |owner: &str, volumes: Value| evident_obstacle(&pod(owner, volumes, Value::Null)).is_some();
    assert!(!refuses("ReplicaSet", json!([{"name": "v", "emptyDir": {}}])));
    assert!(refuses("StatefulSet", Value::Null));
    assert!(refuses(
        "ReplicaSet",
        json!([{"name": "v", "iscsi": {"iqn": "i", "lun": 0, "targetPortal": "t"}}])
    ));
    let shares = |modes: Value| {
        is_shared(&serde_json::from_value(json!({"spec": {"accessModes": modes}})).unwrap())
    };
    assert!(shares(json!(["ReadWriteMany"])) && shares(json!(["ReadOnlyMany"])));
    for modes in [
        json!(["ReadWriteOnce"]),
        json!(["ReadWriteOncePod"]),
        json!(["ReadWriteOnce", "ReadOnlyMany"]),
        json!([]),
    ] {
        assert!(!shares(modes.clone()), "{modes}");
    }
    let forbids = |strategy: Value| {
        owners_obstacle(Some(&deployment(json!({"strategy": strategy})))).is_some()
    };
    assert!(
        forbids(json!({"type": "Recreate"}))
            && forbids(json!({"rollingUpdate": {"maxSurge": "0%"}}))
    );
    assert!(!forbids(json!({"rollingUpdate": {"maxSurge": "25%"}})));
}

#[test]
fn a_node_asks_only_for_its_own_pods_and_only_while_it_is_up() {
    let asks = |name: &str, ready: &str, version: u32| {
        let requests = json!({"version": version, "pods": {"u": {"id": "1", "seconds": 1}}});
        let node: Node = serde_json::from_value(json!({
            "metadata": {"name": name, "annotations": {REQUESTS: requests.to_string()}},
            "status": {"conditions": [{"type": "Ready", "status": ready}]},
        }))
        .unwrap();
        NodeRequests::of([&node].into_iter())
            .request_for(&pod("ReplicaSet", Value::Null, Value::Null))
            .is_some()
    };
    assert!(asks("one", "True", 1));
    assert!(!asks("two", "True", 1) && !asks("one", "Unknown", 1) && !asks("one", "True", 2));
}

#[test]
fn the_old_pod_may_go_only_when_as_many_others_are_available_as_served_before() {
    let with =
        |condition: Value| pod("ReplicaSet", Value::Null, json!({"conditions": [condition]}));
    let ready = with(
        json!({"type": "Ready", "status": "True", "lastTransitionTime": "1970-01-01T00:01:40Z"}),
    );
    let starting = with(json!({"type": "Ready", "status": "False"}));
    let unplaced =
        with(json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}));
    let mut old = ready.clone();
    old.metadata.owner_references.as_mut().unwrap()[0].controller = Some(false);
    let state = |spec: Value, others: &[&Pod]| {
        let pods: Vec<Pod> = others.iter().copied().chain([&old]).cloned().collect();
        state_of(&judge(&deployment(spec), &pods, 2, 105))
    };
    let two = || json!({"replicas": 2});
    assert_eq!(state(two(), &[&ready]), State::Awaited);
    assert_eq!(state(two(), &[&ready, &unplaced]), State::Unplaceable);
    // A rollout's pod that is stuck does not stand for ours.
    assert_eq!(state(two(), &[&ready, &unplaced, &starting]), State::Starting);
    assert_eq!(state(two(), &[&ready, &ready]), State::Healthy);
    assert_eq!(
        state(json!({"replicas": 2, "minReadySeconds": 10}), &[&ready, &ready]),
        State::Starting
    );
    // An autoscaler has scaled down, or up.
    assert_eq!(state(json!({"replicas": 1}), &[&ready]), State::Healthy);
    assert_eq!(state(json!({"replicas": 9}), &[&ready, &ready, &starting]), State::Healthy);
}
