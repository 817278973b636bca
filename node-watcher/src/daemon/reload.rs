//! A reload checks the files, and then has the daemon execute itself again with its locks open.
//! So every key takes effect, by the same path as at any start.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use facts::text::one_line;
use host::fdstore::{self, Locks};
use model::drain::Phase;
use model::event::{Event, EventKind};
use tokio::task::AbortHandle;

use super::input::Topic;
use super::state::Daemon;
use crate::config::Config;

const ENVIRONMENT: &str = "/etc/node-watcher/environment";
/// For the answer to be sent, and for the workers to be reaped.
const SETTLE: Duration = Duration::from_millis(100);

impl Daemon {
    pub(super) fn reload(&mut self) -> Result<String, String> {
        if let Err(error) = self.may_reload() {
            let problem = format!("the old configuration stays in force: {}", one_line(error));
            self.note(Topic::Reload, Some(problem.clone()));
            return Err(problem);
        }
        self.report(Event::new(EventKind::Reloading, "The configuration is valid; applying it"));
        self.is_reloading = true;
        Ok(match std::path::Path::new(ENVIRONMENT).exists() {
            true => {
                format!("The configuration is reloaded; only a restart reads {ENVIRONMENT} again")
            }
            false => "The configuration is reloaded".to_owned(),
        })
    }

    fn may_reload(&self) -> Result<()> {
        let (new, old) = (Config::load(self.loaded.named.as_deref())?, &self.loaded);
        ensure!(
            (&new.daemon.socket, &new.daemon.state_dir)
                == (&old.daemon.socket, &old.daemon.state_dir),
            "daemon.socket and daemon.state_dir change only with a restart"
        );
        let is_at_rest = self.model.drains().all(|drain| {
            !drain.is_shutdown()
                && matches!(drain.phase(), Phase::Ended { .. } | Phase::ResumeFailed { .. })
        });
        ensure!(is_at_rest, "a drain is under way; reload when it has ended");
        ensure!(
            self.waiters.is_empty(),
            "a volume is being checked or released; reload when that is done"
        );
        ensure!(
            self.model.drain().is_none() || new.orchestrator.kind == old.orchestrator.kind,
            "orchestrator.kind cannot change on a drained node; run `node-watcher resume` first"
        );
        Ok(())
    }

    /// Returns only if it fails.
    pub(super) async fn begin_again(&mut self) -> Result<()> {
        self.performer.running.values().for_each(AbortHandle::abort);
        self.end_notice().await;
        self.performer.workers.end_idle().await;
        tokio::time::sleep(SETTLE).await;
        let mut next = Command::new("/proc/self/exe");
        next.arg0(std::env::args_os().next().unwrap_or_default()).arg("run");
        if let Some(file) = &self.loaded.named {
            next.arg("--config").arg(file);
        }
        let locks =
            Locks { shutdown: self.hold.lock.take(), sleep: self.sleep_lock.send_replace(None) };
        fdstore::hand_on(&locks, &mut next)?;
        Err(next.exec()).context("reloading")
    }
}
