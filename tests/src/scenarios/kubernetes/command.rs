//! `node-watcher drain`, as those who know `kubectl drain` expect it.

use anyhow::{Result, ensure};
use serde_json::json;

use super::super::{items, says};
use super::{guest, start_db};
use crate::guest::Guest;
use crate::kubernetes::Kubernetes;
use crate::site::Site;

pub fn story(site: &Site) -> Result<()> {
    let (mut one, mut two) = (guest(site, "one")?, guest(site, "two")?);
    let cluster = Kubernetes::start(site)?;
    cluster.join(&mut one, "one", "staticPodPath: /etc/lab/static")?;
    cluster.join(&mut two, "two", "")?;
    start_db(&cluster, true)?;
    site.disk("disk-raw")?;
    cluster.apply("tests/kubernetes/raw.yaml")?;
    cluster.until_ready("raw", "one", 1)?;
    new_certificate(&cluster, &mut one)?;

    let volumes = one.ask("volumes")?;
    for (name, kind, point) in [("db", "block", "volume-subpaths"), ("raw", "raw", "volumeDevices")]
    {
        let claims = json!([{"volume": format!("pv-{name}"), "plugin": "lab.csi.test", "handle": format!("disk-{name}")}]);
        let volume = items(&volumes["volumes"]).iter().find(|it| it["claims"] == claims);
        ensure!(
            volume.is_some_and(
                |it| it["type"] == kind && it["mount_points"].to_string().contains(point)
            ),
            "{volumes}"
        );
    }

    // kubelet's loop device and mounts are taken down without it, and it puts them back.
    says(&one.sh("node-watcher drain --in-place")?, "pv-raw is gone")?;
    one.sh("node-watcher resume")?;
    one.until("test $(node-watcher volumes | grep -c 'mounted; claimed as') = 2")?;

    refuses_and_aborts(&cluster, &mut one)?;
    cluster.apply("deploy/kubernetes/replacements.yaml")?;
    cluster.sh("kubectl uncordon two; kubectl cordon one")?;
    let output = one.sh("node-watcher drain")?;
    for line in ["replacement:default/web-", " on two is Ready"] {
        says(&output, line)?;
    }
    ensure!(
        cluster.pods("app=web", "one")?.is_empty() && cluster.pods("app=static", "one")?.len() == 1
    );
    one.sh("node-watcher resume")?;
    ensure!(
        cluster.node("one")["spec"]["unschedulable"] == true,
        "the operator's cordon was lifted"
    );
    says(&one.sh_exits(1, "node-watcher leave")?, "may not delete the Node")?;
    one.sh("systemctl is-active kubelet").map(drop)
}

/// The daemon starts with a certificate that is no good, and kubelet's file is then replaced.
fn new_certificate(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    cluster.certify("stranger", "/CN=stranger")?;
    one.write("/etc/kubernetes/one.pem", &cluster.site.read("stranger.pem")?)?;
    one.sh("systemctl restart node-watcher")?;
    one.until("node-watcher status | grep 'Kubernetes cannot be read'")?;
    cluster.certify("one", "/O=system:nodes/CN=system:node:one")?;
    one.write("/etc/kubernetes/one.pem", &cluster.site.read("one.pem")?)?;
    one.until_status("the new certificate", |it| it["problems"] == json!([])).map(drop)
}

fn refuses_and_aborts(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    let spec = json!({"hostNetwork": true, "terminationGracePeriodSeconds": 1, "containers": [{"name": "c", "image": "lab.test/lab:1"}]});
    let pod = |name: &str| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}, "spec": spec});
    one.sh("mkdir -p /etc/lab/static")?;
    one.write("/etc/lab/static/pod.json", &pod("static").to_string())?;
    cluster.sh(&format!("kubectl create -f - <<<'{}'", pod("bare")))?;
    cluster.apply("tests/kubernetes/web.yaml")?;
    for (app, count) in [("web", 2), ("bare", 1), ("static", 1)] {
        cluster.until_ready(app, "one", count)?;
    }
    let plan = one.sh("node-watcher drain --dry-run")?;
    for line in [
        "Would move default/db-0",
        "Would leave default/csi-",
        "Would leave default/static-one",
        "default/bare has no controller",
    ] {
        says(&plan, line)?;
    }
    says(&one.sh_exits(1, "node-watcher drain")?, "nothing was changed")?;
    ensure!(cluster.node("one")["spec"]["unschedulable"].is_null());

    // The other node is cordoned, so the first replica has nowhere to go and the second must stay.
    let output = one.sh_exits(1, "node-watcher drain --force --deadline 45s")?;
    for line in ["ended: aborted", "disruption budget web-budget", "pv-raw is gone"] {
        says(&output, line)?;
    }
    cluster.until_ready("web", "one", 1)?;
    ensure!(cluster.pods("app=bare", "one")?.is_empty());
    cluster.sh("kubectl delete statefulset db raw")?;
    one.sh("node-watcher resume")?;
    ensure!(cluster.node("one")["spec"]["unschedulable"].is_null());
    cluster.until_ready("web", "one", 2).map(drop)
}
