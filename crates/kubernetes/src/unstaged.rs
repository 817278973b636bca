//! Takes a volume out of the Node's `volumesInUse` as soon as kubelet has unstaged it and the daemon
//! has proven it gone. kubelet would do the same at its next report, up to ten seconds later.

use anyhow::Result;
use facts::claim::Claim;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::api::Patch;
use model::cluster::Unstaged;
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::client::{Session, as_ours, ask};
use crate::node::Kubernetes;
use crate::placement::Volumes;
use crate::session::FILE_TIMEOUT;
use crate::{attachments, placement, pods};

impl Kubernetes {
    /// It changes nothing if the Node has changed since `node` was read.
    pub(crate) async fn report_unstaged(
        &self,
        session: &Session,
        node: &Node,
        unstaged: &[Unstaged],
    ) -> Result<()> {
        let claims: Vec<Claim> = unstaged.iter().map(|it| it.claim.clone()).collect();
        if still_in_use(node, &claims, &[]).is_none() {
            return Ok(());
        }
        let Some(wanted) = self.wanted_claims(session).await? else { return Ok(()) };
        // kubelet's disk may stall, and this thread keeps the drain's deadline.
        let unstaged = unstaged.to_vec();
        let checked = timeout(FILE_TIMEOUT, spawn_blocking(move || not_staged_again(&unstaged)));
        let Ok(Ok(free)) = checked.await else { return Ok(()) };
        let Some(left) = still_in_use(node, &free, &wanted) else { return Ok(()) };
        let patch = json!({
            "metadata": { "resourceVersion": node.resource_version() },
            "status": { "volumesInUse": left },
        });
        ask(session.nodes().patch_status(&session.node, &as_ours(), &Patch::Merge(patch))).await?;
        Ok(())
    }

    /// kubelet lists a volume before it mounts it, so the entry of a pod that may yet start stays.
    /// None if it is not known which volumes such a pod wants.
    async fn wanted_claims(&self, session: &Session) -> Result<Option<Vec<Claim>>> {
        let mut wanted = Vec::new();
        for pod in session.pods_on(&session.node).await?.iter().filter(|it| !pods::is_finished(it))
        {
            let known = self.volumes.lock().await.get(&pod.uid().unwrap_or_default()).cloned();
            let volumes = match known {
                Some(volumes) => volumes,
                None => placement::volumes(&session.client, pod).await?,
            };
            if !are_all_known(pod, &volumes) {
                return Ok(None);
            }
            wanted.extend(attachments::claims(&volumes));
        }
        Ok(Some(wanted))
    }
}

/// Whether each of the pod's claims leads to a volume that is CSI's by name, or is never attached.
/// An in-tree volume may have been migrated to a CSI plugin.
pub(crate) fn are_all_known(pod: &Pod, volumes: &Volumes) -> bool {
    let own = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let claims = own.filter(|it| it.persistent_volume_claim.is_some() || it.ephemeral.is_some());
    let known = volumes.values().filter(|it| {
        it.csi.is_some() || it.local.is_some() || it.host_path.is_some() || it.nfs.is_some()
    });
    claims.count() == known.count()
}

/// The claims whose `vol_data.json` files are still missing. It can block.
pub(crate) fn not_staged_again(unstaged: &[Unstaged]) -> Vec<Claim> {
    let is_missing =
        |it: &&Unstaged| it.staging_metadata.as_path().try_exists().is_ok_and(|exists| !exists);
    let (missing, present): (Vec<&Unstaged>, Vec<&Unstaged>) =
        unstaged.iter().partition(is_missing);
    let claims = missing.into_iter().map(|it| it.claim.clone());
    claims.filter(|claim| !present.iter().any(|it| it.claim.is(claim))).collect()
}

/// What is to remain of `volumesInUse`, or None if all of it is.
pub(crate) fn still_in_use(node: &Node, free: &[Claim], wanted: &[Claim]) -> Option<Vec<String>> {
    let listed = node.status.as_ref()?.volumes_in_use.as_ref()?;
    let is_free = |name: &&String| {
        attachments::claim_of(name).is_some_and(|claim| {
            free.iter().any(|it| it.is(&claim)) && !wanted.iter().any(|it| it.is(&claim))
        })
    };
    let left: Vec<String> = listed.iter().filter(|name| !is_free(name)).cloned().collect();
    (left.len() < listed.len()).then_some(left)
}
