//! `drain`. The daemon does the draining; this only watches, so Ctrl-C stops nothing else.

use std::io::{IsTerminal, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::DrainOptions;
use super::client::{Client, ClientError};
use super::output::Output;
use super::status::headline;
use crate::daemon::protocol::{Question, Reply};
use crate::model::Command;
use crate::model::drain::{Gate, Outcome, Phase, Plan};
use crate::model::settings::{Mode, OrchestratorKind};

const REFRESH: Duration = Duration::from_millis(200);

pub fn run(client: &Client, options: &DrainOptions, out: Output) -> Result<ExitCode> {
    if options.dry_run || client.status()?.mode == Mode::Observe {
        let Reply::Plan(plan) = client.ask(Question::Plan)? else { bail!(ClientError::Garbled) };
        out.show(&plan, || describe(&plan))?;
        if !options.dry_run {
            // A script must not take this for a drained node.
            eprintln!("node-watcher: the daemon only observes, so nothing was drained");
            return Ok(ExitCode::FAILURE);
        }
        return Ok(ExitCode::SUCCESS);
    }
    let message = client.command(Command::Drain {
        deadline: options.deadline,
        force: options.force,
        kill_holders: options.kill_holders,
    })?;
    if options.detach {
        return out.done(&message).map(|()| ExitCode::SUCCESS);
    }
    out.done(&format!("{message}. Ctrl-C stops watching, not the drain"))?;
    let drained = watch(client, out)? == Outcome::Drained;
    Ok(if drained { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A terminal keeps the waiting gates in place below the settled ones. Anything else gets a
/// line for each change.
fn watch(client: &Client, out: Output) -> Result<Outcome> {
    let mut live = ProgressBar::hidden();
    if stdout().is_terminal() && !out.json {
        live = ProgressBar::with_draw_target(None, ProgressDrawTarget::stdout());
        live.set_style(ProgressStyle::with_template("{spinner} {msg}")?);
    }
    let line = |gate: &Gate| format!("{:<7}  {gate}", gate.state);
    let mut shown: Vec<Gate> = Vec::new();
    loop {
        let drain = client.status_across_restarts()?.drain.context("the drain was undone")?;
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
                let undo = "`node-watcher resume` puts the node back in service.";
                out.show(&drain, || format!("The {}.{blockers}\n{undo}", headline(&drain)))?;
                return Ok(outcome);
            }
        }
        let waiting = drain.gates.iter().filter(|gate| gate.is_waiting()).take(20).map(line);
        live.set_message(
            [headline(&drain)].into_iter().chain(waiting).collect::<Vec<_>>().join("\n"),
        );
        live.tick();
        shown = drain.gates;
        std::thread::sleep(REFRESH);
    }
}

fn describe(plan: &Plan) -> String {
    let mut lines = Vec::new();
    if plan.orchestrator == OrchestratorKind::External {
        lines.push("Would tell the orchestrator, and wait for `node-watcher confirm`".to_owned());
    }
    lines.extend(plan.stop.iter().map(|unit| format!("Would stop {unit}")));
    lines.extend(plan.volumes.iter().map(|volume| format!("Would free {volume}")));
    lines.extend(plan.blockers.iter().map(|holder| format!("Would be blocked by {holder}")));
    if lines.is_empty() {
        lines.push("Would have nothing to stop or free".to_owned());
    }
    lines
        .extend(plan.exceptions.iter().map(|it| format!("Would leave {it}, which is {}", it.role)));
    lines.join("\n")
}
