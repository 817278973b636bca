//! Copies of the mount table, containers, what is forced, and what cannot be undone.

use facts::forced::How;
use facts::gate::GateId;

use super::*;
use crate::provider::{Provider, ProviderKind};
use crate::storage::mounts::MountCopy;

const NAMESPACE: u64 = 7;

fn holder(how: HoldKind, cgroup: &str) -> Holder {
    Holder {
        pid: Some(APP.pid),
        started: Some(APP.started),
        namespace: Some(NAMESPACE),
        workload: Workload::of_cgroup(cgroup.as_bytes()),
        ..Holder::new(how, "/data".into(), String::new())
    }
}

/// The volume is unmounted, and app.service has a copy of it.
fn copied() -> (Node, MountCopy) {
    let mut node = Node::proving();
    node.judge(1, Verdict::Held { holders: vec![holder(HoldKind::Namespace, "/app.service")] });
    let mount = table(&[("/data", 1)], node.now).mounts.pop().unwrap();
    (node, MountCopy { namespace: NAMESPACE, file: "ns".into(), mount, origin: "/data".into() })
}

fn harms_the_app(node: &Node) -> bool {
    node.tasks
        .iter()
        .any(|(_, it)| matches!(it, Task::InspectUnit(..) | Task::SignalProcess { .. }))
}

#[test]
fn a_copy_is_waited_for_and_then_unmounted_and_put_back() {
    let (mut node, copy) = copied();
    node.wait(4);
    assert!(node.task(&Key::Copies(id(1))).is_none() && !harms_the_app(&node));
    node.wait(1);
    node.finish(&Key::Copies(id(1)), Ok(Done::Copies(vec![copy.clone()])));
    node.finish(&Key::Copies(id(1)), Ok(Done::CopiesLeft(Vec::new())));
    assert!(!harms_the_app(&node));
    node.restart();
    assert_eq!(node.model.drain().unwrap().execution.undo.copies, [copy]);
}

#[test]
fn the_owner_of_a_copy_that_will_not_unmount_is_stopped() {
    let (mut node, copy) = copied();
    node.wait(5);
    node.finish(&Key::Copies(id(1)), Ok(Done::Copies(vec![copy])));
    while node.task(&Key::Copies(id(1))).is_some() {
        assert!(!harms_the_app(&node));
        node.finish(&Key::Copies(id(1)), Ok(Done::CopiesLeft(vec![NAMESPACE])));
        node.wait(4);
    }
    node.judge(1, Verdict::Held { holders: vec![holder(HoldKind::Namespace, "/app.service")] });
    assert!(node.task(&Key::Unit("app.service".into())).is_some());
    assert!(
        node.task(&Key::Process(APP.pid, false)).is_none(),
        "signalled behind its owner's back"
    );
}

#[test]
fn a_container_that_a_proof_finds_is_surveyed_before_anything_is_done_to_it() {
    let mut node = Node::proving();
    let scope = format!("/system.slice/docker-{}.scope", "a".repeat(64));
    node.judge(1, Verdict::Held { holders: vec![holder(HoldKind::OpenFile, &scope)] });
    assert!(node.task(&Key::Survey).is_some() && !harms_the_app(&node));
}

#[test]
fn a_kill_is_in_the_final_fact_whoever_has_made_it() {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    node.power_off();
    node.finish(&Key::Survey, Ok(used_by("app.service")));
    let unit = Key::Unit("app.service".into());
    node.finish(&unit, Ok(inspected(Unit::default())));
    node.model.world.processes.apply(APP, Change::Exited);
    node.finish(&unit, Ok(Done::Killed));
    node.restart();
    node.wait(70);
    let forced = node.model.drain().unwrap().forced();
    assert_eq!((forced[0].subject.as_str(), forced[0].how), ("app.service", How::Killed));
    node.sync_facts();
    assert!(node.facts.iter().all(|it| matches!(it, Statement::Final(it) if it.forced == forced)));
}

