//! `stop-hold`, the stop unit's command: the second layer of the hold.
//!
//! It needs no D-Bus. Whatever goes wrong, it returns, and the shutdown goes on.

use std::process::{Child, Command as Program};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use facts::drain::{ShutdownKind, Trigger};
use host::systemctl::{self, Properties};
use host::systemd::{STOP_UNIT, UNIT, shutdown_kind};
use model::drain::Phase;
use model::{Command, STOP_PHASE};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sd_notify::NotifyState;

use super::client::{Client, ClientError};
use crate::config::Config;
use crate::daemon::runtime::RuntimeDir;
use crate::report::status::Status;

const LOOK_AGAIN: Duration = Duration::from_millis(200);
/// How often systemd is asked whether the shutdown still stands.
const RECHECK: Duration = Duration::from_secs(2);
/// For a daemon to start, and for its final fact after the deadline.
const TIMEOUT: Duration = Duration::from_secs(20);
const MOST_DAEMONS: usize = 3;

/// systemd restarts nothing in a shutdown, so a daemon that dies then is run from here.
#[derive(Default)]
struct FallbackDaemon {
    daemon: Option<Child>,
    started: usize,
}

pub fn run(client: &Client, config: &Config) -> Result<()> {
    let Some(kind) = shutdown()? else { return Ok(()) };
    let (runtime, mut fallback) =
        (RuntimeDir::open(config.runtime_dir())?, FallbackDaemon::default());
    let (latest, mut give_up) =
        (Instant::now() + STOP_PHASE + TIMEOUT, Instant::now() + 2 * TIMEOUT);
    let mut checked = Instant::now();
    // Whether the daemon has yet to hear of the shutdown.
    let mut is_news = true;
    while matches!(runtime.bypass(), Ok(None)) {
        ensure!(
            Instant::now() < give_up.min(latest),
            "the daemon has not ended its drain; letting the {kind} go on"
        );
        let stretch = give_up.saturating_duration_since(Instant::now()).min(TIMEOUT) + 2 * TIMEOUT;
        let _ = sd_notify::notify(&[NotifyState::ExtendTimeoutUsec(stretch.as_micros() as u32)]);
        if is_news || checked.elapsed() >= RECHECK {
            if matches!(shutdown(), Ok(None)) {
                let _ = client.command(Command::StopPhase(None));
                if fallback.started > 0 {
                    // The daemon's own unit goes on from where the understudy stops.
                    fallback.dismiss(TIMEOUT);
                    systemctl::run(&["start", "--no-block", UNIT])?;
                }
                return systemctl::run(&["start", "--no-block", STOP_UNIT]).map(drop);
            }
            checked = Instant::now();
        }
        let told = is_news.then(|| client.command(Command::StopPhase(Some(kind)))).transpose();
        let status = told.and_then(|_| client.status());
        let holds =
            |it: &Status| it.drain.as_ref().is_some_and(|it| it.trigger != Trigger::Command);
        is_news = !status.as_ref().is_ok_and(holds);
        match status {
            Ok(_) if is_news => {}
            Ok(status) => match status.drain {
                // What is left of the deadline only ever gets less.
                Some(drain) if drain.phase == Phase::Draining && drain.seconds_left > 0.0 => {
                    give_up =
                        Instant::now() + Duration::from_secs_f64(drain.seconds_left) + TIMEOUT;
                }
                Some(drain) if matches!(drain.phase, Phase::Ended { .. }) => break,
                _ => {}
            },
            Err(ClientError::NotRunning(_)) if fallback.started == 0 && was_stopped()? => break,
            Err(ClientError::NotRunning(_)) => fallback.step_in()?,
            Err(ClientError::Silent) => drop(client.kill_daemon()),
            Err(ClientError::Gone) => {}
            Err(error) => bail!(error),
        }
        std::thread::sleep(LOOK_AGAIN);
    }
    Ok(())
}

/// None if the unit is merely being stopped or restarted.
fn shutdown() -> Result<Option<ShutdownKind>> {
    let jobs = systemctl::run(&["list-jobs", "--no-legend", "--full"])?;
    Ok(jobs.lines().find_map(|job| match job.split_whitespace().collect::<Vec<&str>>()[..] {
        [_, unit, "start", ..] => shutdown_kind(unit),
        _ => None,
    }))
}

/// Whether an operator has stopped the daemon, which turns the hold off.
fn was_stopped() -> Result<bool> {
    let unit = Properties::of(UNIT, "ActiveState,Result")?;
    Ok(unit.get("ActiveState") == "inactive" && unit.get("Result") == "success")
}

impl FallbackDaemon {
    fn step_in(&mut self) -> Result<()> {
        if self.daemon.as_mut().is_some_and(|it| matches!(it.try_wait(), Ok(None))) {
            return Ok(());
        }
        ensure!(
            self.started < MOST_DAEMONS,
            "the daemon keeps failing; letting the shutdown go on"
        );
        self.started += 1;
        eprintln!("The daemon is not running, so it is started from here");
        let daemon = Program::new(std::env::args_os().next().context("no name")?)
            .arg("run")
            .env_remove("NOTIFY_SOCKET")
            .spawn();
        self.daemon = Some(daemon.context("starting the daemon")?);
        Ok(())
    }

    /// SIGTERM lets it record how the drain ended.
    fn dismiss(&mut self, timeout: Duration) {
        let Some(mut daemon) = self.daemon.take() else { return };
        let (pid, limit) = (Pid::from_raw(daemon.id() as i32), Instant::now() + timeout);
        let mut runs = || matches!(daemon.try_wait(), Ok(None));
        if runs() {
            let _ = kill(pid, Signal::SIGTERM);
        }
        while runs() && Instant::now() < limit {
            std::thread::sleep(LOOK_AGAIN);
        }
    }
}

impl Drop for FallbackDaemon {
    /// It would unmount beside systemd.
    fn drop(&mut self) {
        self.dismiss(Duration::ZERO);
    }
}
