//! The traffic step.

use super::cluster::{WEB, drain, workload};
use super::*;
use crate::cluster::{Eviction, Life, StopStage};
use crate::traffic::{Sample, TrafficSettings, Withdrawal, WithdrawalOptions};

const UNIT: &str = "app.service";

impl Node {
    fn behind_a_proxy(mut self) -> Self {
        let [timeout, quiet] = [10, 1].map(Duration::from_secs);
        self.model.world.settings.traffic =
            TrafficSettings { has_balancers: true, timeout, quiet, ..TrafficSettings::default() };
        self
    }

    /// A power-off has begun, and app.service uses the volume.
    fn serving() -> Self {
        let mut node = Self::with(&[("/data", 1)], Selection::default()).behind_a_proxy();
        node.power_off();
        node.finish(&Key::Survey, Ok(used_by(UNIT)));
        node
    }

    /// `WEB` and "twin" are replicas, and "twin" comes second.
    fn with_replicas() -> Self {
        let mut node = Self::in_cluster().behind_a_proxy();
        node.hear(|view| {
            view.workloads[1] = workload("twin", StopStage::Move);
            view.workloads[..2].iter_mut().for_each(|it| it.exposure.replica_group = "web".into());
        });
        node
    }

    fn withdrawal(&self, id: &str) -> Option<WithdrawalOptions> {
        let Some(Task::Withdraw { options, .. }) = self.task(&Key::Traffic(id.into())) else {
            return None;
        };
        Some(*options)
    }

    fn answer(&mut self, id: &str, answer: Withdrawal) {
        self.finish(&Key::Traffic(id.into()), Ok(Done::Withdrawn(answer)));
    }

    fn withdraw(&mut self, id: &str) {
        self.answer(id, Withdrawal::Made { from: vec!["a proxy".into()], failures: Vec::new() });
    }

    fn sample(&mut self, id: &str, sample: Sample) {
        let sample = Sample { watched: Duration::from_secs(1), ..sample };
        self.finish(&Key::Connections(id.into()), Ok(Done::Sampled(sample)));
    }

    fn stops_unit(&self) -> bool {
        self.task(&Key::Unit(UNIT.into())).is_some()
    }

    fn keeps_out(&self, id: &str) -> bool {
        self.model.withdrawn().contains(&id.into())
    }
}

fn busy() -> Sample {
    Sample { open: 3, busy: 1, ..Sample::default() }
}

#[test]
fn a_unit_is_stopped_only_when_it_is_withdrawn_and_quiet_with_nothing_unanswered() {
    let mut node = Node::serving();
    node.withdraw(UNIT);
    node.sample(UNIT, Sample { arrivals: [("a client".into(), 1)].into(), ..Sample::default() });
    node.sample(UNIT, busy());
    assert!(!node.stops_unit() && node.to_unmount(1).is_empty());
    assert!(node.gate("traffic:app").contains("3 open connections, 1 busy"));
    node.sample(UNIT, Sample { open: 2, ..Sample::default() });
    assert!(node.stops_unit());
}

#[test]
fn the_wait_ends_on_done_on_the_timeout_on_hurry_and_in_time_for_the_volumes() {
    let ends: [fn(&mut Node); 4] = [
        |node| node.sample(UNIT, Sample { done: true, ..busy() }),
        |node| node.wait(10),
        |node| node.command(Command::Hurry),
        |node| {
            node.model.world.settings.traffic.timeout = Duration::from_secs(900);
            node.wait(38);
        },
    ];
    for end in ends {
        let mut node = Node::serving();
        node.withdraw(UNIT);
        node.sample(UNIT, busy());
        end(&mut node);
        assert!(node.stops_unit() && node.gate("traffic:app").starts_with("passed"));
    }
}

#[test]
fn a_withdrawal_that_hangs_leaves_the_volumes_their_time() {
    let mut node = Node::serving();
    node.wait(38);
    assert!(node.stops_unit());
}

#[test]
fn the_last_instance_serves_until_the_reserve() {
    let mut node = Node::serving();
    for (seconds, may_refuse) in [(29, true), (1, false)] {
        node.answer(UNIT, Withdrawal::Last("it is the last".into()));
        assert!(!node.keeps_out(UNIT));
        node.wait(seconds);
        assert_eq!(node.withdrawal(UNIT).unwrap().last, may_refuse);
    }
}

#[test]
fn an_outside_orchestrator_is_told_only_when_the_traffic_has_left() {
    let mut node = Node::with(&[], Selection::default()).behind_a_proxy();
    node.model.world.settings.orchestrator = OrchestratorKind::External;
    node.power_off();
    node.finish(&Key::Survey, Ok(surveyed(Survey::default())));
    node.withdraw(UNIT);
    assert!(node.task(&Key::Announce).is_none());
    node.sample(UNIT, Sample::default());
    assert!(node.task(&Key::Announce).is_some());
}

#[test]
fn a_withdrawal_outlasts_the_daemon_and_not_a_resume() {
    let mut node = Node::with(&[], Selection::default()).behind_a_proxy();
    node.command(drain(None, 60));
    node.restart();
    assert!(node.keeps_out(UNIT));
    node.command(Command::Resume);
    assert!(!node.keeps_out(UNIT));
}

