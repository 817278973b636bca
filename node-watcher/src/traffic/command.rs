//! The operator's command, for any other load balancer.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use facts::text::one_line;
use support::hook::Call;

use super::ledger::Entry;

pub enum Answer {
    Done,
    /// It is behind no balancer of the command's.
    Unknown,
    /// Why it had better keep its traffic.
    NotYet(String),
}

/// `event` is `withdraw`, `restore` or `moved`. With `must`, "not yet" is no answer.
pub async fn tell(
    command: &[String],
    event: &str,
    entry: &Entry,
    endpoints: &BTreeSet<SocketAddr>,
    must: bool,
) -> Result<Answer> {
    let endpoints: Vec<String> = endpoints.iter().map(ToString::to_string).collect();
    let variables = vec![
        ("EVENT", event.into()),
        ("WORKLOAD", entry.name.as_path().into()),
        ("WORKLOAD_ID", entry.id.as_path().into()),
        ("ENDPOINTS", endpoints.join(" ").into()),
        ("MUST", u8::from(must).to_string().into()),
    ];
    let call =
        Call { command, variables, timeout: Some(Duration::from_secs(30)), ..Call::default() };
    let (status, said) = call.ask().await?;
    let said = one_line(said.lines().next().unwrap_or_default());
    Ok(match status.code() {
        Some(0) => Answer::Done,
        Some(3) => Answer::Unknown,
        Some(75) if !must => {
            Answer::NotYet(format!("traffic.command says not yet. {said}").trim_end().into())
        }
        _ => bail!("{}", format!("traffic.command: {status}. {said}").trim_end()),
    })
}
