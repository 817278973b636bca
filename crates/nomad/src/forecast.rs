//! What a drain would come to. Whether there is room is the scheduler's own answer, to a plan.

use std::collections::BTreeMap;

use anyhow::Result;
use facts::text::{Text, listed, one_line};
use model::cluster::{Forecast, StopStage, WorkloadForecast};
use serde_json::{Value, json};

use crate::api::{Api, Route};
use crate::node::Nomad;
use crate::records::Allocation;
use crate::succession::JobAllocations;
use crate::view::Name;
use crate::{access, surge, watch};

impl Nomad {
    pub async fn forecast(&self) -> Result<Forecast> {
        let (api, identity) = self.open().await?;
        let access = access::check(&api).await?;
        let mut forecast = Forecast::default();
        forecast.caveats.extend(
            access.incomplete_list.iter().map(|it| format!("there may be more work here: {it}")),
        );
        forecast.refusals.extend(access.incomplete_list.into_iter().chain(access.lacks));
        let here: Option<Vec<Allocation>> =
            api.get(Route::to(&["node", &identity.node, "allocations"])).await?;
        let mut jobs: BTreeMap<Name, Vec<Allocation>> = BTreeMap::new();
        for allocation in here.into_iter().flatten().filter(Allocation::stays) {
            jobs.entry(allocation.job_name()).or_default().push(allocation);
        }
        for (name, allocations) in jobs {
            let (mut job_allocations, mut lacking) = (None, BTreeMap::new());
            if allocations.iter().any(|it| it.job.kind == "service") {
                job_allocations = Some(watch::job_allocations(&api, &name, |route| route).await?.0);
                match lack_of_room(&api, &identity.node, &name).await {
                    Ok(found) => lacking = found,
                    Err(error) => forecast.caveats.push(format!(
                        "whether there is room for {} is not known: {}",
                        Text::new(&name.1),
                        one_line(error)
                    )),
                }
            }
            for allocation in &allocations {
                let nowhere = lacking.get(&allocation.task_group).cloned();
                let mut workload_forecast =
                    self.workload_forecast(allocation, job_allocations.as_ref(), nowhere);
                if workload_forecast.downtime || surge::asks_for_surge(allocation, &self.config) {
                    workload_forecast.no_surge =
                        surge::forecast(&api, allocation, &self.config).await?;
                    workload_forecast.surge = workload_forecast.no_surge.is_none();
                    workload_forecast.downtime &=
                        !workload_forecast.surge || workload_forecast.nowhere_to_go.is_some();
                }
                if let Some(reason) = workload_forecast
                    .nowhere_to_go
                    .as_ref()
                    .filter(|_| workload_forecast.stage == StopStage::Move)
                {
                    forecast
                        .refusals
                        .push(format!("{} has nowhere to go: {reason}", workload_forecast.name));
                }
                if allocation.group().is_some_and(|it| it.lacks_delay()) {
                    forecast.caveats.push(format!(
                        "{} has no shutdown_delay, so Nomad signals it the moment that it deregisters it",
                        workload_forecast.name
                    ));
                }
                forecast.workloads.push(workload_forecast);
            }
        }
        forecast.workloads.sort_by_key(|it| (it.stage, it.name.clone()));
        Ok(forecast)
    }

    fn workload_forecast(
        &self,
        allocation: &Allocation,
        job_allocations: Option<&JobAllocations>,
        nowhere_to_go: Option<String>,
    ) -> WorkloadForecast {
        let group = allocation.group().cloned().unwrap_or_default();
        let at_once = group.migrate.map_or(group.count, |it| it.max_parallel);
        let data_at_risk = match (group.ephemeral_disk.migrate, group.ephemeral_disk.sticky) {
            (true, _) if job_allocations.is_none() => {
                Some("its disk is copied only if it is rescheduled")
            }
            (true, _) if nowhere_to_go.is_some() => {
                Some("with no replacement, its disk is never copied")
            }
            (true, _) => Some(
                "its disk is copied once, and a failed copy is noticed only by a token with read-fs",
            ),
            (false, true) => Some("its disk is sticky without `migrate`, and stays behind"),
            _ if group.volumes.values().any(|it| it.kind == "host") => {
                Some("its host volume stays behind")
            }
            _ => None,
        };
        let is_alone = |job_allocations: &JobAllocations| {
            job_allocations.siblings(allocation).all(|it| it.node_id == allocation.node_id)
                && (group.count <= at_once || nowhere_to_go.is_some())
        };
        WorkloadForecast {
            id: Text::new(&allocation.id),
            name: allocation.title(),
            stage: allocation.stage(&self.config.stop_last),
            downtime: job_allocations.is_some_and(is_alone),
            nowhere_to_go,
            data_at_risk: data_at_risk.map(str::to_owned),
            ..WorkloadForecast::default()
        }
    }
}

/// Plans the job with this node ruled out. Returns the groups that cannot be placed, and why.
pub async fn lack_of_room(
    api: &Api,
    node: &str,
    (namespace, id): &Name,
) -> Result<BTreeMap<String, String>> {
    let mut job: Value = api.get(Route::to(&["job", id]).within(namespace)).await?;
    anyhow::ensure!(job.is_object(), "Nomad gave no job");
    let mut constraints = job["Constraints"].as_array().cloned().unwrap_or_default();
    constraints.push(json!({ "LTarget": "${node.unique.id}", "Operand": "!=", "RTarget": node }));
    job["Constraints"] = constraints.into();
    // A rolling update would plan only its first step.
    let at_once = json!({ "MaxParallel": 0, "Canary": 0, "AutoPromote": false });
    job["Update"] = at_once.clone();
    for group in job["TaskGroups"].as_array_mut().into_iter().flatten().filter(|it| it.is_object())
    {
        group["Update"] = at_once.clone();
    }
    let plan: Value =
        api.put(Route::to(&["job", id, "plan"]).within(namespace), json!({ "Job": job })).await?;
    let failed = plan["FailedTGAllocs"].as_object().into_iter().flatten();
    Ok(failed.map(|(group, metrics)| (group.clone(), why(metrics, node))).collect())
}

pub fn why(metrics: &Value, node: &str) -> String {
    let keys = |name: &str| metrics[name].as_object().into_iter().flat_map(|it| it.keys());
    let exhausted = keys("DimensionExhausted").map(|it| format!("{} is exhausted", Text::new(it)));
    let filtered = keys("ConstraintFiltered").filter(|it| !it.contains(node));
    let reasons = listed(
        exhausted.chain(filtered.map(|it| format!("nodes are ruled out by {:?}", Text::new(it)))),
    );
    if reasons.is_empty() { "no other node is eligible".to_owned() } else { reasons }
}
