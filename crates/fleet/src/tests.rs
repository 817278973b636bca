//! The controller against a scripted cluster: the evidence that a lab cannot be made to give.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use confique::Config;
use facts::claim::Claim;
use facts::{Key, Record};
use serde_json::{Value, json};

use crate::config::ControllerConfig;
use crate::controller::Controller;
use crate::decision::judge;
use crate::member::{LeftoverAttachments, Level, Member};
use crate::metrics::Metrics;
use crate::node_record::NodeRecord;
use crate::platform::Platform;
use crate::power::{self, Power};
use crate::reconciler::Reconciler;

const TIME: &str = "2030-01-01T00:00:00.000Z";

pub fn signed(key: &Key, seq: u64, more: Value) -> Record {
    let mut fact =
        json!({"seq": seq, "time": TIME, "node": "n", "boot_id": "now", "key": key.public()});
    fact.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    Record::sign(serde_json::from_value(fact).unwrap(), key).unwrap()
}

pub fn volume(verdict: &str) -> Value {
    json!({
        "id": "v", "type": "block", "role": "managed", "source": "/dev/v", "devices": [], "mount_points": [],
        "fenced": false, "writeback": "unknown", "verdict": verdict, "proof": "exclusive-open", "claims": [{"handle": "disk"}],
    })
}

/// The final fact of a clean power-off, but for `changes`.
pub fn shutdown(changes: Value) -> Value {
    let mut fact = json!({
        "kind": "final", "trigger": "shutdown", "shutdown": "poweroff", "outcome": "drained", "detach": true,
        "hurried": false, "milliseconds": 1, "volumes": [volume("gone")], "exceptions": [], "unfinished": [],
    });
    fact.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fact.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    fact
}

fn down(name: &str, facts: &[&Record]) -> Member {
    Member {
        id: name.into(),
        name: name.into(),
        instance: format!("i-{name}"),
        boot: Some("now".into()),
        facts: facts.iter().map(|it| it.to_line()).collect(),
        in_use: vec![Claim { handle: Some("disk".into()), ..Claim::default() }],
        ..Member::default()
    }
}

#[test]
fn only_a_clean_shutdown_of_this_boot_frees_a_node_without_the_power_command() {
    use Level::{Freed, None, ShutDown};
    let key = Key::generate().unwrap();
    let work = LeftoverAttachments { has_work: true, ..LeftoverAttachments::default() };
    let levels = |fact: Value, leftovers: &LeftoverAttachments, overdue: bool| {
        let node_record = NodeRecord { fact: Some(signed(&key, 1, fact)), ..NodeRecord::new() };
        let decision = judge(&down("n", &[]), &node_record, leftovers, overdue);
        (decision.level, decision.if_off)
    };
    let stopping = json!([{"name": "stop:db", "state": "failed", "detail": ""}]);
    let cases = [
        (json!({}), (Freed, Freed)),
        (json!({"boot_id": "before"}), (None, Freed)),
        (json!({"trigger": "command", "shutdown": null, "detach": false}), (None, Freed)),
        (json!({"detach": false}), (Freed, Freed)),
        (json!({"volumes": []}), (ShutDown, Freed)),
        (json!({"exceptions": [volume("mounted")]}), (ShutDown, Freed)),
        (
            json!({"detach": false, "outcome": "incomplete", "volumes": [volume("mounted")]}),
            (ShutDown, Freed),
        ),
        (
            json!({"detach": false, "outcome": "incomplete", "unfinished": stopping}),
            (ShutDown, Freed),
        ),
        (json!({"detach": false, "outcome": "unheld"}), (ShutDown, Freed)),
        (json!({"kind": "retraction", "reason": ""}), (None, Freed)),
        (json!({"detach": false, "manner": "in-place"}), (ShutDown, ShutDown)),
    ];
    for (changes, expected) in cases {
        assert_eq!(levels(shutdown(changes.clone()), &work, true), expected, "{changes}");
    }
    assert_eq!(levels(shutdown(json!({"detach": false})), &work, false), (ShutDown, ShutDown));
    assert_eq!(
        levels(shutdown(json!({})), &LeftoverAttachments::default(), true),
        (ShutDown, ShutDown)
    );

    let after =
        |seconds| Some(humantime::parse_rfc3339(TIME).unwrap() + Duration::from_secs(seconds));
    assert_eq!(
        levels(
            shutdown(json!({})),
            &LeftoverAttachments { alive_at: after(20), ..work.clone() },
            true
        )
        .0,
        Freed
    );
    assert_eq!(
        levels(
            shutdown(json!({})),
            &LeftoverAttachments { alive_at: after(900), ..work.clone() },
            true
        )
        .0,
        None
    );
    assert_eq!(
        levels(shutdown(json!({})), &LeftoverAttachments { started_at: after(20), ..work }, true).0,
        None
    );
}

