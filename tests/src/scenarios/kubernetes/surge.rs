//! A Deployment of one replica, under a budget that never lets it go, behind HAProxy.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::super::{gate_says, says};
use super::solo;
use crate::guest::Guest;
use crate::ingress::{self, Source};
use crate::kubernetes::Kubernetes;
use crate::site::Site;
use crate::wait_for;

const SOLO: Source = Source::Service("solo");
const NO_BUDGET: &str = "s/minAvailable: 1/minAvailable: 0/";

pub fn story(site: &Site) -> Result<()> {
    let (cluster, mut one, mut two) = solo::routed_cluster(site)?;
    cluster.apply("deploy/kubernetes/replacements.yaml")?;
    solo::start_on_one(&cluster, "", 1)?;
    says(
        &one.sh("node-watcher drain --dry-run")?,
        "no surge: deploy/kubernetes/zero-downtime.yaml is not applied",
    )?;
    let controller = solo::controller(&cluster)?;

    commanded(&cluster, &mut one)?;
    never_twice(&cluster, &mut one)?;
    both_nodes(&cluster, &mut one, &mut two)?;

    // With no room, and a controller that crashes in the middle.
    let old = solo::start_on_one(&cluster, "", 1)?;
    cluster.sh("kubectl cordon two")?;
    let abort = || {
        one.sh("node-watcher drain --detach")?;
        until_surging(&cluster)?;
        drop(controller);
        one.until_status("the abort", |it| it["drain"]["outcome"] == "aborted")?;
        let controller = solo::controller(&cluster)?;
        until_only(&cluster, &old).map(|()| controller)
    };
    let _controller = ingress::during(site, SOLO, "A drain with no room", abort)?.lost_nothing()?;
    one.sh("node-watcher resume")?;
    let journal = one.sh("systemctl poweroff").and_then(|_| one.until_off())?;
    says(&journal.as_text(), "and this drain waits no longer")?;
    ensure!(solo::pods(&cluster)?.len() == 1, "a power-off with no room has left two pods");
    start_again(&cluster, &mut one)?;

    let power_off = |one: &mut Guest| one.sh("systemctl poweroff").and_then(|_| one.until_off());
    solo::start_on_one(&cluster, "", 1)?;
    let journal =
        ingress::during(site, SOLO, "A power-off", || power_off(&mut one))?.lost_nothing()?;
    ensure!(journal.events("forced").is_empty());
    journal.event("drain-finished")?;
    until_moved(&cluster)?;
    start_again(&cluster, &mut one)?;

    solo::start_on_one(&cluster, &format!("/annotations/d; {NO_BUDGET}"), 1)?;
    says(
        &one.sh("node-watcher drain --dry-run")?,
        "downtime: no other instance would be serving\n  no surge: it is not annotated",
    )?;
    let control =
        ingress::during(site, SOLO, "A power-off without a surge", || power_off(&mut one))?;
    ensure!(control.failed > 0 && control.fewest == 0, "nothing fails even without a surge");
    start_again(&cluster, &mut one)?;

    solo::start_on_one(&cluster, "s/periodSeconds: 1/initialDelaySeconds: 10, &/", 1)?;
    // Without the sync, containerd's own record of the pod's network is lost, and the pod can never end.
    one.sh("sync; node-watcher drain --detach")?;
    until_surging(&cluster)?;
    one.qemu.cut_power()?;
    cluster.until_ready("solo", "two", 1)?;
    wait_for("the old pod's deletion", || {
        Ok(cluster
            .pods("app=solo", "one")?
            .iter()
            .all(|it| !it["metadata"]["deletionTimestamp"].is_null())
            .then_some(()))
    })?;
    one.power_on()?;
    until_moved(&cluster)?;
    cluster
        .until_node("one", "its request gone", |it| {
            it["metadata"]["annotations"]["node-watcher/surge-requests"].is_null()
        })
        .map(drop)
}

