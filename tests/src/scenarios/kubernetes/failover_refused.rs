//! Silences that have to free nothing and switch nothing off. `one` has the writer, `two` is
//! healthy throughout, and four Node objects make the cluster up to six.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde_json::json;

use super::super::says;
use super::failover::{Node, set_up};
use super::has_taint;
use crate::bmc::{self, PASSWORD};
use crate::kubernetes::{Kubernetes, condition, request};
use crate::shared_disk::SharedDisk;
use crate::site::Site;

const OTHERS: [&str; 4] = ["three", "four", "five", "six"];
/// Well past the silence, and the same again.
const LONG_ENOUGH: Duration = Duration::from_secs(75);

pub fn story(site: &Site) -> Result<()> {
    let (mut cluster, mut nodes, shared) = set_up(site)?;
    for name in OTHERS {
        cluster.sh(&format!(
            "kubectl create -f - <<END
             {{\"apiVersion\": \"v1\", \"kind\": \"Node\", \"metadata\": {{\"name\": \"{name}\", \"labels\": {{\"node-watcher/no-fence\": \"\"}}}}}}
             {{\"apiVersion\": \"coordination.k8s.io/v1\", \"kind\": \"Lease\", \"metadata\": {{\"name\": \"{name}\", \"namespace\": \"kube-node-lease\"}}}}\nEND"
        ))?;
    }
    // How many of the others renew their Leases. None ends the thread.
    let (heard, dir) = (AtomicUsize::new(OTHERS.len()), &site.dir);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while heard.load(Ordering::Relaxed) > 0 {
                for name in &OTHERS[..heard.load(Ordering::Relaxed)] {
                    let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
                    let lease = format!(
                        "apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}"
                    );
                    let _ = request(dir, &lease, Some(json!({ "spec": { "renewTime": now } })));
                }
                sleep(Duration::from_secs(5));
            }
        });
        let played = play(&mut cluster, &mut nodes, &shared, &heard);
        heard.store(0, Ordering::Relaxed);
        played
    })
}

fn play(
    cluster: &mut Kubernetes,
    nodes: &mut [Node; 2],
    shared: &SharedDisk,
    heard: &AtomicUsize,
) -> Result<()> {
    let (site, [one, two]) = (cluster.site, nodes);
    let (right, other) = (one.bmc.port, two.bmc.port);
    let devices = |password: &str, of_one: u16, of_two: u16| {
        bmc::write_devices(site, password, &[("one", of_one), ("two", of_two)])
    };
    let metrics = || site.sh("curl -sS 127.0.0.1:9918/metrics");
    let settings = bmc::settings(site, "check_interval = '20s'");

    devices("a-wrong-password", right, other)?;
    let _controller = cluster.controller("controller", &settings, &[])?;
    site.until_logged("controller", 0, "Node one: it could not be fenced")?;
    site.until_logged("controller", 0, "Node two: it could not be fenced")?;
    says(&metrics()?, "fence_failed_checks 2")?;
    println!("{}", bmc::failovers(site, "--check && exit 9 || test $? = 1")?);
    devices(PASSWORD, right, other)?;
    let alerts = include_str!("../../../../deploy/monitoring/alerts.yaml");
    let words = alerts.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    for metric in words.filter(|it| it.starts_with("node_watcher_controller_")) {
        says(&metrics()?, &format!("\n{metric} "))?;
    }

    println!("An API outage of five minutes");
    cluster.without_api_server(|| sleep(Duration::from_secs(300)))?;
    site.until_logged(
        "controller",
        site.read("controller.log")?.rfind("Starting over").unwrap_or(0),
        "Leading",
    )?;
    sleep(LONG_ENOUGH);
    nothing_has_happened(cluster, one, two)?;

    println!("Three of six nodes are silent");
    let skip = site.read("controller.log")?.len();
    heard.store(2, Ordering::Relaxed);
    one.guest.qemu.monitor.order(&["stop"])?;
    sleep(LONG_ENOUGH);
    says(&site.read("controller.log")?[skip..], "too many nodes are silent")?;
    says(&metrics()?, "fence_storm 1")?;
    says(&metrics()?, "fence_silent_nodes 3")?;
    nothing_has_happened(cluster, one, two)?;

    let refuses = |what: &str, why: &str| {
        println!("{what}");
        site.until_logged("controller", site.read("controller.log")?.len(), why)?;
        crate::wait_for("the metric", || {
            Ok(metrics()?.contains("fence_refused_nodes 1").then_some(()))
        })
    };
    let not_fenced = "Node one is silent, and is not fenced: ";
    devices(PASSWORD, 6299, other)?;
    heard.store(OTHERS.len(), Ordering::Relaxed);
    refuses("A BMC that is unreachable", not_fenced)?;
    devices(PASSWORD, other, 6299)?;
    refuses("Another machine's BMC", &format!("{not_fenced}its BMC belongs to another machine"))?;
    one.bmc.set("slow", true)?;
    devices(PASSWORD, right, other)?;
    refuses("A BMC that answers late", not_fenced)?;
    nothing_has_happened(cluster, one, two)?;

    // The leader gets no further than before, so a dry run with the right BMC can be watched.
    site.sh("cp devices.toml dry-devices.toml")?;
    devices(PASSWORD, 6299, other)?;
    one.bmc.set("slow", false)?;
    let dry = format!(
        "controller.listen = 'off'\n{}",
        settings.replace("devices.toml", "dry-devices.toml")
    );
    let _dry = cluster.controller("dry", &dry, &["--dry-run"])?;
    site.until_logged("dry", 0, "Node one would be fenced, to free default/db")?;
    nothing_has_happened(cluster, one, two)?;

    one.bmc.set("stuck", true)?;
    devices(PASSWORD, right, other)?;
    refuses("A BMC that takes the order and leaves the machine on", "is not known to be off")?;
    one.guest.qemu.monitor.order(&["cont"])?;
    bmc::until_ended(site, 0, "silent fenced abandoned")?;
    cluster.until_node("one", "Ready", |it| condition(it, "Ready") == "True")?;
    site.sh("rm one.power")?;
    nothing_has_happened(cluster, one, two)?;
    let before = shared.writes();
    crate::wait_for("the writer", || Ok((shared.writes() > before).then_some(())))?;
    ensure!(shared.writers() == ["one"]);
    let seen = cluster.sh("kubectl get events -o yaml")?;
    for reason in ["CheckFailed", "Storm", "Refused", "Abandoned"] {
        says(&seen, &format!("reason: Fence{reason}"))?;
    }
    let said = seen + &site.read("controller.log")?;
    ensure!(!said.contains(PASSWORD) && !said.contains("a-wrong-password"));
    println!("{}", site.read("controller.log")?);
    Ok(())
}

fn nothing_has_happened<'a>(
    cluster: &Kubernetes,
    one: &mut Node<'a>,
    two: &mut Node<'a>,
) -> Result<()> {
    for node in [one, two] {
        ensure!(
            node.bmc.orders().is_empty() && !node.guest.is_off()?,
            "{} was switched off",
            node.name
        );
        ensure!(!has_taint(&cluster.node(node.name), "/out-of-service"), "{} was freed", node.name);
    }
    ensure!(cluster.attacher.moves().len() == 1, "{:?}", cluster.attacher.moves());
    Ok(())
}
