//! Drains in a cluster.

use facts::claim::Claim;

use super::*;
use crate::cluster::{
    Attachment, ClusterWorkload, Data, Eviction, Life, Mark, Replacement, StopStage, View,
};

pub(super) const WEB: &str = "00000000-0000-0000-0000-000000000001";
const STAGED: &str = "/nomad/csi/node/p/staging/default/db/rw";

pub(super) fn workload(id: &str, stage: StopStage) -> ClusterWorkload {
    let grace = Duration::from_secs(5);
    ClusterWorkload {
        id: id.into(),
        name: id.into(),
        stage,
        life: Life::Running,
        grace,
        ..ClusterWorkload::default()
    }
}

pub(super) fn drain(drain_mode: Option<DrainMode>, seconds: u64) -> Command {
    Command::Drain(Request {
        drain_mode,
        deadline: Some(Duration::from_secs(seconds)),
        ..Request::default()
    })
}

impl Node {
    /// `WEB` runs as `APP`, with the CSI volume `db` on disk 1. There are a system job and a plugin.
    pub(super) fn in_cluster() -> Self {
        let mut node = Self::with(&[], Selection::default());
        node.model.world.settings.orchestrator = OrchestratorKind::Nomad;
        let owner = Workload::of_cgroup(format!("/nomad.slice/{WEB}.web.scope").as_bytes());
        node.model.world.processes.seed(processes(owner));
        node.see(Observation::Cluster(ClusterEvent::Root("/nomad".into())));
        node.mount(&[(STAGED, 1), (&format!("/nomad/csi/node/p/per-alloc/{WEB}/db/rw"), 1)]);
        let claim = Claim { volume: Some("db".into()), ..Claim::default() };
        node.hear(|view| {
            view.schedulable = true;
            view.workloads = vec![
                workload(WEB, StopStage::Move),
                workload("logs", StopStage::System),
                workload("csi", StopStage::Plugin),
            ];
            view.attachments = vec![Attachment {
                claim,
                in_use: true,
                attached: true,
                workloads: vec![WEB.into()],
            }];
        });
        node
    }

    /// A fresh view, which differs from the last by `change`.
    pub(super) fn hear(&mut self, change: impl FnOnce(&mut View)) {
        let mut view =
            View { round: self.model.watch_scope().round, ..self.model.world.cluster.view.clone() };
        change(&mut view);
        self.see(Observation::Cluster(ClusterEvent::View(Box::new(view))));
    }

    pub(super) fn command(&mut self, command: Command) {
        self.model.command(command, self.now).unwrap();
        self.wait(0);
    }

    pub(super) fn cordon(&mut self) {
        self.finish(&Key::Survey, Ok(surveyed(Survey::default())));
        self.hear(|_| {});
        self.finish(&Key::Cordon, Ok(Done::Finished));
        self.hear(|view| (view.schedulable, view.mark) = (false, Some(Mark::ThisBoot)));
    }

    pub(super) fn evicts(&self, id: &str) -> bool {
        self.task(&Key::Evict(id.into())).is_some()
    }

    fn stop(&mut self, index: usize) {
        let id = self.model.world.cluster.view.workloads[index].id.clone();
        self.finish(&Key::Evict(id), Ok(Done::Evicted(Eviction::Accepted)));
        self.hear(|view| view.workloads[index].life = Life::Ended);
    }

    pub(super) fn exit(&mut self) {
        self.model.world.processes.apply(APP, Change::Exited);
        self.wait(0);
    }

    fn release_claim(&mut self) {
        self.hear(|view| {
            (view.attachments[0].in_use, view.attachments[0].attached) = (false, false)
        });
    }

    pub(super) fn gate(&self, name: &str) -> String {
        let gates = self.model.drain.as_ref().unwrap().gates();
        let gate = gates.iter().find(|gate| gate.name.to_string().starts_with(name));
        gate.map(|gate| format!("{}: {}", gate.state, gate.detail)).unwrap_or_default()
    }
}

