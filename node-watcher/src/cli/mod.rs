//! The command line: one file for each verb.

mod bypass;
mod check;
mod client;
mod config;
mod controller;
mod doctor;
mod drain;
mod drain_volume;
mod events;
mod fact_log;
mod failovers;
mod finding;
mod install;
mod kubectl;
mod may_detach;
mod output;
mod plan;
mod ps;
mod release;
mod reload;
mod report;
mod resume;
mod roll;
mod status;
mod stop_hold;
mod target;
mod unfence;
mod verify;
mod volumes;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use facts::text::{Text, one_line};
use model::Command;
use model::time::duration;

use crate::config::Config;
use client::Client;
use drain::DrainOptions;
use output::{Output, USAGE};
use release::ReleaseOptions;

/// Holds a node's shutdown until its workloads are drained and its volumes are proven free.
#[derive(Parser)]
#[command(version, name = "node-watcher")]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
    /// Configuration file; config.d beside it is read too [default: /etc/node-watcher/config.toml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON; streams print one object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Verb {
    /// Run the daemon
    Run,
    /// Show the hold, the drain's gates, and any problems
    Status,
    /// Tell whether a shutdown will really be held, and what to mend. Exits 1 if it will not
    Doctor {
        /// Exit 1 on a warning too
        #[arg(long)]
        strict: bool,
    },
    /// Draw a past shutdown or drain as a timeline
    Report(report::Options),
    /// List the volumes and their verdicts
    Volumes,
    /// Show the process trees by workload
    Ps,
    /// Tell whether a volume is free. Exits 0 if gone (unmounted and unused), 1 if mounted or held open, 3 if unknown
    Check {
        /// A block device, UUID=..., LABEL=..., a mount point, or an id from `volumes`
        #[arg(value_parser = target::parser())]
        target: Text,
        /// Keep checking for this long, until it is gone
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        wait: Option<Duration>,
    },
    /// Unmount a volume, prove it and its disk free, fence them and publish that. Exits as `check` does
    Release(ReleaseOptions),
    /// Drop a volume's fence and open its mappings, so that it can be mounted again
    Unfence {
        /// As for `check`
        #[arg(value_parser = target::parser())]
        target: Text,
    },
    /// Stop the workloads, free the volumes, and wait until that is done
    Drain(DrainOptions),
    /// Drain, stop the cluster's agent, and remove this node from the cluster
    Leave(DrainOptions),
    /// Undo a drain, drop every fence, and lift a bypass
    Resume {
        /// Put back only what `drain --volume` has taken out under this name
        #[arg(long, value_name = "TARGET", value_parser = target::parser())]
        volume: Option<Text>,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
        /// With --dry-run, exit 1 if something could not be put back
        #[arg(long, requires = "dry_run")]
        strict: bool,
    },
    /// Say that the external orchestrator has finished its part of the drain
    Confirm,
    /// Cut a drain short: kill what does not stop at once, unmount, and publish
    Hurry,
    /// Stop delaying shutdowns until the next boot or `resume`, even if the daemon hangs. A shutdown then goes ahead undrained
    Bypass {
        /// Why; it goes into the journal
        #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
        reason: String,
    },
    /// Follow the daemon's events
    Events {
        /// Add every change to the mount table
        #[arg(long)]
        all: bool,
    },
    /// Print the fact log, verify it, ask it about a disk, or manage its key
    Facts {
        #[command(subcommand)]
        action: Option<FactsAction>,
        /// Only facts with a higher sequence number
        #[arg(long, value_name = "N", default_value_t = 0)]
        since: u64,
        /// Keep printing facts as they are recorded
        #[arg(long)]
        follow: bool,
    },
    /// Run the cluster-wide controller, which frees the volumes of nodes that are proven to be down
    Controller {
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
    },
    /// Off the node: show the timeline of each node that the controller has fenced
    Failovers(failovers::Options),
    /// Off the node: reboot or retire the nodes of a cluster, a few at a time
    Roll(roll::Options),
    /// Check or show the configuration
    #[command(subcommand)]
    Config(config::Action),
    /// Have the daemon apply the configuration, or keep its old one if that is bad
    Reload,
    /// Lay down the units, drop-ins, manual and completions for this program, and start it
    Install,
    /// Stop the daemon and remove what `install` laid down. The facts are kept
    Uninstall,
    #[command(hide = true, subcommand)]
    Package(install::Step),
    /// The chart's DaemonSet.
    #[command(hide = true)]
    Agent {
        /// The daemon's configuration, as TOML
        settings: String,
        #[arg(long = "program-dir", required = true)]
        program_dirs: Vec<PathBuf>,
    },
    /// The kubectl plugin, for an image that has no link of that name.
    #[command(hide = true)]
    Kubectl(kubectl::Options),
    #[command(hide = true)]
    StopHold,
    #[command(hide = true)]
    Fence { devices: String },
}

#[derive(Subcommand)]
enum FactsAction {
    /// Check signatures, keys, order and gaps. Exits 1 if anything is wrong
    Verify(verify::Options),
    /// Tell whether a disk may be detached. Exits 0 for yes, 1 for no, 3 if nothing is known
    MayDetach(may_detach::Options),
    /// Print this node's name and public key, for enrolment
    Key,
    /// Change to a new key, with a fact that the old one signs
    RotateKey,
}

