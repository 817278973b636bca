//! `roll`

mod table;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, Subcommand, ValueEnum};

use super::USAGE;
use super::output::Output;
use crate::config::Config;
use crate::fleet::roll::board::{Board, MOST_SLOTS, Roll, State, Step, Terms};
use crate::fleet::roll::driver::Driver;
use crate::fleet::roll::fleet::{Fleet, Node};
use crate::fleet::roll::gates::Gates;
use crate::fleet::roll::{control, kubernetes, nomad};
use crate::model::roll::Action;
use crate::model::settings::OrchestratorKind;
use crate::model::time::duration;
use crate::orchestrator::kubernetes::Selector;
use crate::text::one_line;
use table::{Live, Progress};

const TICK: Duration = Duration::from_secs(1);
/// How long `abort` waits for drained nodes to say that they are back in service.
const CALL_BACK: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    verb: Verb,
    /// [default: orchestrator.kind]
    #[arg(long, global = true)]
    orchestrator: Option<Kind>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Nomad,
    Kubernetes,
}

#[derive(Subcommand)]
enum Verb {
    /// Drain each node, reboot it, and wait until all is healthy again
    Reboot {
        #[command(flatten)]
        plan: Plan,
        /// Run for ever, and take only the nodes that ask for a reboot
        #[arg(long)]
        when_asked: bool,
    },
    /// Make the nodes ineligible; then drain each, power it off, and remove it from the cluster
    Retire(Plan),
    /// Show the rolls and their nodes
    Status,
    /// Follow a roll that another process drives
    Watch { roll: Option<u64> },
    /// Begin no further node
    Pause { roll: Option<u64> },
    /// Drive a roll on from here, and try its failed nodes again
    Resume {
        roll: Option<u64>,
        #[command(flatten)]
        gates: GateOptions,
    },
    /// End a roll, and put the nodes that have not gone down back in service
    Abort { roll: Option<u64> },
    /// Free the slot of a node that is not coming back
    Release { node: String },
}

#[derive(Args)]
struct Plan {
    /// The nodes, such as "pool=web,zone in (a, b)"
    #[arg(long, short = 'l', required_unless_present = "all", value_parser = selector)]
    selector: Option<String>,
    /// Every node
    #[arg(long, conflicts_with = "selector")]
    all: bool,
    /// The most nodes that are out at a time, those of other rolls included
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=MOST_SLOTS as i64))]
    max: u8,
    /// Keep to nodes with one value of this label at a time
    #[arg(long, value_name = "LABEL")]
    domain: Option<String>,
    /// How long a node and its workloads have to be healthy before the next node
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    min_healthy: Duration,
    /// The time allowed to each gate, to the drain, and to the node's return
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration)]
    timeout: Duration,
    #[command(flatten)]
    gates: GateOptions,
    /// Only list the nodes in their order, and what would keep the roll from beginning
    #[arg(long)]
    dry_run: bool,
}

#[derive(Args)]
struct GateOptions {
    /// A shell command that is repeated until it succeeds, before each node
    #[arg(long, value_name = "COMMAND")]
    before: Option<String>,
    /// Likewise, after each node
    #[arg(long, value_name = "COMMAND")]
    after: Option<String>,
}

fn selector(given: &str) -> Result<String, String> {
    match given.len() {
        ..=1024 => Selector::parse(given).map(|_| given.to_owned()),
        _ => Err("it is longer than 1,024 bytes".to_owned()),
    }
}