#[test]
fn the_system_job_waits_for_every_ordinary_gate_and_the_plugin_for_it() {
    let mut node = Node::in_cluster();
    node.power_off();
    node.cordon();
    node.stop(0);
    node.hear(|view| {
        view.workloads[0].data = Data::Copying("b".into());
        view.workloads[0].replacement = Replacement::Starting("b is starting".into());
    });
    assert!(node.gate("stop:0").contains(&format!("app[50] of allocation {WEB} still runs")));
    node.exit();
    node.mount(&[]);
    assert!(node.task(&Key::Prove(id(1))).is_none(), "opened before its plugin had finished");
    node.release_claim();
    node.judge(1, GONE);
    node.sync_facts();
    assert!(
        node.facts[0].sentence().contains("volume db (/dev/d1) is gone") && !node.evicts("logs")
    );
    node.hear(|view| view.workloads[0].data = Data::Ended("b".into()));
    assert!(!node.evicts("logs"));
    node.hear(|view| view.workloads[0].replacement = Replacement::Healthy("b is healthy".into()));
    assert!(!node.evicts("csi"));
    node.stop(1);
    node.stop(2);
    assert!(node.final_fact().detach);
}

#[test]
fn a_plugin_that_is_a_service_does_not_wait_for_its_own_replacement() {
    let mut node = Node::in_cluster();
    node.hear(|view| view.workloads[2].replacement = Replacement::Awaited("later".into()));
    node.power_off();
    node.cordon();
    node.stop(0);
    node.exit();
    node.mount(&[]);
    node.release_claim();
    node.judge(1, GONE);
    node.sync_facts();
    node.stop(1);
    node.stop(2);
    assert!(node.gate("replacement:csi").starts_with("waiting"));
}

#[test]
fn a_hurry_stops_the_agent_even_if_its_workloads_have_no_process_yet() {
    let mut node = Node::in_cluster();
    node.exit();
    node.mount(&[]);
    node.power_off();
    node.cordon();
    node.command(Command::Hurry);
    assert!(node.task(&Key::Agent).is_some() && node.gate("stop:0").starts_with("waiting"));
}

#[test]
fn a_list_from_before_the_cordon_or_from_a_weak_token_is_not_an_empty_node() {
    let empty = || {
        let mut node = Node::with(&[], Selection::default());
        node.model.world.settings.orchestrator = OrchestratorKind::Nomad;
        node.power_off();
        node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
        node.hear(|_| {});
        node.finish(&Key::Cordon, Ok(Done::Finished));
        assert!(node.gate("cordon").starts_with("waiting"));
        node
    };
    let mut node = empty();
    node.hear(|_| {});
    assert_eq!(node.final_fact().outcome, Outcome::Drained);

    let mut node = empty();
    node.hear(|view| view.incomplete_list = Some("weak".into()));
    node.wait(11);
    assert_eq!(node.final_fact().outcome, Outcome::Incomplete);
}

#[test]
fn a_commanded_drain_aborts_on_a_bad_replacement_and_a_shutdown_goes_on() {
    let bad = [Replacement::Unhealthy("sick".into()), Replacement::Unplaceable("no room".into())];
    for (replacement, drain_mode) in
        bad.iter().flat_map(|it| [(it, None), (it, Some(DrainMode::Terminating))])
    {
        let mut node = Node::in_cluster();
        node.hear(|view| {
            view.workloads.push(ClusterWorkload {
                blocked: Some("budget".into()),
                ..workload("next", StopStage::Move)
            })
        });
        node.command(drain(drain_mode, 100));
        node.cordon();
        node.stop(0);
        node.hear(|view| view.workloads[0].replacement = replacement.clone());
        node.wait(21);
        node.hear(|view| view.workloads[3].blocked = None);
        assert_eq!(node.evicts("next"), drain_mode.is_some());
        if drain_mode.is_none() {
            assert_eq!(node.final_fact().outcome, Outcome::Aborted);
        }
    }
}

