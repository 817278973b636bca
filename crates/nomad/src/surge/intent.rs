//! The record of a surge, which is written before the job is scaled and deleted when its count is back.
//! A job has at most one, so nodes that drain together take turns.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use hyper::StatusCode;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{Api, Route, has_status, optional};
use crate::records::Node;
use crate::view::Name;

const FOLDER: &str = "node-watcher/surges/";
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Intent {
    pub version: u32,
    pub node: String,
    /// The allocation that is to move.
    pub allocation: String,
    pub job: Name,
    pub group: String,
    /// The group's count, and the job's version and modify index, before the surge.
    pub count: usize,
    pub job_version: u64,
    pub job_index: u64,
    /// Seconds since 1970: when it was written, and when its drain is over at the latest.
    pub since: u64,
    pub until: u64,
    /// The Variable's modify index.
    #[serde(skip)]
    pub stored_at: u64,
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn path((namespace, job): &Name) -> String {
    let hash = digest(&SHA256, format!("{namespace}/{job}").as_bytes());
    format!("{FOLDER}{}", hex::encode(&hash.as_ref()[..12]))
}

impl Intent {
    pub fn lasting(time: Duration) -> Self {
        Self { version: VERSION, since: now(), until: now() + time.as_secs(), ..Self::default() }
    }

    /// What marks our scaling event.
    pub fn id(&self) -> String {
        format!("{}@{}", self.allocation, self.job_index)
    }

    pub async fn of_job(api: &Api, job: &Name) -> Result<Option<Self>> {
        Self::read(api, &path(job)).await
    }

    /// Those of every node. A token without the policy sees none.
    pub async fn all(api: &Api) -> Result<Vec<Result<Self>>> {
        let names = match api.variables(FOLDER).await {
            Err(error) if has_status(&error, StatusCode::FORBIDDEN) => return Ok(Vec::new()),
            names => names?,
        };
        let mut all = Vec::new();
        for name in names.into_keys() {
            all.extend(Self::read(api, &format!("{FOLDER}{name}")).await.transpose());
        }
        Ok(all)
    }

    async fn read(api: &Api, path: &str) -> Result<Option<Self>> {
        let variable = api.read(path).await?;
        if variable.is_null() {
            return Ok(None);
        }
        let intent = Self::parse(variable["Items"]["surge"].as_str().unwrap_or_default());
        let intent =
            intent.with_context(|| format!("the Variable {}", facts::text::Text::new(path)))?;
        Ok(Some(Self { stored_at: variable["ModifyIndex"].as_u64().unwrap_or(0), ..intent }))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let value: Value = serde_json::from_str(text)?;
        ensure!(value["version"] == VERSION, "it has version {}, not {VERSION}", value["version"]);
        Ok(serde_json::from_value(value)?)
    }

    /// Returns false if the job has one already.
    pub async fn create(&mut self, api: &Api) -> Result<bool> {
        let items = json!({ "Items": { "surge": serde_json::to_string(self)? } });
        match api.put::<Value>(api.variable(&path(&self.job)).with("cas", 0), items).await {
            Err(error) if has_status(&error, StatusCode::CONFLICT) => Ok(false),
            stored => {
                self.stored_at = stored?["ModifyIndex"].as_u64().unwrap_or(0);
                Ok(true)
            }
        }
    }

    pub async fn delete(&self, api: &Api) -> Result<()> {
        match api.delete(api.variable(&path(&self.job)).with("cas", self.stored_at)).await {
            // Someone else has ended it, and the next has begun.
            Err(error) if has_status(&error, StatusCode::CONFLICT) => Ok(()),
            deleted => deleted,
        }
    }

    /// Whether the daemon that wrote it cannot be counted on to end it.
    pub async fn is_abandoned(&self, api: &Api) -> Result<bool> {
        Ok(now() > self.until || self.is_node_down(api).await?)
    }

    pub async fn is_node_down(&self, api: &Api) -> Result<bool> {
        let node = optional(api.get::<Node>(Route::to(&["node", &self.node])).await)?;
        Ok(node.is_none_or(|it| matches!(it.status.as_str(), "down" | "disconnected")))
    }
}
