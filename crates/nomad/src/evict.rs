//! Stops one allocation, as `nomad alloc stop` does.

use std::time::Duration;

use anyhow::Result;
use model::cluster::Eviction;
use model::traffic::{Withdrawal, WithdrawalOptions};
use serde_json::{Value, json};

use crate::api::{Api, Route, optional};
use crate::node::Nomad;
use crate::records::Allocation;
use crate::succession::JobAllocations;
use crate::{batch, forecast, watch};

impl Nomad {
    pub async fn evict(&self, id: &str, force: bool, needs_room: bool) -> Result<Eviction> {
        let _alone = self.evicting.lock().await;
        let (api, identity) = self.open().await?;
        let stopped = async {
            match self.clear(&api, &identity.node, id, force, needs_room).await? {
                Ok((allocation, _))
                    if allocation.job.kind == "batch"
                        && (!allocation.stays()
                            || force
                                && batch::drain(&api, &identity.node, &self.config.stop_last)
                                    .await?) =>
                {
                    Ok(Ok(Value::Null))
                }
                Ok((allocation, _)) => stop(&api, &allocation, false).await.map(Ok),
                Err(refusal) => Ok(Err(refusal)),
            }
        };
        let stopped = stopped.await;
        self.release_group_lock(&api, id).await;
        match stopped? {
            Err(refusal) => return Ok(refusal),
            // The next plan has to see the room that this replacement takes.
            Ok(evaluation) if needs_room && !evaluation.is_null() => {
                drop(until_evaluated(&api, &evaluation).await)
            }
            Ok(_) => {}
        }
        Ok(Eviction::Accepted)
    }

    /// With no objection, the allocation keeps its group's turn.
    pub async fn objection(
        &self,
        id: &str,
        options: WithdrawalOptions,
    ) -> Result<Option<Withdrawal>> {
        let _alone = self.evicting.lock().await;
        let (api, identity) = self.open().await?;
        let objection = match self.clear(&api, &identity.node, id, false, options.room).await? {
            Ok((allocation, job_allocations)) => {
                match job_allocations.needs(&allocation).filter(|_| options.last) {
                    Some(need) => Withdrawal::Last(need),
                    None => return Ok(None),
                }
            }
            Err(refusal) => refusal.into(),
        };
        self.release_group_lock(&api, id).await;
        Ok(Some(objection))
    }

    /// A second stop ends the `shutdown_delay` of the first.
    pub async fn skip_delay(&self, id: &str) -> Result<()> {
        let (api, _) = self.open().await?;
        let allocation: Allocation = api.get(Route::to(&["allocation", id])).await?;
        // It would also have a batch job run again.
        if allocation.job.kind != "batch" {
            stop(&api, &allocation, true).await?;
        }
        Ok(())
    }

    /// Finds whether the allocation may go, and unless forced, takes its group's turn.
    async fn clear(
        &self,
        api: &Api,
        node: &str,
        id: &str,
        force: bool,
        needs_room: bool,
    ) -> Result<Result<(Allocation, JobAllocations), Eviction>> {
        let refused = |reason: &str| Ok(Err(Eviction::Refused(reason.to_owned())));
        let Some(allocation) =
            optional(api.get::<Allocation>(Route::to(&["allocation", id])).await)?
        else {
            return refused("Nomad does not show it to this token");
        };
        if allocation.node_id != node {
            return refused("it is another node's");
        }
        // A plan that cannot be had is no reason to stay: an unplaced replacement still aborts.
        if needs_room
            && let Ok(mut lacking) = forecast::lack_of_room(api, node, &allocation.job_name()).await
            && let Some(reason) = lacking.remove(&allocation.task_group)
        {
            return Ok(Err(Eviction::NoRoom(reason)));
        }
        if force {
            return Ok(Ok((allocation, JobAllocations::default())));
        }
        if !self.take_group_lock(api, &allocation).await {
            return refused("waits for another node, which is stopping a part of its group");
        }
        let (job_allocations, _) =
            watch::job_allocations(api, &allocation.job_name(), |route| route).await?;
        match job_allocations.blocks(&allocation) {
            Some(reason) => refused(&reason),
            None => Ok(Ok((allocation, job_allocations))),
        }
    }
}

/// Returns the evaluation that places its replacement.
async fn stop(api: &Api, allocation: &Allocation, at_once: bool) -> Result<Value> {
    let route = Route::to(&["allocation", &allocation.id, "stop"]).within(&allocation.namespace);
    // Without this, a batch job would start again elsewhere whatever its policy says.
    let route = route.with("reschedule", allocation.job.kind == "batch");
    api.put(route.with("no_shutdown_delay", at_once), json!({})).await
}

pub async fn until_evaluated(api: &Api, stopped: &Value) -> Result<()> {
    let route = Route::to(&["evaluation", stopped["EvalID"].as_str().unwrap_or_default()]);
    let index = stopped["EvalCreateIndex"].as_u64().or(stopped["Index"].as_u64()).unwrap_or(0);
    api.get::<Value>(route.after(index, Duration::from_secs(5))).await.map(drop)
}
