//! A pod that has the host's root, and with it a volume that is not its own.

use anyhow::{Result, ensure};

use super::super::{gate_says, items, says};
use super::{guest, start_db};
use crate::kubernetes::{Kubernetes, condition};
use crate::site::Site;

pub fn story(site: &Site) -> Result<()> {
    let mut one = guest(site, "one")?;
    let cluster = Kubernetes::start(site)?;
    cluster.join(&mut one, "one", "")?;
    start_db(&cluster, false)?;
    cluster.apply("tests/kubernetes/pin.yaml")?;
    let pods = cluster.until_ready("backup", "one", 1)?;
    let pod = format!("pod default/{}", pods[0]["metadata"]["name"].as_str().unwrap_or_default());
    says(&one.sh("node-watcher drain --dry-run")?, &pod)?;

    super::super::operating::until_found(&mut one, "warning", "pins", &pod)?;

    one.sh("node-watcher drain --detach")?;
    let status = one.until_status("the holder", |it| {
        gate_says(it, "volume:", "held by") && gate_says(it, "volume:", &pod)
    })?;
    ensure!(gate_says(&status, "cordon", &pod), "{status}");
    says(one.until_events("freed-while-held", 1)?.event("freed-while-held")?.message(), &pod)?;
    says(&one.sh("curl -sS 127.0.0.1:9917/metrics")?, "node_watcher_freed_while_held_volumes 1")?;

    // Kubernetes detaches it all the same, and the filesystem lives on without its disk.
    one.until_status("the detach", |it| gate_says(it, "claim:pv-db", "has let go"))?;
    says(&one.sh_exits(1, "node-watcher check pv-db")?, &pod)?;
    ensure!(
        items(&one.ask("facts")?).iter().all(|it| it["volume"]["verdict"] != "gone"),
        "a false gone"
    );
    ensure!(condition(&cluster.node("one"), "MountsGone") == "False");
    let described = cluster.sh("kubectl describe node one")?;
    ensure!(
        described.lines().any(|it| it.contains("Warning") && it.contains("VolumeFreedWhileHeld")),
        "{described}"
    );

    cluster.sh("kubectl delete daemonset backup")?;
    one.until_events("drain-finished", 1)?;
    cluster.until_node("one", "MountsGone", |it| condition(it, "MountsGone") == "True")?;
    // Someone else lets work back in, and the conditions stop claiming otherwise.
    cluster.sh("kubectl uncordon one")?;
    let is_open = |it: &serde_json::Value| {
        condition(it, "MountsGone") == "False" && condition(it, "Drained") == "False"
    };
    cluster.until_node("one", "no longer drained", is_open).map(drop)
}
