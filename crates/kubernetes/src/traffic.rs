//! The two ways in which traffic leaves: a pod's readiness gate, and the node's exclusion label.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use facts::text::Text;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::api::Patch;
use model::cluster::{ClusterWorkload, Eviction, Life};
use model::traffic::{Target, Withdrawal, WithdrawalOptions};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::client::{MANAGER, Session, as_ours, ask};
use crate::evict::{How, remove};
use crate::node::Kubernetes;
use crate::pods::{self, GATE, find};
use crate::replacements::owned_pods;
use crate::{hold, surge};

/// Its value tells ours from other people's.
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// For kubelet to turn the gate into Ready, and then for the budget to count that.
const TIMEOUT: Duration = Duration::from_secs(10);
const RECOUNT: Duration = Duration::from_secs(1);

pub fn excluded(node: &Node) -> Option<bool> {
    node.labels().get(EXCLUDED).map(|value| value == MANAGER)
}

impl Kubernetes {
    pub async fn objection(
        &self,
        target: &Target,
        options: WithdrawalOptions,
    ) -> Result<Option<Withdrawal>> {
        let session = self.session().await?;
        if let refusal @ (Eviction::Refused(_) | Eviction::Failed(_)) =
            dry_run(&session, target).await?
        {
            return Ok(Some(refusal.into()));
        }
        if options.last
            && let Some(need) = need(&session, target).await?
        {
            return Ok(Some(Withdrawal::Last(need)));
        }
        let is_held = hold::would_be_held(&session.client, target.name.as_str()).await;
        Ok(is_held.then_some(Withdrawal::Delegated))
    }

    pub async fn open_gate(&self, uid: &str, name: &str) -> Result<()> {
        set_gate(&self.session().await?, uid, name, true).await
    }

    /// A rehearsal reserves nothing, so gates are shut one at a time, and the budget is asked again
    /// afterwards: another node may have counted on the same room.
    pub async fn shut_gate(
        &self,
        target: &Target,
        options: WithdrawalOptions,
    ) -> Result<Withdrawal> {
        let session = self.session().await?;
        let (uid, name) = (target.id.as_str(), target.name.as_str());
        let made = |from: &[&str]| Withdrawal::Made {
            from: from.iter().map(|it| (*it).to_owned()).collect(),
            failures: Vec::new(),
        };
        let mut _alone = None;
        if options.budget {
            _alone = Some(self.shutting.lock().await);
            if let refusal @ (Eviction::Refused(_) | Eviction::Failed(_)) =
                dry_run(&session, target).await?
            {
                return Ok(refusal.into());
            }
        }
        set_gate(&session, uid, name, false).await?;
        until_ready_is(&session, name, false).await?;
        if options.budget {
            sleep(RECOUNT).await;
            match dry_run(&session, target).await? {
                // Such a budget lets a Ready pod go, and never one that is not.
                Eviction::Refused(reason) if reason.contains("needs 0 healthy") => {
                    set_gate(&session, uid, name, true).await?;
                    until_ready_is(&session, name, true).await?;
                    return Ok(made(&[]));
                }
                refusal @ (Eviction::Refused(_) | Eviction::Failed(_)) => return Ok(refusal.into()),
                _ => {}
            }
        }
        Ok(made(&["its Services"]))
    }

    pub async fn exclude(&self, force: bool) -> Result<Eviction> {
        let session = self.session().await?;
        let pods = session.pods_on(&session.node).await?;
        let mut workloads: Vec<_> =
            pods.iter().map(|pod| pods::workload(pod, &self.config)).collect();
        workloads.retain(|it| !force && !it.stage.is_late() && it.life == Life::Running);
        let is_awaiting_surge = |it: &&ClusterWorkload| {
            it.surges
                && !pods.iter().any(|pod| pods::title(pod) == it.name && surge::is_settled(pod))
        };
        if let Some(workload) = workloads.iter().find(is_awaiting_surge) {
            return Ok(Eviction::Refused(format!("{} has no new instance yet", workload.name)));
        }
        let mut replica_group = BTreeSet::new();
        if let Some(second) = workloads.iter().find(|it| {
            !it.exposure.replica_group.is_empty()
                && !replica_group.insert(&it.exposure.replica_group)
        }) {
            return Ok(Eviction::Refused(format!("{} has a replica here", second.name)));
        }
        for workload in &workloads {
            let answer =
                remove(&session.client, workload.id.as_str(), workload.name.as_str(), How::DryRun)
                    .await?;
            if answer != Eviction::Accepted {
                return Ok(Eviction::Refused(format!("{} cannot be spared yet", workload.name)));
            }
        }
        label(&session, None, json!(MANAGER)).await.map(|()| Eviction::Accepted)
    }

    pub async fn include(&self) -> Result<()> {
        label(&self.session().await?, Some(true), Value::Null).await
    }
}

async fn label(session: &Session, only_if: Option<bool>, value: Value) -> Result<()> {
    let node = ask(session.nodes().get(&session.node)).await?;
    if excluded(&node) != only_if {
        return Ok(());
    }
    let metadata =
        json!({ "resourceVersion": node.resource_version(), "labels": { EXCLUDED: value } });
    let patch = Patch::Merge(json!({ "metadata": metadata }));
    ask(session.nodes().patch(&session.node, &as_ours(), &patch)).await.map(drop)
}

/// Why the pod had better go on serving: it has replicas, and none of them serves yet.
async fn need(session: &Session, target: &Target) -> Result<Option<String>> {
    let (pods, name) = find(&session.client, target.name.as_str())?;
    let pod = ask(pods.get_opt(name)).await?.filter(|it| pods::has_condition(it, "Ready"));
    let Some(lineage) = pod.and_then(|it| pods::lineage(&it)) else { return Ok(None) };
    let Some(owned_pods) = owned_pods(session, &lineage).await?.filter(|it| it.wanted > 1) else {
        return Ok(None);
    };
    let serves = |it: &Pod| {
        it.name_any() != name
            && it.metadata.deletion_timestamp.is_none()
            && pods::has_condition(it, "Ready")
    };
    let need = format!("it is the last Ready pod of {}", Text::new(&lineage.owner));
    Ok((!owned_pods.pods.iter().any(serves)).then_some(need))
}

async fn dry_run(session: &Session, target: &Target) -> Result<Eviction> {
    remove(&session.client, target.id.as_str(), target.name.as_str(), How::DryRun).await
}

async fn set_gate(session: &Session, uid: &str, name: &str, open: bool) -> Result<()> {
    let (pods, name) = find(&session.client, name)?;
    let (status, reason) = if open { ("True", "InService") } else { ("False", "NodeDraining") };
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let condition =
        json!({ "type": GATE, "status": status, "reason": reason, "lastTransitionTime": now });
    let patch = json!({ "metadata": { "uid": uid }, "status": { "conditions": [condition] } });
    ask(pods.patch_status(name, &as_ours(), &Patch::Strategic(patch))).await.map(drop)
}

async fn until_ready_is(session: &Session, name: &str, ready: bool) -> Result<()> {
    let ((pods, name), give_up) = (find(&session.client, name)?, Instant::now() + TIMEOUT);
    while ask(pods.get_opt(name))
        .await?
        .is_some_and(|it| pods::has_condition(&it, "Ready") != ready)
    {
        ensure!(Instant::now() < give_up, "kubelet has not taken note of its readiness gate");
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}