#[test]
fn a_changed_key_a_forgery_and_a_replay_are_not_believed() {
    let [old, new, other] = [(); 3].map(|()| Key::generate().unwrap());
    let believes = |node_record: &mut NodeRecord, facts: &[&Record]| {
        node_record.take(&down("n", facts), &Vec::new(), true, SystemTime::now());
        node_record.fact.is_some()
    };
    let last = |key: &Key, seq| signed(key, seq, shutdown(json!({})));
    let node_record = &mut NodeRecord::new();
    assert!(believes(node_record, &[&last(&old, 5)]));
    assert!(
        !believes(node_record, &[&last(&other, 6)]) && !believes(node_record, &[&last(&old, 4)])
    );
    let forged =
        serde_json::from_str(&last(&old, 6).to_line().replace("poweroff", "reboot")).unwrap();
    assert!(!believes(node_record, &[&forged]));

    let rotation = signed(&old, 7, json!({"kind": "key-rotated", "new_key": new.public()}));
    assert!(
        believes(node_record, &[&rotation, &rotation])
            && believes(node_record, &[&rotation, &last(&new, 8)])
    );
    assert!(!believes(node_record, &[&last(&old, 9)]), "a key that was replaced");
    *node_record = NodeRecord::parse(&serde_json::to_string(node_record).unwrap()).unwrap();
    assert!(believes(node_record, &[&rotation, &last(&new, 9)]));

    let listed = vec![("n".into(), other.public())];
    node_record.take(&down("n", &[&last(&new, 10)]), &listed, true, SystemTime::now());
    assert!(node_record.fact.is_none(), "the operator's list is the last word");
    node_record.take(&down("n", &[&last(&other, 1)]), &listed, true, SystemTime::now());
    assert!(node_record.fact.is_some());
    let mut strict = NodeRecord::new();
    strict.take(&down("m", &[&last(&other, 1)]), &listed, false, SystemTime::now());
    assert!(strict.fact.is_none());
}

#[test]
fn a_rotation_revokes_a_listed_key() {
    let [old, new] = [(); 2].map(|()| Key::generate().unwrap());
    let rotation = signed(&old, 1, json!({"kind": "key-rotated", "new_key": new.public()}));
    let mut node_record = NodeRecord::new();
    let mut believes = |facts: &[&Record]| {
        node_record.take(
            &down("n", facts),
            &vec![("n".into(), old.public())],
            false,
            SystemTime::now(),
        );
        node_record.fact.is_some()
    };
    assert!(believes(&[&rotation]) && believes(&[&signed(&new, 2, shutdown(json!({})))]));
    assert!(!believes(&[&signed(&old, 3, shutdown(json!({})))]));
}

#[test]
fn a_node_record_remembers_a_fact_that_was_outlived_a_suspend_and_another_machine() {
    let (key, now) = (Key::generate().unwrap(), SystemTime::now());
    let work = LeftoverAttachments { has_work: true, ..LeftoverAttachments::default() };
    let fact = signed(&key, 1, shutdown(json!({})));
    let mut node_record = NodeRecord::new();
    for (up, seconds) in [(true, 0), (true, 301), (false, 400)] {
        node_record.take(
            &Member { up, ..down("n", &[&fact]) },
            &Vec::new(),
            true,
            now + Duration::from_secs(seconds),
        );
    }
    assert_eq!(judge(&down("n", &[]), &node_record, &work, true).level, Level::None);

    let asleep = signed(&Key::generate().unwrap(), 2, json!({"kind": "suspended", "volumes": []}));
    node_record.take(&down("n", &[&asleep]), &Vec::new(), true, now);
    assert!(node_record.suspended && node_record.fact.is_none());
    assert_eq!(
        ["i stopped", "i deleted"].map(|it| power::read(it, "i", true).0),
        [Power::NotOff, Power::Off]
    );

    let mut if_off = |machine: &str| {
        let member =
            Member { machine: machine.into(), boot: Some("next".into()), ..down("n", &[]) };
        node_record.take(&member, &Vec::new(), true, now);
        judge(&member, &node_record, &work, true).if_off
    };
    assert_eq!([if_off("first"), if_off("second")], [Level::Freed, Level::None]);
}

