//! Volumes, facts and drains without a cluster.

use super::*;

#[test]
fn a_volume_is_unmounted_only_after_its_unit_and_its_processes_are_gone() {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    node.power_off();
    node.finish(&Key::Survey, Ok(used_by("app.service")));
    let unit = Key::Unit("app.service".into());
    node.finish(&unit, Ok(inspected(Unit::default())));
    node.finish(&unit, Ok(Done::Finished));
    assert!(node.to_unmount(1).is_empty());

    node.model.world.processes.apply(APP, Change::Exited);
    node.wait(0);
    assert_eq!(node.to_unmount(1), ["/data"]);
}

#[test]
fn gone_is_told_and_the_lock_released_only_after_the_sync() {
    let mut node = Node::proving();
    node.judge(1, GONE);
    assert_eq!(node.verdict(1), "unknown");
    node.finish(&Key::VolumeFact(id(1)), Ok(Done::Recorded(1)));
    assert_eq!(node.verdict(1), "gone");
    assert!(node.model.wants_lock());
    assert!(node.final_fact().detach);
    assert!(!node.model.wants_lock());
}

#[test]
fn a_gone_that_cannot_be_recorded_is_not_told_and_the_drain_goes_on() {
    let mut node = Node::proving();
    node.judge(1, GONE);
    node.finish(&Key::VolumeFact(id(1)), Err("disk full".into()));
    assert_eq!(node.verdict(1), "unknown");
    let last = node.final_fact();
    assert_eq!((last.outcome, last.detach), (Outcome::Incomplete, false));
    assert!(!node.model.wants_lock());
}

#[test]
fn a_proof_that_a_mount_has_overtaken_is_dropped() {
    let mut node = Node::proving();
    node.mount(&[("/data", 1)]);
    node.mount(&[]);
    node.judge(1, GONE);
    assert!(node.task(&Key::VolumeFact(id(1))).is_none());
    assert_eq!(node.verdict(1), "unknown");
}

#[test]
fn a_mount_during_the_sync_supersedes_the_gone() {
    let mut node = Node::proving();
    node.judge(1, GONE);
    node.mount(&[("/data", 1)]);
    node.sync_facts();
    assert_eq!(node.verdict(1), "mounted");
    assert!(node.facts[1].sentence().ends_with("is mounted"), "{:?}", node.facts);
}

#[test]
fn a_failed_proof_is_unknown_and_the_deadline_still_releases() {
    let mut node = Node::proving();
    node.finish(&Key::Prove(id(1)), Err("timed out".into()));
    node.wait(59);
    assert!(node.model.wants_lock() && node.task(&Key::Prove(id(1))).is_some());
    node.wait(1);
    let last = node.final_fact();
    assert_eq!((last.outcome, last.detach, node.verdict(1)), (Outcome::Deadline, false, "unknown"));
    assert_eq!(last.unfinished[0].name.to_string(), "volume:d1");
    assert!(!node.model.wants_lock());
}

#[test]
fn a_fact_log_that_hangs_cannot_keep_the_lock() {
    let mut node = Node::shutting_down(&[("/data", 1)]);
    while let Some(wake) = node.model.next_wake() {
        node.now = wake;
        node.wait(0);
    }
    assert!(!node.model.wants_lock());
    assert!(node.now.since(BootTime(0)) < Duration::from_secs(64));
}

#[test]
fn the_final_fact_rests_on_fresh_proofs() {
    let mut node = Node::shutting_down(&[("/a", 1), ("/b", 2)]);
    node.unmounted(1, &[("/b", 2)]);
    node.judge(1, GONE);
    node.sync_facts();
    node.wait(30);
    node.unmounted(2, &[]);
    node.judge(2, GONE);
    node.sync_facts();
    // Meanwhile the first has been mounted in some other namespace.
    node.judge(1, Verdict::Held { holders: vec![] });
    node.sync_facts();
    assert!(node.facts.last().unwrap().sentence().contains("/a (/dev/d1) is held"));
    node.raise_fences();
    node.wait(30);
    assert!(!node.final_fact().detach);
}

