//! A job as a surge reads it: its allocations, its deployment, and who has changed it.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::intent::Intent;
use crate::api::{Api, Route, optional};
use crate::records::{Allocation, Job, nullable};
use crate::succession::JobAllocations;
use crate::view::Name;
use crate::watch;

/// The key in the meta of our scaling events.
const OURS: &str = "node-watcher";

#[derive(Clone, Default)]
pub struct JobState {
    pub current: JobAllocations,
    /// The latest, if it is of this job and not of a purged one of the same name.
    pub deployment: Option<Deployment>,
    /// Of each group, the newest first.
    pub events: BTreeMap<String, Vec<ScalingEvent>>,
    pub versions: Vec<Job>,
    /// The node that is being drained, if it is down. Its allocations read as healthy for a moment.
    pub down_node: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Deployment {
    #[serde(rename = "ID")]
    pub id: String,
    pub status: String,
    pub job_version: u64,
    pub job_create_index: u64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ScalingEvent {
    /// It equals the submit time of the job version that it made.
    pub time: i64,
    /// None for one that changed nothing.
    pub count: Option<usize>,
    #[serde(deserialize_with = "nullable")]
    pub meta: BTreeMap<String, Value>,
}

/// What has become of the count that an intent was to raise.
#[derive(Debug, PartialEq)]
pub enum Count {
    NotRaised,
    Raised,
    /// It is as before, whoever made it so, or the group is gone.
    Back,
    /// Someone else has set it, or has submitted the job with it.
    Superseded(usize),
}

impl Deployment {
    pub fn is_active(&self) -> bool {
        !matches!(self.status.as_str(), "successful" | "failed" | "cancelled")
    }
}

impl JobState {
    pub async fn read(api: &Api, name @ (namespace, id): &Name) -> Result<Self> {
        let route = |part: &str| Route::to(&["job", id, part]).within(namespace);
        let (current, _) = watch::job_allocations(api, name, |route| route).await?;
        let Some(job) = &current.job else { return Ok(Self::default()) };
        let deployment: Option<Deployment> = api.get(route("deployment")).await?;
        let deployment = deployment.filter(|it| it.job_create_index == job.create_index);
        let mut scale: Value = optional(api.get(route("scale")).await)?.unwrap_or_default();
        let mut events = BTreeMap::new();
        for (group, status) in scale["TaskGroups"].as_object_mut().into_iter().flatten() {
            events.insert(group.clone(), nullable(status["Events"].take())?);
        }
        let mut history: Value = optional(api.get(route("versions")).await)?.unwrap_or_default();
        let versions = nullable(history["Versions"].take())?;
        Ok(Self { current, deployment, events, versions, down_node: None })
    }

    pub fn active_deployment(&self) -> Option<&Deployment> {
        self.deployment.as_ref().filter(|it| it.is_active())
    }

    /// The scaling event that made a version of the job.
    fn event_of(&self, version: &Job) -> Option<&ScalingEvent> {
        self.events.values().flatten().find(|it| it.time == version.submit_time)
    }

    pub fn is_made_by_a_surge(&self, version: u64) -> bool {
        let version = self.versions.iter().find(|it| it.version == version);
        version.and_then(|it| self.event_of(it)).is_some_and(|it| it.meta.contains_key(OURS))
    }

    pub fn count(&self, intent: &Intent) -> Count {
        let job = self.current.job.as_ref().filter(|it| it.create_index <= intent.job_index);
        let Some((job, group)) = job.and_then(|it| Some((it, it.group(&intent.group)?))) else {
            return Count::Back;
        };
        if job.job_modify_index == intent.job_index {
            return Count::NotRaised;
        }
        let latest =
            self.events.get(&intent.group).into_iter().flatten().find(|it| it.count.is_some());
        let is_ours = latest.is_some_and(|it| it.meta.get(OURS) == Some(&json!(intent.id())));
        // Scaling another group, or stopping the job, says nothing about this count.
        let is_neutral = |number: u64| {
            let version = self.versions.iter().find(|it| it.version == number);
            version.is_some_and(|it| it.stop || self.event_of(it).is_some())
        };
        match group.count {
            count if count == intent.count => Count::Back,
            count if count != intent.count + 1 => Count::Superseded(count),
            _ if is_ours && (intent.job_version + 2..=job.version).all(is_neutral) => Count::Raised,
            // Nomad records the event a moment after the job.
            _ if job.version == intent.job_version + 1 && self.event_of(job).is_none() => {
                Count::NotRaised
            }
            count => Count::Superseded(count),
        }
    }

    /// The allocations that Nomad counts against a group's count: those that are meant to run, and
    /// those that have failed and have no replacement yet.
    pub fn counted<'a>(&'a self, group: &'a str) -> impl Iterator<Item = &'a Allocation> {
        let of_group = self.current.allocations.iter().filter(move |it| it.task_group == group);
        of_group.filter(|it| it.stays() || it.has_failed_unreplaced())
    }

    pub fn healthy(&self, group: &str) -> usize {
        self.counted(group).filter(|it| JobAllocations::is_healthy(it)).count()
    }
}

/// Nomad refuses it if the job has changed since `job_index`. Returns the evaluation.
pub async fn scale(api: &Api, intent: &Intent, count: usize, job_index: u64) -> Result<Value> {
    let (namespace, id) = &intent.job;
    let message = match count > intent.count {
        true => "node-watcher: one more, while an allocation moves",
        false => "node-watcher: back to the count from before an allocation moved",
    };
    let request = json!({
        "Count": count, "Target": { "Group": intent.group }, "JobModifyIndex": job_index,
        "Message": message, "Meta": { OURS: intent.id() },
    });
    api.put(Route::to(&["job", id, "scale"]).within(namespace), request).await
}