#[test]
fn only_four_states_of_the_right_instance_mean_off() {
    for answer in ["i-1 stopped\n", "i-1 TERMINATED", "i-1\tshelved", " i-1 deleted\r\n"] {
        assert_eq!(power::read(answer, "i-1", false).0, Power::Off, "{answer}");
    }
    let others = [
        "running",
        "stopping",
        "paused",
        "suspended",
        "not found",
        "",
        "not stopped",
        "stopped\ni-1 running",
    ];
    for answer in others
        .map(|it| format!("i-1 {it}"))
        .into_iter()
        .chain(["i-2 stopped", "i-10 stopped", "stopped"].map(Into::into))
    {
        assert_ne!(power::read(&answer, "i-1", false).0, Power::Off, "{answer}");
    }
}

#[derive(Default)]
struct Scripted {
    members: RefCell<Vec<Member>>,
    cleared: RefCell<bool>,
    marked: RefCell<Vec<(String, Level)>>,
    warnings: RefCell<Vec<&'static str>>,
    stores: RefCell<usize>,
}

impl Platform for Scripted {
    async fn lead(&self, _: &str) -> Result<bool> {
        Ok(true)
    }

    async fn node_records(&self) -> Result<BTreeMap<String, Result<NodeRecord>>> {
        Ok(BTreeMap::new())
    }

    async fn store(&self, _: &str, _: Option<&NodeRecord>) -> Result<()> {
        *self.stores.borrow_mut() += 1;
        Ok(())
    }

    async fn members(&self) -> Result<Vec<Member>> {
        Ok(self.members.borrow().clone())
    }

    async fn leftovers(&self, _: &Member) -> Result<LeftoverAttachments> {
        Ok(LeftoverAttachments { has_work: true, ..LeftoverAttachments::default() })
    }

    async fn set_level(&self, member: &Member, level: Level, _: &str) -> Result<()> {
        self.members
            .borrow_mut()
            .iter_mut()
            .filter(|it| it.id == member.id)
            .for_each(|it| (it.level, it.has_our_mark) = (level, level > Level::None));
        self.marked.borrow_mut().push((member.id.clone(), level));
        Ok(())
    }

    async fn is_cleared(&self, _: &Member, _: &[String]) -> Result<bool> {
        Ok(*self.cleared.borrow())
    }

    async fn tend_surges(&self) -> Result<Vec<crate::surge::Ending>> {
        std::future::pending().await
    }

    async fn warn(&self, _: &Member, reason: &'static str, _: &str) {
        self.warnings.borrow_mut().push(reason);
    }
}

fn controller(script: &str, dry_run: bool) -> (Controller, Metrics) {
    let (mut config, metrics) =
        (ControllerConfig::builder().load().unwrap(), Metrics::new().unwrap());
    config.power_command = ["sh", "-c", script].map(Into::into).into();
    (Controller::new(config, metrics.clone(), dry_run).unwrap(), metrics)
}

const STOPPED: &str = "echo $NODE_WATCHER_INSTANCE stopped";

#[tokio::test]
async fn many_dead_nodes_stop_at_the_cap_and_a_failing_command_or_a_dry_run_marks_none() {
    for (script, dry_run, expected) in
        [(STOPPED, false, 3), (STOPPED, true, 0), (&format!("{STOPPED}; exit 1"), false, 0)]
    {
        let cluster = Scripted::default();
        *cluster.members.borrow_mut() = ["a", "b", "c", "d", "e"].map(|it| down(it, &[])).into();
        let (controller, metrics) = controller(script, dry_run);
        Reconciler::begin(&controller, &cluster).await.unwrap().pass().await.unwrap();
        assert_eq!(cluster.marked.borrow().len(), expected);
        assert_eq!(*cluster.stores.borrow() == 0, dry_run);
        if expected > 0 {
            assert_eq!(
                (metrics.held_back.get(), cluster.warnings.borrow()[0]),
                (2, "TooManyDeadNodes")
            );
        }
    }
}