#[test]
fn a_replica_is_withdrawn_only_when_the_orchestrator_has_counted_the_one_before() {
    let mut node = Node::with_replicas();
    node.power_off();
    node.cordon();
    assert!(node.withdrawal(WEB).unwrap().budget);
    node.withdraw(WEB);
    assert!(!node.evicts(WEB));
    node.sample(WEB, Sample::default());
    assert!(node.withdrawal("twin").is_none());
    node.finish(&Key::Evict(WEB.into()), Ok(Done::Evicted(Eviction::Accepted)));
    node.answer("twin", Withdrawal::Refused("the budget needs 2".into()));
    assert!(node.gate("stop:twin").contains("the budget needs 2") && !node.keeps_out("twin"));
    node.wait(30);
    assert!(!node.withdrawal("twin").unwrap().budget);
}

#[test]
fn a_workload_that_cannot_be_stopped_after_all_gets_its_traffic_back() {
    let mut node = Node::with_replicas();
    node.command(drain(None, 600));
    node.cordon();
    node.withdraw(WEB);
    node.sample(WEB, Sample::default());
    node.finish(&Key::Evict(WEB.into()), Ok(Done::Evicted(Eviction::Refused("no".into()))));
    node.hear(|view| view.workloads[0].exposure.gate = Some(false));
    assert!(node.keeps_out(WEB) && node.task(&Key::Serve(WEB.into())).is_none());
    node.wait(10);
    node.answer(WEB, Withdrawal::Refused("no".into()));
    assert!(!node.keeps_out(WEB) && node.task(&Key::Serve(WEB.into())).is_some());
}

#[test]
fn a_commanded_drain_that_cannot_tell_a_proxy_leaves_the_workload_serving() {
    let mut node = Node::with_replicas();
    node.command(drain(None, 600));
    node.cordon();
    node.answer(WEB, Withdrawal::Made { from: Vec::new(), failures: vec!["no answer".into()] });
    node.wait(10);
    assert_eq!(node.final_fact().outcome, Outcome::Aborted);
    assert!(!node.keeps_out(WEB) && !node.evicts(WEB));
}

#[test]
fn a_shutdown_delay_is_cut_short_only_for_a_job_with_terms() {
    for quiet in [None, Some(Duration::from_secs(1))] {
        let mut node = Node::in_cluster().behind_a_proxy();
        node.power_off();
        node.cordon();
        node.hear(|view| {
            let web = &mut view.workloads[0];
            (web.life, web.exposure.delay) = (Life::Stopping, Duration::from_secs(20));
            web.exposure.policy.quiet = quiet;
        });
        let key = format!("{WEB}/delay");
        assert!(node.task(&Key::Connections(key.as_str().into())).is_none());
        node.hear(|view| view.workloads[0].exposure.deregistered = true);
        node.sample(&key, busy());
        assert!(node.task(&Key::Traffic(key.as_str().into())).is_none());
        node.sample(&key, Sample::default());
        assert_eq!(node.task(&Key::Traffic(key.as_str().into())).is_some(), quiet.is_some());
    }
}

#[test]
fn the_label_is_tried_before_the_first_eviction_and_only_ours_comes_off() {
    let mut node = Node::in_cluster();
    node.model.world.settings.traffic.excludes_node = true;
    node.hear(|view| view.excluded = Some(false));
    node.hear(|view| (view.excluded, view.unready) = (Some(true), Some("booting".into())));
    assert!(node.task(&Key::Exclusion).is_none());
    node.hear(|view| view.unready = None);
    node.finish(&Key::Exclusion, Ok(Done::Finished));
    node.hear(|view| view.excluded = None);
    node.power_off();
    node.cordon();
    assert!(
        matches!(node.task(&Key::Exclusion), Some(Task::Exclude { force: false }))
            && !node.evicts(WEB)
    );
    node.finish(&Key::Exclusion, Ok(Done::Evicted(Eviction::Refused("a replica".into()))));
    assert!(node.evicts(WEB));
}

#[test]
fn an_abort_on_the_last_waiting_gate_keeps_its_reason() {
    let mut node = Node::in_cluster();
    node.model.world.volumes = Default::default();
    node.mount(&[]);
    node.command(drain(None, 600));
    node.hear(|view| (view.workloads, view.attachments) = (view.workloads[..1].into(), Vec::new()));
    node.cordon();
    node.exit();
    let ailing = crate::cluster::Replacement::Unhealthy("b is unhealthy".into());
    node.hear(|view| {
        (view.workloads[0].life, view.workloads[0].replacement) = (Life::Ended, ailing)
    });
    node.wait(5);
    assert_eq!(node.final_fact().unfinished[0].detail, "b is unhealthy");
}

#[test]
fn a_rolls_drain_forces_no_service_at_its_deadline() {
    let mut node = Node::in_cluster();
    node.hear(|view| view.workloads[0].blocked = Some("max_parallel".into()));
    node.command(Command::Drain(Request { gentle: true, ..Request::default() }));
    node.cordon();
    node.wait(61);
    assert!(!node.evicts(WEB));
}
