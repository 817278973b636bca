//! Stops one allocation, as `nomad alloc stop` does.

use std::time::Duration;

use anyhow::Result;
use hyper::StatusCode;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::api::{Api, Route, has_status, optional};
use super::records::Allocation;
use super::{Nomad, forecast, watch};
use crate::model::cluster::Eviction;

impl Nomad {
    pub async fn evict(&self, id: &str, force: bool, needs_room: bool) -> Result<Eviction> {
        let _alone = self.evicting.lock().await;
        let (api, identity) = self.open().await?;
        let Some(allocation) =
            optional(api.get::<Allocation>(Route::to(&["allocation", id])).await)?
        else {
            return Ok(Eviction::Refused("Nomad does not show it to this token".into()));
        };
        if allocation.node_id != identity.node {
            return Ok(Eviction::Refused("it is another node's".into()));
        }
        // A plan that cannot be had is no reason to stay: an unplaced replacement still aborts.
        if needs_room
            && let Ok(mut lacking) =
                forecast::lack_of_room(&api, &identity.node, &allocation.job_name()).await
            && let Some(reason) = lacking.remove(&allocation.task_group)
        {
            return Ok(Eviction::NoRoom(reason));
        }
        let answer = match force {
            true => stop(&api, &allocation).await.map(Ok),
            false => stop_in_turn(&api, &allocation).await,
        };
        match answer? {
            Err(reason) => return Ok(Eviction::Refused(reason)),
            // The next plan has to see the room that this replacement takes.
            Ok(evaluation) if needs_room => drop(until_evaluated(&api, &evaluation).await),
            Ok(_) => {}
        }
        Ok(Eviction::Accepted)
    }
}

/// Returns the evaluation that places its replacement.
async fn stop(api: &Api, allocation: &Allocation) -> Result<Value> {
    let route = Route::to(&["allocation", &allocation.id, "stop"]).within(&allocation.namespace);
    // Without this, a batch job would start again elsewhere whatever its policy says.
    api.put(route.with("reschedule", allocation.job.kind == "batch"), json!({})).await
}

/// Two nodes that both saw a job whole could each stop a part of it, so they count under a lock.
async fn stop_in_turn(api: &Api, allocation: &Allocation) -> Result<Result<Value, String>> {
    let job = digest(&SHA256, format!("{}/{}", allocation.namespace, allocation.job_id).as_bytes());
    let lock = Route::to(&["var", "node-watcher", "turns", &hex::encode(&job.as_ref()[..12])]);
    let lock = lock.within(&api.endpoint.namespace);
    let terms = json!({ "Lock": { "TTL": "10s", "LockDelay": "1s" } });
    let held = match api.put::<Value>(lock.clone().with("lock-acquire", ""), terms).await {
        Err(error) if has_status(&error, StatusCode::CONFLICT) => {
            return Ok(Err("waits for another node, which is stopping a part of its job".into()));
        }
        // Without the lock, the count is still right for a node that drains alone.
        held => held.ok(),
    };
    let stopped = async {
        let (family, _) = watch::family(api, &allocation.job_name(), |route| route).await?;
        match family.blocks(allocation) {
            Some(reason) => Ok(Err(reason)),
            None => stop(api, allocation).await.map(Ok),
        }
    };
    let stopped = stopped.await;
    // It expires by itself if this fails.
    if let Some(held) = held
        && let Ok(free) = api
            .put::<Value>(lock.clone().with("lock-release", ""), json!({ "Lock": held["Lock"] }))
            .await
    {
        let _ = api.delete(lock.with("cas", &free["ModifyIndex"])).await;
    }
    stopped
}

async fn until_evaluated(api: &Api, stopped: &Value) -> Result<()> {
    let route = Route::to(&["evaluation", stopped["EvalID"].as_str().unwrap_or_default()]);
    let index = stopped["Index"].as_u64().unwrap_or(0);
    api.get::<Value>(route.after(index, Duration::from_secs(5))).await.map(drop)
}