#[test]
fn a_budget_gives_way_in_time_for_the_volumes_and_the_last_resort_unmounts() {
    let mut node = Node::in_cluster();
    node.hear(|view| view.workloads[0].blocked = Some("budget".into()));
    node.power_off();
    node.cordon();
    node.wait(29);
    assert!(!node.evicts(WEB));
    assert!(node.model.next_wake() <= Some(node.now + Duration::from_secs(1)));
    node.wait(1);
    node.finish(&Key::Evict(WEB.into()), Ok(Done::Evicted(Eviction::Accepted)));
    node.wait(20);
    assert!(node.task(&Key::Workload(WEB.into(), true)).is_some());
    node.exit();
    assert_eq!(node.to_unmount(1).len(), 2);
    assert!(!node.evicts("csi"));
}

#[test]
fn with_no_servers_only_a_drain_that_goes_on_stops_work_and_the_agent_goes_first() {
    for drain_mode in [None, Some(DrainMode::Terminating)] {
        let mut node = Node::in_cluster();
        node.see(Observation::Cluster(ClusterEvent::Silent("no leader".into())));
        node.command(drain(drain_mode, 60));
        node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
        node.wait(29);
        assert!(node.task(&Key::Agent).is_none());
        node.wait(1);
        assert_eq!(node.task(&Key::Agent).is_some(), drain_mode.is_some());
        assert!(node.task(&Key::Workload(WEB.into(), false)).is_none());
        if drain_mode.is_some() {
            node.finish(&Key::Agent, Ok(Done::Finished));
            assert!(
                node.task(&Key::Workload(WEB.into(), false)).is_some()
                    && node.to_unmount(1).is_empty()
            );
            node.exit();
            assert_eq!(node.to_unmount(1).len(), 2);
        }
    }
}

#[test]
fn the_shutdown_after_a_terminating_drain_inherits_its_deadline() {
    let mut node = Node::in_cluster();
    node.command(drain(None, 3600));
    node.command(Command::Notice(Duration::from_secs(30)));
    let deadline = node.model.drain.as_ref().unwrap().schedule().deadline;
    node.wait(5);
    node.command(Command::Notice(Duration::from_secs(30)));
    node.power_off();
    assert_eq!(node.model.drain.as_ref().unwrap().schedule().deadline, deadline);
    assert!(deadline < node.now + Duration::from_secs(26));
}

#[test]
fn only_a_cordon_of_an_earlier_boot_is_lifted_and_only_once_the_node_is_healthy() {
    let lifts = |mark: Option<Mark>, unready: Option<&str>| {
        let mut node = Node::in_cluster();
        node.hear(|view| {
            (view.schedulable, view.mark, view.unready) = (false, mark, unready.map(Into::into))
        });
        matches!(node.task(&Key::Cordon), Some(Task::Uncordon { only_forget: false }))
    };
    assert!(lifts(Some(Mark::EarlierBoot), None));
    assert!(!lifts(Some(Mark::EarlierBoot), Some("docker")));
    assert!(
        !lifts(Some(Mark::ThisBoot), None)
            && !lifts(Some(Mark::Superseded), None)
            && !lifts(None, None)
    );
}

#[test]
fn a_claim_that_is_freed_on_a_held_volume_raises_the_alarm_without_opening_it() {
    let alarmed =
        |node: &Node| node.model.world.volumes.get(&id(1)).unwrap().report().freed_while_held;
    let mut node = Node::in_cluster();
    node.mount(&[("/leak", 1)]);
    assert!(!alarmed(&node));
    node.release_claim();
    assert!(alarmed(&node));

    for holders in [Some(Vec::new()), None] {
        let mut node = Node::in_cluster();
        node.mount(&[]);
        node.release_claim();
        assert!(node.task(&Key::Prove(id(1))).is_none());
        node.finish(&Key::Audit(id(1)), Ok(Done::Audited(holders.clone())));
        assert_eq!(alarmed(&node), holders.is_some());
    }
}

#[test]
fn the_machines_own_volumes_stay_mounted_until_the_drain_becomes_a_terminating_one() {
    let mut node = Node::with(&[("/srv", 2)], Selection::default());
    node.model.world.settings.orchestrator = OrchestratorKind::Nomad;
    node.hear(|view| view.workloads = vec![workload("batch", StopStage::Move)]);
    node.command(drain(None, 60));
    node.cordon();
    assert_eq!(node.gate("volume:"), "");
    node.command(drain(Some(DrainMode::Terminating), 60));
    node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
    assert!(node.to_unmount(2).is_empty(), "before the cluster's work has stopped");
    node.stop(0);
    assert_eq!(node.to_unmount(2), ["/srv"]);
}

