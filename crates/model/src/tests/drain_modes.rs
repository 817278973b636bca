//! Terminating and in-place drains without a cluster, and what follows a final fact.

use super::*;
use crate::cluster::View;
use crate::task::PostDrainAction;

fn surveyed(kind: OrchestratorKind, begin: impl FnOnce(&mut Node)) -> Node {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    node.model.world.settings.orchestrator = kind;
    begin(&mut node);
    node.wait(0);
    node.finish(&Key::Survey, Ok(super::surveyed(Survey::default())));
    node
}

fn drain(drain_mode: DrainMode) -> impl FnOnce(&mut Node) {
    let request = Request { drain_mode: Some(drain_mode), ..Request::default() };
    move |node| drop(node.model.command(Command::Drain(request), node.now).unwrap())
}

#[test]
fn an_outside_orchestrator_is_told_of_a_termination_and_not_of_a_drain_in_place() {
    let node = surveyed(OrchestratorKind::External, drain(DrainMode::Terminating));
    assert!(matches!(
        node.task(&Key::Announce),
        Some(Task::Announce { drain_mode: Some(DrainMode::Terminating), .. })
    ));
    assert!(node.to_unmount(1).is_empty());

    let node = surveyed(OrchestratorKind::External, drain(DrainMode::InPlace));
    assert!(node.task(&Key::Announce).is_none() && node.to_unmount(1) == ["/data"]);
}

#[test]
fn the_hook_follows_the_final_fact_and_cannot_outlast_the_hold() {
    let mut node = surveyed(OrchestratorKind::Standalone, |node| {
        node.model.world.settings.has_on_drained = true;
        node.power_off();
    });
    node.unmounted(1, &[]);
    node.judge(1, GONE);
    assert!(node.task(&Key::PostDrainAction).is_none());
    assert!(
        node.final_fact().detach
            && node.task(&Key::PostDrainAction).is_some()
            && node.model.wants_lock()
    );
    node.wait(62);
    assert!(!node.model.wants_lock());
}

#[test]
fn only_a_power_off_that_has_drained_leaves_the_cluster() {
    let cases = [
        (ShutdownKind::Poweroff, true, true),
        (ShutdownKind::Poweroff, false, false),
        (ShutdownKind::Reboot, true, false),
    ];
    for (kind, answers, leaves) in cases {
        let mut node = Node::with(&[], Selection::default());
        let settings = &mut node.model.world.settings;
        (settings.orchestrator, settings.leave_on_poweroff) = (OrchestratorKind::Nomad, true);
        node.see(Observation::ShutdownBegan { kind, held: true, limit: Duration::from_secs(900) });
        node.finish(&Key::Survey, Ok(super::surveyed(Survey::default())));
        node.finish(&Key::Cordon, Ok(Done::Finished));
        match answers {
            true => node.see(Observation::Cluster(ClusterEvent::View(Box::new(View {
                round: node.model.watch_scope().round,
                ..View::default()
            })))),
            false => node.wait(11),
        }
        node.final_fact();
        assert_eq!(
            matches!(
                node.task(&Key::PostDrainAction),
                Some(Task::PostDrainAction { action: PostDrainAction::Leave, .. })
            ),
            leaves
        );
    }
}

#[test]
fn a_withdrawn_notice_undoes_its_own_drain_and_nobody_elses() {
    let notice = || Command::CloudNotice(Some(Duration::from_secs(30)));
    let operator = || Command::Drain(Request::default());
    let cases = [
        (vec![notice(), notice()], true),
        (vec![operator(), notice()], false),
        (vec![notice(), operator(), notice()], false),
        (vec![Command::Notice(Duration::from_secs(30))], false),
    ];
    for (commands, is_undone) in cases {
        let mut node = Node::with(&[("/data", 1)], Selection::default());
        commands.iter().for_each(|it| node.command(it.clone()));
        node.restart();
        node.command(Command::CloudNotice(None));
        assert_eq!(
            node.model.drain().is_some_and(|it| it.is_in_force()),
            !is_undone,
            "{commands:?}"
        );
    }
}

#[test]
fn only_a_clouds_notice_has_a_slow_unit_killed_in_time_for_its_volume() {
    let left = Duration::from_secs(30);
    let cloud = || Command::CloudNotice(Some(left));
    let withdrawn = vec![Command::Drain(Request::default()), cloud(), Command::CloudNotice(None)];
    for (commands, kills) in
        [(vec![cloud()], true), (vec![Command::Notice(left)], false), (withdrawn, false)]
    {
        let mut node = Node::with(&[("/data", 1)], Selection::default());
        commands.into_iter().for_each(|it| node.command(it));
        node.finish(&Key::Survey, Ok(used_by("app.service")));
        node.finish(&Key::Unit("app.service".into()), Ok(inspected(Unit::default())));
        let is_killed = |node: &Node| node.task(&Key::Kill("app.service".into())).is_some();
        node.wait(24);
        assert!(!is_killed(&node));
        node.wait(1);
        assert_eq!(is_killed(&node), kills);
    }
}
