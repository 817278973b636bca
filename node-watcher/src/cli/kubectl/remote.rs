//! The plugin's end of the talk with an agent.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use facts::text::one_line;
use futures_util::StreamExt;
use kubernetes::agents::{Agents, NodeAgent};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::agent::protocol::{Order, PORT, Reply, Request, VERSION};
use crate::cli::output::Output;

/// An agent says something every ten seconds.
const SILENCE: Duration = Duration::from_secs(45);
const LARGEST_ANSWER: u64 = 64 << 20;
const MOST_AT_ONCE: usize = 16;

/// Returns the exit status.
async fn exchange(
    agents: &Agents,
    node: &NodeAgent,
    order: Order,
    mut hear: impl FnMut(Reply) -> Result<()>,
) -> Result<u8> {
    let (mut stream, _forwarder) = agents.connect(node, PORT).await?;
    stream
        .write_all((serde_json::to_string(&Request { version: VERSION, order })? + "\n").as_bytes())
        .await?;
    let mut lines = BufReader::new(stream.take(LARGEST_ANSWER)).lines();
    loop {
        let line = tokio::time::timeout(SILENCE, lines.next_line())
            .await
            .ok()
            .context("its agent has fallen silent")??;
        let line =
            line.context("the connection to its agent has ended; a drain that has begun goes on")?;
        match serde_json::from_str(&line)
            .context("its agent's answer is not understood; is it another version?")?
        {
            Reply::Exit(status) => return Ok(status),
            reply => hear(reply)?,
        }
    }
}

/// Prints what the verb prints, as it comes.
pub async fn relay(agents: &Agents, node: &NodeAgent, arguments: Vec<String>) -> Result<ExitCode> {
    // The node's own program escapes what it prints, but a node need not be honest.
    let harmless = |line: String| line.replace(char::is_control, " ");
    let print = |reply: Reply| match reply {
        Reply::Stdout(line) => Output { json: false }.show(&(), || harmless(line)),
        Reply::Stderr(line) => {
            eprintln!("{}", harmless(line));
            Ok(())
        }
        Reply::Exit(_) | Reply::Waiting => Ok(()),
    };
    let status = exchange(agents, node, Order::Run(arguments), print).await;
    status.map(ExitCode::from).with_context(|| format!("node {}", node.name))
}

/// Gives each node the order. Returns its output, or its complaint.
pub async fn ask_all<'a>(
    agents: &Agents,
    nodes: &'a [NodeAgent],
    order: &Order,
) -> Vec<(&'a NodeAgent, Result<String>)> {
    let ask = async |node: &NodeAgent| {
        let (mut output, mut complaint) = (String::new(), String::new());
        let gather = |reply: Reply| {
            match reply {
                Reply::Stdout(line) => output += &line,
                Reply::Stderr(line) => complaint = line,
                Reply::Exit(_) | Reply::Waiting => {}
            }
            Ok(())
        };
        let status = exchange(agents, node, order.clone(), gather).await?;
        ensure!(status == 0, one_line(complaint.trim_start_matches("node-watcher: ")));
        Ok(output)
    };
    futures_util::stream::iter(nodes)
        .map(async |node| (node, ask(node).await))
        .buffered(MOST_AT_ONCE)
        .collect()
        .await
}

pub fn parse<T: DeserializeOwned>(answer: Result<String>) -> Result<T, String> {
    answer
        .and_then(|it| {
            serde_json::from_str(&it)
                .map_err(|error| anyhow!("its answer is not understood: {error}"))
        })
        .map_err(one_line)
}