pub fn main() -> ExitCode {
    // Workers are started often, so they skip the parser.
    let mut words = std::env::args_os().skip(1);
    if words.next().is_some_and(|verb| verb == host::worker::VERB) {
        return host::worker::serve(words.next().map(Into::into))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    if let Some(error) = fleet::fence::ipmi::run_ipmitool() {
        return Output { json: false }.fail(format!("running ipmitool: {error}"), 1);
    }
    if std::env::args_os().next().is_some_and(|it| Path::new(&it).ends_with(kubectl::PROGRAM_NAME))
    {
        let kubectl::Plugin { options, json } = kubectl::Plugin::parse();
        return kubectl::run(options, Output { json });
    }
    let Cli { verb, config, json } = Cli::parse();
    let out = Output { json };
    let config = match (&verb, config) {
        (Verb::Fence { .. } | Verb::Agent { .. } | Verb::Kubectl(_), _) => Ok(Config::default()),
        (Verb::Doctor { strict }, file) => {
            let done = doctor::run(Config::load(file.as_deref()), *strict, out);
            return done.unwrap_or_else(|error| out.fail(error, 1));
        }
        (_, file) => Config::load(file.as_deref()).or_else(|error| match verb {
            // The ways out of a hold must not depend on a file that someone has just broken.
            Verb::Hurry
            | Verb::Bypass { .. }
            | Verb::StopHold
            | Verb::Uninstall
            | Verb::Package(_)
                if file.is_none() =>
            {
                eprintln!("node-watcher: {error}; trying the default socket");
                Ok(Config::default())
            }
            _ => Err(error),
        }),
    };
    let config = match config {
        Ok(config) => config,
        Err(error) => return out.fail(error, USAGE),
    };
    // For `check`, 1 would mean "mounted or held".
    let failure = if matches!(verb, Verb::Check { .. }) { finding::UNKNOWN } else { 1 };
    dispatch(verb, config, out).unwrap_or_else(|error| out.fail(error, failure))
}

fn dispatch(verb: Verb, config: Config, out: Output) -> Result<ExitCode> {
    let client = Client::new(&config.daemon.socket);
    match verb {
        Verb::Check { target, wait } => return check::run(&client, &config, &target, wait, out),
        Verb::Drain(options) => {
            return match &options.volume {
                Some(target) => drain_volume::drain(&client, target, &options, out),
                None => drain::run(&client, &options, false, out),
            };
        }
        Verb::Leave(DrainOptions { volume: Some(_), .. }) => {
            return Ok(out.fail("only a whole node can leave; use `drain --volume`", USAGE));
        }
        Verb::Leave(DrainOptions { in_place: true, .. }) => {
            return Ok(out.fail("leaving needs the cluster, so it cannot be done in place", USAGE));
        }
        Verb::Leave(options) => return drain::run(&client, &options, true, out),
        Verb::Roll(options) => return roll::run(options, &config, out),
        Verb::Failovers(options) => return failovers::run(&options, &config, out),
        Verb::Release(options) => return release::run(&client, &config, &options, out),
        Verb::Facts { action: Some(FactsAction::Verify(options)), .. } => {
            return verify::run(&config, &options, out);
        }
        Verb::Facts { action: Some(FactsAction::MayDetach(options)), .. } => {
            return may_detach::run(&client, &options, out);
        }
        Verb::Unfence { target } => unfence::run(&client, &config, &target, out),
        Verb::Fence { devices } => host::fence::stand(&devices),
        Verb::Run => crate::daemon::run(config),
        Verb::Controller { dry_run } => controller::run(config, dry_run),
        Verb::Agent { settings, program_dirs } => {
            crate::agent::run(settings, program_dirs, kubectl::permit)
        }
        Verb::Kubectl(options) => return Ok(kubectl::run(options, out)),
        Verb::StopHold => stop_hold::run(&client, &config),
        Verb::Doctor { strict } => return doctor::run(Ok(config), strict, out),
        Verb::Report(options) => report::run(&config, &options, out),
        Verb::Reload => reload::run(&client, out),
        Verb::Install => install::install(Cli::command(), out),
        Verb::Uninstall => install::uninstall(Cli::command(), &client, out),
        Verb::Package(step) => install::package(&step, Cli::command(), &client),
        Verb::Status => status::run(&client, out),
        Verb::Volumes => volumes::run(&client, out),
        Verb::Ps => ps::run(&client, out),
        Verb::Resume { volume: Some(target), dry_run, strict } => {
            drain_volume::resume(&client, &target, dry_run, strict, out)
        }
        Verb::Resume { dry_run: true, strict, .. } => resume::dry_run(&client, None, strict, out),
        Verb::Resume { .. } => resume::run(&client, out),
        Verb::Confirm => out.done(&client.command(Command::Confirm)?),
        Verb::Hurry => out.done(&client.command(Command::Hurry)?),
        Verb::Bypass { reason } => bypass::run(&client, &config, one_line(reason), out),
        Verb::Events { all } => events::run(&client, all, out),
        Verb::Facts { action: Some(FactsAction::Key), .. } => fact_log::key(&config, out),
        Verb::Facts { action: Some(FactsAction::RotateKey), .. } => {
            fact_log::rotate_key(&client, &config, out)
        }
        Verb::Facts { action: None, since, follow } => {
            fact_log::run(&client, &config, since, follow, out)
        }
        Verb::Config(action) => config::run(action, &config, out),
    }?;
    Ok(ExitCode::SUCCESS)
}
