//! Start before stop.

use super::cluster::{WEB, drain};
use super::*;
use crate::cluster::{Eviction, Life, Replacement};
use crate::surge::Surge;

impl Node {
    fn surging(begin: fn(&mut Node)) -> Self {
        let mut node = Self::in_cluster();
        node.hear(|view| view.workloads[0].surges = true);
        begin(&mut node);
        node.cordon();
        node
    }

    fn tell_surge(&mut self, answer: Surge) {
        self.wait(1);
        self.finish(&Key::Surge(WEB.into()), Ok(Done::Surged(answer)));
    }

    fn keeps_surge(&self) -> bool {
        self.model.surging().contains(&WEB.into())
    }

    fn is_aborted(&self) -> bool {
        matches!(self.facts.last(), Some(Statement::Final(it)) if it.outcome == Outcome::Aborted)
            || matches!(
                self.model.drain().unwrap().phase(),
                Phase::Publishing { outcome: Outcome::Aborted }
            )
    }
}

fn commanded(node: &mut Node) {
    node.command(drain(None, 60));
}

fn new(state: fn(String) -> Replacement) -> Surge {
    Surge::UnderWay(state("the new one".into()))
}

#[test]
fn the_old_instance_stops_after_the_new_is_healthy_and_the_drain_ends_after_the_count_is_back() {
    let mut node = Node::surging(commanded);
    node.tell_surge(new(Replacement::Starting));
    assert!(!node.evicts(WEB) && node.keeps_surge());
    node.tell_surge(new(Replacement::Healthy));
    let evict = node.task(&Key::Evict(WEB.into())).unwrap().clone();
    assert!(matches!(evict, Task::Evict { force: false, needs_room: false, .. }));
    node.finish(&Key::Evict(WEB.into()), Ok(Done::Evicted(Eviction::Accepted)));
    node.hear(|view| view.workloads[0].life = Life::Ended);
    node.tell_surge(Surge::Returning("soon".into()));
    assert!(!node.keeps_surge() && node.gate("surge:").starts_with("waiting"));
    node.tell_surge(Surge::None);
    assert!(node.gate("surge:").starts_with("passed"));
}

#[test]
fn a_commanded_drain_aborts_with_the_old_instance_serving() {
    let cases = [
        (Surge::NoRoom("full".into()), 0),
        (new(Replacement::Unplaceable), 20),
        (new(Replacement::Unhealthy), 5),
        // Nomad's deadline would otherwise stop it.
        (new(Replacement::Starting), 60),
    ];
    for (answer, seconds) in cases {
        let mut node = Node::surging(commanded);
        node.tell_surge(answer.clone());
        node.wait(seconds);
        assert!(node.is_aborted() && !node.evicts(WEB) && !node.keeps_surge(), "{answer:?}");
    }
}

#[test]
fn a_shutdown_goes_on_before_its_reserve_and_does_not_wait_for_ever_for_the_count() {
    let mut node = Node::surging(Node::power_off);
    node.tell_surge(new(Replacement::Starting));
    node.wait(27);
    assert!(!node.evicts(WEB));
    node.wait(2);
    assert!(node.evicts(WEB) && node.gate("surge:").contains("waits no longer"));
    node.hear(|view| view.workloads[0].life = Life::Ended);
    node.tell_surge(Surge::Returning("stuck".into()));
    node.wait(7);
    assert!(node.gate("surge:").starts_with("passed: the replica count stays raised"));
}

#[test]
fn a_new_instance_that_fails_before_the_old_is_stopped_is_waited_for_again() {
    let mut node = Node::surging(commanded);
    node.hear(|view| view.workloads[0].blocked = Some("its group cannot spare it".into()));
    node.tell_surge(new(Replacement::Healthy));
    node.tell_surge(new(Replacement::Starting));
    node.hear(|view| view.workloads[0].blocked = None);
    assert!(!node.evicts(WEB));
}

#[test]
fn a_shutdown_with_no_room_ends_the_surge_before_it_stops_the_old_instance() {
    let mut node = Node::surging(Node::power_off);
    node.hear(|view| view.workloads[0].blocked = Some("1 of 2 are healthy".into()));
    node.tell_surge(new(Replacement::Unplaceable));
    node.wait(20);
    assert!(!node.keeps_surge() && !node.evicts(WEB));
}

#[test]
fn what_cannot_surge_is_drained_as_usual() {
    let mut node = Node::surging(commanded);
    node.tell_surge(Surge::Impossible("it must not run twice".into()));
    assert!(node.evicts(WEB) && !node.keeps_surge());
    assert!(node.gate("surge:").contains("it must not run twice"));
}

#[test]
fn a_new_daemon_keeps_the_surge_and_resume_ends_it() {
    let mut node = Node::surging(commanded);
    node.tell_surge(new(Replacement::Starting));
    node.restart();
    assert!(node.keeps_surge() && !node.evicts(WEB));
    node.command(Command::Resume);
    assert!(!node.keeps_surge());
}
