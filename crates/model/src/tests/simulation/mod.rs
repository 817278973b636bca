//! The real model against a simulated kernel, logind and orchestrator. A seed decides everything.
//!
//! `SEEDS=7..8` replays one and tells its story. The default is `0..300`, and
//! `cargo xtask test` runs more.

mod daemon;
mod disks;
mod machine;
mod promises;
mod proofs;
mod tasks;

use std::time::Duration;

use facts::drain::DrainMode;

use crate::cluster::View;
use crate::drain::{Drain, Phase};
use crate::settings::OrchestratorKind;
use crate::task::{Done, Task, Ticket};
use crate::tests::for_each_seed;
use crate::time::BootTime;
use crate::{Command, Observation, Request};
use daemon::Daemon;
use machine::{Machine, Owner};
use promises::Watch;

const DEADLINE: Duration = Duration::from_secs(20);
/// By then, the daemon has proven each fenced volume again, and has said what it found.
const REVIEW: Duration = Duration::from_secs(25);
/// Faults come during this many milliseconds.
const STORM: u64 = 12_000;

#[derive(Debug)]
enum Happening {
    Fault,
    /// The machine moves on, and the daemon has a look.
    Tick,
    Restart,
    Bus,
    View(Box<View>),
    /// Each with the number of the daemon that asked.
    Perform(u32, Ticket, Box<Task>),
    Deliver(u32, Ticket, Box<Result<Done, String>>),
}

struct Simulation {
    random: u64,
    now: BootTime,
    is_stormy: bool,
    is_told: bool,
    /// The latest first.
    agenda: Vec<(BootTime, Happening)>,
    machine: Machine,
    daemon: Daemon,
    watch: Watch,
}

