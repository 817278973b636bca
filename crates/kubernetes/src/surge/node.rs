//! The node's side of a surge: it asks, reads the answer on its own pod, and takes the request back.

use std::time::Duration;

use anyhow::Result;
use facts::text::Text;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::Patch;
use model::cluster::Replacement;
use model::surge::Surge;
use serde_json::json;

use super::eligibility::{self, KEY};
use super::messages::{Answer, REQUESTS, Request, Requests};
use crate::annotation::now;
use crate::client::{Session, as_ours, ask, code_of};
use crate::node::Kubernetes;
use crate::pods::{find, title};

/// How long after its drain's deadline a request stands.
const MARGIN: Duration = Duration::from_secs(120);
const NOT_ENABLED: &str = "deploy/kubernetes/zero-downtime.yaml is not applied";

impl Kubernetes {
    pub async fn surge(&self, uid: &str, name: &str, time_left: Option<Duration>) -> Result<Surge> {
        // The count is back as soon as the old pod is deleted.
        let Some(time_left) = time_left else { return Ok(Surge::None) };
        let session = self.session().await?;
        let (pods, name) = find(&session.client, name)?;
        let pod = ask(pods.get_opt(name)).await?;
        let Some(pod) = pod.filter(|it| it.uid().as_deref() == Some(uid)) else {
            return Ok(Surge::None);
        };
        if let Some(obstacle) = eligibility::evident_obstacle(&pod) {
            return Ok(Surge::Impossible(obstacle));
        }
        let _alone = self.surge_requests.lock().await;
        let mut requests = Requests::of(&ask(session.nodes().get(&session.node)).await?);
        if !requests.pods.contains_key(uid) {
            if !is_enabled(&session).await? {
                return Ok(Surge::Impossible(NOT_ENABLED.to_owned()));
            }
            let id = format!("{}-{}", now(), pod.resource_version().unwrap_or_default());
            let seconds = (time_left + MARGIN).as_secs();
            requests.pods.insert(uid.to_owned(), Request { id, seconds });
            store(&session, &requests).await?;
        }
        Ok(match Answer::of(&pod).filter(|it| it.request == requests.pods[uid].id) {
            Some(answer) => answer.to_surge(),
            None => Surge::UnderWay(Replacement::Failing(
                "the controller has not answered yet".to_owned(),
            )),
        })
    }

    /// The controller does the rest.
    pub async fn withdraw_surge_requests(
        &self,
        is_kept: &(dyn Fn(&Text) -> bool + Sync),
    ) -> Result<()> {
        let session = self.session().await?;
        let _alone = self.surge_requests.lock().await;
        let before = Requests::of(&ask(session.nodes().get(&session.node)).await?);
        let mut requests = before.clone();
        requests.pods.retain(|uid, _| is_kept(&Text::new(uid)));
        if requests != before { store(&session, &requests).await } else { Ok(()) }
    }

    /// Why a pod would not surge. What cannot be checked is added to `caveats`.
    pub(crate) async fn surge_forecast(
        &self,
        session: &Session,
        pod: &Pod,
        caveats: &mut Vec<String>,
    ) -> Result<Option<String>> {
        if let Some(obstacle) = eligibility::own_obstacle(&session.client, pod).await? {
            return Ok(Some(obstacle));
        }
        if !eligibility::asks_for_surge(pod, &self.config) {
            return Ok(Some(format!("it is not annotated {KEY}")));
        }
        if !is_enabled(session).await? {
            return Ok(Some(NOT_ENABLED.to_owned()));
        }
        match eligibility::deployment(&session.client, pod).await {
            Err(error) if code_of(&error) == Some(403) => {
                let name = title(pod);
                caveats.push(format!("whether the strategy of {name} allows a surge is not checked: that needs deploy/kubernetes/replacements.yaml"));
                Ok(None)
            }
            found => Ok(eligibility::owners_obstacle(found?.as_ref())),
        }
    }
}

/// The manifest grants nodes this right, to no real resource, so that they can tell that it is applied.
async fn is_enabled(session: &Session) -> Result<bool> {
    session.may("request", "node-watcher", "surges", "").await
}

async fn store(session: &Session, requests: &Requests) -> Result<()> {
    let value = (!requests.pods.is_empty()).then(|| serde_json::to_string(requests)).transpose()?;
    let patch = Patch::Merge(json!({ "metadata": { "annotations": { REQUESTS: value } } }));
    ask(session.nodes().patch(&session.node, &as_ours(), &patch)).await.map(drop)
}
