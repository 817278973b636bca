//! `facts verify`. Given a file, it needs neither a daemon nor root.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use facts::verify::{Enrolled, enrolled, verify};
use facts::{Contents, Record};
use serde_json::json;

use super::output::Output;
use crate::config::Config;

#[derive(Args)]
pub struct Options {
    /// A fact log, or facts as JSON; "-" is standard input [default: this node's log]
    #[arg(requires = "keys")]
    file: Option<PathBuf>,
    /// The enrolled keys: lines of NODE KEY, as `facts key` prints them
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
    /// Enrol the key of a node that the file does not list yet
    #[arg(long, requires = "keys")]
    trust_on_first_use: bool,
    /// Look for gaps only after this fact
    #[arg(long, value_name = "N", default_value_t = 0)]
    since: u64,
}

/// Reads facts from a file, or with "-" from standard input.
pub fn read(file: &Path) -> Result<Contents> {
    let mut bytes = Vec::new();
    let read = match file.as_os_str() == "-" {
        true => io::stdin().read_to_end(&mut bytes),
        false => File::open(file).and_then(|mut it| it.read_to_end(&mut bytes)),
    };
    let contents = read.map_err(|error| error.to_string()).and_then(|_| facts::decode_any(&bytes));
    contents.map_err(|error| anyhow!("{}: {error}", file.display()))
}

pub fn flaws(contents: &Contents, keys: &Enrolled, since: u64) -> Vec<String> {
    let flaws = verify(&contents.facts, keys, since).into_iter().map(|it| it.to_string());
    contents.damage().into_iter().chain(flaws).collect()
}

pub fn run(config: &Config, options: &Options, out: Output) -> Result<ExitCode> {
    let contents = match &options.file {
        None => facts::log::read(&config.daemon.state_dir)?,
        Some(file) => read(file)?,
    };
    let first = contents.facts.first().filter(|it| it.is_signed());
    let flaws = flaws(&contents, &keys(options, first)?, options.since);

    let (count, last) = (contents.facts.len(), contents.facts.last().map_or(0, |fact| fact.seq));
    let is_enrolled = options.keys.is_some();
    let report = json!({ "valid": flaws.is_empty(), "enrolled": is_enrolled, "facts": count, "last": last, "flaws": flaws });
    out.show(&report, || match (flaws.is_empty(), is_enrolled) {
        (true, true) => format!("{count} facts, up to number {last}, are whole and signed by an enrolled key."),
        (true, false) => format!("{count} facts, up to number {last}, are whole. Without --keys, this authorises nothing."),
        (false, _) => format!("These facts authorise nothing:\n  {}", flaws.join("\n  ")),
    })?;
    Ok(if flaws.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn keys(options: &Options, first: Option<&Record>) -> Result<Enrolled> {
    let own = first.map(|fact| (fact.node.clone(), fact.key.clone()));
    let Some(file) = &options.keys else { return Ok(own.into_iter().collect()) };
    let text = match fs::read_to_string(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && options.trust_on_first_use => {
            String::new()
        }
        text => text.with_context(|| file.display().to_string())?,
    };
    let mut keys = enrolled(&text).map_err(|error| anyhow!("{}: {error}", file.display()))?;
    let is_new =
        |(node, _): &(facts::text::Text, String)| keys.iter().all(|(known, _)| known != node);
    if let Some((node, key)) = own.filter(|own| options.trust_on_first_use && is_new(own)) {
        let line = format!("{node} {key}");
        // A name with a space in it would spoil the file for every other node.
        anyhow::ensure!(
            enrolled(&line) == Ok(vec![(node.clone(), key.clone())]),
            "{node:?} is no usable node name"
        );
        let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
        let mut file = File::options().append(true).create(true).open(file)?;
        writeln!(file, "{gap}{line}").and_then(|()| file.sync_all())?;
        eprintln!("Trusting on first use: {line}");
        keys.push((node, key));
    }
    Ok(keys)
}