impl Simulation {
    fn below(&mut self, limit: u64) -> u64 {
        self.random =
            self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 33) % limit
    }

    fn fault(&mut self, one_in: u64) -> bool {
        self.is_stormy && self.below(one_in) == 0
    }

    /// Mostly soon.
    fn later(&mut self) -> BootTime {
        let longest = if self.fault(6) { 4000 } else { 100 };
        self.now + Duration::from_millis(1 + self.below(longest))
    }

    fn plan(&mut self, at: BootTime, happening: Happening) {
        self.agenda.insert(self.agenda.partition_point(|(other, _)| *other > at), (at, happening));
    }

    fn tell(&self, what: impl FnOnce() -> String) {
        if self.is_told {
            println!("{:7.3} {:.200}", self.now.0 as f64 / 1e9, what());
        }
    }

    fn run_until(&mut self, what: &str, seconds: u64, holds: impl Fn(&Self) -> bool) {
        let limit = self.now + Duration::from_secs(seconds);
        while !holds(self) {
            let (planned, wake) = (self.agenda.last().map(|it| it.0), self.daemon.next_wake());
            let next = planned.into_iter().chain(wake).min().filter(|at| *at <= limit);
            self.now =
                next.unwrap_or_else(|| panic!("{what} never came: {:#?}", self.daemon.gates()));
            match self.agenda.pop_if(|(at, _)| *at == self.now) {
                Some((_, happening)) => self.happen(happening),
                None => self.turn(None),
            }
        }
    }

    fn happen(&mut self, happening: Happening) {
        self.tell(|| format!("{happening:?}"));
        match happening {
            Happening::Fault => self.upset(),
            Happening::Tick => self.live(),
            Happening::Restart => self.restart(),
            Happening::Bus => self.look_at_bus(),
            Happening::View(view) => self.show(*view),
            Happening::Perform(life, ticket, task) => self.perform(life, ticket, *task),
            Happening::Deliver(life, ticket, result) => self.deliver(life, ticket, *result),
        }
    }

    fn upset(&mut self) {
        let (choice, number) = (self.below(25), self.below(2) as usize);
        self.tell(|| format!("upset {choice} of {number}"));
        match choice {
            0..=2 => self.set_shutdown(true),
            3 => self.set_shutdown(false),
            4 => self.command(Command::Drain(Request::default())),
            5 => {
                let drain_mode = Some(DrainMode::ALL[number]);
                self.command(Command::Drain(Request { drain_mode, ..Request::default() }));
            }
            6 => self.command(Command::Resume),
            7 if number == 0 => self.command(Command::Hurry),
            7 | 8 => self.crash(),
            9 | 10 => {
                self.machine.toggle_pin(number, self.now);
                // The daemon may be told so whether it is true or not.
                self.turn(Some(Observation::HoldersGone(self.machine.id(number))));
            }
            11 | 12 => _ = self.machine.disks[number].mount(),
            13 => self.machine.swap_disk(number, true, true),
            14 => self.machine.reuse_pid(self.now),
            15 => self.machine.apps[number].is_stubborn = true,
            16 => self.machine.is_cut_off ^= true,
            17 => self.machine.set_cordon([None, Some(Owner::Theirs)][number]),
            18 => {
                let is_mounted = self.below(2) == 0;
                self.machine.swap_disk(number, false, is_mounted);
            }
            19 => self.machine.disks[number].add_twin(),
            20 => self.machine.disks[number].fences.clear(),
            21 => self.unfence(number),
            _ => self.release(number),
        }
        self.live();
    }

    fn is_busy(&self) -> bool {
        let is_busy = |it: &Drain| matches!(it.phase, Phase::Draining | Phase::Publishing { .. });
        self.daemon.model.as_ref().is_none_or(|model| model.drain.as_ref().is_some_and(is_busy))
    }

    fn play(seed: u64, is_told: bool) {
        let kinds =
            [OrchestratorKind::Standalone, OrchestratorKind::External, OrchestratorKind::Nomad];
        let kind = kinds[seed as usize % kinds.len()];
        let mut this = Self {
            random: seed.wrapping_mul(0x9e37_79b9_7f4a_7c15),
            now: BootTime(1),
            is_stormy: true,
            is_told,
            agenda: Vec::new(),
            machine: Machine::new(kind, seed % 2 == 1),
            daemon: Daemon::default(),
            watch: Watch::default(),
        };
        this.restart();
        // Half of them crowd into the moment in which a quick drain would run.
        for number in 0..4 + this.below(10) {
            let at = BootTime(
                1_000_000 * (200 + this.below(if number % 2 == 0 { 1500 } else { STORM })),
            );
            this.plan(at, Happening::Fault);
        }
        this.run_until("the calm", 60, |it| {
            !it.agenda.iter().any(|(_, it)| matches!(it, Happening::Fault))
        });
        if this.below(4) == 0 {
            this.run_until("the end of a drain in a storm", 120, |it| !it.is_busy());
        }

        this.is_stormy = false;
        if this.below(2) == 0 {
            let settled = this.now + REVIEW;
            this.plan(settled, Happening::Tick);
            this.run_until("the next review", 60, |it| it.now >= settled);
            this.check_authorisations();
        }
        this.machine.heal();
        this.live();
        this.run_until("the end of the drain", 120, |it| !it.is_busy());
        this.set_shutdown(false);
        this.run_until("quiet", 120, |it| it.agenda.is_empty() && !it.is_busy());
        if this.watch.has_released {
            this.machine.disks.iter_mut().for_each(|disk| disk.fences.clear());
        }
        this.command(Command::Resume);
        let is_in_service =
            |it: &Self| it.daemon.model.as_ref().is_some_and(|it| it.drain.is_none());
        let is_at_rest = |it: &Self| it.agenda.is_empty() && it.daemon.next_wake().is_none();
        this.run_until("the resume", 120, |it| is_at_rest(it) && is_in_service(it));
        this.check_at_rest();

        this.machine.skips_logind = this.below(2) == 0;
        this.set_shutdown(true);
        this.run_until("the release", 60, |it| {
            it.daemon.model.as_ref().is_some_and(|it| !it.wants_lock())
        });
        assert!(this.machine.authorises_detach(), "with no fault left, {:#?}", this.daemon.gates());
        this.check_authorisations();
        let known = this.daemon.model.iter().flat_map(|model| model.world.volumes.iter());
        for storage in known.map(|volume| &volume.storage) {
            let disk = this.machine.disks.iter().find(|disk| disk.carries(storage));
            assert!(disk.is_none_or(|it| this.machine.may_detach(it)), "no yes for a free disk");
        }
    }
}

#[test]
fn the_promises_hold_for_every_seed() {
    for_each_seed(Simulation::play);
}
