//! Decides whether an allocation can surge, scales its group up, and follows the extra allocation.

use std::time::Duration;

use anyhow::Result;
use facts::text::{Text, one_line};
use hyper::StatusCode;
use model::cluster::{Replacement, StopStage};
use model::surge::Surge;
use serde_json::{Value, json};

use super::end::{self, Step};
use super::intent::Intent;
use super::job::{Count, JobState, scale};
use crate::api::{Api, Rejection, Route, has_status, optional};
use crate::config::NomadConfig;
use crate::node::Nomad;
use crate::records::{Allocation, VolumeRequest};
use crate::succession::{JobAllocations, called};
use crate::{access, forecast};

const KEY: &str = "node_watcher_surge";
const NO_POLICY: &str = "the Nomad token lacks the policy of deploy/nomad-surge-policy.hcl";
/// How long after its drain's deadline a surge is left to the daemon that began it.
const MARGIN: Duration = Duration::from_secs(120);

/// The group's own setting, or else the job's.
pub fn setting(allocation: &Allocation) -> Result<Option<bool>, String> {
    let given = allocation.group().and_then(|it| it.meta.get(KEY)).or(allocation.job.meta.get(KEY));
    model::surge::setting(given)
        .map_err(|it| format!("{}: {KEY} is ignored: {it}", allocation.title()))
}

pub fn asks_for_surge(allocation: &Allocation, config: &NomadConfig) -> bool {
    allocation.stage(&config.stop_last) == StopStage::Move
        && setting(allocation).ok().flatten().unwrap_or(config.surge)
}

/// Why an allocation would not surge.
pub async fn forecast(api: &Api, old: &Allocation, config: &NomadConfig) -> Result<Option<String>> {
    if !asks_for_surge(old, config) {
        return Ok(Some(format!("its meta does not set {KEY}")));
    }
    let job = JobState::read(api, &old.job_name()).await?;
    if let Some(obstacle) = obstacle(old, &job).or(busy(old, &job)) {
        return Ok(Some(obstacle));
    }
    Ok((!access::may_scale(api).await?).then(|| NO_POLICY.to_owned()))
}

/// Why the group must never have one more allocation.
pub(super) fn obstacle(old: &Allocation, job: &JobState) -> Option<String> {
    let group =
        job.current.job.as_ref().filter(|it| !it.stop).and_then(|it| it.group(&old.task_group));
    let Some(group) = group else { return Some("its job has been stopped".to_owned()) };
    let is_shared = |it: &VolumeRequest| match it.kind.as_str() {
        _ if it.per_alloc || it.sticky => false,
        "csi" => {
            matches!(it.access_mode.as_str(), "multi-node-multi-writer" | "multi-node-reader-only")
        }
        _ => it.read_only,
    };
    let policy = &group.reschedule_policy;
    if let Some((name, _)) = group.volumes.iter().find(|(_, it)| !is_shared(it)) {
        Some(format!("its volume {} has a single writer, or is one allocation's", Text::new(name)))
    } else if group.ephemeral_disk.migrate || group.ephemeral_disk.sticky {
        Some("its disk is sticky, or migrates".to_owned())
    } else if group.scaling.as_ref().is_some_and(|it| it.max <= group.count) {
        Some("its count is at its scaling policy's maximum".to_owned())
    } else if !policy.unlimited && policy.attempts == 0 {
        // See `Step::Reschedule`.
        Some("its group is never rescheduled, so an extra allocation that failed could not be removed".to_owned())
    } else {
        None
    }
}

/// Why it cannot have one just now. Scaling makes a new version of the job, which Nomad would roll
/// out to every allocation that has an older one.
pub(super) fn busy(old: &Allocation, job: &JobState) -> Option<String> {
    let current = job.current.job.as_ref()?;
    let count = current.group(&old.task_group)?.count;
    let is_behind = |it: &Allocation| it.stays() && it.job_version != current.version;
    if job.active_deployment().is_some() {
        Some("Nomad does not scale a job during a deployment".to_owned())
    } else if job.current.allocations.iter().any(is_behind) {
        Some(
            "some of its job's allocations are of an older version, and scaling would restart them"
                .to_owned(),
        )
    } else if job.healthy(&old.task_group) != count || job.counted(&old.task_group).count() != count
    {
        Some("not all of its group is healthy".to_owned())
    } else {
        None
    }
}

impl Nomad {
    pub async fn surge(&self, id: &str, time_left: Option<Duration>) -> Result<Surge> {
        let (api, identity) = self.open().await?;
        let old = optional(api.get::<Allocation>(Route::to(&["allocation", id])).await)?;
        let Some(old) = old.filter(|it| it.node_id == identity.node) else {
            return Ok(Surge::None);
        };
        let looked = async {
            let intent = Intent::of_job(&api, &old.job_name()).await?;
            let job = JobState::read(&api, &old.job_name()).await?;
            match (intent, time_left) {
                (Some(own), Some(_)) if own.allocation == id => {
                    follow(&api, &own, &old, &job).await
                }
                (Some(own), None) if own.allocation == id => Ok(returning(&own, &job)),
                (_, None) => Ok(Surge::None),
                (Some(other), _) => await_turn(&api, &other, &old, &job).await,
                (None, Some(time_left)) => begin(&api, &old, &job, time_left).await,
            }
        };
        match (looked.await, time_left) {
            (Err(error), Some(_)) if has_status(&error, StatusCode::FORBIDDEN) => {
                Ok(Surge::Impossible(NO_POLICY.to_owned()))
            }
            (Err(error), None) if has_status(&error, StatusCode::FORBIDDEN) => Ok(Surge::None),
            (looked, _) => looked,
        }
    }
}

