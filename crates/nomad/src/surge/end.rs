//! Puts a group's count back. Anyone may do it, and twice: each step is judged afresh from the job,
//! and Nomad refuses the scaling if the job has changed since it was read.

use std::time::Duration;

use anyhow::Result;
use facts::text::{Text, one_line};
use fleet::surge::{Ending, Withdrawer};
use futures_util::future::join_all;
use model::traffic::Target;
use serde_json::{Value, json};

use super::intent::{Intent, now};
use super::job::{Count, JobState, scale};
use crate::api::{Api, Route};
use crate::evict::until_evaluated;
use crate::node::Nomad;
use crate::records::Allocation;
use crate::succession::{JobAllocations, called};

/// A request to scale up may still be on its way for this many seconds.
const IN_FLIGHT: u64 = 30;
const MOST_STEPS: usize = 6;
/// How many times an extra allocation is looked at, half a second apart, until it has ended.
const MOST_LOOKS: usize = 20;

#[derive(Debug, PartialEq)]
pub enum Step {
    Wait(String),
    /// The allocation with the highest index has failed. Scaling down would pass over it, and stop a
    /// healthy one in its place.
    Reschedule,
    /// Nomad does not scale during a deployment, and ours would wait for its progress deadline.
    FailDeployment(String),
    /// With the id of the healthy allocation that this stops.
    ScaleDown(Option<String>),
    Done,
    Leave(String),
}

pub fn next_step(intent: &Intent, job: &JobState) -> Step {
    match job.count(intent) {
        Count::Raised => {}
        Count::NotRaised if now() < intent.since + IN_FLIGHT => {
            return Step::Wait("it may yet be raised".to_owned());
        }
        Count::NotRaised | Count::Back => return Step::Done,
        Count::Superseded(count) => {
            return Step::Leave(format!(
                "someone else has changed the job, so it stays at {count}"
            ));
        }
    }
    // The scheduler has yet to replace it, and would do so in the same plan that stops the extra one.
    let is_leaving = |it: &Allocation| {
        it.task_group == intent.group
            && it.desired_status == "run"
            && matches!(it.client_status.as_str(), "pending" | "running")
            && (it.desired_transition.migrate || job.down_node.as_ref() == Some(&it.node_id))
    };
    if job.current.allocations.iter().any(is_leaving) {
        return Step::Wait("Nomad has yet to replace the old allocation".to_owned());
    }
    let counted: Vec<&Allocation> = job.counted(&intent.group).collect();
    let dropped =
        counted.iter().max_by_key(|it| it.index()).filter(|_| counted.len() > intent.count);
    let serving = dropped.filter(|it| JobAllocations::is_healthy(it));
    let others = job.healthy(&intent.group) - usize::from(serving.is_some());
    match dropped {
        Some(it) if !it.stays() && !it.desired_transition.force_reschedule => {
            return Step::Reschedule;
        }
        Some(it)
            if it.stays()
                && it.deployment_status.healthy != Some(false)
                && others < intent.count =>
        {
            let (name, count) = (called(it), intent.count);
            return Step::Wait(format!(
                "Nomad would stop {name}, and {others} of the {count} others are healthy"
            ));
        }
        _ => {}
    }
    match job.active_deployment() {
        Some(it) if serving.is_none() && it.job_version == intent.job_version + 1 => {
            Step::FailDeployment(it.id.clone())
        }
        Some(_) => Step::Wait("its job is in a deployment".to_owned()),
        None => Step::ScaleDown(serving.map(|it| it.id.clone())),
    }
}

/// Goes as far as it can now. Without a `withdrawer`, the extra allocation is left to its own node.
pub async fn end(
    api: &Api,
    intent: &Intent,
    withdrawer: Option<&dyn Withdrawer>,
) -> Result<Ending> {
    let mut withdrawn = None;
    let ending = take_steps(api, intent, withdrawer, &mut withdrawn).await;
    if let Some((id, withdrawer)) = withdrawn.zip(withdrawer) {
        let has_stopped = matches!(ending, Ok(Ending::Over(_))) && until_ended(api, &id).await;
        withdrawer.release(&Text::new(id), has_stopped).await;
    }
    if matches!(ending, Ok(Ending::Over(_))) {
        intent.delete(api).await?;
    }
    ending
}

