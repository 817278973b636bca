//! `facts`, `facts key` and `facts rotate-key`

use anyhow::{Context, Result, bail};
use facts::Record;

use super::client::{Client, ClientError};
use super::output::Output;
use crate::config::Config;
use crate::daemon::protocol::{Question, Reply, Request};

pub fn run(client: &Client, config: &Config, since: u64, follow: bool, out: Output) -> Result<()> {
    let show = |fact: &Record| {
        out.show(fact, || format!("{:>5}  {}  {}", fact.seq, fact.time, fact.statement.sentence()))
    };
    // The daemon is asked first, because only it knows which lines of the file are synced yet.
    let damage = match client.send(&Request::Facts { since, follow }, None) {
        Ok(mut replies) => loop {
            match replies.receive()? {
                Reply::Fact(fact) => show(&fact)?,
                Reply::End { damage } => break damage,
                _ => bail!(ClientError::Garbled),
            }
        },
        Err(ClientError::NotRunning(_)) if !follow => {
            let contents = facts::log::read(&config.daemon.state_dir)?;
            contents.facts.iter().filter(|fact| fact.seq > since).try_for_each(show)?;
            contents.damage()
        }
        Err(error) => bail!(error),
    };
    damage.map_or(Ok(()), |damage| bail!(damage))
}

/// The line that enrols this node.
pub fn key(config: &Config, out: Output) -> Result<()> {
    let facts = facts::log::read(&config.daemon.state_dir)?.facts;
    let last = facts.last().context("there is no key until the daemon has run")?;
    let (node, key) = (&last.node, last.next_key());
    out.show(&serde_json::json!({ "node": node, "key": key }), || format!("{node} {key}"))
}

pub fn rotate_key(client: &Client, config: &Config, out: Output) -> Result<()> {
    client.ask(Question::RotateKey)?;
    key(config, out)
}
