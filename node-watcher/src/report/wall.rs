//! Tells the console, and everyone who is logged in, why the machine is not going down yet.

use std::time::Duration;

use model::drain::Drain;
use model::time::{BootTime, spoken};

/// A hold that is over sooner than this needs no explanation.
const FIRST: Duration = Duration::from_secs(2);
const EVERY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct WallNotifier {
    last: Option<BootTime>,
}

impl WallNotifier {
    pub fn next(&self, drain: Option<&Drain>) -> Option<BootTime> {
        let started = drain.filter(|it| it.is_shutdown() && it.is_draining())?.schedule().started;
        Some(self.last.filter(|last| *last >= started).map_or(started + FIRST, |last| last + EVERY))
    }

    /// The notice, if one is due.
    pub fn notice_due(&mut self, drain: Option<&Drain>, now: BootTime) -> Option<String> {
        let drain = drain.filter(|_| self.next(drain).is_some_and(|due| due <= now))?;
        self.last = Some(now);
        let left = spoken(drain.schedule().deadline.since(now));
        let mut lines =
            vec![format!("node-watcher is holding the {}, for {left} at most:", drain.trigger())];
        lines.extend(
            drain.gates().iter().filter(|it| it.blocks()).take(5).map(|it| format!("  {it}")),
        );
        lines.push("To stop and unmount at once: node-watcher hurry".to_owned());
        lines.push("To go down without waiting:  node-watcher bypass --reason WHY".to_owned());
        Some(lines.join("\n") + "\n")
    }
}
