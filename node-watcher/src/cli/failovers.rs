//! `failovers`

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use facts::text::{Text, one_line};
use fleet::fence::agent::{FenceAgent, Identity};
use fleet::fence::check::{AT_ONCE, check};
use fleet::fence::platform::FencePlatform;
use fleet::fence::record::{Entry, Fence, Machine};
use fleet::member::Member;
use futures_util::StreamExt;
use kubernetes::controller::KubernetesController;
use model::settings::OrchestratorKind;
use nomad::controller::NomadController;
use serde_json::{Value, json};

use super::output::{Output, table};
use crate::config::Config;

#[derive(Args)]
pub struct Options {
    /// Only this node
    node: Option<String>,
    /// Test each node's fence agent instead, without switching any power. Exits 1 if a test fails
    #[arg(long)]
    check: bool,
}

pub fn run(options: &Options, config: &Config, out: Output) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        match config.orchestrator.kind.unwrap_or(OrchestratorKind::Kubernetes) {
            OrchestratorKind::Kubernetes => {
                let namespace = config.controller.namespace.as_deref();
                let platform =
                    KubernetesController::open(&config.kubernetes, namespace, false).await?;
                show(&platform, options, config, out).await
            }
            OrchestratorKind::Nomad => {
                show(&NomadController::new(&config.nomad, false), options, config, out).await
            }
            kind => bail!("failovers need a cluster, and orchestrator.kind is {kind}"),
        }
    })
}

pub async fn show_timelines(
    platform: &impl FencePlatform,
    node: Option<&str>,
    out: Output,
) -> Result<ExitCode> {
    let mut fences = platform.fences().await?.0.fences;
    fences.retain(|it| node.is_none_or(|node| node == it.machine.name));
    out.show(&json!({ "failovers": fences.iter().map(to_json).collect::<Vec<Value>>() }), || {
        match fences.is_empty() {
            true => "No failover is on record.".to_owned(),
            false => fences.iter().map(timeline).collect::<Vec<String>>().join("\n\n"),
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

async fn show(
    platform: &impl FencePlatform,
    options: &Options,
    config: &Config,
    out: Output,
) -> Result<ExitCode> {
    let is_meant = |name: &str| options.node.as_ref().is_none_or(|it| it == name);
    if options.check {
        let agent =
            FenceAgent::open(&config.controller)?.context("controller.fence.agent is not set")?;
        let mut members = platform.members().await?;
        members.retain(|it| is_meant(&it.name) && !it.deleted);
        ensure!(!members.is_empty(), "the cluster has no such node");
        members.sort_by(|a, b| a.name.cmp(&b.name));
        return check_all(&agent, &members, out).await;
    }
    show_timelines(platform, options.node.as_deref(), out).await
}

fn time(entry: &Entry) -> String {
    humantime::format_rfc3339_seconds(entry.time).to_string()
}

/// Since the node's last heartbeat.
fn seconds(fence: &Fence, entry: &Entry) -> f64 {
    let start = fence.timeline.first().map_or(entry.time, |it| it.time);
    entry.time.duration_since(start).unwrap_or_default().as_millis() as f64 / 1000.0
}

fn to_json(fence: &Fence) -> Value {
    let step = |it: &Entry| json!({ "step": it.step, "time": time(it), "seconds": seconds(fence, it), "detail": it.detail });
    let steps: Vec<Value> = fence.timeline.iter().map(step).collect();
    json!({ "node": fence.machine.name, "stage": fence.stage, "timeline": steps })
}

fn timeline(fence: &Fence) -> String {
    let row = |it: &Entry| {
        [format!("  {:>6.1} s", seconds(fence, it)), it.step.to_string(), one_line(&it.detail)]
    };
    let began = fence.timeline.first().map(time).unwrap_or_default();
    let name = Text::new(&fence.machine.name);
    format!(
        "Node {name}, silent from {began}: {}\n{}",
        fence.stage,
        table(fence.timeline.iter().map(row))
    )
}

async fn check_all(agent: &FenceAgent, members: &[Member], out: Output) -> Result<ExitCode> {
    let examine = async |member: &Member| match member.is_excluded_from_fencing {
        true => None,
        false => Some(check(agent, &Machine::of(member), member.up).await.map_err(one_line)),
    };
    let results: Vec<Option<Result<Identity, String>>> =
        futures_util::stream::iter(members).map(examine).buffered(AT_ONCE).collect().await;
    let row = |(member, result): (&Member, &Option<Result<Identity, String>>)| {
        let (word, detail) = match result {
            None => ("excluded", "it is never fenced"),
            Some(Ok(Identity::Guid)) => ("ok", "the BMC's GUID is the node's system UUID"),
            Some(Ok(Identity::Instance)) => ("ok", "the agent finds the machine by its id"),
            Some(Ok(Identity::Unchecked)) => {
                ("unchecked", "the device answers, but may be another machine's")
            }
            Some(Err(error)) => ("failed", error.as_str()),
        };
        [Text::new(&member.name).to_string(), word.to_owned(), detail.to_owned()]
    };
    let rows: Vec<[String; 3]> = members.iter().zip(&results).map(row).collect();
    let as_json = |[node, result, detail]: &[String; 3]| json!({ "node": node, "result": result, "detail": detail });
    out.show(&json!({ "checks": rows.iter().map(as_json).collect::<Vec<Value>>() }), || {
        table(
            [["NODE", "RESULT", "DETAIL"].map(str::to_owned)]
                .into_iter()
                .chain(rows.iter().cloned()),
        )
    })?;
    Ok(ExitCode::from(u8::from(results.iter().flatten().any(Result::is_err))))
}
