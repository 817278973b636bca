//! Two nodes that both saw a group whole could each take a part of it away, so they count under a
//! lock. It is held from the withdrawal of an allocation's traffic to its stop.

use anyhow::Result;
use hyper::StatusCode;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::Nomad;
use super::api::{Api, Route, has_status};
use super::records::Allocation;

/// A lock that expires by itself unless it is renewed.
#[derive(Clone)]
pub struct Turn {
    variable: Route,
    lock: Value,
}

impl Turn {
    async fn tell(&self, api: &Api, verb: &str) -> Result<Value> {
        api.put(self.variable.clone().with(verb, ""), json!({ "Lock": self.lock })).await
    }
}

impl Nomad {
    /// Returns false if another has it.
    pub(super) async fn take_turn(&self, api: &Api, allocation: &Allocation) -> bool {
        let held = self.turns.lock().await.get(&allocation.id).cloned();
        if let Some(turn) = held
            && turn.tell(api, "lock-renew").await.is_ok()
        {
            return true;
        }
        let Allocation { namespace, job_id, task_group, .. } = allocation;
        let group = digest(&SHA256, format!("{namespace}/{job_id}/{task_group}").as_bytes());
        let name = hex::encode(&group.as_ref()[..12]);
        let variable = api.variable(&format!("node-watcher/turns/{name}"));
        let mut turn = Turn { variable, lock: json!({ "TTL": "10s", "LockDelay": "1s" }) };
        match turn.tell(api, "lock-acquire").await {
            Ok(mut held) => {
                turn.lock = held["Lock"].take();
                self.turns.lock().await.insert(allocation.id.clone(), turn);
                true
            }
            // Without the lock, the count is still right for a node that drains alone.
            Err(error) => !has_status(&error, StatusCode::CONFLICT),
        }
    }

    pub async fn keep_turn(&self, allocation: &str) {
        let held = self.turns.lock().await.get(allocation).cloned();
        if let Some(turn) = held
            && let Ok((api, _)) = self.open().await
        {
            let _ = turn.tell(&api, "lock-renew").await;
        }
    }

    pub(super) async fn end_turn(&self, api: &Api, allocation: &str) {
        let held = self.turns.lock().await.remove(allocation);
        if let Some(turn) = held
            && let Ok(free) = turn.tell(api, "lock-release").await
        {
            let _ = api.delete(turn.variable.with("cas", &free["ModifyIndex"])).await;
        }
    }
}