#[test]
fn a_volume_that_serves_one_which_stays_is_left_alone() {
    let selection = Selection { exclude: vec!["/share".into()], ..Selection::default() };
    let mut node = Node::with(&[("/data", 1), ("/share", 2)], selection);
    node.power_off();
    let Done::Surveyed(mut survey) = used_by("app.service") else { unreachable!() };
    survey.providers = vec![Provider {
        serves: id(2),
        kind: ProviderKind::Server,
        process: Some(APP),
        workload: None,
        unit: Some("app.service".into()),
        needs: vec![id(1)],
    }];
    node.finish(&Key::Survey, Ok(Done::Surveyed(survey)));
    assert!(!harms_the_app(&node) && node.to_unmount(1).is_empty());
    assert!(node.final_fact().exceptions.iter().any(|it| it.id == id(1)));
}

#[test]
fn a_commanded_drain_says_what_it_cannot_undo_before_it_acts() {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    node.model.world.volumes.get_mut(&id(1)).unwrap().storage.kind = StorageKind::Fuse;
    let caveats = node.model.dry_run(Trigger::Command.into(), Survey::default()).forecast.caveats;
    assert!(caveats[0].starts_with("`resume` cannot mount /data again"), "{caveats:?}");
    node.model.command(Command::Drain(Request::default()), node.now).unwrap();
    node.wait(0);
    node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
    let gates = node.model.drain().unwrap().gates();
    assert!(gates.iter().any(|it| it.name == GateId::Resume && it.detail == caveats[0]));
}

#[test]
fn a_timer_that_will_not_stop_does_not_keep_its_service_running() {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    node.power_off();
    node.finish(&Key::Survey, Ok(used_by("app.service")));
    let (app, timer) = (Key::Unit("app.service".into()), Key::Unit("app.timer".into()));
    let unit = Unit { triggers: vec!["app.timer".into()], ..Unit::default() };
    node.finish(&app, Ok(inspected(unit)));
    for _ in 0..3 {
        node.wait(3);
        assert!(node.task(&app).is_none());
        node.finish(&timer, Err("refused".into()));
    }
    assert!(matches!(node.task(&app), Some(Task::StopUnit { .. })));
}

#[test]
fn a_hurry_does_not_kill_a_provider_under_its_unmount() {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    node.power_off();
    let providers = vec![Provider {
        serves: id(1),
        kind: ProviderKind::Client,
        process: Some(APP),
        workload: None,
        unit: Some("app.service".into()),
        needs: Vec::new(),
    }];
    node.finish(&Key::Survey, Ok(surveyed(Survey { providers, ..Survey::default() })));
    node.finish(&Key::Unit("app.service".into()), Ok(inspected(Unit::default())));
    node.command(Command::Hurry);
    node.wait(4);
    let kill = Key::Kill("app.service".into());
    assert!(node.task(&kill).is_none());
    node.unmounted(1, &[]);
    assert!(node.task(&kill).is_some());
}

#[test]
fn a_fuse_server_that_the_system_has_started_does_not_make_its_disk_resident() {
    let mut node = Node::with(&[("/data", 1), ("/union", 2)], Selection::default());
    node.power_off();
    let Done::Surveyed(mut survey) = used_by("init.scope") else { unreachable!() };
    survey.providers = vec![Provider {
        serves: id(2),
        kind: ProviderKind::FuseServer { is_its_unit: false },
        process: Some(APP),
        workload: None,
        unit: None,
        needs: vec![id(1)],
    }];
    node.finish(&Key::Survey, Ok(Done::Surveyed(survey)));
    assert!(node.to_unmount(1).is_empty());
    node.unmounted(2, &[("/data", 1)]);
    node.judge(2, GONE);
    node.sync_facts();
    assert_eq!(node.to_unmount(1), ["/data"]);
}

#[test]
fn a_fuse_volume_with_no_known_server_is_excused_only_if_it_was_unmounted_before_the_drain() {
    for is_earlier in [true, false] {
        let mut node = Node::with(&[("/data", 1)], Selection::default());
        node.model.world.volumes.get_mut(&id(1)).unwrap().storage.kind = StorageKind::Fuse;
        let hopeless = Verdict::Unknown { reason: "its server is not known".into(), lasting: true };
        if is_earlier {
            node.mount(&[]);
        }
        node.wait(5);
        node.power_off();
        node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
        if !is_earlier {
            node.unmounted(1, &[]);
        }
        node.judge(1, hopeless);
        node.sync_facts();
        node.wait(900);
        let expected = if is_earlier { Outcome::Drained } else { Outcome::Incomplete };
        assert_eq!(node.final_fact().outcome, expected);
    }
}
