//! Two real controllers against a simulated cluster, in simulated time. A seed decides the faults:
//! of nodes, zones, the API, the watches, the BMCs and the controllers themselves.
//!
//! The controllers' wall clock all but stands still, and heartbeats are random numbers, so no
//! decision can rest on a clock. `FENCE_SEEDS=7..8` replays one seed. The default is `0..8`.

mod platform;
mod world;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use confique::Config;
use serde_json::json;
use tokio::time::sleep;

use crate::config::ControllerConfig;
use crate::controller::Controller;
use crate::fence::record::{Stage, Step};
use crate::member::Servers;
use crate::metrics::Metrics;
use crate::roll::tests::simulation::Simulation as NoFleet;
use platform::{Bmcs, Link, Shared};
use world::{State, World};

const FOR_EVER: u64 = 1 << 30;

/// What happens to a controller, and for how many seconds.
#[derive(Clone, Copy)]
enum Fault {
    Pause(u64),
    Crash(u64),
    CutOff(u64),
    StalledWatch(u64),
}

/// Says four times a second whether the controller of this name has a fault.
type Faults<'a> = &'a dyn Fn(&mut World, &str) -> Option<Fault>;

async fn control(world: &Shared, number: usize, dry_run: bool, faults: Faults<'_>) {
    let link = Link { world: world.clone(), cut_off_until: 0.into(), stalled: Default::default() };
    for start in 0.. {
        let config = world.lock().unwrap().config.clone();
        let mut controller = Controller::new(config, Metrics::new().unwrap(), dry_run).unwrap();
        (controller.name, controller.host_name) = (format!("{number}-{start}"), "node-0".into());
        controller.switch = Some(Arc::new(Bmcs(world.clone())));
        let no_fleet = async || std::future::pending::<anyhow::Result<NoFleet>>().await;
        let mut running = Box::pin(controller.run(async || Ok(&link), no_fleet));
        let down_for = loop {
            let _ = tokio::time::timeout(Duration::from_millis(250), &mut running).await;
            let (now, fault) = {
                let mut world = world.lock().unwrap();
                (world.now(), faults(&mut world, &controller.name))
            };
            match fault {
                Some(Fault::Pause(seconds)) => sleep(Duration::from_secs(seconds)).await,
                Some(Fault::Crash(seconds)) => break seconds,
                Some(Fault::CutOff(seconds)) => link.cut_off_until.set(now + seconds),
                Some(Fault::StalledWatch(seconds)) => link.stalled.borrow_mut().0 = now + seconds,
                None => {}
            }
        };
        drop(running);
        sleep(Duration::from_secs(down_for)).await;
    }
}

struct Run {
    nodes: usize,
    seconds: u64,
    seed: u64,
    dry_run: bool,
}

const SMALL: Run = Run { nodes: 12, seconds: 200, seed: 0, dry_run: false };

impl Run {
    /// `story` is called at the start of each second.
    fn play(&self, faults: Faults<'_>, story: impl Fn(&mut World, u64)) -> World {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        let world = runtime.block_on(async {
            let config =
                ControllerConfig { reboots: false, ..ControllerConfig::builder().load().unwrap() };
            let world = Arc::new(Mutex::new(World::new(self.nodes, self.seed, config)));
            let live = async {
                for second in 0..self.seconds {
                    {
                        let mut world = world.lock().unwrap();
                        story(&mut world, second);
                        world.tick();
                    }
                    sleep(Duration::from_secs(1)).await;
                }
            };
            let controller = |number: usize| control(&world, number, self.dry_run, faults);
            tokio::select! {
                biased;
                () = live => {}
                _ = async { tokio::join!(controller(0), controller(1)) } => {}
            }
            world
        });
        drop(runtime);
        let world = Arc::into_inner(world).unwrap().into_inner().unwrap();
        assert!(world.broken.is_empty(), "seed {}: {:#?}", self.seed, world.broken);
        world
    }

    /// These nodes fail after 20 s, and nothing else does.
    fn with(&self, state: State, failing: &[usize]) -> World {
        self.play(&|_, _| None, |world, second| {
            for number in failing.iter().filter(|_| second == 20) {
                world.fail(*number, state, FOR_EVER);
            }
        })
    }
}

