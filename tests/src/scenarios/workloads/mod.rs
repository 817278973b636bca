//! A drain is never worse than a plain shutdown, and `resume` undoes it. These scenarios run on
//! Debian 13, and their scripts use the functions of `tests/guest/workloads.sh`.

pub mod containers;
pub mod no_worse;
pub mod one_volume;
pub mod providers;
pub mod reasons;
pub mod units;

use anyhow::{Context, Result, ensure};

use crate::guest::Guest;

/// What the workloads have said: `NAME WHAT`, each with the time since boot.
#[derive(Debug)]
struct Events(Vec<(String, f64)>);

impl Events {
    fn read(guest: &mut Guest) -> Result<Self> {
        let text = guest.sh("cat /var/lab/events")?;
        let event = |line: &str| {
            line.rsplit_once(' ').and_then(|(what, at)| Some((what.to_owned(), at.parse().ok()?)))
        };
        Ok(Self(text.lines().filter_map(event).collect()))
    }

    fn count(&self, event: &str) -> usize {
        self.0.iter().filter(|it| it.0 == event).count()
    }

    fn position(&self, event: &str) -> Result<usize> {
        self.0
            .iter()
            .position(|it| it.0 == event)
            .with_context(|| format!("no {event:?} in {self:?}"))
    }

    fn are_in_order(&self, events: &[&str]) -> Result<()> {
        let positions: Vec<usize> =
            events.iter().map(|it| self.position(it)).collect::<Result<_>>()?;
        ensure!(positions.is_sorted(), "expected {events:?} in this order: {self:?}");
        Ok(())
    }
}

/// Drains, checks the drained host, and resumes. Returns what `drain` has printed.
fn round_trip(guest: &mut Guest, drained: &str) -> Result<String> {
    let before = guest.sh("mounts")?;
    let said = guest.sh("node-watcher drain --deadline 150s")?;
    guest.sh(drained)?;
    is_resumed(guest, &before).map(|()| said)
}

/// Resumes. `mounts` are those from before the drain.
fn is_resumed(guest: &mut Guest, mounts: &str) -> Result<()> {
    super::says(&guest.sh("node-watcher resume")?, "This node is back in service")?;
    let (now, stray) = (guest.sh("mounts")?, guest.sh("beneath")?);
    ensure!(now == mounts, "the mounts were\n{mounts}\nand are now\n{now}");
    ensure!(stray.is_empty(), "written beneath a mount point: {stray}");
    Ok(())
}