#[test]
fn a_torn_mount_table_unmounts_nothing_and_ends_no_drain() {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    node.see(Observation::Mounts(MountTable { complete: false, ..table(&[], node.now) }));
    assert_eq!(node.verdict(1), "mounted");

    let mut node = Node::proving();
    node.see(Observation::Mounts(MountTable { complete: false, ..table(&[], node.now) }));
    node.judge(1, GONE);
    node.sync_facts();
    assert_eq!(node.model.drain.as_ref().unwrap().phase, Phase::Draining);
}

#[test]
fn the_end_of_an_earlier_superblock_with_the_same_number_proves_nothing() {
    let mut node = Node::with(&[], Selection::default());
    let (filesystem, earlier) = (DeviceNumber { major: 1, minor: 0 }, node.now);
    node.wait(1);
    node.mount(&[("/data", 1)]);
    node.mount(&[]);
    let ended = |node: &Node| node.model.world.volumes.get(&id(1)).unwrap().superblock_ended;
    node.see(Observation::SuperblockEnded { filesystem, at: earlier });
    assert!(!ended(&node));
    node.see(Observation::SuperblockEnded { filesystem, at: node.now });
    assert!(ended(&node));
}

#[test]
fn an_end_during_a_torn_reading_is_neither_believed_nor_awaited() {
    let mut node = Node::with(&[], Selection::default());
    node.model.world.volumes.watching = true;
    let (filesystem, during) = (DeviceNumber { major: 1, minor: 0 }, node.now);
    node.wait(1);
    node.see(Observation::Mounts(MountTable {
        complete: false,
        ..table(&[("/data", 1)], node.now)
    }));
    node.see(Observation::SuperblockEnded { filesystem, at: during });
    node.mount(&[]);
    let subject = node.model.world.volumes.get(&id(1)).unwrap().subject();
    assert_eq!((subject.superblock_ended, subject.watched), (false, false));
}

#[test]
fn nested_mounts_go_first_and_an_inner_volume_goes_by_itself() {
    let all = [("/a", 1), ("/a/tmp", 0), ("/a/tmp/etc", 9), ("/a/b", 2), ("/a/b/again", 1)];
    let mut node = Node::shutting_down(&all);
    assert_eq!(node.to_unmount(1), ["/a/b/again", "/a/tmp/etc", "/a/tmp"]);
    assert!(node.to_unmount(2).is_empty());
    node.unmounted(1, &[("/a", 1), ("/a/b", 2)]);
    assert_eq!(node.to_unmount(2), ["/a/b"]);
    node.unmounted(2, &[("/a", 1)]);
    node.wait(1);
    assert_eq!(node.to_unmount(1), ["/a"]);
}

#[test]
fn roles_follow_the_system_and_the_configuration() {
    let role = |point: &str, include: &[&str], exclude: &[&str]| {
        let texts = |paths: &[&str]| paths.iter().copied().map(Text::from).collect();
        let selection = Selection {
            root: None,
            include: texts(include),
            exclude: texts(exclude),
            own: texts(&["/state/nw"]),
        };
        Node::with(&[(point, 1)], selection).model.world.volumes.get(&id(1)).unwrap().role
    };
    assert_eq!(role("/srv/data", &[], &[]), Role::Managed);
    assert_eq!(role("/var/lib/postgresql", &[], &[]), Role::Managed);
    assert_eq!(role("/var", &["/var"], &[]), Role::Resident);
    assert_eq!(role("/state", &["/state"], &[]), Role::Resident);
    assert_eq!(role("/boot", &[], &[]), Role::Resident);
    assert_eq!(role("/home", &["/home"], &[]), Role::Managed);
    assert_eq!(role("/srv/data", &["/dev/d1"], &[]), Role::Managed);
    assert_eq!(role("/srv/database", &["/srv/data"], &[]), Role::Excluded);
    assert_eq!(role("/srv/data", &["/srv"], &["/srv/data/keep"]), Role::Excluded);
}

