use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::admission::{Decision, Request, guard_readiness};
use super::registration::with_certificate;
use super::state::{HELD, OPT_IN, holds_evictions, is_held};

fn pod(metadata: Value, ready: &str) -> Value {
    let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": ready}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "status": status})
}

fn typed<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn held_until(until: u64) -> Value {
    let hold =
        json!({"version": 1, "since": 0, "until": until, "heard_at": 0, "is_given_up": false});
    json!({"labels": {HELD: "true"}, "annotations": {HELD: hold.to_string()}})
}

#[test]
fn a_pod_is_kept_unready_only_while_its_hold_lasts() {
    let decide = |metadata: Value, ready: &str| {
        let request =
            json!({"object": pod(metadata.clone(), ready), "oldObject": pod(metadata, "False")});
        guard_readiness(&typed(request), 100)
    };
    assert_eq!(decide(held_until(100), "True"), Decision::StaysUnready);
    assert_eq!(decide(held_until(100), "False"), Decision::Allow);
    assert_eq!(decide(held_until(99), "True"), Decision::Allow);
    assert_eq!(decide(json!({"labels": {HELD: "true"}}), "True"), Decision::Allow);
    assert!(
        is_held(&typed(pod(held_until(0), "False")))
            && !is_held(&typed(pod(held_until(0), "True")))
    );
}

#[test]
fn only_a_real_and_graceful_stop_of_this_very_pod_is_held() {
    let running: Pod = typed(pod(json!({"uid": "u"}), "True"));
    let holds = |request: Value| typed::<Request>(request).stops_gracefully(&running);
    let eviction =
        |options: Value| json!({"subResource": "eviction", "object": {"deleteOptions": options}});
    assert!(
        holds(json!({"options": null, "object": null}))
            && holds(eviction(json!({"preconditions": {"uid": "u"}})))
    );
    for request in [
        json!({"dryRun": true}),
        json!({"options": {"gracePeriodSeconds": 0}}),
        json!({"oldObject": pod(json!({"uid": "its predecessor"}), "True")}),
        eviction(json!({"dryRun": ["All"]})),
        eviction(json!({"preconditions": {"uid": "its predecessor"}})),
    ] {
        assert!(!holds(request.clone()), "{request}");
    }
}

#[test]
fn a_pods_label_wins_over_its_namespaces() {
    let holds = |own: Value, namespaces: Value| {
        let labels = |value: Value| {
            if value.is_null() { json!({}) } else { json!({"labels": {OPT_IN: value}}) }
        };
        holds_evictions(
            &typed(pod(labels(own), "True")),
            &typed(json!({"metadata": labels(namespaces)})),
        )
    };
    assert!(holds(json!("true"), Value::Null) && holds(Value::Null, json!("true")));
    assert!(!holds(json!("false"), json!("true")) && !holds(Value::Null, Value::Null));
}

#[test]
fn replicas_share_the_bundle_and_restarts_do_not_fill_it() {
    let certificate =
        |number: u32| format!("-----BEGIN CERTIFICATE-----\n{number}\n-----END CERTIFICATE-----\n");
    let bundle =
        (0..30).fold(String::new(), |bundle, it| with_certificate(&bundle, &certificate(it)));
    assert_eq!(bundle, (22..30).rev().map(certificate).collect::<String>());
    assert_eq!(with_certificate(&bundle, &certificate(25)), bundle);
}
