//! The controller with no power command: all that it has is the node's signed fact.

use anyhow::{Result, ensure};

use super::super::says;
use super::{guest_of, has_taint, start_db};
use crate::kubernetes::Kubernetes;
use crate::release::Versions;
use crate::site::Site;

pub fn story(site: &Site) -> Result<()> {
    story_with(site, Versions::CURRENT)
}

pub fn story_with(site: &Site, versions: Versions) -> Result<()> {
    let mut one = guest_of(site, versions.nodes, "one")?;
    let mut cluster = Kubernetes::start(site)?;
    let config = |port: u16, patience: &str| {
        format!("controller.return_timeout = '{patience}'\ncontroller.listen = '127.0.0.1:{port}'")
    };
    // In a mixed fleet, the second leader takes over the records that the other version wrote.
    cluster.operator = versions.nodes;
    let first = cluster.controller("first", &config(9001, "20s"), &[])?;
    site.until_logged("first", 0, "Leading")?;
    cluster.operator = versions.operator;
    let _second = cluster.controller("second", &config(9002, "20s"), &[])?;
    // It says nothing of what the leader has already done, so it has to be quicker.
    let _dry = cluster.controller("dry", &config(9003, "1s"), &["--dry-run"])?;
    cluster.join(&mut one, "one", "")?;
    start_db(&cluster, false)?;
    cluster.configure(&mut one, "shutdown.on_reboot = 'keep'")?;
    says(&site.sh("curl -sS 127.0.0.1:9002/metrics")?, "node_watcher_controller_leader 0")?;
    drop(first);
    site.until_logged("second", 0, "Leading")?;

    // A reboot from which it does not return.
    one.sh("systemctl reboot")?;
    let detached = cluster.until_move("the detach", 0, |it| it.detached_clean.is_some())?;
    ensure!(detached.detached_clean == Some(true) && detached.disk == "disk-db");
    says(&site.read("second.log")?, "with every volume gone, and has not come back")?;
    says(&site.read("dry.log")?, "would be marked out of service")?;
    says(
        &site.sh("curl -sS 127.0.0.1:9002/metrics")?,
        "node_watcher_controller_changes_total{level=\"freed\"} 1",
    )?;
    one.until_off()?;
    ensure!(!one.console()?.contains("stop running (1min"), "systemd has waited for a container");
    one.power_on()?;
    cluster.until_node("one", "no taints", |it| {
        !has_taint(it, "/shutdown") && !has_taint(it, "/out-of-service")
    })?;
    cluster.until_ready("db", "one", 1)?;

    // The same, and a cloud's controller deletes the Node before it is overdue.
    let moves = cluster.attacher.moves().len();
    one.sh("systemctl reboot")?;
    one.until_going_down()?;
    one.qemu.cut_power()?;
    ensure!(!has_taint(&cluster.node("one"), "/out-of-service"));
    cluster.sh("kubectl delete node one")?;
    let detached = cluster.until_move("the detach", moves, |it| it.detached_clean.is_some())?;
    ensure!(detached.detached_clean == Some(true));
    cluster.until_node("one", "the stand-in to go", |it| it.is_null())?;
    says(
        &cluster.sh("kubectl -n node-watcher get configmap -l node-watcher/dossier -o yaml")?,
        "disk-db",
    )
}