/// They are likeliest in the middle of a fence.
fn random_fault(world: &mut World, name: &str) -> Option<Fault> {
    let is_fencing = world.fences.0.fences.iter().any(|it| it.stage < Stage::Starting);
    let times = if is_fencing && world.lease.0 == name { 80 } else { 2500 };
    let seconds = [2, 8, 14, 25, 90][world.below(5) as usize];
    let kinds = [Fault::Pause, Fault::Pause, Fault::Crash, Fault::CutOff, Fault::StalledWatch];
    world.rarely(times).then(|| kinds[world.below(5) as usize](seconds))
}

fn random_story(world: &mut World, second: u64, once_in: u64) {
    use State::{DeadKubelet, Off, Rebooting, Silent, Suspended};
    if second == 0 {
        world.has_faults = true;
        world.config.fence.power_on = world.rarely(2);
        world.config.fence.max_concurrent = 1 + world.below(2) as usize;
        world.config.fence.max_per_hour = [3, 30][world.below(2) as usize];
        world.config.max_dead_nodes = 30;
    }
    let count = world.nodes.len() as u64;
    if world.rarely(once_in) {
        let state = [Silent, Silent, Silent, DeadKubelet, DeadKubelet, Rebooting, Suspended, Off];
        let (number, state) = (world.below(count) as usize, state[world.below(8) as usize]);
        // Many end just as the fence begins.
        let seconds = if world.rarely(2) { 20 + world.below(30) } else { 60 + world.below(240) };
        world.fail(number, state, seconds);
    }
    if world.rarely(2000) {
        world.api_down_until = second + [5, 40, 300][world.below(3) as usize];
    }
    if world.rarely(2000) {
        let zone = world.below(2) as usize;
        for number in (zone..count as usize).step_by(2) {
            let seconds = 90 + world.below(20);
            world.fail(number, Silent, seconds);
        }
    }
}

#[test]
fn no_seed_has_two_writers_or_goes_beyond_a_limit() {
    let range = std::env::var("FENCE_SEEDS").unwrap_or("0..8".into());
    let (first, end) = range.split_once("..").expect("FENCE_SEEDS is FIRST..END");
    let (mut steps, mut freed) = (BTreeSet::new(), 0);
    for seed in first.parse().unwrap()..end.parse::<u64>().unwrap() {
        let run = Run { nodes: 12 + 6 * (seed as usize % 3), seconds: 4500, seed, ..SMALL };
        let world = run.play(&random_fault, |world, second| random_story(world, second, 70));
        steps.extend(world.steps);
        freed += world.freed.len();
    }
    println!("{freed} nodes were freed");
    assert!(range != "0..8" || steps.len() == Step::ALL.len(), "the seeds reach only {steps:?}");
}

#[test]
fn among_5000_nodes_forty_that_hang_are_fenced_up_to_the_limit_and_a_silent_zone_not_at_all() {
    let is_lost = |world: &mut World, name: &str| {
        (world.freed.len() == 1 && name == "0-0").then_some(Fault::Pause(30))
    };
    let world = Run { nodes: 5000, seconds: 125, ..SMALL }.play(&is_lost, |world, second| {
        world.config.fence.max_silent_percent = 20;
        // A quarter of the even zone, and forty of the odd one.
        let failing = (1000..2300).step_by(2).chain((3001..3081).step_by(2));
        failing.filter(|_| second == 2).for_each(|it| world.fail(it, State::Silent, FOR_EVER));
    });
    assert_eq!(world.freed.len(), 3, "{:?}", world.freed);
    assert!(world.switched_off.iter().all(|(_, number)| *number > 3000));
    assert!(world.warnings.is_superset(&["FenceStorm", "FenceRefused"].into()));
}

#[test]
fn a_lone_fault_is_over_within_ten_seconds_of_the_silence() {
    for (state, power_cuts) in [(State::Silent, 1), (State::DeadKubelet, 0), (State::Off, 0)] {
        let world = SMALL.with(state, &[9]);
        assert_eq!((world.switched_off.len(), world.freed.len()), (power_cuts, 1), "{state:?}");
        assert!(world.freed[0].0 <= 19 + 30 + 10, "{state:?}: {:?}", world.freed);
        assert_eq!(world.fences.0.fences[0].stage, Stage::Done);
        assert!(world.warnings.is_empty(), "{state:?}: {:?}", world.warnings);
    }
}

