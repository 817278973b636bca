//! The program as a kubectl plugin. Each verb runs on a node, in the chart's agent there.

mod fleet;
mod rehearse;
mod remote;
mod uninstall;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Parser, Subcommand};
use kubernetes::agents::Agents;
use model::time::duration;

use super::finding::UNKNOWN;
use super::output::Output;
use super::{FactsAction, Verb as LocalVerb};

/// kubectl looks for this on the PATH.
pub const PROGRAM_NAME: &str = "kubectl-node_watcher";

/// Asks the node-watcher of each node, through the Kubernetes API.
#[derive(Parser)]
#[command(version, name = "kubectl node-watcher", bin_name = "kubectl node-watcher")]
pub struct Plugin {
    #[command(flatten)]
    pub options: Options,
    /// Print JSON; streams print one object a line
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    verb: Verb,
    /// As for kubectl
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// As for kubectl
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// Where the chart is installed
    #[arg(short, long, global = true, default_value = "node-watcher")]
    namespace: String,
}

#[derive(Subcommand)]
enum Verb {
    /// Show every node in one table, or one node in full
    Status { node: Option<String> },
    /// Tell what would happen if each node went down now, the worst first. It changes nothing
    Rehearse {
        /// The time that a node would have [default: its shutdown.deadline]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        deadline: Option<Duration>,
        /// Exit 1 unless every node would finish
        #[arg(long)]
        strict: bool,
    },
    /// Tell whether a node's shutdown will really be held, and what to mend
    Doctor(OnNode),
    /// Drain a node, and follow its gates
    Drain(OnNode),
    /// Undo a node's drain
    Resume(OnNode),
    /// Draw a node's past shutdown or drain as a timeline
    Report(OnNode),
    /// Show the timeline of each node that the controller has fenced
    Failovers { node: Option<String> },
    /// Ask a node's fact log
    #[command(subcommand)]
    Facts(Facts),
    /// Run by `helm uninstall`.
    #[command(hide = true)]
    Uninstall,
}

#[derive(Subcommand)]
enum Facts {
    /// Tell whether a disk may be detached. Exits 0 for yes, 1 for no, 3 if nothing is known
    MayDetach(OnNode),
}

#[derive(Args)]
struct OnNode {
    node: String,
    /// The flags that the same verb takes on the node
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<String>,
}

pub fn run(options: Options, out: Output) -> ExitCode {
    let failure = if matches!(options.verb, Verb::Facts(_)) { UNKNOWN } else { 1 };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let done = runtime.map_err(Into::into).and_then(|it| it.block_on(dispatch(options, out)));
    done.unwrap_or_else(|error| out.fail(error, failure))
}

async fn dispatch(options: Options, out: Output) -> Result<ExitCode> {
    let agents = Agents::open(options.kubeconfig, options.context, options.namespace).await?;
    let (verb, OnNode { node, flags }) = match options.verb {
        Verb::Status { node: None } => return fleet::run(&agents, out).await,
        Verb::Rehearse { deadline, strict } => {
            return rehearse::run(&agents, deadline, strict, out).await;
        }
        Verb::Failovers { node } => {
            return super::failovers::show_timelines(&agents.controller(), node.as_deref(), out)
                .await;
        }
        Verb::Uninstall => return uninstall::run(&agents).await,
        Verb::Status { node: Some(node) } => ("status", OnNode { node, flags: Vec::new() }),
        Verb::Doctor(on) => ("doctor", on),
        Verb::Drain(on) => ("drain", on),
        Verb::Resume(on) => ("resume", on),
        Verb::Report(on) => ("report", on),
        Verb::Facts(Facts::MayDetach(on)) => ("facts may-detach", on),
    };
    let words = verb.split(' ').chain(out.json.then_some("--json")).map(str::to_owned);
    remote::relay(&agents, &agents.of_node(&node).await?, words.chain(flags).collect()).await
}

/// What an agent runs for whoever may reach it. None of it reads or writes a file that the caller names.
pub fn permit(arguments: &[String]) -> Result<()> {
    let words = ["node-watcher"].into_iter().chain(arguments.iter().map(String::as_str));
    let cli = match super::Cli::try_parse_from(words) {
        Ok(cli) => cli,
        // It is the same program on the host that prints its help.
        Err(error) if error.kind() == clap::error::ErrorKind::DisplayHelp => return Ok(()),
        Err(error) => bail!(
            "{}",
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")
        ),
    };
    match cli.verb {
        _ if cli.config.is_some() => bail!("--config cannot be given from outside the node"),
        LocalVerb::Status
        | LocalVerb::Doctor { .. }
        | LocalVerb::Drain(_)
        | LocalVerb::Resume { .. } => Ok(()),
        LocalVerb::Report(options) if !options.writes_a_file() => Ok(()),
        LocalVerb::Facts { action: Some(FactsAction::MayDetach(options)), .. }
            if !options.reads_a_file() =>
        {
            Ok(())
        }
        _ => bail!("that can be run only on the node itself"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_runs_only_the_plugins_verbs_and_touches_no_file_that_the_caller_names() {
        let permits = |line: &str| {
            permit(&line.split(' ').map(str::to_owned).collect::<Vec<String>>()).is_ok()
        };
        for line in
            ["status --json", "drain --deadline 1m", "report 3", "facts may-detach --serial a"]
        {
            assert!(permits(line), "{line}");
        }
        for line in [
            "run",
            "bypass --reason a",
            "status --config /etc/shadow",
            "report --html /etc/passwd",
            "facts may-detach --serial a /etc/shadow --keys /etc/shadow",
            "facts rotate-key",
            "package stage /",
        ] {
            assert!(!permits(line), "{line}");
        }
    }
}
