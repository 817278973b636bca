//! Two guests, the controller with its webhook, and the Deployment `solo`.

use anyhow::Result;
use serde_json::Value;

use super::super::items;
use super::guest;
use crate::guest::Guest;
use crate::kubernetes::{Kubernetes, condition};
use crate::shell::Process;
use crate::site::{ADDRESS, Site};
use crate::wait_for;

/// Pods can be reached from the site.
pub fn routed_cluster<'a>(site: &'a Site<'a>) -> Result<(Kubernetes<'a>, Guest, Guest)> {
    let (mut one, mut two) = (guest(site, "one")?, guest(site, "two")?);
    let cluster = Kubernetes::start(site)?;
    for (guest, name) in [(&mut one, "one"), (&mut two, "two")] {
        cluster.join(guest, name, "")?;
        cluster.route_to_pods(guest)?;
    }
    cluster.until_ready("csi", "one", 1)?;
    cluster.until_ready("csi", "two", 1)?;
    Ok((cluster, one, two))
}

/// It runs beside the API server, so its Service has no selector, and endpoints of our making.
pub fn controller(cluster: &Kubernetes) -> Result<Process> {
    let site = cluster.site;
    let before = site.read("controller.log").map_or(0, |it| it.len());
    let process =
        cluster.controller("controller", "controller.webhook_listen = '0.0.0.0:9919'", &[])?;
    cluster.sh(&format!(
        "sed '/^  selector: {{app: node-watcher-controller}}/d' '{}/deploy/kubernetes/zero-downtime.yaml' | kubectl apply -f -
         echo '{{apiVersion: v1, kind: Endpoints, metadata: {{name: webhook, namespace: node-watcher}},
                subsets: [{{addresses: [{{ip: {ADDRESS}}}], ports: [{{port: 9919}}]}}]}}' | sed '1i---' | kubectl apply -f -",
        site.lab.checkout.display()
    ))?;
    site.until_logged("controller", before, "The webhook is registered")?;
    site.until_logged("controller", before, "Leading")?;
    Ok(process)
}

/// Makes it afresh on `one`, from its file as `sed` has edited it. Returns its first pod.
pub fn start_on_one(cluster: &Kubernetes, edit: &str, count: usize) -> Result<Value> {
    cluster.sh(&format!(
        "kubectl delete --ignore-not-found deployment/solo pdb/solo; kubectl delete pod -l app=solo --grace-period=1
         kubectl uncordon one; kubectl cordon two
         sed 's/replicas: 1/replicas: {count}/; {edit}' '{}/tests/kubernetes/solo.yaml' | kubectl apply -f -",
        cluster.site.lab.checkout.display()
    ))?;
    let pod = cluster.until_ready("solo", "one", count)?.remove(0);
    cluster.sh("kubectl uncordon two").map(|_| pod)
}

pub fn pods(cluster: &Kubernetes) -> Result<Vec<Value>> {
    Ok(items(&cluster.get("api/v1/pods?labelSelector=app=solo")?["items"]).to_vec())
}

/// Waits until there are just `count` pods, each Ready and in its ReplicaSet. Returns them.
pub fn until_whole(cluster: &Kubernetes, count: usize) -> Result<Vec<Value>> {
    let is_well = |pod: &Value| {
        condition(pod, "Ready") == "True"
            && pod["metadata"]["deletionTimestamp"].is_null()
            && pod["metadata"]["ownerReferences"][0]["controller"] == true
    };
    wait_for(&format!("just {count} pods"), || {
        Ok(Some(pods(cluster)?).filter(|it| it.len() == count && it.iter().all(is_well)))
    })
}

pub fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap_or_default()
}