fn starting(state: impl Into<String>) -> Surge {
    Surge::UnderWay(Replacement::Starting(state.into()))
}

fn returning(intent: &Intent, job: &JobState) -> Surge {
    Surge::Returning(match end::next_step(intent, job) {
        Step::Wait(reason) => reason,
        _ => "the extra allocation is being removed".to_owned(),
    })
}

async fn await_turn(api: &Api, other: &Intent, old: &Allocation, job: &JobState) -> Result<Surge> {
    if let Some(obstacle) = obstacle(old, job).filter(|_| other.group != old.task_group) {
        return Ok(Surge::Impossible(obstacle));
    }
    if other.node != old.node_id && other.is_abandoned(api).await? {
        end::end(api, other, None).await?;
    }
    Ok(starting("waits for another surge of its job"))
}

async fn begin(api: &Api, old: &Allocation, job: &JobState, time_left: Duration) -> Result<Surge> {
    if let Some(obstacle) = obstacle(old, job) {
        return Ok(Surge::Impossible(obstacle));
    }
    let Some(current) = &job.current.job else { return Ok(Surge::None) };
    if let Some(reason) = busy(old, job) {
        // The last surge's scaling down is a deployment too.
        let is_settling = job.is_made_by_a_surge(current.version)
            && job
                .deployment
                .as_ref()
                .is_some_and(|it| it.is_active() || it.job_version < current.version);
        return Ok(if is_settling {
            starting("waits for the end of its job's last surge")
        } else {
            Surge::Impossible(reason)
        });
    }
    let count = current.group(&old.task_group).map_or(0, |it| it.count);
    // A token that may not plan finds a lack of room by trying.
    if let Ok(Some(objection)) = rehearse(api, old, count + 1).await {
        return Ok(objection);
    }
    let mut intent = Intent {
        node: old.node_id.clone(),
        allocation: old.id.clone(),
        job: old.job_name(),
        group: old.task_group.clone(),
        count,
        job_version: current.version,
        job_index: current.job_modify_index,
        ..Intent::lasting(time_left + MARGIN)
    };
    match intent.create(api).await? {
        true => scale_up(api, &intent).await,
        false => Ok(starting("waits for another surge of its job")),
    }
}

/// Has the scheduler plan the job with the new count.
async fn rehearse(api: &Api, old: &Allocation, count: usize) -> Result<Option<Surge>> {
    let route =
        |parts: &[&str]| Route::to(&[&["job", &old.job_id], parts].concat()).within(&old.namespace);
    let mut job: Value = api.get(route(&[])).await?;
    let groups = job["TaskGroups"].as_array_mut().into_iter().flatten();
    groups.filter(|it| it["Name"] == old.task_group).for_each(|it| it["Count"] = count.into());
    let plan: Value = api.put(route(&["plan"]), json!({ "Job": job })).await?;
    let mut updates = plan["Annotations"]["DesiredTGUpdates"].as_object().into_iter().flatten();
    if updates.any(|(_, it)| it["DestructiveUpdate"].as_u64() > Some(0)) {
        return Ok(Some(Surge::Impossible(
            "scaling would restart some of its job's allocations".to_owned(),
        )));
    }
    Ok(plan["FailedTGAllocs"]
        .get(&old.task_group)
        .map(|it| Surge::NoRoom(forecast::why(it, &old.node_id))))
}

async fn scale_up(api: &Api, intent: &Intent) -> Result<Surge> {
    let Err(error) = scale(api, intent, intent.count + 1, intent.job_index).await else {
        return Ok(starting(format!("its group's count is {} for now", intent.count + 1)));
    };
    // After any other error the job may have been scaled all the same.
    let refusal = error.downcast_ref::<Rejection>().filter(|it| it.is_final());
    let Some(refusal) = refusal.map(|it| one_line(&it.text)) else { return Err(error) };
    intent.delete(api).await?;
    Ok(Surge::Impossible(match has_status(&error, StatusCode::FORBIDDEN) {
        true => NO_POLICY.to_owned(),
        false => format!("Nomad does not scale its job: {refusal}"),
    }))
}

async fn follow(api: &Api, intent: &Intent, old: &Allocation, job: &JobState) -> Result<Surge> {
    let is_unchanged =
        job.current.job.as_ref().is_some_and(|it| it.job_modify_index == intent.job_index);
    Ok(match job.count(intent) {
        Count::NotRaised if is_unchanged => return scale_up(api, intent).await,
        Count::NotRaised => starting("its group is being scaled"),
        Count::Raised => Surge::UnderWay(extra(intent, old, job)),
        Count::Back | Count::Superseded(_) => {
            Surge::Impossible("someone else has changed its job meanwhile".to_owned())
        }
    })
}

/// The state of the allocation that the surge has added.
pub(super) fn extra(intent: &Intent, old: &Allocation, job: &JobState) -> Replacement {
    let is_new = |it: &&Allocation| it.create_index > intent.job_index && it.node_id != old.node_id;
    let Some(new) = job.counted(&intent.group).filter(is_new).max_by_key(|it| it.create_index)
    else {
        return Replacement::Unplaceable(
            "Nomad has found no node for one more allocation".to_owned(),
        );
    };
    let name = called(new);
    match new.deployment_status.healthy {
        _ if !new.stays() => Replacement::Unhealthy(format!("{name} has failed")),
        Some(false) => Replacement::Unhealthy(format!("{name} is unhealthy")),
        _ if !JobAllocations::is_healthy(new) => {
            Replacement::Starting(format!("{name} is not yet healthy"))
        }
        // The count could not go back during it.
        _ if job.active_deployment().is_some() => {
            Replacement::Starting(format!("{name} is healthy, and its deployment has yet to end"))
        }
        _ => Replacement::Healthy(format!("{name} is healthy")),
    }
}
