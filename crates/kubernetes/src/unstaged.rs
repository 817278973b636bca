//! Takes a volume out of the Node's `volumesInUse` as soon as kubelet has unstaged it and the daemon
//! has proven it gone. kubelet would do the same at its next report, up to ten seconds later.

use anyhow::Result;
use facts::claim::Claim;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::Patch;
use model::cluster::Unstaged;
use serde_json::json;

use crate::client::{Session, as_ours, ask};
use crate::node::Kubernetes;
use crate::{attachments, placement, pods};

impl Kubernetes {
    /// It changes nothing if the Node has changed since `node` was read.
    pub(crate) async fn report_unstaged(
        &self,
        session: &Session,
        node: &Node,
        unstaged: &[Unstaged],
    ) -> Result<()> {
        if still_in_use(node, unstaged, &[]).is_none() {
            return Ok(());
        }
        let Some(left) = still_in_use(node, unstaged, &self.wanted_claims(session).await?) else {
            return Ok(());
        };
        let patch = json!({
            "metadata": { "resourceVersion": node.resource_version() },
            "status": { "volumesInUse": left },
        });
        ask(session.nodes().patch_status(&session.node, &as_ours(), &Patch::Merge(patch))).await?;
        Ok(())
    }

    /// kubelet lists a volume before it mounts it, so the entry of a pod that may yet start stays.
    async fn wanted_claims(&self, session: &Session) -> Result<Vec<Claim>> {
        let mut wanted = Vec::new();
        for pod in session.pods_on(&session.node).await?.iter().filter(|it| !pods::is_finished(it))
        {
            let known = self.volumes.lock().await.get(&pod.uid().unwrap_or_default()).cloned();
            let volumes = match known {
                Some(volumes) => volumes,
                None => placement::volumes(&session.client, pod).await?,
            };
            wanted.extend(attachments::claims(&volumes));
        }
        Ok(wanted)
    }
}

/// What is to remain of `volumesInUse`, or None if all of it is.
pub(crate) fn still_in_use(
    node: &Node,
    unstaged: &[Unstaged],
    wanted: &[Claim],
) -> Option<Vec<String>> {
    let listed = node.status.as_ref()?.volumes_in_use.as_ref()?;
    let is_unstaged = |claim: &Claim| {
        let mut own = unstaged.iter().filter(|it| it.claim.is(claim)).peekable();
        own.peek().is_some()
            && own.all(|it| it.staging_metadata.as_path().try_exists().is_ok_and(|exists| !exists))
    };
    let is_free = |name: &&String| {
        attachments::claim_of(name)
            .is_some_and(|claim| is_unstaged(&claim) && !wanted.iter().any(|it| it.is(&claim)))
    };
    let left: Vec<String> = listed.iter().filter(|name| !is_free(name)).cloned().collect();
    (left.len() < listed.len()).then_some(left)
}