#[test]
fn lower_priorities_go_first_unless_a_budget_keeps_them_and_then_a_command_aborts() {
    let mut node = Node::in_cluster();
    node.model.world.settings.orchestrator = OrchestratorKind::Kubernetes;
    node.hear(|view| {
        view.workloads.push(ClusterWorkload { rank: 10, ..workload("high", StopStage::Move) })
    });
    node.command(drain(None, 60));
    node.cordon();
    assert!(!node.evicts("high"));
    node.finish(&Key::Evict(WEB.into()), Ok(Done::Evicted(Eviction::Refused("budget".into()))));
    node.wait(0);
    assert!(node.evicts("high"));
    node.wait(59);
    assert!(matches!(node.task(&Key::Evict(WEB.into())), Some(Task::Evict { force: false, .. })));
    node.wait(1);
    assert_eq!(node.final_fact().outcome, Outcome::Aborted);
}

#[test]
fn the_volume_of_a_workload_that_stays_is_an_exception_and_mounts_are_not_gone() {
    let mut node = Node::in_cluster();
    node.hear(|view| view.workloads.iter_mut().for_each(|it| it.stays = true));
    node.power_off();
    node.cordon();
    let summary = node.final_fact();
    assert!(
        summary.volumes.is_empty() && summary.exceptions.iter().any(|it| !it.claims.is_empty())
    );
    assert!(
        node.model.node_conditions().drained.is_some() && !node.model.node_conditions().mounts_gone
    );
}

#[test]
fn only_a_reboot_keeps_its_work_and_it_asks_for_no_detach() {
    for (kind, keeps) in [
        (ShutdownKind::Reboot, true),
        (ShutdownKind::Unknown, false),
        (ShutdownKind::Poweroff, false),
    ] {
        let mut node = Node::in_cluster();
        node.model.world.settings.on_reboot = settings::OnReboot::Keep;
        node.see(Observation::ShutdownBegan { kind, held: true, limit: Duration::from_secs(900) });
        node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
        assert_eq!(node.task(&Key::Cordon).is_none(), keeps);
        if keeps {
            node.finish(&Key::Agent, Ok(Done::Finished));
            node.exit();
            node.unmounted(1, &[]);
            node.judge(1, GONE);
            let summary = node.final_fact();
            assert!(summary.outcome == Outcome::Drained && !summary.detach);
        }
    }
}

#[test]
fn mounts_are_not_gone_while_a_volume_that_was_never_seen_mounted_is_held() {
    let mut node = Node::with(&[], Selection::default());
    node.model.world.settings.orchestrator = OrchestratorKind::Kubernetes;
    let stray = table(&[("/x", 1)], node.now).storage.remove(1);
    node.model.world.volumes.adopt(stray, &Selection::default());
    node.command(drain(None, 60));
    node.cordon();
    assert!(
        node.model.node_conditions().drained.is_some() && !node.model.node_conditions().mounts_gone
    );
}

#[test]
fn a_workload_that_comes_in_spite_of_the_cordon_is_left_and_a_silent_agent_is_taken_over() {
    let mut node = Node::in_cluster();
    node.power_off();
    node.cordon();
    node.hear(|view| {
        view.workloads.push(ClusterWorkload { returns: true, ..workload("again", StopStage::Move) })
    });
    assert!(node.evicts(WEB) && !node.evicts("again"));
    node.hear(|view| (view.workloads[0].life, view.agent_silent) = (Life::Stopping, true));
    node.wait(30);
    node.finish(&Key::Agent, Ok(Done::Finished));
    assert!(node.task(&Key::Workload(WEB.into(), false)).is_some());
}

