//! Traffic leaves a workload that someone else stops.

use super::cluster::WEB;
use super::*;
use crate::cluster::{ClusterWorkload, Life};
use crate::task::TerminationStep;
use crate::traffic::{Sample, Withdrawal};

impl Node {
    fn terminating(change: fn(&mut ClusterWorkload)) -> Self {
        let mut node = Self::in_cluster();
        let traffic = &mut node.model.world.settings.traffic;
        (traffic.has_balancers, traffic.quiet) = (true, Duration::from_secs(2));
        traffic.timeout = Duration::from_secs(10);
        node.hear(|view| change(&mut view.workloads[0]));
        node
    }

    fn step(&self, key: fn(Text) -> Key) -> Option<TerminationStep> {
        let Task::Termination { step, .. } = self.task(&key(WEB.into()))? else { panic!() };
        Some(*step)
    }

    fn end_step(&mut self, done: Done) {
        self.finish(&Key::Termination(WEB.into()), Ok(done));
    }

    fn leave_balancers(&mut self) {
        let made = Withdrawal::Made { from: vec!["a proxy".into()], failures: Vec::new() };
        self.end_step(Done::Withdrawn(made));
    }

    fn watch(&mut self, busy: usize) {
        self.end_step(Done::Sampled(Sample {
            watched: Duration::from_secs(1),
            busy,
            ..Sample::default()
        }));
    }

    fn lets_go(&mut self) -> bool {
        if self.step(Key::TerminationReport) == Some(TerminationStep::Report { is_done: false }) {
            self.finish(&Key::TerminationReport(WEB.into()), Ok(Done::Finished));
        }
        self.step(Key::TerminationReport) == Some(TerminationStep::Report { is_done: true })
    }
}

fn held(pod: &mut ClusterWorkload) {
    pod.exposure.held = true;
}

fn stopped(allocation: &mut ClusterWorkload) {
    (allocation.life, allocation.exposure.deregistered) = (Life::Stopping, true);
    allocation.exposure.delay = Duration::from_secs(600);
}

fn stopped_with_a_policy(allocation: &mut ClusterWorkload) {
    stopped(allocation);
    allocation.exposure.policy.quiet = Some(Duration::from_secs(2));
}

#[test]
fn it_is_let_go_once_it_is_withdrawn_and_quiet_with_nothing_unanswered() {
    for change in [held, stopped_with_a_policy] {
        let mut node = Node::terminating(change);
        assert!(!node.lets_go() && node.model.withdrawn().contains(&WEB.into()));
        node.leave_balancers();
        node.watch(0);
        node.watch(1);
        assert!(!node.lets_go());
        node.watch(0);
        assert!(node.lets_go());
        node.hear(|view| view.workloads[0].life = Life::Ended);
        assert_eq!(node.step(Key::Termination), Some(TerminationStep::HandBack));
        node.end_step(Done::Finished);
        assert!(node.model.withdrawn().is_empty());
    }
}

#[test]
fn a_delay_is_not_ended_without_a_policy_or_without_a_process_to_watch() {
    let mut node = Node::terminating(stopped);
    assert_eq!(node.step(Key::Termination), Some(TerminationStep::Withdraw { spare_last: true }));
    node.leave_balancers();
    node.wait(700);
    assert!(!node.lets_go());

    let mut node = Node::in_cluster();
    node.exit();
    node.hear(|view| stopped_with_a_policy(&mut view.workloads[0]));
    node.leave_balancers();
    assert!(node.step(Key::Termination).is_none() && !node.lets_go());
}

#[test]
fn a_hold_ends_at_its_timeout_and_in_time_for_a_shutdown() {
    let mut node = Node::terminating(held);
    node.leave_balancers();
    node.watch(1);
    assert!(node.model.next_wake().is_some_and(|at| at <= node.now + Duration::from_secs(10)));
    node.wait(10);
    assert!(node.lets_go());

    let mut node = Node::terminating(|pod| {
        held(pod);
        pod.exposure.policy.timeout = Some(Duration::from_secs(900));
    });
    node.power_off();
    node.cordon();
    node.leave_balancers();
    node.wait(36);
    assert!(!node.lets_go() && node.gate("traffic:").starts_with("waiting"));
    node.wait(2);
    assert!(
        node.lets_go()
            && node
                .model
                .drain()
                .unwrap()
                .forced()
                .iter()
                .any(|it| it.how == facts::forced::How::TrafficCut)
    );
}

#[test]
fn a_pod_that_is_not_deleted_after_all_gets_its_traffic_back() {
    let mut node = Node::terminating(held);
    node.leave_balancers();
    node.restart();
    assert!(node.model.withdrawn().contains(&WEB.into()));
    node.hear(|view| view.workloads[0].exposure.held = false);
    assert!(node.model.withdrawn().is_empty() && node.step(Key::Termination).is_none());
}

#[test]
fn observe_mode_withdraws_nothing() {
    let mut node = Node::in_cluster();
    node.model.world.settings.mode = Mode::Observe;
    node.hear(|view| held(&mut view.workloads[0]));
    assert!(node.step(Key::Termination).is_none() && node.step(Key::TerminationReport).is_none());
}
