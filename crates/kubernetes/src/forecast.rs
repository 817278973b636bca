//! Kubernetes's part of a dry run: which evictions would be accepted, and which pods can move.

use std::collections::BTreeSet;

use anyhow::Result;
use facts::text::{Text, listed, one_line};
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use model::cluster::{Eviction, Failure, Forecast, Life, StopStage, WorkloadForecast};
use tokio::sync::Semaphore;

use crate::client::{Session, ask, code_of};
use crate::evict::{How, remove};
use crate::node::Kubernetes;
use crate::placement::{self, Volumes};
use crate::pods;
use crate::replacements::owned_pods;
use crate::room::{self, Room};

/// A webhook that is silent costs each of them its whole timeout.
const MOST_AT_ONCE: usize = 32;

impl Kubernetes {
    pub async fn forecast(&self) -> Result<Forecast> {
        let session = self.session().await?;
        let node = ask(session.nodes().get(&session.node)).await?;
        let (pods, places) = (session.pods_on(&session.node).await?, Semaphore::new(MOST_AT_ONCE));
        let found =
            try_join_all(pods.iter().map(|pod| self.rehearse(pod, &node, &session, &places)))
                .await?;
        let (mut workloads, volumes): (Vec<WorkloadForecast>, Vec<Volumes>) =
            found.into_iter().unzip();

        let mut caveats = Vec::new();
        let mut room = Room::around(&session).await;
        for ((pod, workload), volumes) in pods.iter().zip(&mut workloads).zip(&volumes) {
            if workload.stays || pods::is_finished(pod) {
                continue;
            }
            caveats.extend(pods::finalizer_problem(pod).map(|it| format!("{it}; whether that happens in time is not checked, and a commanded drain aborts if not")));
            self.add_downtime(pod, workload, &session, &mut caveats).await?;
            if let Ok(known) = &mut room
                && pods::lineage(pod).is_some()
                && workload.pinned.is_none()
            {
                match known.place(pod, volumes).await {
                    Ok(lack) => workload.nowhere_to_go = lack,
                    Err(error) => room = Err(error),
                }
            }
        }
        caveats.push(match room {
            Ok(_) => room::UNCHECKED.to_owned(),
            Err(error) if code_of(&error) == Some(403) => {
                "whether other nodes have room is not checked: that needs deploy/kubernetes/replacements.yaml".to_owned()
            }
            Err(error) => format!("whether other nodes have room is not checked: {}", one_line(error)),
        });
        caveats.extend(self.shared_budgets(&pods));
        workloads.sort_by_key(|it| (it.stays, it.stage, it.name.clone()));
        Ok(Forecast { workloads, caveats, refusals: Vec::new() })
    }

    async fn rehearse(
        &self,
        pod: &Pod,
        node: &Node,
        session: &Session,
        places: &Semaphore,
    ) -> Result<(WorkloadForecast, Volumes)> {
        let workload = pods::workload(pod, &self.config);
        let mut forecast = WorkloadForecast {
            id: workload.id.clone(),
            name: workload.name.clone(),
            stage: workload.stage,
            stays: workload.stays,
            ..WorkloadForecast::default()
        };
        if workload.stays {
            return Ok((forecast, Volumes::new()));
        }
        let _place = places.acquire().await?;
        let volumes = placement::volumes(&session.client, pod).await?;
        if workload.life == Life::Running
            && let Eviction::Refused(reason) | Eviction::Failed(Failure { reason, .. }) =
                remove(&session.client, workload.id.as_str(), workload.name.as_str(), How::DryRun)
                    .await?
        {
            forecast.blocked = Some(reason);
        }
        forecast.pinned =
            placement::pinned(pod, &volumes, node).filter(|_| pods::controller(pod).is_some());
        forecast.data_at_risk =
            pods::has_empty_dir(pod).then(|| "its emptyDir is deleted".to_owned());
        Ok((forecast, volumes))
    }

    /// Says whether the pod would surge, and whether its owner would have no Ready pod for a while.
    async fn add_downtime(
        &self,
        pod: &Pod,
        forecast: &mut WorkloadForecast,
        session: &Session,
        caveats: &mut Vec<String>,
    ) -> Result<()> {
        let owned = match pods::lineage(pod).filter(|_| forecast.pinned.is_none()) {
            Some(lineage) => owned_pods(session, &lineage).await?,
            None => None,
        };
        let is_alone = owned.is_some_and(|it| it.wanted == 1);
        if !is_alone && !pods::workload(pod, &self.config).surges {
            return Ok(());
        }
        forecast.no_surge = match (&forecast.pinned, forecast.stage) {
            (Some(why), _) => Some(why.clone()),
            (_, StopStage::Move) => self.surge_forecast(session, pod, caveats).await?,
            _ => Some("it stops after the ordinary pods".to_owned()),
        };
        forecast.surge = forecast.no_surge.is_none();
        forecast.downtime = is_alone && !forecast.surge;
        // One more pod gives a budget room. Any other obstacle stays.
        let is_budget = async || {
            let answer =
                remove(&session.client, forecast.id.as_str(), forecast.name.as_str(), How::DryRun)
                    .await;
            matches!(answer, Ok(Eviction::Refused(_)))
        };
        if forecast.surge && forecast.blocked.is_some() && is_budget().await {
            forecast.blocked = None;
        }
        Ok(())
    }

    /// A rehearsed eviction takes nothing from a budget, so each of several replicas can pass.
    fn shared_budgets(&self, pods: &[Pod]) -> Option<String> {
        let moving = pods
            .iter()
            .map(|it| pods::workload(it, &self.config))
            .filter(|it| !it.stays && it.life == Life::Running);
        let mut seen = BTreeSet::new();
        let groups = moving.map(|it| it.exposure.replica_group).filter(|it| !it.is_empty());
        let shared: BTreeSet<String> = groups.filter(|it| !seen.insert(it.clone())).collect();
        let names = listed(shared.iter().map(|it| Text::new(it.trim_end_matches('-'))));
        (!names.is_empty()).then(|| format!("whether a budget lets the replicas of {names} go together is not checked: each may have to wait for a replacement"))
    }
}
