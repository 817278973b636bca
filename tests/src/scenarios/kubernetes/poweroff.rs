//! A power-off with a StatefulSet's volume, and two replicas under a budget of one.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::super::says;
use super::{fact, guest, start_db};
use crate::disk::Disk;
use crate::guest::Guest;
use crate::journal::Journal;
use crate::kubernetes::{Kubernetes, condition};
use crate::site::Site;

const GRACEFUL: &str = "shutdownGracePeriod: 30s\nshutdownGracePeriodCriticalPods: 10s";

/// What a power-off came to.
#[derive(Debug)]
struct Figures {
    clean: bool,
    /// From the pod's exit to the attach for the other node.
    seconds: u64,
    least_available: usize,
    dead_pods: usize,
}

pub fn held(site: &Site) -> Result<()> {
    let (mut one, mut two) = (guest(site, "one")?, guest(site, "two")?);
    let cluster = Kubernetes::start(site)?;
    let disk = put_to_work(&cluster, [&mut one, &mut two], "")?;
    says(&one.sh("node-watcher doctor")?, "may cordon, evict and publish")?;
    ensure!(cluster.node("one")["spec"]["unschedulable"].is_null());
    let (journal, figures) = power_off(&cluster, &mut one, &disk)?;
    ensure!(
        figures.clean
            && figures.seconds <= 30
            && figures.least_available == 1
            && figures.dead_pods == 0
    );
    ensure!(journal.event("drain-finished")?.at() < journal.going_down()?.at());
    says(&journal.as_text(), "disruption budget web-budget")?;

    let node = cluster.node("one");
    let kinds = ["GracefulNodeShutdownInProgress", "DrainInProgress", "Drained", "MountsGone"];
    ensure!(
        kinds.map(|kind| condition(&node, kind)) == ["True", "False", "True", "True"],
        "{node}"
    );
    let claims = json!([{"volume": "pv-db", "plugin": "lab.csi.test", "handle": "disk-db"}]);
    ensure!(
        fact(&node)["detach"] == true && fact(&node)["volumes"][0]["claims"] == claims,
        "{node}"
    );
    let described = cluster.sh("kubectl describe node one")?;
    for reason in ["DrainStarted", "DrainBlocked", "VolumeGone", "Drained  "] {
        says(described.split("Events:").last().unwrap_or_default(), reason)?;
    }

    one.power_on()?;
    cluster.until_node("one", "uncordoned", |it| {
        it["spec"]["unschedulable"].is_null()
            && kinds.iter().all(|kind| condition(it, kind) == "False")
    })?;
    Ok(())
}

pub fn by_kubelet(site: &Site) -> Result<()> {
    let (mut one, mut two) = (guest(site, "one")?, guest(site, "two")?);
    let cluster = Kubernetes::start(site)?;
    let disk = put_to_work(&cluster, [&mut one, &mut two], GRACEFUL)?;
    one.sh("systemctl disable --now node-watcher; systemd-inhibit --list | grep kubelet")?;
    let (_, figures) = power_off(&cluster, &mut one, &disk)?;
    ensure!(
        figures.least_available == 0,
        "kubelet now honours budgets: correct docs/kubernetes.md"
    );
    Ok(())
}

pub fn alongside(site: &Site) -> Result<()> {
    let (mut one, mut two) = (guest(site, "one")?, guest(site, "two")?);
    let cluster = Kubernetes::start(site)?;
    let _controller = cluster.controller("controller", "", &[])?;
    // With no time set aside for critical pods, the plugin stops along with the rest.
    let disk = put_to_work(&cluster, [&mut one, &mut two], "shutdownGracePeriod: 30s")?;
    one.until(
        "node-watcher status | grep 'graceful shutdown is on.*honours no disruption budget'",
    )?;
    says(&one.sh("node-watcher doctor")?, "ByPodPriority in /etc/lab/kubelet.yaml")?;
    let (journal, figures) = power_off(&cluster, &mut one, &disk)?;
    ensure!(figures.clean && journal.event("drain-finished")?.at() < journal.going_down()?.at());
    Ok(())
}

fn put_to_work(cluster: &Kubernetes, [one, two]: [&mut Guest; 2], kubelet: &str) -> Result<Disk> {
    cluster.join(one, "one", kubelet)?;
    cluster.join(two, "two", "")?;
    let disk = start_db(cluster, true)?;
    cluster.apply("tests/kubernetes/web.yaml")?;
    cluster.until_ready("web", "one", 2)?;
    cluster.sh("kubectl uncordon two")?;
    Ok(disk)
}

fn power_off(cluster: &Kubernetes, one: &mut Guest, disk: &Disk) -> Result<(Journal, Figures)> {
    let _watch = cluster.watch("web", &["deployment", "web", "--no-headers"])?;
    cluster.site.until_logged("web", 0, "2/2")?;
    one.sh("systemctl poweroff")?;
    let journal = one.until_off()?;
    let dead_pods = cluster.pods("app!=csi", "one")?.len();
    // Without help, Kubernetes takes six minutes and more.
    let mut attempts = (0..3).map(|_| cluster.until_move("the attach", 0, |it| it.node == "two"));
    let attached = attempts.find_map(Result::ok).context("the volume never moved")?;
    let log = disk.read("/log")?;
    let exit =
        log.lines().find_map(|line| line.strip_prefix("last write on one at ")?.parse().ok());
    let exit =
        SystemTime::UNIX_EPOCH + Duration::from_secs(exit.context("the last write is lost")?);
    cluster.until_ready("db", "two", 1)?;
    let figures = Figures {
        clean: cluster.attacher.moves().iter().all(|it| it.detached_clean != Some(false)),
        seconds: attached.at.duration_since(exit)?.as_secs(),
        least_available: usize::from(!cluster.site.read("web.log")?.contains("0/2")),
        dead_pods,
    };
    let since_exit = |at: SystemTime| at.duration_since(exit).unwrap_or_default().as_secs_f32();
    let detached = cluster.until_move("the detach", 0, |it| it.detached_clean.is_some())?;
    println!("{figures:?}");
    for event in journal.events("volume-unmounted").iter().chain(&journal.events("fact")) {
        println!("{:.1} s: {}", since_exit(event.wall_time()), event.message());
    }
    println!(
        "{:.1} s: detached\n{:.1} s: attached",
        since_exit(detached.at),
        since_exit(attached.at)
    );
    Ok((journal, figures))
}
