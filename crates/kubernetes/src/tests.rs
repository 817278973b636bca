use crate::client::MANAGER;
use fleet::selector::Selector;
use std::str::FromStr;

use confique::Config;
use k8s_openapi::api::core::v1::{Node, Pod};
use model::cluster::{Lineage, Mark, NodeConditions, Replacement, StopStage};
use serde_json::{Value, json};

use crate::config::KubernetesConfig;
use crate::replacements::OwnedPods;
use crate::*;

fn pod(name: &str, owner: &str, spec: Value, status: Value) -> Pod {
    let owners = json!([{"apiVersion": "apps/v1", "kind": owner, "name": "set", "uid": "o", "controller": !owner.is_empty()}]);
    let metadata = json!({"name": name, "namespace": "ns", "uid": name, "labels": {"app": name}, "ownerReferences": owners});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

fn node(node: Value) -> Node {
    serde_json::from_value(node).unwrap()
}

#[test]
fn pods_are_treated_as_kubectl_drain_treats_them() {
    let mut config = KubernetesConfig::builder().load().unwrap();
    config.skip = vec![Selector::from_str("app=skipped").unwrap()];
    let volume = |volume: Value| json!({"containers": [], "volumes": [volume]});
    let (scratch, done) =
        (volume(json!({"name": "v", "emptyDir": {}})), json!({"phase": "Succeeded"}));
    let registry =
        volume(json!({"name": "v", "hostPath": {"path": "/var/lib/kubelet/plugins_registry/"}}));
    let fate = |name: &str, owner: &str, spec: &Value, status: &Value| {
        let workload = pods::workload(&pod(name, owner, spec.clone(), status.clone()), &config);
        (workload.stays, workload.stage, workload.objection.is_some())
    };
    let none = &Value::Null;
    assert_eq!(fate("a", "ReplicaSet", none, none), (false, StopStage::Move, false));
    assert_eq!(fate("a", "", none, none), (false, StopStage::Move, true));
    assert_eq!(fate("a", "ReplicaSet", &scratch, none), (false, StopStage::Move, true));
    assert_eq!(fate("a", "", &scratch, &done), (false, StopStage::Move, false));
    assert_eq!(fate("a", "DaemonSet", &scratch, none), (true, StopStage::System, false));
    assert_eq!(fate("a", "StatefulSet", &registry, none), (false, StopStage::Plugin, false));
    assert_eq!(fate("skipped", "", none, none), (true, StopStage::System, false));
}

#[test]
fn selectors_read_as_kubectls_do() {
    let labels = [("app".to_owned(), "web".to_owned())].into();
    let selects = |text: &str| Selector::from_str(text).ok().map(|it| it.matches(&labels));
    for text in
        ["app", "app=web", "app == web, !tier", "app in (db, web),tier notin (a)", "app!=db"]
    {
        assert_eq!(selects(text), Some(true), "{text}");
    }
    for text in ["!app", "app=db", "app=web,tier", "app notin (web)"] {
        assert_eq!(selects(text), Some(false), "{text}");
    }
    for text in ["", "app=web,", "app: web", "app in (web", "=web"] {
        assert_eq!(selects(text), None, "{text}");
    }
}

#[test]
fn an_old_sibling_is_not_taken_for_the_replacement() {
    let lineage = Lineage { kind: "ReplicaSet".into(), ..Lineage::default() };
    let on = |name: &str, ready: &str| {
        let conditions = json!({"conditions": [{"type": "Ready", "status": ready}]});
        pod(name, "ReplicaSet", json!({"containers": [], "nodeName": "two"}), conditions)
    };
    let state =
        |pods: Vec<Pod>| OwnedPods { wanted: 2, pods }.replacement(&lineage, "gone", 0, "one");
    assert!(matches!(state(vec![on("a-old", "True")]), Replacement::Awaited(_)));
    assert!(matches!(
        state(vec![on("a-old", "True"), on("b-new", "False")]),
        Replacement::Starting(_)
    ));
    assert!(matches!(
        state(vec![on("a-old", "False"), on("b-new", "True")]),
        Replacement::Healthy(_)
    ));
}

#[test]
fn a_cordon_that_someone_has_made_again_is_theirs() {
    let mark = |manager: &str, unschedulable: bool| {
        let fields = json!([{"manager": manager, "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}]);
        let metadata =
            json!({"annotations": {"node-watcher/cordoned": "old"}, "managedFields": fields});
        cordon::mark(
            &node(json!({"metadata": metadata, "spec": {"unschedulable": unschedulable}})),
            "new",
        )
    };
    assert_eq!(mark(MANAGER, true), Some(Mark::EarlierBoot));
    assert_eq!(
        (mark("kubectl", true), mark(MANAGER, false)),
        (Some(Mark::Superseded), Some(Mark::Superseded))
    );
    assert_eq!(cordon::mark(&node(json!({"spec": {"unschedulable": true}})), "new"), None);
}

#[test]
fn someone_elses_condition_is_not_cleared() {
    let cleared = |reason: &str| {
        let status =
            json!({"conditions": [{"type": "Drained", "status": "True", "reason": reason}]});
        let changes =
            publish::conditions(&node(json!({"status": status})), &NodeConditions::default());
        changes.iter().any(|it| it["type"] == "Drained" && it["status"] == "False")
    };
    assert!(cleared("NodeWatcher") && !cleared("Maintenance"));
}

#[test]
fn a_forced_detach_counts_as_letting_go() {
    let name = "kubernetes.io/csi/ebs^vol-1";
    let in_use = |attached: Value| {
        let metadata = json!({"annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}});
        let node = node(
            json!({"metadata": metadata, "status": {"volumesInUse": [name], "volumesAttached": attached}}),
        );
        attachments::of_node(&node, true)[0].in_use
    };
    assert!(in_use(json!([{"name": name, "devicePath": ""}])) && !in_use(json!([])));
}

#[test]
fn only_a_roll_accepts_the_loss_of_an_empty_dir_and_only_by_default() {
    let scratch = json!({"containers": [], "volumes": [{"name": "v", "emptyDir": {}}]});
    let objects = |owner: &str, setting: Option<bool>| {
        let config = KubernetesConfig {
            delete_emptydir_data: setting,
            ..KubernetesConfig::builder().load().unwrap()
        };
        let workload = pods::workload(&pod("a", owner, scratch.clone(), Value::Null), &config);
        [false, true].map(|is_roll| workload.objection_to(is_roll).is_some())
    };
    assert_eq!(objects("ReplicaSet", None), [true, false]);
    assert_eq!(objects("ReplicaSet", Some(false)), [true, true]);
    assert_eq!(objects("ReplicaSet", Some(true)), [false, false]);
    assert_eq!(objects("", None), [true, true]);
}

#[test]
fn a_volume_pins_its_pod_to_a_node_and_not_to_a_zone() {
    let here = node(json!({"metadata": {"name": "one", "labels": {"zone": "a"}}}));
    let is_pinned = |key: &str, values: Value| {
        let terms =
            json!([{"matchExpressions": [{"key": key, "operator": "In", "values": values}]}]);
        let volume = serde_json::from_value(
            json!({"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}),
        )
        .unwrap();
        placement::pinned(
            &pod("a", "StatefulSet", Value::Null, Value::Null),
            &[("pv".to_owned(), volume)].into(),
            &here,
        )
        .is_some()
    };
    assert!(
        is_pinned("kubernetes.io/hostname", json!(["one"]))
            && is_pinned("topolvm.io/node", json!(["one"]))
    );
    assert!(
        !is_pinned("zone", json!(["a"]))
            && !is_pinned("kubernetes.io/hostname", json!(["one", "two"]))
    );
}

#[test]
fn room_is_what_pods_of_no_lower_priority_leave() {
    let other =
        node(json!({"status": {"allocatable": {"pods": "110", "cpu": "2", "memory": "1Gi"}}}));
    let asking = |requests: Value, priority: i32| {
        pod(
            "a",
            "ReplicaSet",
            json!({"priority": priority, "containers": [{"name": "c", "resources": {"requests": requests}}]}),
            Value::Null,
        )
    };
    let there = [asking(json!({"cpu": "1500m", "memory": "512Mi"}), 0)];
    let lack = |requests: Value, priority| room::lack(&asking(requests, priority), &other, &there);
    assert_eq!(lack(json!({"cpu": "0.5", "memory": "536870912"}), 0), None);
    assert_eq!(lack(json!({"cpu": "501m"}), 0).unwrap(), "lack cpu");
    assert_eq!(lack(json!({"memory": "537M"}), 0).unwrap(), "lack memory");
    assert_eq!(lack(json!({"cpu": "2", "memory": "1e9"}), 1), None);
}

#[test]
fn kubelets_flags_are_read_as_kubelet_reads_them() {
    let flag = |line: &str| {
        kubelet::flag(line.replace(' ', "\0").as_bytes(), "--config")
            .map(|it| it.display().to_string())
    };
    assert_eq!(flag("kubelet --config=/a --config-dir=/b").unwrap(), "/a");
    assert_eq!(flag("kubelet --config=/a --config /b ").unwrap(), "/b");
    assert_eq!((flag("kubelet --config= "), flag("kubelet --kubeconfig=/a")), (None, None));
}

#[test]
fn only_an_unstaged_volume_that_no_pod_wants_leaves_volumes_in_use() {
    let names = ["kubernetes.io/csi/ebs^a", "kubernetes.io/csi/ebs^b", "kubernetes.io/iscsi/a"];
    let node = node(json!({"status": {"volumesInUse": names}}));
    let claim = |name: &str| attachments::claim_of(name).unwrap();
    let left = |name: &str, file: &str, wanted: &str| {
        let unstaged =
            model::cluster::Unstaged { claim: claim(name), staging_metadata: file.into() };
        let free = crate::unstaged::not_staged_again(&[unstaged]);
        crate::unstaged::still_in_use(&node, &free, &[claim(wanted)])
    };
    let (deleted, present) = ("/proc/vol_data.json", "/proc/version");
    assert_eq!(left(names[0], deleted, names[1]).unwrap(), names[1..]);
    assert_eq!(left(names[0], present, names[1]), None, "its plugin is at work on it");
    assert_eq!(left(names[0], deleted, names[0]), None, "a pod wants it");
    assert_eq!(left("kubernetes.io/csi/other^a", deleted, names[1]), None);
}

#[test]
fn a_pod_whose_claim_is_unresolved_or_in_tree_may_want_any_volume() {
    let is_known = |volume: serde_json::Value, resolved: serde_json::Value| {
        let pod = json!({ "spec": { "containers": [], "volumes": [volume] } });
        crate::unstaged::are_all_known(
            &serde_json::from_value(pod).unwrap(),
            &serde_json::from_value(resolved).unwrap(),
        )
    };
    let claim = || json!({ "name": "a", "persistentVolumeClaim": { "claimName": "a" } });
    assert!(is_known(claim(), json!({ "pv": { "csi": { "driver": "d", "volumeHandle": "h" } } })));
    assert!(is_known(json!({ "name": "a", "emptyDir": {} }), json!({})));
    assert!(!is_known(claim(), json!({})));
    assert!(!is_known(claim(), json!({ "pv": { "awsElasticBlockStore": { "volumeID": "h" } } })));
    assert!(!is_known(json!({ "name": "a", "ephemeral": {} }), json!({})));
}
