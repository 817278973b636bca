//! Five ways for a node to fall silent, of which one is death.

use std::time::SystemTime;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{fact, guest, has_taint, start_db};
use crate::kubernetes::{Kubernetes, condition};
use crate::site::Site;

pub fn story(site: &Site) -> Result<()> {
    let mut one = guest(site, "one")?;
    let cluster = Kubernetes::start(site)?;
    let _controller = cluster.controller("controller", &site.power_command(), &[])?;
    cluster.join(&mut one, "one", "")?;
    let disk = start_db(&cluster, false)?;

    one.qemu.monitor.order(&["stop"])?;
    is_left_alone(&cluster, "calls it \"paused\"")?;
    one.qemu.monitor.order(&["cont"])?;
    until_up(&cluster)?;

    one.sh("systemctl stop kubelet")?;
    is_left_alone(&cluster, "calls it \"running\"")?;
    one.sh("systemctl start kubelet")?;
    until_up(&cluster)?;

    // Between the two boots, the power command would say that it is off.
    cluster.configure(&mut one, "shutdown.on_reboot = 'keep'")?;
    let before = cluster.until_ready("db", "one", 1)?;
    one.sh("systemctl reboot")?;
    one.until_off()?.event("drain-finished")?;
    let node = cluster.until_node("one", "the shutdown taint", |it| has_taint(it, "/shutdown"))?;
    ensure!(
        fact(&node)["detach"] == false
            && node["spec"]["unschedulable"].is_null()
            && disk.is_clean()?,
        "{node}"
    );
    one.power_on()?;
    one.qemu.monitor.plug("disk-db", &disk.image)?;
    cluster.until_node("one", "no taint", |it| {
        !has_taint(it, "/shutdown") && condition(it, "Ready") == "True"
    })?;
    one.until("node-watcher volumes | grep 'mounted; claimed as pv-db'")?;
    ensure!(
        cluster.until_ready("db", "one", 1)?[0]["metadata"]["uid"] == before[0]["metadata"]["uid"]
    );
    ensure!(
        cluster.attacher.moves().len() == 1
            && !site.read("controller.log")?.contains("out of service")
    );

    one.sh("node-watcher drain")?;
    site.sh("ip link set dev one down")?;
    let node = is_left_alone(
        &cluster,
        "not the end of a shutdown, and the power command calls it \"running\"",
    )?;
    ensure!(fact(&node)["outcome"] == "drained");
    site.sh("ip link set dev one up")?;
    until_up(&cluster)?;
    one.sh("node-watcher resume")?;
    cluster.until_ready("db", "one", 1)?;

    let moves = cluster.attacher.moves().len();
    one.qemu.cut_power()?;
    cluster.until_node("one", "not Ready", |it| condition(it, "Ready") != "True")?;
    let not_ready = SystemTime::now();
    let detached = cluster.until_move("the detach", moves, |it| it.detached_clean.is_some())?;
    let seconds = detached.at.duration_since(not_ready)?.as_secs();
    println!("Detached {seconds} s after the node was not Ready");
    ensure!(seconds <= 30 && has_taint(&cluster.node("one"), "/out-of-service"));
    one.power_on()?;
    cluster.until_node("one", "no taints", |it| {
        !has_taint(it, "/shutdown") && !has_taint(it, "/out-of-service")
    })?;
    cluster.until_ready("db", "one", 1).map(drop)
}

/// Waits until the controller has judged the node, for this reason.
fn is_left_alone(cluster: &Kubernetes, why: &str) -> Result<Value> {
    let (skip, moves) =
        (cluster.site.read("controller.log")?.len(), cluster.attacher.moves().len());
    cluster.site.until_logged("controller", skip, why)?;
    let node = cluster.node("one");
    ensure!(cluster.site.read("controller.log")?[skip..].contains("is left alone"));
    ensure!(!has_taint(&node, "/shutdown") && !has_taint(&node, "/out-of-service"), "{node}");
    ensure!(cluster.attacher.moves().len() == moves);
    Ok(node)
}

fn until_up(cluster: &Kubernetes) -> Result<()> {
    cluster.until_node("one", "Ready", |it| condition(it, "Ready") == "True").map(drop)
}
