//! Four ways for a node to fall silent while it writes, with the default settings of Kubernetes and
//! of the fence. The volume goes back and forth between two guests.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use super::super::{items, says};
use super::{guest, has_taint};
use crate::bmc::{self, Bmc, PASSWORD};
use crate::guest::Guest;
use crate::guide::Guide;
use crate::kubernetes::{Kubernetes, condition};
use crate::shared_disk::SharedDisk;
use crate::site::Site;
use crate::wait_for;

const SILENCE: Duration = Duration::from_secs(30);
const POWERED_OFF: &str = "silent fenced off freed detached powered-on running-elsewhere";

pub struct Node<'a> {
    pub name: &'static str,
    pub guest: Guest,
    pub bmc: Bmc<'a>,
}

/// A cluster of two guests with BMCs, and a writer on `one`.
pub fn set_up<'a>(site: &'a Site<'a>) -> Result<(Kubernetes<'a>, [Node<'a>; 2], SharedDisk)> {
    let node = |name: &'static str| {
        let guest = guest(site, name)?;
        anyhow::Ok(Node { name, bmc: Bmc::start(site, name, &guest)?, guest })
    };
    let mut nodes = [node("one")?, node("two")?];
    let cluster = Kubernetes::start_with_default_timeouts(site)?;
    for Node { name, guest, .. } in &mut nodes {
        cluster.join_with_default_lease(guest, name)?;
    }
    bmc::write_devices(site, PASSWORD, &nodes.each_ref().map(|it| (it.name, it.bmc.port)))?;
    let shared = SharedDisk::serve(site.disk("disk-db")?)?;
    for Node { name, .. } in &nodes {
        cluster.until_ready("csi", name, 1)?;
    }
    cluster.apply("deploy/kubernetes/controller.yaml")?;
    cluster.apply("deploy/kubernetes/fence.yaml")?;
    cluster.sh(&format!(
        "kubectl cordon one; kubectl cordon two; cd '{}'/tests/kubernetes; cp db.yaml numbered.yaml \"$OLDPWD\"; cd -
         kubectl apply -f db.yaml; kubectl patch statefulset db --patch-file numbered.yaml
         kubectl delete pod db-0 --ignore-not-found",
        site.lab.checkout.display()
    ))?;
    cluster.sh("kubectl uncordon one")?;
    until_writing(&cluster, &mut nodes[0])?;
    cluster.sh("kubectl uncordon two")?;
    Ok((cluster, nodes, shared))
}

fn until_writing(cluster: &Kubernetes, node: &mut Node) -> Result<()> {
    cluster.until_ready("db", node.name, 1)?;
    let before = acknowledged(node)?.len();
    wait_for("more records", || Ok((acknowledged(node)?.len() > before + 3).then_some(())))?;
    // The guest has to boot again from what a power cut leaves of its root disk.
    node.guest.sh("sync").map(drop)
}

/// Those of the guest's present boot, or of its last if it is off.
fn acknowledged(node: &Node) -> Result<Vec<String>> {
    let console = node.guest.console()?;
    let records = console.lines().filter_map(|it| Some(it.split_once("acknowledged ")?.1.trim()));
    Ok(records.filter(|it| it.ends_with(node.name)).map(str::to_owned).collect())
}