async fn take_steps(
    api: &Api,
    intent: &Intent,
    withdrawer: Option<&dyn Withdrawer>,
    withdrawn: &mut Option<String>,
) -> Result<Ending> {
    let (namespace, id) = &intent.job;
    let subject = format!("The count of {}.{}", Text::new(id), Text::new(&intent.group));
    let evaluate = async |force: bool| {
        let request = json!({ "JobID": id, "EvalOptions": { "ForceReschedule": force } });
        api.put::<Value>(Route::to(&["job", id, "evaluate"]).within(namespace), request).await
    };
    for _ in 0..MOST_STEPS {
        let down_node = intent.is_node_down(api).await?.then(|| intent.node.clone());
        let job = JobState { down_node, ..JobState::read(api, &intent.job).await? };
        let evaluation = match next_step(intent, &job) {
            Step::Wait(reason) => {
                return Ok(Ending::Pending(format!("{subject} has yet to go back: {reason}")));
            }
            Step::Leave(reason) => {
                return Ok(Ending::Over(format!("{subject} is not put back: {reason}")));
            }
            Step::Done => {
                // Nomad replaces a failed allocation even beyond the count, until it looks again.
                if job.counted(&intent.group).filter(|it| it.stays()).count() > intent.count {
                    let _ = evaluate(false).await;
                }
                return Ok(Ending::Over(format!("{subject} is {} again", intent.count)));
            }
            Step::Reschedule => evaluate(true).await?,
            Step::FailDeployment(deployment) => {
                let route = Route::to(&["deployment", "fail", &deployment]).within(namespace);
                api.put(route, json!({ "DeploymentID": deployment })).await?
            }
            Step::ScaleDown(serving) => {
                if let (Some(extra), Some(withdrawer), None) = (serving, withdrawer, &withdrawn) {
                    withdraw(api, withdrawn.insert(extra), withdrawer).await?;
                    continue;
                }
                let job_index = job.current.job.map_or(0, |it| it.job_modify_index);
                scale(api, intent, intent.count, job_index).await?
            }
        };
        let _ = until_evaluated(api, &evaluation).await;
    }
    Ok(Ending::Pending(format!("{subject} has yet to go back: its job keeps changing")))
}

/// With a `shutdown_delay`, the daemon on its own node has the time to do this, and the sockets too.
async fn withdraw(api: &Api, id: &str, withdrawer: &dyn Withdrawer) -> Result<()> {
    let extra: Allocation = api.get(Route::to(&["allocation", id])).await?;
    let (exposure, _) = extra.exposure();
    if exposure.delay.is_zero() {
        let (id, name) = (Text::new(id), extra.title());
        withdrawer
            .withdraw(&Target { id, name, is_workload: true, processes: Vec::new(), exposure })
            .await;
    }
    Ok(())
}

async fn until_ended(api: &Api, id: &str) -> bool {
    for _ in 0..MOST_LOOKS {
        match api.get::<Allocation>(Route::to(&["allocation", id])).await {
            Ok(it) if it.has_ended() => return true,
            Ok(it) if !it.stays() && it.group().is_some_and(|group| group.delay() > 0) => break,
            _ => tokio::time::sleep(Duration::from_millis(500)).await,
        }
    }
    false
}

fn or_pending(ending: Result<Ending>) -> Ending {
    ending
        .unwrap_or_else(|it| Ending::Pending(format!("A surge cannot be ended: {}", one_line(it))))
}

/// For the controller: the surges of nodes that are down, or whose drains are long over.
pub async fn end_abandoned(api: &Api) -> Result<Vec<Ending>> {
    let one = async |intent: Result<Intent>| {
        let intent = intent?;
        match intent.is_abandoned(api).await? {
            true => end(api, &intent, None).await.map(Some),
            false => Ok(None),
        }
    };
    let endings = join_all(Intent::all(api).await?.into_iter().map(one)).await;
    Ok(endings.into_iter().filter_map(Result::transpose).map(or_pending).collect())
}

impl Nomad {
    pub async fn end_surges(
        &self,
        is_kept: &(dyn Fn(&Text) -> bool + Sync),
        withdrawer: &dyn Withdrawer,
    ) -> Result<Vec<Ending>> {
        let (api, identity) = self.open().await?;
        let mut own: Vec<Intent> = Intent::all(&api).await?.into_iter().flatten().collect();
        own.retain(|it| it.node == identity.node && !is_kept(&Text::new(&it.allocation)));
        let endings = join_all(own.iter().map(|it| end(&api, it, Some(withdrawer)))).await;
        Ok(endings.into_iter().map(or_pending).collect())
    }
}
