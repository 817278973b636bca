//! The program of the chart's DaemonSet. It installs the daemon on the host, where systemd runs it,
//! and then only looks on: it repeats the daemon's journal and metrics, says whether the node is
//! protected, and runs the verbs that `kubectl node-watcher` sends.
//!
//! It mounts nothing of the host's, and so pins no volume. It reaches the host through PID 1's namespaces.

mod host;
mod installation;
pub mod protocol;
mod remote;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use facts::text::{listed, one_line};
use fleet::finding::{Finding, Level};
use model::settings::Mode;
use serde::Deserialize;

use crate::daemon::http;
use crate::report::status::{HoldState, Status};
use installation::Installation;
pub use installation::forget_chart;

const HEALTH: &str = "0.0.0.0:9916";
const PAUSE: Duration = Duration::from_secs(5);
/// `doctor` tries evictions, so a node that has passed is asked again only after this long, or
/// when its daemon's problems change.
const DOCTOR: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(15);

/// Checks the arguments of a verb that comes from outside.
pub type Permit = fn(&[String]) -> Result<()>;

pub struct Agent {
    installation: Installation,
    state: Mutex<State>,
}

struct State {
    /// Why the pod is not Ready.
    unready: Option<String>,
    /// The daemon's HTTP address, on the host.
    listen: Option<SocketAddr>,
}

#[derive(Deserialize)]
struct Diagnosis {
    findings: Vec<Finding>,
}

pub fn run(settings: String, program_dirs: Vec<PathBuf>, permit: Permit) -> Result<()> {
    let state = Mutex::new(State { unready: Some("it is starting".to_owned()), listen: None });
    let agent = Arc::new(Agent { installation: Installation::new(settings, program_dirs), state });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let health = runtime.block_on(tokio::net::TcpListener::bind(HEALTH))?;
    let site = http::Site::Agent(agent.clone());
    std::thread::spawn(move || runtime.block_on(http::serve(health, site)));
    let (commands, served) = (TcpListener::bind(("127.0.0.1", protocol::PORT))?, agent.clone());
    std::thread::spawn(move || remote::serve(&commands, &served, permit));
    std::thread::spawn(host::follow_journal);

    while let Err(error) = agent.installation.apply() {
        agent.set_unready(Some(one_line(error)));
        std::thread::sleep(RETRY);
    }
    let mut passed = None;
    loop {
        let checked = agent.check(&mut passed);
        agent.set_unready(checked.as_ref().err().map(one_line));
        passed = passed.filter(|_| checked.is_ok());
        std::thread::sleep(if checked.is_ok() { PAUSE } else { RETRY });
    }
}

impl Agent {
    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub fn unready(&self) -> Option<String> {
        self.state().unready.clone()
    }

    fn set_unready(&self, reason: Option<String>) {
        if std::mem::replace(&mut self.state().unready, reason.clone()) != reason {
            say(&reason.map_or("This pod is Ready".to_owned(), |it| {
                format!("This pod is not Ready: {it}")
            }));
        }
    }

    /// It blocks.
    pub fn metrics(&self) -> Result<String> {
        let address =
            self.state().listen.context("the daemon has not answered, or daemon.listen is off")?;
        host::fetch(address, "/metrics")
    }

    /// In observe mode, which protects nothing on purpose, it is enough that the daemon observes.
    /// `passed` is when `doctor` last found the node protected, and the daemon's problems then.
    fn check(&self, passed: &mut Option<(Instant, Vec<String>)>) -> Result<()> {
        let status: Status = self.installation.ask("status")?;
        self.state().listen = status.listen;
        match status.hold.state {
            HoldState::Observing
                if status.mode == Mode::Observe && self.installation.asks_to_observe() =>
            {
                return Ok(());
            }
            HoldState::Holding => return Ok(()),
            HoldState::Armed => {}
            other => bail!("the hold is {other}, so a shutdown would not wait"),
        }
        if passed
            .as_ref()
            .is_none_or(|(at, problems)| at.elapsed() > DOCTOR || *problems != status.problems)
        {
            let Diagnosis { findings } = self.installation.ask("doctor")?;
            let failures = findings.iter().filter(|it| it.level == Level::Failure);
            let failures = listed(failures.map(|it| {
                format!("{} (fix: {})", it.message, it.fix.as_deref().unwrap_or_default())
            }));
            ensure!(failures.is_empty(), "this node is not protected: {failures}");
            *passed = Some((Instant::now(), status.problems));
        }
        Ok(())
    }
}

/// Our own lines, among those of the daemon's journal.
fn say(message: &str) {
    println!("agent: {message}");
}
