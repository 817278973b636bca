//! Two nodes that both saw a group whole could each take a part of it away, so they count under a
//! lock. It is held from the withdrawal of an allocation's traffic to its stop.

use anyhow::Result;
use hyper::StatusCode;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::api::{Api, has_status};
use crate::node::{GroupLock, Nomad};
use crate::records::Allocation;

impl GroupLock {
    async fn tell(&self, api: &Api, verb: &str) -> Result<Value> {
        api.put(self.variable.clone().with(verb, ""), json!({ "Lock": self.lock })).await
    }
}

impl Nomad {
    /// Returns false if another has it.
    pub(crate) async fn take_group_lock(&self, api: &Api, allocation: &Allocation) -> bool {
        let held = self.group_locks.lock().await.get(&allocation.id).cloned();
        if let Some(lock) = held
            && lock.tell(api, "lock-renew").await.is_ok()
        {
            return true;
        }
        let Allocation { namespace, job_id, task_group, .. } = allocation;
        let group = digest(&SHA256, format!("{namespace}/{job_id}/{task_group}").as_bytes());
        let name = hex::encode(&group.as_ref()[..12]);
        let variable = api.variable(&format!("node-watcher/turns/{name}"));
        let mut lock = GroupLock { variable, lock: json!({ "TTL": "10s", "LockDelay": "1s" }) };
        match lock.tell(api, "lock-acquire").await {
            Ok(mut held) => {
                lock.lock = held["Lock"].take();
                self.group_locks.lock().await.insert(allocation.id.clone(), lock);
                true
            }
            // Without the lock, the count is still right for a node that drains alone.
            Err(error) => !has_status(&error, StatusCode::CONFLICT),
        }
    }

    pub async fn renew_group_lock(&self, allocation: &str) {
        let held = self.group_locks.lock().await.get(allocation).cloned();
        if let Some(lock) = held
            && let Ok((api, _)) = self.open().await
        {
            let _ = lock.tell(&api, "lock-renew").await;
        }
    }

    pub(crate) async fn release_group_lock(&self, api: &Api, allocation: &str) {
        let held = self.group_locks.lock().await.remove(allocation);
        if let Some(lock) = held
            && let Ok(free) = lock.tell(api, "lock-release").await
        {
            let _ = api.delete(lock.variable.with("cas", &free["ModifyIndex"])).await;
        }
    }
}