#[test]
fn those_that_are_exempt_a_storm_and_a_dry_run_have_nothing_done_to_them() {
    let dry = Run { dry_run: true, ..SMALL };
    let cases: [(&Run, State, &[usize]); 9] = [
        (&SMALL, State::Silent, &[0]),
        (&SMALL, State::Silent, &[1]),
        (&SMALL, State::Silent, &[2]),
        (&SMALL, State::Silent, &[3, 4]),
        (&SMALL, State::Silent, &[6, 8]),
        (&SMALL, State::DeadKubelet, &[6, 7, 8, 9]),
        (&SMALL, State::Rebooting, &[9]),
        (&SMALL, State::Suspended, &[9]),
        (&dry, State::Silent, &[9]),
    ];
    for (run, state, failing) in cases {
        let world = run.with(state, failing);
        let done = (world.switched_off.len(), world.freed.len(), world.fences.1);
        assert_eq!(done, (0, 0, 0), "{state:?} {failing:?}");
    }
}

#[test]
fn a_reboot_that_never_ends_is_fenced_after_its_time() {
    let world = Run { seconds: 700, ..SMALL }.play(&|_, _| None, |world, second| match second {
        20 => world.fail(9, State::Rebooting, FOR_EVER),
        590 => world.nodes[9].state = State::Silent,
        _ => {}
    });
    assert!(matches!(world.freed[..], [(615.., 9)]), "{:?}", world.freed);
}

#[test]
fn a_new_leader_finishes_a_fence_and_does_not_repeat_it() {
    let dies_after_the_cut = |world: &mut World, name: &str| {
        (name == "0-0" && world.nodes[9].state == State::Off).then_some(Fault::Crash(FOR_EVER))
    };
    let world = SMALL.play(&dies_after_the_cut, |world, second| {
        if second == 20 {
            world.fail(9, State::Silent, FOR_EVER);
        }
    });
    assert_eq!(
        (world.lease.0.as_str(), world.switched_off.len(), world.freed.len()),
        ("1-0", 1, 1)
    );
    assert_eq!(world.fences.0.fences.len(), 1);
}

#[test]
fn a_node_that_boots_after_a_long_silence_has_its_time_to_come_back() {
    let world = Run { seconds: 800, ..SMALL }.play(&|_, _| None, |world, second| {
        let node = &mut world.nodes[9];
        node.member.is_excluded_from_fencing = second < 700;
        match second {
            20 => world.fail(9, State::Silent, FOR_EVER),
            690 => {
                node.boot += 1;
                node.publish(json!({"kind": "boot-started"}));
            }
            _ => {}
        }
    });
    assert_eq!(world.switched_off, []);
}

#[test]
fn a_machine_that_the_agent_could_not_switch_off_is_freed_once_someone_else_has() {
    let world = Run { seconds: 460, ..SMALL }.play(&|_, _| None, |world, second| match second {
        0 => world.ignores_off = true,
        20 => world.fail(9, State::Silent, FOR_EVER),
        420 => world.cut_power(9),
        _ => {}
    });
    assert!(matches!(world.freed[..], [(420.., 9)]), "{:?}", world.freed);
}

#[test]
fn a_node_that_hangs_after_retracting_its_evacuation_is_switched_off() {
    let retracts = |world: &mut World, _: &str| {
        let is_freeing = world.fences.0.fences.iter().any(|it| it.stage == Stage::Freeing);
        let node = &mut world.nodes[9];
        if is_freeing && node.state == State::Evacuated {
            node.publish(json!({"kind": "retraction", "reason": "resume"}));
            (node.state, node.until, node.is_writer) = (State::Silent, FOR_EVER, true);
        }
        None
    };
    let world = Run { seconds: 300, ..SMALL }.play(&retracts, |world, second| {
        world.refuses_marks = second < 100;
        if second == 20 {
            world.fail(9, State::DeadKubelet, FOR_EVER);
        }
    });
    assert_eq!((world.switched_off.len(), world.freed.len()), (1, 1));
}

#[test]
fn servers_that_are_no_nodes_count_towards_the_majority() {
    for (running, power_cuts) in [(0, 0), (1, 1)] {
        let world = SMALL.play(&|_, _| None, |world, second| {
            world.nodes[3].member.other_servers = Servers { running, all: 2 };
            if second == 20 {
                world.fail(3, State::Silent, FOR_EVER);
            }
        });
        assert_eq!(world.switched_off.len(), power_cuts);
    }
}
