//! `roll`

mod table;

use std::process::ExitCode;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, Subcommand, ValueEnum};
use facts::text::one_line;
use fleet::roll::control;
use fleet::roll::driver::Driver;
use fleet::roll::fleet::Fleet;
use fleet::roll::gates::Gates;
use fleet::roll::node::Node;
use fleet::roll::state::{MOST_SLOTS, Roll, RollOptions, RollState, RollStatus, Step};
use fleet::selector::Selector;
use futures_util::{StreamExt, TryStreamExt, stream};
use kubernetes::roll::KubernetesFleet;
use model::roll::Action;
use model::settings::OrchestratorKind;
use model::time::duration;
use nomad::roll::NomadFleet;

use super::output::{Output, USAGE};
use crate::config::Config;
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
        /// Give this roll to the controller in place of its own, and return
        #[arg(long, requires = "when_asked", conflicts_with_all = ["before", "after"])]
        in_controller: bool,
    },
    /// Make the nodes ineligible; then drain each, power it off, and remove it from the cluster
    Retire(Plan),
    /// Show the rolls and their nodes
    Status,
    /// Follow a roll that another process drives
    Watch { roll: Option<u64> },
    /// Pause a roll, so that it starts on no further node until `roll resume`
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
    /// The label that names a failure domain, such as a rack or zone. Only one domain has nodes down at a time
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
    /// With --dry-run, exit 1 if any node is unfit, even for a roll that would wait for it
    #[arg(long, requires = "dry_run")]
    strict: bool,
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

impl Plan {
    fn options(&self, action: Action) -> RollOptions {
        RollOptions {
            action,
            selector: self.selector.clone(),
            limit: self.max.into(),
            domain: self.domain.clone(),
            min_healthy: self.min_healthy,
            timeout: self.timeout,
            when_asked: false,
            has_before: self.gates.before.is_some(),
            has_after: self.gates.after.is_some(),
            by_controller: false,
        }
    }
}

fn selector(given: &str) -> Result<String, String> {
    match given.len() {
        ..=1024 => Selector::from_str(given).map(|_| given.to_owned()),
        _ => Err("it is longer than 1,024 bytes".to_owned()),
    }
}