pub fn run(
    Options { verb, orchestrator }: Options,
    config: &Config,
    out: Output,
) -> Result<ExitCode> {
    let kind = match (orchestrator, config.orchestrator) {
        (Some(kind), _) => kind,
        (None, Some(OrchestratorKind::Nomad)) => Kind::Nomad,
        (None, Some(OrchestratorKind::Kubernetes)) => Kind::Kubernetes,
        (None, _) => {
            return Ok(out.fail("say --orchestrator nomad or --orchestrator kubernetes", USAGE));
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let went_well = runtime.block_on(async {
        let performed = async {
            match kind {
                Kind::Nomad => perform(&nomad::Cluster::open(config).await?, verb, out).await,
                Kind::Kubernetes => perform(&kubernetes::Cluster::open(config).await?, verb, out).await,
            }
        };
        // A gate has a process group of its own, and ends only when it is dropped.
        tokio::select! {
            result = performed => result,
            _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted; the roll is as it was, and `roll resume` drives it on")),
        }
    })?;
    Ok(if went_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn perform(fleet: &impl Fleet, verb: Verb, out: Output) -> Result<bool> {
    let (board, _) = fleet.board().await?;
    match verb {
        Verb::Reboot { plan, when_asked } => {
            begin(fleet, &board, Action::Reboot, plan, when_asked, out).await
        }
        Verb::Retire(plan) => begin(fleet, &board, Action::Retire, plan, false, out).await,
        Verb::Status => status(fleet, &board, out).await.map(|()| true),
        Verb::Watch { roll } => follow(fleet, control::choose(&board, roll)?, None, out).await,
        Verb::Pause { roll } => {
            let id = control::choose(&board, roll)?.id;
            control::set_state(fleet, id, State::Paused).await?;
            out.done(&format!("Roll {id} begins no further node")).map(|()| true)
        }
        Verb::Resume { roll, gates: GateOptions { before, after } } => {
            let roll @ Roll { id, terms, .. } = control::choose(&board, roll)?;
            if terms.when_asked {
                control::set_state(fleet, *id, State::Running).await?;
                return out
                    .done(&format!("Roll {id} goes on, in the process that drives it"))
                    .map(|()| true);
            }
            ensure!(
                !terms.has_before || before.is_some(),
                "roll {id} has a --before command; give it again"
            );
            ensure!(
                !terms.has_after || after.is_some(),
                "roll {id} has an --after command; give it again"
            );
            control::set_state(fleet, *id, State::Running).await?;
            follow(fleet, roll, Some(Gates { before, after }), out).await
        }
        Verb::Abort { roll } => {
            abort(fleet, control::choose(&board, roll)?.id, out).await.map(|()| true)
        }
        Verb::Release { node } => {
            control::release(fleet, &node).await?;
            out.done("The slot is free").map(|()| true)
        }
    }
}

async fn begin(
    fleet: &impl Fleet,
    board: &Board,
    action: Action,
    plan: Plan,
    when_asked: bool,
    out: Output,
) -> Result<bool> {
    let Plan {
        selector,
        max,
        domain,
        min_healthy,
        timeout,
        gates: GateOptions { before, after },
        dry_run,
        ..
    } = plan;
    let (limit, has_before, has_after) = (max.into(), before.is_some(), after.is_some());
    let terms = Terms {
        action,
        selector,
        limit,
        domain,
        min_healthy,
        timeout,
        when_asked,
        has_before,
        has_after,
    };
    let nodes = fleet.select(&terms, u64::MAX).await?;
    if dry_run {
        return table::rehearse(board, &terms, &nodes, out);
    }
    let id = control::start(fleet, &terms, &nodes).await?;
    let (board, _) = fleet.board().await?;
    follow(fleet, control::choose(&board, Some(id))?, Some(Gates { before, after }), out).await
}

async fn nodes_of(fleet: &impl Fleet, roll: &Roll) -> Result<Vec<Node>> {
    match roll.has_ended() || roll.terms.when_asked {
        true => Ok(Vec::new()),
        false => fleet.select(&roll.terms, roll.youngest).await,
    }
}

async fn status(fleet: &impl Fleet, board: &Board, out: Output) -> Result<()> {
    let mut rolls = Vec::new();
    for roll in &board.rolls {
        rolls.push(Progress::of(board, roll, &nodes_of(fleet, roll).await?, None));
    }
    out.show(&serde_json::json!({ "rolls": rolls }), || match rolls.as_slice() {
        [] => "There has been no roll.".to_owned(),
        rolls => rolls.iter().map(Progress::to_string).collect::<Vec<String>>().join("\n\n"),
    })
}

/// With gates it drives the roll too. Returns whether the roll has finished.
async fn follow(
    fleet: &impl Fleet,
    roll: &Roll,
    gates: Option<Gates>,
    out: Output,
) -> Result<bool> {
    let (nodes, began) = (nodes_of(fleet, roll).await?, Instant::now());
    let mut driver = gates.map(|gates| Driver::new(fleet, roll.id, gates));
    let mut live = Live::new(out)?;
    let mut failing_since = None;
    loop {
        let board = match &mut driver {
            Some(driver) => driver.tick(|| began.elapsed()).await,
            None => fleet.board().await.map(|(board, _)| board),
        };
        match board {
            Ok(board) => {
                failing_since = None;
                let roll = control::choose(&board, Some(roll.id))?;
                let progress = Progress::of(
                    &board,
                    roll,
                    &nodes,
                    driver.as_ref().and_then(|it| it.obstacle.as_deref()),
                );
                live.show(&progress)?;
                let is_still =
                    board.slots_of(roll.id).all(|it| it.failed || it.step == Step::Before);
                if roll.has_ended()
                    || roll.state == State::Stopped && is_still && !roll.terms.when_asked
                {
                    live.end(&progress)?;
                    return Ok(roll.state == State::Finished);
                }
            }
            // The servers themselves may be among the nodes that reboot.
            Err(error)
                if roll.terms.when_asked
                    || failing_since.get_or_insert_with(Instant::now).elapsed()
                        < roll.terms.timeout =>
            {
                live.warn(one_line(error));
            }
            Err(error) => {
                return Err(error.context("the roll is as it was, and `roll resume` drives it on"));
            }
        }
        tokio::time::sleep(TICK).await;
    }
}

async fn abort(fleet: &impl Fleet, id: u64, out: Output) -> Result<()> {
    control::set_state(fleet, id, State::Aborted).await?;
    let reopened = control::reopen_all(fleet, id).await;
    let (mut driver, began) = (Driver::new(fleet, id, Gates::default()), Instant::now());
    loop {
        let board = driver.tick(|| began.elapsed()).await?;
        if board.slots_of(id).all(|it| it.step >= Step::Go) || began.elapsed() > CALL_BACK {
            Live::new(out)?.end(&Progress::of(
                &board,
                control::choose(&board, Some(id))?,
                &[],
                None,
            ))?;
            return reopened;
        }
        tokio::time::sleep(TICK).await;
    }
}
