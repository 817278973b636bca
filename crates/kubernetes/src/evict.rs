//! Evictions, real and rehearsed.

use anyhow::{Context, Result};
use facts::text::one_line;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, EvictParams, ListParams, PostParams, Preconditions};
use model::cluster::{Eviction, Forecast, Life, WorkloadForecast};

use crate::client::{Session, ask, code_of};
use crate::node::Kubernetes;
use crate::pods;

pub(crate) enum How {
    Evict,
    DryRun,
    /// Past any budget.
    Delete,
}

impl Kubernetes {
    pub async fn evict(&self, uid: &str, name: &str, force: bool) -> Result<Eviction> {
        remove(&self.session().await?, uid, name, if force { How::Delete } else { How::Evict })
            .await
    }

    pub async fn forecast(&self) -> Result<Forecast> {
        let session = self.session().await?;
        let here = ListParams::default().fields(&format!("spec.nodeName={}", session.node));
        let mut forecast = Forecast::default();
        for pod in ask(Api::<Pod>::all(session.client.clone()).list(&here)).await? {
            let workload = pods::workload(&pod, &self.config);
            let mut blocked = None;
            if !workload.stays && workload.life == Life::Running {
                let answer =
                    remove(&session, workload.id.as_str(), workload.name.as_str(), How::DryRun)
                        .await?;
                if let Eviction::Refused(reason) = answer {
                    blocked = Some(reason);
                }
            }
            let loses_data = !workload.stays && pods::has_empty_dir(&pod);
            forecast.refusals.extend(workload.objection);
            forecast.workloads.push(WorkloadForecast {
                id: workload.id,
                name: workload.name,
                stage: workload.stage,
                stays: workload.stays,
                blocked,
                data_at_risk: loses_data.then(|| "its emptyDir is deleted".to_owned()),
                ..WorkloadForecast::default()
            });
        }
        forecast.workloads.sort_by_key(|it| (it.stays, it.stage, it.name.clone()));
        forecast.caveats.push("whether other nodes have room is not checked".to_owned());
        Ok(forecast)
    }
}

pub(crate) async fn remove(session: &Session, uid: &str, name: &str, how: How) -> Result<Eviction> {
    let (namespace, name) = name.split_once('/').context("it is no pod that the API lists")?;
    let pods: Api<Pod> = Api::namespaced(session.client.clone(), namespace);
    // A StatefulSet's next pod has the same name.
    let preconditions = Some(Preconditions { uid: Some(uid.to_owned()), resource_version: None });
    let dry_run = matches!(how, How::DryRun);
    let delete = DeleteParams { preconditions, dry_run, ..DeleteParams::default() };
    let removed = match how {
        How::Delete => ask(pods.delete(name, &delete)).await.map(drop),
        How::Evict | How::DryRun => {
            let post_options = PostParams { dry_run, field_manager: None };
            ask(pods.evict(name, &EvictParams { delete_options: Some(delete), post_options }))
                .await
                .map(drop)
        }
    };
    let Err(error) = removed else { return Ok(Eviction::Accepted) };
    let says = |words: &str| error.to_string().contains(words);
    match code_of(&error) {
        Some(404) => Ok(Eviction::Accepted),
        Some(409) if says("UID") => Ok(Eviction::Accepted),
        Some(429) => Ok(Eviction::Refused(one_line(error))),
        Some(500) if says("more than one PodDisruptionBudget") => {
            Ok(Eviction::Refused(one_line(error)))
        }
        Some(_) if says("denied") || says("disruption budget") || says("being terminated") => {
            Ok(Eviction::Refused(one_line(error)))
        }
        _ => Err(error),
    }
}