pub fn run(
    Options { verb, orchestrator }: Options,
    config: &Config,
    out: Output,
) -> Result<ExitCode> {
    let kind = match (orchestrator, config.orchestrator.kind) {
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
                Kind::Nomad => perform(&NomadFleet::open(&config.nomad).await?, verb, out).await,
                Kind::Kubernetes => perform(&KubernetesFleet::open(&config.kubernetes).await?, verb, out).await,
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
    let (roll_state, _) = fleet.roll_state().await?;
    match verb {
        Verb::Reboot { plan, when_asked, in_controller } => {
            let roll_options = RollOptions {
                when_asked,
                by_controller: in_controller,
                ..plan.options(Action::Reboot)
            };
            begin(fleet, &roll_state, roll_options, plan, out).await
        }
        Verb::Retire(plan) => {
            begin(fleet, &roll_state, plan.options(Action::Retire), plan, out).await
        }
        Verb::Status => status(fleet, &roll_state, out).await.map(|()| true),
        Verb::Watch { roll } => follow(fleet, control::choose(&roll_state, roll)?, None, out).await,
        Verb::Pause { roll } => {
            let id = control::choose(&roll_state, roll)?.id;
            control::set_state(fleet, id, RollStatus::Paused).await?;
            out.done(&format!("Roll {id} begins no further node")).map(|()| true)
        }
        Verb::Resume { roll, gates: GateOptions { before, after } } => {
            let roll @ Roll { id, roll_options, .. } = control::choose(&roll_state, roll)?;
            if roll_options.when_asked {
                control::set_state(fleet, *id, RollStatus::Running).await?;
                return out
                    .done(&format!("Roll {id} goes on, in the process that drives it"))
                    .map(|()| true);
            }
            ensure!(
                !roll_options.has_before || before.is_some(),
                "roll {id} has a --before command; give it again"
            );
            ensure!(
                !roll_options.has_after || after.is_some(),
                "roll {id} has an --after command; give it again"
            );
            control::set_state(fleet, *id, RollStatus::Running).await?;
            follow(fleet, roll, Some(Gates { before, after }), out).await
        }
        Verb::Abort { roll } => {
            let Roll { id, roll_options, .. } = control::choose(&roll_state, roll)?;
            ensure!(
                roll.is_some()
                    || !roll_options.by_controller
                    || roll_state.slots_of(*id).next().is_some(),
                "only the controller's roll is open, and it is idle; `roll abort {id}` ends its reboots for good"
            );
            abort(fleet, *id, out).await.map(|()| true)
        }
        Verb::Release { node } => {
            control::release(fleet, &node).await?;
            out.done("The slot is free").map(|()| true)
        }
    }
}

async fn begin(
    fleet: &impl Fleet,
    roll_state: &RollState,
    roll_options: RollOptions,
    plan: Plan,
    out: Output,
) -> Result<bool> {
    let nodes = fleet.select(&roll_options, u64::MAX).await?;
    if plan.dry_run {
        let losses =
            stream::iter(&nodes).map(|node| fleet.losses(node)).buffered(8).try_collect().await?;
        return table::dry_run(roll_state, &roll_options, &nodes, losses, plan.strict, out);
    }
    let id = control::start(fleet, &roll_options, &nodes).await?;
    if roll_options.by_controller {
        return out
            .done(&format!("The controller drives roll {id}; `roll watch {id}` follows it"))
            .map(|()| true);
    }
    let (roll_state, _) = fleet.roll_state().await?;
    let GateOptions { before, after } = plan.gates;
    follow(fleet, control::choose(&roll_state, Some(id))?, Some(Gates { before, after }), out).await
}

async fn nodes_of(fleet: &impl Fleet, roll: &Roll) -> Result<Vec<Node>> {
    match roll.has_ended() || roll.roll_options.when_asked {
        true => Ok(Vec::new()),
        false => fleet.select(&roll.roll_options, roll.youngest).await,
    }
}

async fn status(fleet: &impl Fleet, roll_state: &RollState, out: Output) -> Result<()> {
    let mut rolls = Vec::new();
    for roll in &roll_state.rolls {
        rolls.push(Progress::of(roll_state, roll, &nodes_of(fleet, roll).await?, None));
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
        let roll_state = match &mut driver {
            Some(driver) => driver.tick(|| began.elapsed()).await,
            None => fleet.roll_state().await.map(|(roll_state, _)| roll_state),
        };
        match roll_state {
            Ok(roll_state) => {
                failing_since = None;
                let roll = control::choose(&roll_state, Some(roll.id))?;
                let progress = Progress::of(
                    &roll_state,
                    roll,
                    &nodes,
                    driver.as_ref().and_then(|it| it.obstacle.as_deref()),
                );
                live.show(&progress)?;
                let is_still =
                    roll_state.slots_of(roll.id).all(|it| it.failed || it.step == Step::Before);
                if roll.has_ended()
                    || roll.state == RollStatus::Stopped
                        && is_still
                        && !roll.roll_options.when_asked
                {
                    live.end(&progress)?;
                    return Ok(roll.state == RollStatus::Finished);
                }
            }
            // The servers themselves may be among the nodes that reboot.
            Err(error)
                if roll.roll_options.when_asked
                    || failing_since.get_or_insert_with(Instant::now).elapsed()
                        < roll.roll_options.timeout =>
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
    control::set_state(fleet, id, RollStatus::Aborted).await?;
    let reopened = control::reopen_all(fleet, id).await;
    let (mut driver, began) = (Driver::new(fleet, id, Gates::default()), Instant::now());
    loop {
        let roll_state = driver.tick(|| began.elapsed()).await?;
        if roll_state.slots_of(id).all(|it| it.step >= Step::Go) || began.elapsed() > CALL_BACK {
            Live::new(out)?.end(&Progress::of(
                &roll_state,
                control::choose(&roll_state, Some(id))?,
                &[],
                None,
            ))?;
            return reopened;
        }
        tokio::time::sleep(TICK).await;
    }
}
