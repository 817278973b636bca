//! `kubectl node-watcher rehearse`: each node's dry run of a shutdown, as if it alone went down.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use facts::text::one_line;
use facts::words;
use kubernetes::agents::Agents;
use model::cluster::WorkloadForecast;
use model::drain::DryRun;
use serde::Serialize;
use serde_json::json;

use super::remote::{ask_all, parse};
use crate::agent::protocol::Order;
use crate::cli::output::{Output, table};
use crate::report::status::{HoldState, Status};

words! {
    /// The worst first.
    Outlook {
        /// Nothing would hold its shutdown.
        Unprotected = "unprotected",
        Unknown = "unknown",
        Unfinished = "unfinished",
        /// It would finish, but with a budget overridden, a service down or data lost.
        Harmful = "harmful",
        Clean = "clean",
    }
}

#[derive(Serialize)]
struct Rehearsal {
    node: String,
    outlook: Outlook,
    reasons: Vec<String>,
    plan: Option<DryRun>,
}

pub async fn run(
    agents: &Agents,
    deadline: Option<Duration>,
    strict: bool,
    out: Output,
) -> Result<ExitCode> {
    let order = |line: &str| Order::Run(line.split(' ').map(str::to_owned).collect());
    let time = deadline.map(|it| format!(" --deadline={}ms", it.as_millis())).unwrap_or_default();
    let nodes = agents.list().await?;
    let statuses = ask_all(agents, &nodes, &order("status --json")).await;
    let plans =
        ask_all(agents, &nodes, &order(&format!("drain --dry-run --terminating --json{time}")))
            .await;
    let mut all: Vec<Rehearsal> = Vec::new();
    for ((node, status), (_, plan)) in statuses.into_iter().zip(plans) {
        let (hold, plan) = (parse::<Status>(status).map(|it| it.hold.state), parse::<DryRun>(plan));
        let (mut outlook, mut reasons) =
            plan.as_ref().map_or_else(|error| (Outlook::Unknown, vec![error.clone()]), judge);
        if let Some(state) =
            hold.ok().filter(|it| !matches!(it, HoldState::Armed | HoldState::Holding))
        {
            outlook = Outlook::Unprotected;
            reasons.insert(0, format!("its hold is {state}, so a shutdown would not wait"));
        }
        all.push(Rehearsal {
            node: node.name.to_string(),
            outlook,
            reasons: reasons.into_iter().map(one_line).collect(),
            plan: plan.ok(),
        });
    }
    all.sort_by_key(|it| (it.outlook, std::cmp::Reverse(it.reasons.len())));
    out.show(&json!({ "nodes": all }), || describe(&all))?;
    Ok(ExitCode::from(u8::from(strict && all.iter().any(|it| it.outlook < Outlook::Harmful))))
}

fn judge(plan: &DryRun) -> (Outlook, Vec<String>) {
    let harms = |it: &WorkloadForecast| {
        let name = &it.name;
        let no_surge = it.no_surge.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
        [
            it.blocked
                .as_ref()
                .map(|why| format!("{name} would be stopped by force, unless this ends: {why}")),
            it.nowhere_to_go.as_ref().map(|why| format!("{name} has nowhere to go: {why}")),
            it.pinned
                .as_ref()
                .map(|why| format!("{name} would be down until the node is back: {why}")),
            it.downtime.then(|| format!("{name} would be down until it is replaced{no_surge}")),
            it.data_at_risk.as_ref().map(|why| format!("{name} would lose data: {why}")),
        ]
    };
    let harms: Vec<String> = plan.forecast.workloads.iter().flat_map(harms).flatten().collect();
    let outlook = match plan.would_finish {
        false => Outlook::Unfinished,
        true if harms.is_empty() => Outlook::Clean,
        true => Outlook::Harmful,
    };
    (outlook, [plan.obstacles.clone(), harms].concat())
}

fn describe(all: &[Rehearsal]) -> String {
    let mut rows = vec![["NODE", "OUTLOOK", "PODS", "VOLUMES", "WHY"].map(String::from)];
    for Rehearsal { node, outlook, reasons, plan } in all {
        let count = |of: fn(&DryRun) -> usize| {
            plan.as_ref().map_or("-".to_owned(), |it| of(it).to_string())
        };
        let pods = count(|it| it.forecast.workloads.iter().filter(|it| !it.stays).count());
        let first = reasons.first().map_or("-", String::as_str).to_owned();
        rows.push([node.clone(), outlook.to_string(), pods, count(|it| it.volumes.len()), first]);
        rows.extend(reasons.iter().skip(1).map(|it| ["", "", "", "", it].map(String::from)));
    }
    format!(
        "{}\n\nEach node is judged as if it alone went down. `drain NODE --dry-run --terminating` has its whole plan.",
        table(rows)
    )
}
