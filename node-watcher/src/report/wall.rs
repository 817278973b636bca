//! Tells the console, and everyone who is logged in, why the machine is not going down yet.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::fcntl::OFlag;

use crate::model::drain::Drain;
use crate::model::time::{BootTime, spoken};

/// A hold that is over sooner than this needs no explanation.
const FIRST: Duration = Duration::from_secs(2);
const EVERY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Crier {
    last: Option<BootTime>,
}

impl Crier {
    pub fn next(&self, drain: Option<&Drain>) -> Option<BootTime> {
        let started = drain.filter(|it| it.is_shutdown() && it.is_draining())?.budget.started;
        Some(self.last.filter(|last| *last >= started).map_or(started + FIRST, |last| last + EVERY))
    }

    /// The notice, if one is due.
    pub fn cry(&mut self, drain: Option<&Drain>, now: BootTime) -> Option<String> {
        let drain = drain.filter(|_| self.next(drain).is_some_and(|due| due <= now))?;
        self.last = Some(now);
        let left = spoken(drain.budget.deadline.since(now));
        let mut lines =
            vec![format!("node-watcher is holding the {}, for {left} at most:", drain.trigger)];
        lines.extend(
            drain.gates.iter().filter(|it| it.blocks()).take(5).map(|it| format!("  {it}")),
        );
        lines.push("To stop and unmount at once: node-watcher hurry".to_owned());
        lines.push("To go down without waiting:  node-watcher bypass --reason WHY".to_owned());
        Some(lines.join("\n") + "\n")
    }
}

/// Runs in a worker: a terminal can block a writer for ever.
pub fn broadcast(notice: &str) -> io::Result<()> {
    let flags = OFlag::O_NOCTTY | OFlag::O_NONBLOCK;
    let console = File::options().write(true).custom_flags(flags.bits()).open("/dev/console");
    let console = console.and_then(|mut it| it.write_all(notice.replace('\n', "\r\n").as_bytes()));
    let mut wall = Command::new("wall").stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    if let Some(mut input) = wall.stdin.take() {
        input.write_all(notice.as_bytes())?;
    }
    wall.wait().and(console)
}