#[test]
fn a_filesystem_that_the_host_mounted_first_is_the_hosts_again_afterwards() {
    for (first, theirs) in [("/srv", false), (STAGED, true)] {
        let mut node = Node::in_cluster();
        node.mount(&[(first, 2)]);
        node.mount(&[(first, 2), (if theirs { "/srv" } else { STAGED }, 2)]);
        node.mount(&[("/srv", 2)]);
        assert_eq!(node.model.world.volumes.get(&id(2)).unwrap().orchestrated, theirs);
    }
}

#[test]
fn a_stop_without_the_orchestrator_lists_the_hook_and_the_budget_that_it_passes_over() {
    use facts::forced::How;
    let mut node = Node::in_cluster();
    node.hear(|view| view.workloads[0].has_stop_hook = true);
    node.power_off();
    node.cordon();
    node.finish(&Key::Evict(WEB.into()), Ok(Done::Evicted(Eviction::Refused("budget".into()))));
    node.command(Command::Hurry);
    node.finish(&Key::Agent, Ok(Done::Finished));
    let forced = node.model.drain().unwrap().forced().into_iter().map(|it| it.how);
    assert_eq!(Vec::from_iter(forced), [How::BudgetOverridden, How::HookSkipped]);
}

#[test]
fn an_evacuation_keeps_the_agent_stopped_fences_the_clusters_volumes_and_retracts_on_resume() {
    let mut node = Node::in_cluster();
    node.mount(&[(STAGED, 1), ("/data", 2)]);
    let drain_mode = Some(DrainMode::InPlace);
    node.command(Command::Drain(Request { drain_mode, evacuate: true, ..Request::default() }));
    node.restart();
    node.model.world.processes.seed(processes(None));
    node.mount(&[(STAGED, 1), ("/data", 2)]);
    node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
    assert!(matches!(node.task(&Key::Agent), Some(Task::StopAgent { keep_stopped: true, .. })));
    assert!(node.to_unmount(1).is_empty(), "unmounted while the agent could mount it again");
    node.finish(&Key::Agent, Ok(Done::Finished));
    node.unmounted(1, &[("/data", 2)]);
    node.judge(1, GONE);
    let summary = node.final_fact();
    assert!(summary.evacuation && summary.detach && summary.volumes[0].fenced, "{summary:?}");
    assert_eq!(
        summary.exceptions.iter().map(|it| it.id.clone()).collect::<Vec<_>>(),
        [id(2), id(9)]
    );

    node.wait(1);
    assert!(node.task(&Key::Unfence(id(1))).is_none());
    node.command(Command::Resume);
    assert!(node.task(&Key::Unfence(id(1))).is_none() && node.task(&Key::Restore).is_none());
    node.sync_facts();
    assert!(node.facts.iter().any(|it| matches!(it, Statement::Retraction { .. })));
}

#[test]
fn a_volume_that_kubelet_has_unstaged_is_proven_and_reported_ahead_of_kubelet() {
    let published = format!("/k/pods/{WEB}/volumes/kubernetes.io~csi/db/mount");
    let staging = "/k/plugins/kubernetes.io/csi/p/9f";
    for is_staged in [true, false] {
        let mut node = Node::in_cluster();
        node.model.world.settings.orchestrator = OrchestratorKind::Kubernetes;
        node.see(Observation::Cluster(ClusterEvent::Root("/k".into())));
        let staged = format!("{staging}/globalmount");
        let mounts = [(published.as_str(), 1), (staged.as_str(), 1)];
        node.mount(&mounts[..1 + usize::from(is_staged)]);
        node.power_off();
        node.cordon();
        node.stop(0);
        node.exit();
        node.mount(&[]);
        let Some(Task::Prove { subject, .. }) = node.task(&Key::Prove(id(1))) else {
            assert!(!is_staged, "it waits for kubelet's report");
            continue;
        };
        assert!(is_staged, "nothing says that its plugin has finished");
        assert!(subject.csi_metadata.contains(&format!("{staging}/vol_data.json").as_str().into()));
        assert_eq!(node.model.node_conditions().unstaged, []);
        node.judge(1, GONE);
        node.sync_facts();
        assert_eq!(node.model.node_conditions().unstaged.len(), 1);
        node.hear(|view| view.schedulable = true);
        assert_eq!(node.model.node_conditions().unstaged, [], "a pod may be on its way here");
    }
}
