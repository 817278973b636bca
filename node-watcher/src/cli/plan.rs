//! `drain --dry-run`

use anyhow::{Result, bail};
use facts::drain::{DrainMode, Trigger};
use facts::text::Text;
use facts::volume::VolumeId;
use model::Request;
use model::cluster::{StopStage, WorkloadForecast};
use model::drain::{DryRun, DryRunRequest};
use model::settings::OrchestratorKind;

use super::client::{Client, ClientError};
use crate::daemon::protocol::{Question, Reply};

pub fn ask(
    client: &Client,
    options: Request,
    only: Option<(Text, Vec<VolumeId>)>,
) -> Result<DryRun> {
    let request = DryRunRequest { trigger: Trigger::Command, options, only };
    let Reply::Plan(plan) = client.ask(Question::Plan(request))? else {
        bail!(ClientError::Garbled)
    };
    Ok(*plan)
}

pub fn describe(plan: &DryRun, drain_mode: Option<DrainMode>, leave: bool) -> String {
    let mut lines = Vec::new();
    let in_place = drain_mode == Some(DrainMode::InPlace);
    if plan.orchestrator == OrchestratorKind::External && !in_place {
        lines.push("Would tell the orchestrator, and wait for `node-watcher confirm`".to_owned());
    } else if plan.orchestrator.is_cluster() && in_place {
        lines.push(format!(
            "Would stop the agent and all of {}'s work here",
            plan.orchestrator.title()
        ));
    } else if plan.orchestrator.is_cluster() {
        lines.push("Would cordon the node".to_owned());
    }
    lines.extend(plan.forecast.workloads.iter().flat_map(workload_forecast));
    for unit in &plan.stop {
        let reason = plan.reasons.get(unit).map(|it| format!(", which {it}")).unwrap_or_default();
        lines.push(format!("Would stop {unit}{reason}"));
    }
    lines.extend(plan.volumes.iter().map(|volume| format!("Would free {volume}")));
    lines.extend(plan.close.iter().map(|mapping| format!("Would close {mapping}")));
    lines.extend(plan.blockers.iter().map(|holder| format!("Would be blocked by {holder}")));
    if lines.is_empty() {
        lines.push("Would have nothing to stop or free".to_owned());
    }
    lines
        .extend(plan.exceptions.iter().map(|it| format!("Would leave {it}, which is {}", it.role)));
    lines.extend(leave.then(|| "Would stop the agent, and remove the node".to_owned()));
    lines.extend(plan.forecast.caveats.iter().map(|caveat| format!("Note: {caveat}")));
    lines.extend(
        plan.forecast.refusals.iter().map(|it| format!("Would refuse without --force: {it}")),
    );
    let others = plan.obstacles.iter().filter(|it| !plan.forecast.refusals.contains(it));
    lines.extend(others.map(|it| format!("Would not finish: {it}")));
    lines.push(
        match plan.would_finish {
            true => "The drain would finish, as far as can be seen.",
            false => "The drain would NOT finish.",
        }
        .to_owned(),
    );
    lines.join("\n")
}
fn workload_forecast(workload_forecast: &WorkloadForecast) -> impl Iterator<Item = String> {
    let WorkloadForecast {
        name,
        stage,
        stays,
        blocked,
        nowhere_to_go,
        downtime,
        data_at_risk,
        pinned,
        surge,
        no_surge,
        ..
    } = workload_forecast;
    let headline = match stage {
        _ if *stays => format!("Would leave {name} running"),
        StopStage::Move if pinned.is_some() => format!("Would stop {name}"),
        StopStage::Move => format!("Would move {name}"),
        StopStage::Finish => format!("Would let {name} run until the deadline"),
        StopStage::System => format!("Would stop {name} after the ordinary workloads"),
        StopStage::Plugin => format!("Would stop {name} last"),
    };
    let notes = [
        Some(headline),
        surge.then(|| "  surge: one more instance starts first".to_owned()),
        blocked.as_ref().map(|reason| format!("  blocked for now: {reason}")),
        nowhere_to_go.as_ref().map(|reason| format!("  nowhere to go: {reason}")),
        pinned.as_ref().map(|why| format!("  down until this node is back: {why}")),
        downtime.then(|| "  downtime: no other instance would be serving".to_owned()),
        no_surge.as_ref().map(|why| format!("  no surge: {why}")),
        data_at_risk.as_ref().map(|risk| format!("  data at risk: {risk}")),
    ];
    notes.into_iter().flatten()
}