/// All the while, something resets `replicas` as a GitOps tool or an autoscaler would.
fn commanded(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    let plan = one.sh("node-watcher drain --dry-run --strict")?;
    ensure!(
        plan.contains("surge: one more instance starts first") && !plan.contains("downtime"),
        plan
    );
    let drain = || {
        one.sh("node-watcher drain --detach")?;
        wait_for("the drain", || {
            cluster.sh("kubectl scale deployment solo --replicas=1; sleep 1")?;
            Ok(Some(one.ask("status")?).filter(|it| !it["drain"]["outcome"].is_null()))
        })
    };
    let status = ingress::during(cluster.site, SOLO, "A drain", drain)?.lost_nothing()?;
    ensure!(
        status["drain"]["outcome"] == "drained"
            && gate_says(&status, "surge:", "the count is as before"),
        "{status}"
    );
    until_moved(cluster)?;
    ensure!(
        cluster.get("apis/apps/v1/namespaces/default/deployments/solo")?["metadata"]["generation"]
            == 1
    );
    one.sh("node-watcher resume").map(drop)
}

/// `Recreate` is honoured, and a node's request for another node's pod is not.
fn never_twice(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    let theirs = solo::pods(cluster)?.remove(0);
    let request = serde_json::json!({ "version": 1, "pods": { theirs["metadata"]["uid"].as_str().unwrap_or_default(): {
        "id": "1", "seconds": 600 } } });
    one.sh("systemctl stop node-watcher")?;
    cluster.sh(&format!("kubectl --kubeconfig one.conf annotate node one 'node-watcher/surge-requests={request}'; sleep 5"))?;
    ensure!(solo::pods(cluster)? == [theirs], "a node has had another node's pod changed");
    one.sh("systemctl start node-watcher")?;

    solo::start_on_one(
        cluster,
        &format!("s/^  replicas.*/&\\n  strategy: {{type: Recreate}}/; {NO_BUDGET}"),
        1,
    )?;
    says(
        &one.sh("node-watcher drain --dry-run")?,
        "no surge: its Deployment's strategy is Recreate",
    )?;
    says(
        &one.sh("node-watcher drain 2>&1")?,
        "no extra instance can be started, so the old one stops first: its Deployment's strategy is Recreate",
    )?;
    one.sh("node-watcher resume").map(drop)
}

/// Each has one of two replicas, and neither has anywhere to go until one is resumed.
fn both_nodes(cluster: &Kubernetes, one: &mut Guest, two: &mut Guest) -> Result<()> {
    solo::start_on_one(cluster, "s/minAvailable: 1/minAvailable: 2/", 1)?;
    cluster.sh("kubectl cordon one; kubectl scale deployment solo --replicas=2")?;
    cluster.until_ready("solo", "two", 1)?;
    cluster.configure(one, "")?;
    let drain = || {
        cluster.sh("kubectl cordon two; kubectl uncordon one")?;
        one.sh("node-watcher drain --detach")?;
        cluster.until_node("one", "its cordon", |it| it["spec"]["unschedulable"] == true)?;
        two.sh("node-watcher drain --detach")?;
        wait_for("four pods", || Ok((solo::pods(cluster)?.len() == 4).then_some(())))?;
        two.sh("node-watcher resume")?;
        wait_for("three pods", || Ok((solo::pods(cluster)?.len() == 3).then_some(())))?;
        cluster.sh("kubectl uncordon two")?;
        one.until_status("the drain", |it| it["drain"]["outcome"] == "drained")?;
        solo::until_whole(cluster, 2)
    };
    let outcome = ingress::during(cluster.site, SOLO, "Two nodes at once", drain)?;
    ensure!(outcome.fewest == 2, "the budget was overdrawn");
    outcome.lost_nothing()?;
    one.sh("node-watcher resume")?;
    cluster.configure(one, "orchestrator.placement_timeout = '20s'\nshutdown.deadline = '2m'")
}

fn until_surging(cluster: &Kubernetes) -> Result<()> {
    wait_for("one more pod", || Ok((solo::pods(cluster)?.len() == 2).then_some(())))
}

fn until_only(cluster: &Kubernetes, old: &Value) -> Result<()> {
    let pods = solo::until_whole(cluster, 1)?;
    ensure!(
        pods[0]["metadata"]["uid"] == old["metadata"]["uid"]
            && pods[0]["metadata"]["labels"] == old["metadata"]["labels"],
        "{}",
        pods[0]
    );
    Ok(())
}

fn until_moved(cluster: &Kubernetes) -> Result<()> {
    ensure!(solo::until_whole(cluster, 1)?[0]["spec"]["nodeName"] == "two");
    Ok(())
}

fn start_again(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    one.power_on()?;
    cluster
        .until_node("one", "back in service", |it| it["spec"]["unschedulable"].is_null())
        .map(drop)
}
