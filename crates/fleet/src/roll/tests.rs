//! Real drivers and the nodes' real reasoning, against a simulated orchestrator.

mod requests;
pub mod simulation;

use std::time::Duration;

use model::roll::Action;

use super::control;
use super::driver::Driver;
use super::fleet::Fleet;
use super::gates::Gates;
use super::state::{RollOptions, RollStatus, Step};
use simulation::Simulation;

fn roll_options(action: Action, selector: &str, limit: usize) -> RollOptions {
    RollOptions {
        action,
        selector: Some(selector.to_owned()),
        limit,
        domain: None,
        min_healthy: Duration::from_secs(2),
        timeout: Duration::from_secs(100),
        when_asked: false,
        has_before: false,
        has_after: false,
        by_controller: false,
    }
}

impl Simulation {
    async fn start(&self, roll_options: &RollOptions) -> u64 {
        control::start(self, roll_options, &self.select(roll_options, u64::MAX).await.unwrap())
            .await
            .unwrap()
    }

    /// One new driver for each of `rolls`, all at once, until `is_over` or for `seconds`.
    async fn run(&self, rolls: &[u64], seconds: u64, is_over: impl Fn() -> bool) {
        let mut drivers: Vec<_> =
            rolls.iter().map(|id| Driver::new(self, *id, Gates::default())).collect();
        for now in (0..seconds).take_while(|_| !is_over()).map(Duration::from_secs) {
            futures_util::future::join_all(drivers.iter_mut().map(|it| it.tick(move || now))).await;
            self.pass_a_second();
        }
    }

    fn state(&self, roll: u64) -> RollStatus {
        self.roll_state.borrow().0.roll(roll).unwrap().state
    }

    fn is_at(&self, step: Step) -> bool {
        self.roll_state.borrow().0.slots.iter().any(|it| it.step == step)
    }
}

/// Two rolls, one with two drivers, which are all replaced twice. Returns the load for each node.
async fn reboot_all(count: usize) -> (usize, usize) {
    let cluster = Simulation::new(count, 1);
    let first = cluster.start(&roll_options(Action::Reboot, "half=0", 20)).await;
    let second = cluster.start(&roll_options(Action::Reboot, "half=1", 20)).await;
    cluster.faults.set(true);
    let is_over = || [first, second].iter().all(|it| cluster.state(*it) == RollStatus::Finished);
    for seconds in [30, 70, 100_000] {
        cluster.run(&[first, first, second], seconds, is_over).await;
    }
    assert!(is_over(), "{:#?}", cluster.roll_state.borrow());
    assert!(cluster.machines.borrow().iter().all(|it| it.boots == 1));
    assert_eq!(cluster.most_out.get(), 20);
    (cluster.requests.get() / count, cluster.records.get() / count)
}

#[tokio::test]
async fn five_thousand_nodes_keep_to_the_limit_and_cost_no_more_each_than_five_hundred() {
    let (few, many) = (reboot_all(500).await, reboot_all(5000).await);
    println!("requests and records for each node: {few:?} among 500, {many:?} among 5,000");
    assert!(many.0 * 10 <= few.0 * 11 && many.1 * 10 <= few.1 * 11);
}

#[tokio::test]
async fn the_lowest_limit_and_the_domain_hold_for_every_roll() {
    for seed in 1..=20 {
        let cluster = Simulation::new(40, seed);
        let zoned = RollOptions {
            domain: Some("zone".into()),
            ..roll_options(Action::Reboot, "half=0", 3)
        };
        let rolls = [
            cluster.start(&zoned).await,
            cluster.start(&roll_options(Action::Reboot, "half=1", 8)).await,
        ];
        cluster.faults.set(true);
        let is_over = || {
            let machines = cluster.machines.borrow();
            let out: Vec<_> =
                machines.iter().filter(|it| it.is_out()).map(|it| &it.node.labels).collect();
            if out.iter().any(|it| it["half"] == "0") {
                assert!(
                    out.len() <= 3 && out.iter().all(|it| it["zone"] == out[0]["zone"]),
                    "seed {seed}"
                );
            }
            rolls.iter().all(|it| cluster.state(*it) == RollStatus::Finished)
        };
        cluster.run(&rolls, 2000, is_over).await;
        assert!(is_over(), "seed {seed}");
    }
}

#[tokio::test]
async fn a_node_that_never_returns_keeps_its_slot_through_an_abort_until_it_is_released() {
    let cluster = Simulation::new(4, 1);
    cluster.machines.borrow_mut()[0].returns = false;
    let first = cluster.start(&roll_options(Action::Reboot, "half=0", 1)).await;
    cluster.run(&[first], 1000, || false).await;
    assert_eq!(cluster.state(first), RollStatus::Stopped);
    control::set_state(&cluster, first, RollStatus::Aborted).await.unwrap();
    let second = cluster.start(&roll_options(Action::Reboot, "half=1", 5)).await;
    cluster.run(&[first, second], 1000, || false).await;
    assert!(cluster.machines.borrow()[1..].iter().all(|it| it.node.order.is_none()));
    control::release(&cluster, "node-0").await.unwrap();
    cluster.run(&[second], 100, || false).await;
    assert_eq!(cluster.state(second), RollStatus::Finished);
}