#[tokio::test]
async fn marks_come_off_only_on_a_new_boot_with_the_old_attachments_cleared() {
    let cluster = Scripted::default();
    *cluster.members.borrow_mut() = vec![down("a", &[])];
    let (controller, _) = controller(STOPPED, false);
    let mut reconciler = Reconciler::begin(&controller, &cluster).await.unwrap();
    for (up, boot, cleared, level) in [
        (false, "now", true, Level::Freed),
        (true, "now", true, Level::Freed),
        (true, "next", false, Level::Freed),
        (true, "next", true, Level::None),
    ] {
        *cluster.cleared.borrow_mut() = cleared;
        cluster
            .members
            .borrow_mut()
            .iter_mut()
            .for_each(|it| (it.up, it.boot) = (up, Some(boot.into())));
        reconciler.pass().await.unwrap();
        assert_eq!(cluster.members.borrow()[0].level, level, "{up} {boot} {cleared}");
    }
    assert_eq!(*cluster.warnings.borrow(), ["AliveAfterFreed", "StillTainted"]);
}

#[tokio::test]
async fn a_deleted_nodes_fact_counts_only_if_its_deletion_was_seen() {
    let fact = signed(&Key::generate().unwrap(), 1, shutdown(json!({})));
    for seen in [true, false] {
        let cluster = Scripted::default();
        let (controller, _) = controller("exit 1", false);
        let mut reconciler = Reconciler::begin(&controller, &cluster).await.unwrap();
        *cluster.members.borrow_mut() =
            vec![Member { up: !seen, deleted: seen, ..down("a", &[&fact]) }];
        reconciler.pass().await.unwrap();
        cluster.members.borrow_mut().clear();
        reconciler.pass().await.unwrap();
        assert_eq!(cluster.marked.borrow().contains(&("a".into(), Level::Freed)), seen);
        assert_eq!(reconciler.node_records["a"].instance, "i-a");
    }
}

#[test]
fn the_recipes_call_only_a_machine_that_is_off_off() {
    let cases = [
        ("aws", "aws", "aws:///z/i-1", "i-1\tstopped\tClient.UserInitiatedShutdown", true),
        ("aws", "aws", "aws:///z/i-1", "i-1\tstopped\tClient.UserInitiatedHibernate", false),
        ("aws", "aws", "aws:///z/i-1", "i-2\tterminated\tNone", false),
        ("aws", "aws", "aws:///z/i-1", "None", false),
        ("gce", "gcloud", "gce://p/z/n", "n\tTERMINATED", true),
        ("gce", "gcloud", "gce://p/z/n", "n\tSUSPENDED", false),
        ("openstack", "openstack", "openstack:///u", "u\nSHUTOFF", true),
        ("openstack", "openstack", "openstack:///u", "u\nPAUSED", false),
        ("libvirt", "virsh", "u", "shut off (destroyed)\n", true),
        ("libvirt", "virsh", "u", "shut off (saved)\n", false),
    ];
    for (recipe, tool, instance, answer, is_off) in cases {
        // The tool is a shell function, so that no real one can be reached.
        let script = format!(
            "{tool}() {{ echo \"$ANSWER\"; }}; . {}/../../deploy/power/{recipe}",
            env!("CARGO_MANIFEST_DIR")
        );
        let mut bash = std::process::Command::new("bash");
        let said = bash
            .args(["-c", &script])
            .env("ANSWER", answer)
            .env("NODE_WATCHER_INSTANCE", instance)
            .output();
        let said = String::from_utf8(said.unwrap().stdout).unwrap();
        assert_eq!(
            power::read(&said, instance, false).0 == Power::Off,
            is_off,
            "{recipe}: {answer}"
        );
    }
}
