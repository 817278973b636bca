//! Evictions, real and rehearsed.

use std::time::Duration;

use anyhow::Result;
use facts::text::one_line;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, EvictParams, PostParams, Preconditions};
use kube::{Client, ResourceExt};
use model::cluster::{Eviction, Failure};
use tokio::time::{sleep, timeout};

use crate::client::{Refusal, ask_within};
use crate::hold;
use crate::node::Kubernetes;
use crate::pods::find;

/// The API server gives admission 34 seconds, and only its answer names a webhook that is silent.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(36);

/// For the last eviction before a pod is deleted, when time is short.
const LAST_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) enum How {
    Evict,
    DryRun,
    /// Past any budget.
    Delete,
    DryRunDelete,
}

impl Kubernetes {
    /// A forced one is an eviction too, if that is accepted.
    pub async fn evict(&self, uid: &str, name: &str, force: bool) -> Result<Eviction> {
        let session = self.session().await?;
        let eviction = remove(&session.client, uid, name, How::Evict);
        if !force {
            return eviction.await;
        }
        // A deletion would be held just as long, and this daemon itself ends a hold in time.
        let is_held = timeout(LAST_TIMEOUT / 2, hold::would_be_held(&session.client, name)).await;
        let limit = if is_held == Ok(true) { Duration::MAX } else { LAST_TIMEOUT };
        if let Ok(Ok(Eviction::Accepted)) = timeout(limit, eviction).await {
            return Ok(Eviction::Accepted);
        }
        match remove(&session.client, uid, name, How::Delete).await? {
            Eviction::Refused(reason) | Eviction::Failed(Failure { reason, .. }) => {
                anyhow::bail!("it cannot be deleted either: {reason}")
            }
            _ => Ok(Eviction::Overridden),
        }
    }
}

/// A StatefulSet's next pod has the same name.
pub(crate) fn only(pod: &Pod) -> Preconditions {
    Preconditions { uid: pod.uid(), resource_version: None }
}

/// It returns only when the controller no longer holds the pod.
pub(crate) async fn remove(client: &Client, uid: &str, name: &str, how: How) -> Result<Eviction> {
    let (pods, name) = find(client, name)?;
    let preconditions = Some(Preconditions { uid: Some(uid.to_owned()), resource_version: None });
    let dry_run = matches!(how, How::DryRun | How::DryRunDelete);
    let delete = DeleteParams { preconditions, dry_run, ..DeleteParams::default() };
    let post_options = PostParams { dry_run, field_manager: None };
    let evict = EvictParams { delete_options: Some(delete.clone()), post_options };
    loop {
        let removed = match how {
            How::Delete | How::DryRunDelete => {
                ask_within(ADMISSION_TIMEOUT, pods.delete(name, &delete)).await.map(drop)
            }
            How::Evict | How::DryRun => {
                ask_within(ADMISSION_TIMEOUT, pods.evict(name, &evict)).await.map(drop)
            }
        };
        let Err(error) = removed else { return Ok(Eviction::Accepted) };
        match error.downcast_ref::<Refusal>() {
            Some(refusal) if refusal.reason == hold::STILL_HELD => {
                sleep(Duration::from_millis(200)).await
            }
            refusal => return refusal.and_then(answer).ok_or(error),
        }
    }
}

/// None for an error that is not about this pod. Some answers differ only in their text.
fn answer(Refusal { code, reason, message }: &Refusal) -> Option<Eviction> {
    let says = |words: &str| message.contains(words);
    let failure =
        |is_denial: bool| Eviction::Failed(Failure { reason: one_line(message), is_denial });
    Some(match code {
        404 => Eviction::Accepted,
        409 if says("UID") => Eviction::Accepted,
        429 => Eviction::Refused(one_line(message)),
        500 if reason == "InternalError" || says("more than one PodDisruptionBudget") => {
            failure(false)
        }
        _ if says("denied") || says("being terminated") => failure(true),
        _ if says("disruption budget") => Eviction::Refused(one_line(message)),
        _ => return None,
    })
}
