//! `facts may-detach`. Given a file, it needs neither a daemon nor root.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use facts::detach::{self, Answer, Decision, NodeState, Subject};
use facts::text::{listed, one_line};
use facts::verify::enrolled;

use super::client::{Client, ClientError};
use super::finding::UNKNOWN;
use super::output::{Output, USAGE};
use super::verify;
use crate::daemon::protocol::{Reply, Request};

const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    name: Name,
    /// A fact log, or facts as JSON; "-" is standard input [default: ask this node's daemon]
    #[arg(requires = "keys")]
    file: Option<PathBuf>,
    /// The enrolled keys: lines of NODE KEY, as `facts key` prints them
    #[arg(long, value_name = "FILE", requires = "file")]
    keys: Option<PathBuf>,
    /// The file begins after this fact
    #[arg(long, value_name = "N", default_value_t = 0, requires = "file")]
    since: u64,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Name {
    /// The disk's serial number
    #[arg(long)]
    serial: Option<OsString>,
    /// The disk's WWID, as sysfs, udev or multipath writes it
    #[arg(long)]
    wwid: Option<OsString>,
    /// The UUID of a filesystem on it
    #[arg(long)]
    uuid: Option<OsString>,
    /// The storage system's id of an orchestrator's volume
    #[arg(long)]
    handle: Option<OsString>,
}

impl Options {
    pub fn reads_a_file(&self) -> bool {
        self.file.is_some()
    }
}

pub fn run(client: &Client, options: &Options, out: Output) -> Result<ExitCode> {
    let Name { serial, wwid, uuid, handle } = &options.name;
    let names = [("serial", serial), ("wwid", wwid), ("uuid", uuid), ("handle", handle)];
    let parse = |(kind, name): (&str, &Option<OsString>)| {
        Subject::parse(kind, name.as_ref()?.as_encoded_bytes())
    };
    let Some(subject) = names.into_iter().find_map(parse) else {
        return Ok(out.fail("the name of what is to be detached is empty", USAGE));
    };
    let decision = match options.file.as_ref().zip(options.keys.as_ref()) {
        Some((file, keys)) => from_file(file, keys, options.since, &subject),
        None => from_daemon(client, &subject),
    };
    let decision = decision.unwrap_or_else(|error| Decision::unknown(one_line(error)));
    out.show(&decision, || sentence(&subject, &decision))?;
    Ok(ExitCode::from(match decision.answer {
        Answer::Yes => 0,
        Answer::No => 1,
        Answer::Unknown => UNKNOWN,
    }))
}

pub fn sentence(subject: &Subject, decision: &Decision) -> String {
    let headline = match decision.answer {
        Answer::Yes => format!("Yes, {subject} may be detached"),
        Answer::No => format!("No, {subject} must not be detached"),
        Answer::Unknown => format!("It is not known whether {subject} may be detached"),
    };
    format!("{headline}: {}.", one_line(&decision.reason))
}

fn from_file(file: &Path, keys: &Path, since: u64, subject: &Subject) -> Result<Decision> {
    let text = std::fs::read_to_string(keys).with_context(|| keys.display().to_string())?;
    let keys = enrolled(&text).map_err(|error| anyhow!("{}: {error}", keys.display()))?;
    let contents = verify::read(file)?;
    let flaws = verify::flaws(&contents, &keys, since);
    ensure!(flaws.is_empty(), "the facts do not verify: {}", listed(flaws));
    Ok(detach::decide(&contents.facts, subject, NodeState::MayBeRunning))
}

/// With no daemon, nothing would take back a fact that has stopped being true.
pub fn from_daemon(client: &Client, subject: &Subject) -> Result<Decision> {
    match client.send(&Request::MayDetach(subject.clone()), Some(TIMEOUT))?.receive()? {
        Reply::Decision(decision) => Ok(decision),
        _ => bail!(ClientError::Garbled),
    }
}