pub fn story(site: &Site) -> Result<()> {
    let (cluster, [mut one, mut two], shared) = set_up(site)?;
    let address = |node: &Node| format!("\"127.0.0.1\"\nipport = {}", node.bmc.port);
    let mut guide = Guide::open(site.lab, "recover-dead-nodes")?
        .with("\"192.0.2.11\"", &address(&one))
        .with("\"192.0.2.12\"", &address(&two))
        .with("PASSWORD", PASSWORD)
        .with("cipher = 17", "cipher = 3")
        .with("/etc/node-watcher", &site.dir.display().to_string())
        .with(
            "node-watcher failovers",
            &format!("'{}' --config controller.toml failovers", site.program("node-watcher")),
        );
    site.write("devices.toml", &guide.text()?)?;
    let settings = guide.text()? + "max_per_hour = 4\n";
    let controller = cluster.controller("controller", &settings, &[])?;
    let (mut records, mut late) = (BTreeSet::new(), Vec::new());
    says(&bmc::failovers(site, "--check")?, "the BMC's GUID is the node's system UUID")?;
    guide.run(|command| site.sh(command))?;

    late.extend(fail_over(&cluster, "A kernel hang", "one", "two", || {
        guide.run(|crash| one.guest.sh(&format!("(sleep 0.2; {crash}) &>/dev/null &")))
    })?);
    come_back(&cluster, 0, &mut one, &mut two, &mut records)?;
    guide.run(|command| site.sh(command))?;
    guide.finish()?;

    let cut = || site.sh("ip link set dev two down").map(drop);
    late.extend(fail_over(&cluster, "A partition", "two", "one", cut)?);
    site.sh("ip link set dev two up")?;
    come_back(&cluster, 1, &mut two, &mut one, &mut records)?;

    let pause = || one.guest.qemu.monitor.order(&["stop"]);
    late.extend(fail_over(&cluster, "A paused guest", "one", "two", pause)?);
    come_back(&cluster, 2, &mut one, &mut two, &mut records)?;

    // A volume of the host's own is none of the cluster's business.
    two.guest.mount_data()?;
    let stop = || two.guest.sh("systemctl stop kubelet").map(drop);
    late.extend(fail_over(&cluster, "A dead kubelet", "two", "one", stop)?);
    until_writing(&cluster, &mut one)?;
    bmc::until_ended(site, 3, "silent evacuating evacuated freed detached running-elsewhere")?;
    ensure!(two.bmc.orders() == ["off", "on"], "the dead kubelet has cost a power cut");
    two.guest.sh("mountpoint /srv/data")?;
    two.guest.sh_exits(1, "systemctl start kubelet || pgrep -x kubelet")?;
    says(&two.guest.sh("mount /dev/disk/by-id/virtio-disk-db /mnt 2>&1 || true")?, "busy")?;
    two.guest.sh("node-watcher facts may-detach --serial disk-db; node-watcher resume")?;
    until_in_service(&cluster, "two")?;
    println!("{}", bmc::failovers(site, "")?);

    cluster.sh("kubectl scale statefulset db --replicas=0; kubectl wait --for=delete pod/db-0 --timeout=120s")?;
    one.guest.until("! grep globalmount /proc/mounts")?;
    ensure!(shared.writers() == ["one", "two", "one", "two", "one"], "{:?}", shared.writers());
    records.extend(acknowledged(&one)?.into_iter().chain(acknowledged(&two)?));
    let log = shared.disk.read("/log")?;
    let lost: Vec<&String> =
        records.iter().filter(|it| log.lines().all(|line| line != *it)).collect();
    println!(
        "{} acknowledged records, {} lost; {} writes",
        records.len(),
        lost.len(),
        shared.writes()
    );
    ensure!(records.len() > 100 && lost.is_empty() && shared.disk.is_clean()?, "lost: {lost:?}");
    let seen =
        cluster.sh("kubectl get events -o yaml; kubectl -n node-watcher get configmaps -o yaml")?;
    for reason in ["NodeSilent", "PoweringOff", "ConfirmedOff", "Evacuated", "RunningElsewhere"] {
        says(&seen, &format!("reason: Fence{reason}"))?;
    }
    ensure!(!(seen + &site.read("controller.log")?).contains(PASSWORD));
    says(&site.sh("curl -sS 127.0.0.1:9918/metrics")?, "fence_steps_total{step=\"off\"} 3")?;

    drop(controller);
    without_a_fence(&cluster, &mut one, &shared)?;
    ensure!(late.is_empty(), "too late: {late:?}");
    Ok(())
}

/// Returns `fault` if the volume was attached to the other node too late.
fn fail_over(
    cluster: &Kubernetes,
    fault: &'static str,
    from: &str,
    to: &str,
    cause: impl FnOnce() -> Result<()>,
) -> Result<Option<&'static str>> {
    let (moves, began) = (cluster.attacher.moves().len(), SystemTime::now());
    cause()?;
    let attached =
        cluster.until_move(fault, moves, |it| it.node == to && it.detached_clean.is_none())?;
    // The API server's own record of the last renewal, which it rounds down to a second.
    let lease = cluster
        .get(&format!("apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{from}"))?;
    let renewals =
        items(&lease["metadata"]["managedFields"]).iter().filter_map(|it| it["time"].as_str());
    let heard = humantime::parse_rfc3339(renewals.max().context("the Lease was never renewed")?)?;
    let after_fault = attached.at.duration_since(began)?.as_secs_f64();
    let after_silence = attached.at.duration_since(heard + SILENCE)?.as_secs_f64();
    println!(
        "{fault}: attached {after_fault:.1} s after it, {after_silence:.1} s after the silence"
    );
    Ok((after_fault > 60.0 || after_silence > 15.0).then_some(fault))
}

fn come_back(
    cluster: &Kubernetes,
    index: usize,
    fenced: &mut Node,
    other: &mut Node,
    records: &mut BTreeSet<String>,
) -> Result<()> {
    ensure!(fenced.guest.is_off()? && has_taint(&cluster.node(fenced.name), "/out-of-service"));
    records.extend(acknowledged(fenced)?);
    until_writing(cluster, other)?;
    bmc::until_ended(cluster.site, index, POWERED_OFF)?;
    fenced.bmc.boot_when_told(&mut fenced.guest)?;
    until_in_service(cluster, fenced.name)?;
    // Its CSI plugin has to be running again before the next fault.
    fenced.guest.until("pgrep -x lab-csi")?;
    let registered = format!("apis/storage.k8s.io/v1/csinodes/{}", fenced.name);
    wait_for("the plugin", || {
        Ok(items(&cluster.get(&registered)?["spec"]["drivers"]).first().map(drop))
    })
}

fn until_in_service(cluster: &Kubernetes, name: &str) -> Result<()> {
    let is_well = |it: &serde_json::Value| {
        condition(it, "Ready") == "True" && items(&it["spec"]["taints"]).is_empty()
    };
    cluster.until_node(name, "no taints", is_well).map(drop)
}

/// The control: the same partition, and the same taint set by hand, leave two writers on the disk.
fn without_a_fence(cluster: &Kubernetes, one: &mut Node, shared: &SharedDisk) -> Result<()> {
    cluster.sh("kubectl cordon two; kubectl scale statefulset db --replicas=1")?;
    until_writing(cluster, one)?;
    let before = shared.writers().len();
    cluster.sh("ip link set dev one down; kubectl uncordon two
         kubectl taint node one node.kubernetes.io/out-of-service:NoExecute
         kubectl delete pod db-0 --force --grace-period=0 --ignore-not-found")?;
    wait_for("two writers", || Ok((shared.writers().len() > before + 1).then_some(())))
}
