//! `drain` and `leave`. The daemon does the draining; this only watches, so Ctrl-C stops nothing else.

use std::io::{IsTerminal, stdout};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::Args;
use facts::drain::{DrainMode, Outcome};
use facts::gate::Gate;
use facts::text::Text;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use model::drain::{DryRun, Phase};
use model::settings::Mode;
use model::time::duration;
use model::{Command, Request};

use super::client::{Client, pause};
use super::output::Output;
use super::plan;
use super::status::headline;
use crate::report::status::{DrainStatus, Status};

#[derive(Args)]
pub struct DrainOptions {
    /// Give up after this long; with Nomad, stop what is left then [default: shutdown.deadline]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub deadline: Option<Duration>,
    /// Start as if `hurry` had been run; with Nomad, stop every allocation at once, even if no other node can run it;
    /// with Kubernetes, evict bare and emptyDir pods too
    #[arg(long)]
    pub force: bool,
    /// Send SIGTERM, and then SIGKILL, to processes that are left holding a volume
    #[arg(long)]
    pub kill_holders: bool,
    /// The machine is about to be taken away: go on as a shutdown would, and end by the deadline
    #[arg(long)]
    pub terminating: bool,
    /// For a shutdown of the whole cluster: stop all workloads on this node, without moving them or asking the orchestrator
    #[arg(long, conflicts_with = "terminating")]
    pub in_place: bool,
    /// Take only this volume or disk out, stop only what needs it, and fence it. As for `check`, or a serial number
    #[arg(long, value_name = "TARGET", value_parser = super::target::parser(), conflicts_with_all = ["terminating", "in_place"])]
    pub volume: Option<Text>,
    /// Run the drain in the background and return at once. This detaches no disk
    #[arg(long)]
    pub detach: bool,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
    /// With --dry-run, exit 1 if the drain would not finish
    #[arg(long, requires = "dry_run")]
    pub strict: bool,
}

impl DrainOptions {
    /// The exit status of a dry run.
    pub fn status_of(&self, plan: &DryRun) -> ExitCode {
        ExitCode::from(u8::from(self.strict && !plan.would_finish))
    }
}

pub fn run(client: &Client, options: &DrainOptions, leave: bool, out: Output) -> Result<ExitCode> {
    let DrainOptions { deadline, force, kill_holders, terminating, in_place, .. } = *options;
    let drain_mode =
        terminating.then_some(DrainMode::Terminating).or(in_place.then_some(DrainMode::InPlace));
    let request =
        Request { deadline, force, kill_holders, drain_mode, leave, ..Request::default() };
    let status = client.status()?;
    if options.dry_run || status.mode == Mode::Observe {
        let plan = plan::ask(client, request, None)?;
        out.show(&plan, || plan::describe(&plan, drain_mode, leave))?;
        if !options.dry_run {
            // A script must not take this for a drained node.
            eprintln!("node-watcher: the daemon only observes, so nothing was drained");
            return Ok(ExitCode::FAILURE);
        }
        return Ok(options.status_of(&plan));
    }
    let joins = status.drain.is_some_and(|drain| drain.phase == Phase::Draining);
    // With no plan to be had, the drain itself tries again, and checks before each move.
    if status.orchestrator.is_cluster()
        && !(force || joins || drain_mode.is_some())
        && let Ok(plan) = plan::ask(client, request, None)
        && !plan.forecast.refusals.is_empty()
    {
        let reasons = plan.forecast.refusals.join("; ");
        bail!("nothing was changed, because {reasons}. --force drains all the same");
    }

    let message = client.command(Command::Drain(request))?;
    if options.detach {
        return out.done(&message).map(|()| ExitCode::SUCCESS);
    }
    out.done(&format!("{message}. Ctrl-C stops watching, not the drain"))?;
    let drained =
        watch(client, |it| it.drain, "`node-watcher resume` puts the node back in service.", out)?;
    Ok(if drained { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A terminal keeps the waiting gates in place below the settled ones. Anything else gets a
/// line for each change. Returns whether all went well.
pub fn watch(
    client: &Client,
    pick: impl Fn(Status) -> Option<DrainStatus>,
    undo: &str,
    out: Output,
) -> Result<bool> {
    let mut live = ProgressBar::hidden();
    if stdout().is_terminal() && !out.json {
        live = ProgressBar::with_draw_target(None, ProgressDrawTarget::stdout());
        live.set_style(ProgressStyle::with_template("{spinner} {msg}")?);
    }
    let line = |gate: &Gate| format!("{:<7}  {gate}", gate.state);
    let mut shown: Vec<Gate> = Vec::new();
    let began = Instant::now();
    loop {
        let drain = pick(client.status_across_restarts()?).context("the drain was undone")?;
        for gate in drain.gates.iter().filter(|gate| !shown.contains(gate)) {
            if live.is_hidden() || !gate.is_waiting() {
                live.suspend(|| out.show(gate, || line(gate)))?;
            }
        }
        match drain.phase {
            Phase::Draining | Phase::Publishing { .. } => {}
            Phase::Resuming | Phase::ResumeFailed { .. } => bail!("the drain was undone"),
            Phase::Ended { outcome } => {
                live.finish_and_clear();
                let blockers = drain.gates.iter().filter(|gate| gate.blocks());
                let blockers: String =
                    blockers.map(|gate| format!("\n  unfinished: {gate}")).collect();
                let forced: String =
                    drain.forced.iter().map(|it| format!("\n  forced: {it}")).collect();
                out.show(&drain, || {
                    format!("The {}.{blockers}{forced}\n{undo}", headline(&drain))
                })?;
                return Ok(outcome == Outcome::Drained && blockers.is_empty());
            }
        }
        let waiting = drain.gates.iter().filter(|gate| gate.is_waiting()).take(20).map(line);
        live.set_message(
            [headline(&drain)].into_iter().chain(waiting).collect::<Vec<_>>().join("\n"),
        );
        live.tick();
        shown = drain.gates;
        pause(began);
    }
}