#[test]
fn a_volume_that_the_journal_lives_on_is_an_exception() {
    let mut node = Node::with(&[("/logs", 1)], Selection::default());
    node.power_off();
    node.finish(&Key::Survey, Ok(used_by("systemd-journald.service")));
    let last = node.final_fact();
    assert!(last.volumes.is_empty() && node.tasks.is_empty());
    assert_eq!((&last.exceptions[0].id, last.exceptions[0].role), (&id(1), Role::Resident));
}

#[test]
fn a_cancelled_shutdown_restores_nothing_until_its_retraction_is_recorded() {
    let mut node = Node::proving();
    node.judge(1, GONE);
    assert!(node.final_fact().detach);
    node.see(Observation::NoShutdown);
    node.finish(
        &Key::NodeFact(facts::statement::StatementKind::Retraction),
        Err("disk full".into()),
    );
    node.wait(5);
    assert!(node.model.wants_lock() && node.task(&Key::Restore).is_none());
    node.sync_facts();
    node.finish(&Key::Unfence(id(1)), Ok(Done::Finished));
    node.finish(&Key::Restore, Ok(Done::Finished));
    assert!(node.model.drain.is_none());
}

#[test]
fn a_mount_after_the_final_fact_retracts_it() {
    let mut node = Node::proving();
    node.judge(1, GONE);
    assert!(node.final_fact().detach);
    node.mount(&[("/data", 1)]);
    node.sync_facts();
    assert_eq!(node.facts.last().unwrap().kind().word(), "retraction");
}

#[test]
fn a_commanded_drain_authorises_nothing_and_outlasts_a_cancelled_shutdown() {
    let mut node = Node::with(&[], Selection::default());
    node.model.command(Command::Drain(Request::default()), node.now).unwrap();
    node.wait(0);
    node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
    assert!(!node.final_fact().detach && node.model.wants_lock());
    node.power_off();
    node.see(Observation::NoShutdown);
    assert!(node.task(&Key::Restore).is_none());
    assert_eq!(node.model.drain.as_ref().unwrap().trigger(), Trigger::Command);
}

#[test]
fn a_restarted_daemon_keeps_the_deadline_and_remembers_a_lazily_unmounted_volume() {
    let mut node = Node::proving();
    node.wait(50);
    node.restart();
    node.mount(&[]);
    node.power_off();
    node.judge(1, Verdict::Held { holders: vec![] });
    node.wait(10);
    let last = node.final_fact();
    assert_eq!((last.outcome, last.unfinished[0].state), (Outcome::Deadline, GateState::Waiting));
}

/// The daemon and its fence have died before the final fact was recorded.
fn restarted_while_publishing() -> Node {
    let mut node = Node::proving();
    node.judge(1, GONE);
    node.sync_facts();
    node.judge(1, GONE);
    node.finish(&Key::VolumeFact(id(1)), Ok(Done::Recorded(2)));
    assert_eq!(node.model.drain().unwrap().phase().word(), "publishing");
    node.restart();
    node.mount(&[]);
    node.power_off();
    node
}

#[test]
fn a_drain_is_not_taken_up_again_after_a_bypass_or_once_systemd_has_gone_on() {
    let mut bypassed = restarted_while_publishing();
    bypassed.model.command(Command::Bypass { reason: "now".into() }, bypassed.now).unwrap();
    let mut overtaken = restarted_while_publishing();
    overtaken.see(Observation::ShutdownJob(ShutdownKind::Poweroff));
    for mut node in [bypassed, overtaken] {
        node.sync_facts();
        assert_eq!(node.model.drain().unwrap().phase().word(), "ended");
        assert!(matches!(node.facts.last(), Some(Statement::Final(last)) if !last.detach));
    }
}

