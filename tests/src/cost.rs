//! What the daemon adds to the power-off of an idle guest.

use std::process::Command;

use anyhow::{Context, Result};

use crate::Lab;
use crate::guest::Guest;
use crate::journal::Journal;
use crate::shell::output;

pub const IDLE: u64 = 30;
const RUNS: usize = 3;
/// Prints the microseconds that it takes to start the program 50 times.
const BASELINE: &str =
    "began=${EPOCHREALTIME/[.,]}; for _ in {1..50}; do \"$program\" --version >/dev/null; done
    echo $((${EPOCHREALTIME/[.,]} - began))";

/// Times are in seconds.
#[derive(Default)]
pub struct Cost {
    /// How much slower the guest is than this machine.
    pub slowdown: f64,
    /// From the request to the kernel's last word.
    pub with_daemon: Vec<f64>,
    pub without_daemon: Vec<f64>,
    pub last_gate_to_release: Vec<f64>,
    pub wakeups: u64,
}

pub fn of_poweroff(lab: &Lab) -> Result<Cost> {
    let dir = lab.cache.join(format!("runs/cost-{}", std::process::id()));
    let guest = &mut Guest::create(lab, crate::image::Debian::Twelve, &dir, None, &[])?;
    guest.sh("systemctl start node-watcher multi-user.target; node-watcher --version")?;
    let mut here = Command::new("bash");
    let here: f64 =
        output(here.args(["-c", BASELINE]).env("program", lab.programs.join("node-watcher")))?
            .parse()?;
    let there: f64 = guest.sh(&format!("program=/usr/bin/node-watcher; {BASELINE}"))?.parse()?;
    let mut cost = Cost { slowdown: there / here, wakeups: wakeups(guest)?, ..Cost::default() };
    for run in 0..2 * RUNS {
        if run > 0 {
            guest.power_on()?;
        }
        guest.sh("systemctl start node-watcher multi-user.target")?;
        if run >= RUNS {
            guest.sh("systemctl stop node-watcher-stop node-watcher")?;
        }
        guest.sh("sleep 3; systemctl poweroff")?;
        let journal = guest.until_off()?;
        let took = powered_down(&guest.console()?)? - said(&journal, "will power off now")?;
        if run >= RUNS {
            cost.without_daemon.push(took);
        } else {
            cost.with_daemon.push(took);
            let gate = journal.events("gate-passed").last().context("no gate passed")?.at();
            cost.last_gate_to_release.push(journal.event("released")?.at() - gate);
        }
    }
    std::fs::remove_dir_all(dir)?;
    Ok(cost)
}

fn said(journal: &Journal, words: &str) -> Result<f64> {
    let entry = journal.0.iter().rfind(|entry| entry.message().contains(words));
    Ok(entry.with_context(|| format!("the journal never says {words:?}"))?.at())
}

/// Read from the console, because the copy of the journal can end before systemd does.
pub(crate) fn powered_down(console: &str) -> Result<f64> {
    let (before, _) = console.rsplit_once("] reboot: Power down").context("no power-down")?;
    Ok(before.rsplit('[').next().unwrap_or_default().trim().parse()?)
}

/// Only bash's own commands are used meanwhile, because a new process would wake the daemon.
fn wakeups(guest: &mut Guest) -> Result<u64> {
    let script = format!(
        "pid=$(systemctl show -P MainPID node-watcher); mkfifo /run/never; exec 9<>/run/never
        count() {{ total=0; for file in /proc/$pid/task/*/status; do while read -r name value; do
            if [ $name = voluntary_ctxt_switches: ]; then total=$((total + value)); fi
        done <$file; done; }}
        read -rt 3 -u 9 || count; before=$total; read -rt {IDLE} -u 9 || count; echo $((total - before))"
    );
    Ok(guest.sh(&script)?.parse()?)
}