#[tokio::test]
async fn an_ailing_service_stops_the_roll_and_a_resume_tries_again() {
    for (action, boots) in [(Action::Reboot, 1), (Action::Retire, 0)] {
        let cluster = Simulation::new(4, 1);
        cluster.is_ailing.set(true);
        let roll = cluster.start(&roll_options(action, "half=0", 1)).await;
        cluster.run(&[roll], 500, || false).await;
        assert_eq!(cluster.state(roll), RollStatus::Stopped);
        let machines = cluster.machines.borrow().clone();
        assert!(machines[0].node.up && machines[0].boots == boots && !machines[2].is_out());
        cluster.is_ailing.set(false);
        control::set_state(&cluster, roll, RollStatus::Running).await.unwrap();
        cluster.run(&[roll], 100, || false).await;
        assert_eq!(cluster.state(roll), RollStatus::Finished);
    }
}

#[tokio::test]
async fn nodes_to_be_retired_are_all_ineligible_first_and_an_abort_undoes_only_that() {
    let cluster = Simulation::new(8, 1);
    cluster.machines.borrow_mut()[4].node.open = false;
    let roll = cluster.start(&roll_options(Action::Retire, "half=0", 1)).await;
    cluster.run(&[roll], 100, || cluster.machines.borrow()[0].is_out()).await;
    let open =
        || cluster.machines.borrow().iter().map(|it| u8::from(it.node.open)).collect::<Vec<_>>();
    assert_eq!(open(), [0, 1, 0, 1, 0, 1, 0, 1]);
    cluster.machines.borrow_mut()[2].node.labels.remove("half");
    cluster.machines.borrow_mut()[6].node.touched += 1;
    control::set_state(&cluster, roll, RollStatus::Aborted).await.unwrap();
    control::reopen_all(&cluster, roll).await.unwrap();
    cluster.run(&[roll], 100, || false).await;
    assert_eq!(open(), [1, 1, 1, 1, 0, 1, 0, 1]);
    assert!(
        cluster.roll_state.borrow().0.slots.is_empty() && !cluster.machines.borrow()[0].is_out()
    );
}

#[tokio::test]
async fn an_abort_at_any_moment_leaves_no_node_out_without_a_slot() {
    for seed in 1..=300 {
        let cluster = Simulation::new(12, seed);
        let action = Action::ALL[seed as usize % 2];
        let roll = cluster.start(&roll_options(action, "half=0", 2)).await;
        let abort = async {
            while cluster.requests.get() < seed as usize {
                tokio::task::yield_now().await;
            }
            if control::set_state(&cluster, roll, RollStatus::Aborted).await.is_ok() {
                control::reopen_all(&cluster, roll).await.unwrap();
            }
        };
        let rolls = [roll, roll];
        tokio::join!(cluster.run(&rolls, 200, || false), abort);
        let machines = cluster.machines.borrow();
        assert!(
            machines.iter().all(|it| it.is_removed || it.node.open && !it.is_out()),
            "seed {seed}"
        );
    }
}

#[tokio::test]
async fn health_has_to_last_and_a_node_that_joins_later_is_left_alone() {
    let cluster = Simulation::new(4, 1);
    let slow = RollOptions {
        min_healthy: Duration::from_secs(20),
        ..roll_options(Action::Reboot, "half=0", 1)
    };
    let roll = cluster.start(&slow).await;
    cluster.machines.borrow_mut()[3].node.labels.insert("half".into(), "0".into());
    let seconds = std::cell::Cell::new(0);
    let flap = || {
        seconds.update(|it| it + 1);
        cluster.is_ailing.set(seconds.get() % 15 == 0);
        false
    };
    cluster.run(&[roll], 90, flap).await;
    assert!(cluster.is_at(Step::Go) && cluster.machines.borrow()[2].boots == 0);
    cluster.is_ailing.set(false);
    cluster.run(&[roll], 200, || false).await;
    assert_eq!(
        cluster.machines.borrow().iter().map(|it| it.boots).collect::<Vec<_>>(),
        [1, 0, 1, 0]
    );
}

#[tokio::test]
async fn a_label_that_changes_retires_no_further_node_and_spares_one_that_has_lost_it() {
    let cluster = Simulation::new(5, 1);
    let roll = cluster.start(&roll_options(Action::Retire, "half=0", 1)).await;
    cluster.run(&[roll], 100, || cluster.is_at(Step::Drain)).await;
    cluster.machines.borrow_mut()[3].node.labels.insert("half".into(), "0".into());
    let relabel = || {
        if cluster.is_at(Step::Go) {
            cluster.machines.borrow_mut()[4].node.labels.remove("half");
        }
        false
    };
    cluster.run(&[roll], 200, relabel).await;
    let machines = cluster.machines.borrow();
    assert_eq!(
        machines.iter().map(|it| it.is_removed).collect::<Vec<_>>(),
        [true, false, true, false, false]
    );
    assert!(machines[4].node.open);
}

#[tokio::test]
async fn an_abort_reboots_no_node_that_has_not_been_told_to() {
    let cluster = Simulation::new(2, 1);
    let roll = cluster.start(&roll_options(Action::Reboot, "half=0", 1)).await;
    cluster.run(&[roll], 100, || cluster.is_at(Step::Go)).await;
    control::set_state(&cluster, roll, RollStatus::Aborted).await.unwrap();
    cluster.run(&[roll], 100, || false).await;
    let machine = &cluster.machines.borrow()[0];
    assert!(
        machine.boots == 0 && !machine.is_out() && cluster.roll_state.borrow().0.slots.is_empty()
    );
}