#[test]
fn a_fence_that_dies_with_the_daemon_before_the_final_fact_is_raised_again() {
    let mut node = restarted_while_publishing();
    node.sync_facts();
    assert!(node.model.wants_lock(), "released after {:?}", node.facts.last());
    node.model.world.processes.seed(processes(None));
    for _ in 0..2 {
        if node.task(&Key::Prove(id(1))).is_some() {
            node.judge(1, GONE);
            node.sync_facts();
        }
    }
    let last = node.final_fact();
    assert!(last.detach && last.volumes[0].fenced, "{last:?}");
}

#[test]
fn a_shutdown_that_is_not_held_touches_nothing() {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    node.see(Observation::ShutdownJob(ShutdownKind::Reboot));
    let last = node.final_fact();
    assert_eq!((last.outcome, last.detach), (Outcome::Unheld, false));
    assert!(node.tasks.is_empty());
}

#[test]
fn a_volume_stays_in_the_drain_when_its_included_mount_goes_first() {
    let selection = Selection { include: vec!["/data".into()], ..Selection::default() };
    let mut node = Node::with(&[("/data", 1), ("/bind", 1)], selection);
    node.power_off();
    node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
    node.unmounted(1, &[("/bind", 1)]);
    node.wait(1);
    assert_eq!(node.to_unmount(1), ["/bind"]);
}

#[test]
fn units_stop_in_the_reverse_of_their_order_and_again_if_they_come_back() {
    let mut node = Node::with(&[], Selection::default());
    node.model.world.settings.units = Some(vec!["db.service".into(), "app.service".into()]);
    node.power_off();
    node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
    let (db, app) = (Key::Unit("db.service".into()), Key::Unit("app.service".into()));
    node.finish(&db, Ok(inspected(Unit { before: vec!["app.service".into()], ..Unit::default() })));
    node.finish(&app, Ok(inspected(Unit::default())));
    assert!(node.task(&db).is_none());
    node.finish(&app, Ok(Done::Finished));
    node.wait(1);
    assert!(matches!(node.task(&db), Some(Task::StopUnit { .. })));
    assert!(matches!(node.task(&app), Some(Task::StopUnit { .. })));
}

#[test]
fn the_confirmation_of_a_finished_drain_does_not_release_a_later_shutdown() {
    let mut node = Node::with(&[], Selection::default());
    node.model.world.settings.orchestrator = OrchestratorKind::External;
    node.model.command(Command::Drain(Request::default()), node.now).unwrap();
    node.model.command(Command::Confirm, node.now).unwrap();
    node.wait(0);
    node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
    assert_eq!(node.final_fact().outcome, Outcome::Drained);
    node.power_off();
    node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
    node.finish(&Key::Announce, Ok(Done::Finished));
    node.sync_facts();
    assert!(node.model.wants_lock());
}

#[test]
fn a_soft_reboot_retracts_and_unfences_and_leaves_the_mounts_to_systemd() {
    let mut node = Node::with(&[("/data", 1)], Selection::default());
    let (kind, limit) = (ShutdownKind::SoftReboot, Duration::from_secs(900));
    node.see(Observation::ShutdownBegan { kind, held: true, limit });
    node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
    node.unmounted(1, &[]);
    node.judge(1, GONE);
    assert!(node.final_fact().detach);
    node.see(Observation::UserspaceStarted(BootTime(1)));
    assert!(
        node.model.drain().unwrap().is_shutdown(),
        "the first boot was taken for a soft-reboot"
    );

    node.wait(5);
    node.see(Observation::UserspaceStarted(node.now));
    node.see(Observation::NoShutdown);
    assert!(node.model.wants_lock() && node.task(&Key::Unfence(id(1))).is_none());
    node.sync_facts();
    let is_retraction = |it: &Statement| matches!(it, Statement::Retraction { reason } if reason == "the machine has soft-rebooted");
    assert!(node.facts.iter().any(is_retraction), "{:?}", node.facts);
    node.finish(&Key::Unfence(id(1)), Ok(Done::Finished));
    assert!(
        matches!(node.task(&Key::Restore), Some(Task::Restore(undo)) if undo.mounts.is_empty())
    );
}
