//! `kubectl node-watcher status`

use std::process::ExitCode;

use anyhow::Result;
use facts::text::{listed, one_line};
use facts::volume::Role;
use kubernetes::agents::Agents;
use serde_json::{Value, json};

use super::remote::{ask_all, parse};
use crate::agent::protocol::Order;
use crate::cli::output::{Output, spoken, table};
use crate::cli::status::headline;
use crate::report::status::Status;

pub async fn run(agents: &Agents, out: Output) -> Result<ExitCode> {
    let (nodes, order) =
        (agents.list().await?, Order::Run(vec!["status".to_owned(), "--json".to_owned()]));
    let mut rows = vec![
        ["NODE", "VERSION", "HOLD", "DEADLINE", "VOLUMES", "DRAIN", "PROBLEMS"].map(String::from),
    ];
    let mut entries: Vec<Value> = Vec::new();
    for (node, answer) in ask_all(agents, &nodes, &order).await {
        let (name, status) = (node.name.to_string(), parse::<Status>(answer));
        entries.push(json!({ "node": name, "agent_ready": node.is_agent_ready, "status": status.as_ref().ok(), "error": status.as_ref().err() }));
        let none = || "-".to_owned();
        rows.push(match status {
            Err(error) => [name, none(), "unknown".to_owned(), none(), none(), none(), error],
            Ok(status) => {
                let managed = || status.volumes.iter().filter(|it| it.role == Role::Managed);
                let in_use = managed().filter(|it| !it.verdict.is_gone()).count();
                let unready = (!node.is_agent_ready)
                    .then(|| "its agent is not Ready; see `doctor`, and the pod's log".to_owned());
                let problems = Some(listed(unready.iter().chain(&status.problems)))
                    .filter(|it| !it.is_empty());
                let drain = status.drain.as_ref().map(headline);
                let hold = [
                    status.version,
                    status.hold.state.to_string(),
                    spoken(status.hold.deadline_seconds.clamp(0.0, 1e9)),
                ];
                let [version, state, deadline] = hold.map(one_line);
                [
                    name,
                    version,
                    state,
                    deadline,
                    format!("{in_use} in use"),
                    drain.map_or_else(none, one_line),
                    problems.map_or_else(none, one_line),
                ]
            }
        });
    }
    out.show(&json!({ "nodes": entries }), || table(rows)).map(|()| ExitCode::SUCCESS)
}
