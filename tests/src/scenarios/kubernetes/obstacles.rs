//! What ordinary workloads put in the way of a drain.

use std::cell::RefCell;
use std::net::TcpListener;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::super::{items, says, steps};
use super::workloads::{App, start_on_one, warnings};
use super::{fact, guest, start_db};
use crate::attacher::PAUSED;
use crate::guest::Guest;
use crate::kubernetes::Kubernetes;
use crate::release::Version;
use crate::roll::Operator;
use crate::site::{ADDRESS, Site};
use crate::wait_for;

const CONFIG: &str = "roll.obey = ['reboot']\norchestrator.placement_timeout = '30s'";

pub fn story(site: &Site) -> Result<()> {
    let (mut one, mut two) = (guest(site, "one")?, guest(site, "two")?);
    let cluster = &Kubernetes::start(site)?;
    for (guest, name) in [(&mut one, "one"), (&mut two, "two")] {
        cluster.join(guest, name, "")?;
        cluster.configure(guest, CONFIG)?;
    }
    cluster.until_ready("csi", "two", 1)?;
    let one = RefCell::new(one);
    let play =
        |step: fn(&Kubernetes, &mut Guest) -> Result<()>| step(cluster, &mut one.borrow_mut());
    let clean = || {
        cluster.sh(
            "kubectl delete validatingwebhookconfiguration,pdb --all
             kubectl delete deployment,statefulset,pod -l lab=app --wait=false
             kubectl delete statefulset local --ignore-not-found
             for pod in $(kubectl get pod -l app=kept -o name); do kubectl patch $pod -p '{\"metadata\": {\"finalizers\": null}}'; done
             kubectl delete pod -l 'app!=csi' --grace-period=1 --wait=false",
        )?;
        if one.borrow_mut().is_off()? {
            return Ok(());
        }
        wait_for("the pods to go", || {
            Ok(cluster.pods("app!=csi", "one")?.is_empty().then_some(()))
        })?;
        one.borrow_mut().sh("node-watcher resume").map(drop)
    };
    steps(
        &[
            &|| play(plans_and_pinned_pod),
            &|| play(silent_webhook),
            &|| play(finalizer),
            &|| play(missing_image),
            &|| play(priorities),
            &|| play(stuck_detach_and_storage_engine),
        ],
        clean,
    )
}

/// The final fact, once the cluster has it, and how many seconds its drain took.
fn final_fact(cluster: &Kubernetes) -> Result<(Value, u64)> {
    let fact =
        fact(&cluster.until_node("one", "its final fact", |it| fact(it)["kind"] == "final")?);
    let seconds = fact["milliseconds"].as_u64().context("no time")? / 1000;
    Ok((fact, seconds))
}

fn plans_and_pinned_pod(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    one.mount_data()?;
    cluster.sh("kubectl label node one disk=big")?;
    cluster.apply("tests/kubernetes/local.yaml")?;
    let picky = App::deployment("picky").with("nodeSelector", json!({ "disk": "big" }));
    let picky = picky.with("terminationGracePeriodSeconds", 120).with_empty_dir();
    start_on_one(cluster, &[(picky, 1), (App::new("Pod", "bare", 0), 1)])?;
    cluster.until_ready("local", "one", 1)?;

    let config = format!(
        "orchestrator.kind = 'kubernetes'\nkubernetes.kubeconfig = '{}/operator.conf'",
        cluster.site.dir.display()
    );
    cluster.apply("deploy/kubernetes/roll.yaml")?;
    cluster.certify("operator", "/O=node-watcher:roll/CN=operator")?;
    let operator = Operator::new(cluster.site, Version::Current, &config)?;
    let until_plan = |status: i32, words: &str| {
        wait_for(words, || {
            Ok(operator.run(status, "reboot --all --dry-run").ok().filter(|it| it.contains(words)))
        })
    };
    until_plan(1, "default/bare has no controller")?;
    says(&operator.run(1, "reboot --all")?, "drain --force")?;
    ensure!(cluster.node("one")["metadata"]["annotations"]["node-watcher/roll-order"].is_null());
    cluster.sh("kubectl delete pod bare")?;
    says(
        &until_plan(0, "loses its emptyDir")?,
        "default/local-0 is down for as long as the node is",
    )?;
    says(&one.sh_exits(1, "node-watcher drain")?, "would lose its emptyDir")?;
    cluster.configure(one, &format!("{CONFIG}\nkubernetes.delete_emptydir_data = false"))?;
    until_plan(1, "would lose its emptyDir")?;
    cluster.configure(one, &format!("{CONFIG}\nkubernetes.delete_emptydir_data = true"))?;

    let plan = one.until("node-watcher drain --dry-run --strict")?;
    says(&plan, "down until this node is back: its volume pv-local")?;
    says(&plan, "whether other nodes have room is not checked")?;
    says(&one.sh_exits(1, "node-watcher leave")?, "default/local-0 could never run again")?;
    let hurried = "drain --dry-run --terminating --deadline 90s";
    says(
        &one.sh_exits(1, &format!("node-watcher {hurried} --strict"))?,
        "may take 2m to stop, and would have 1m 15s",
    )?;
    ensure!(one.ask(hurried)?["would_finish"] == false);
    cluster.apply("deploy/kubernetes/replacements.yaml")?;
    one.until("node-watcher drain --dry-run | grep 'Would not finish: default/picky-.* has nowhere to go'")?;
    cluster.sh("kubectl label node two disk=big")?;
    one.until("node-watcher drain --dry-run --strict")?;

    says(
        &one.sh("node-watcher drain")?,
        "default/local-0: no replacement is possible: the workload is down until this node is back",
    )?;
    says(&one.sh("cat /srv/data/log")?, "last write")?;
    one.sh("node-watcher resume")?;
    cluster.until_ready("local", "one", 1).map(drop)
}

fn silent_webhook(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    start_on_one(cluster, &[(App::deployment("plain"), 1)])?;
    let _silent = TcpListener::bind((ADDRESS, 8443))?;
    let rule = json!({ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"] });
    let webhook = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": { "name": "silent" },
        "webhooks": [{
            "name": "silent.lab.test", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": { "url": format!("https://{ADDRESS}:8443") }, "rules": [rule],
        }],
    });
    cluster.sh(&format!("kubectl create -f - <<<'{webhook}'"))?;
    one.until("node-watcher drain --dry-run | grep 'Would not finish.*silent.lab.test'")?;
    let output = one.sh_exits(1, "node-watcher drain")?;
    for words in ["its eviction has failed for 30s", "silent.lab.test", "ended: aborted"] {
        says(&output, words)?;
    }
    ensure!(final_fact(cluster)?.1 < 200);
    cluster.until_ready("plain", "one", 1)?;
    one.sh("node-watcher resume")?;
    says(&one.sh("node-watcher drain --terminating --deadline 20m")?, "forced: default/plain-")?;
    ensure!(final_fact(cluster)?.1 < 300, "it has waited for the reserve");
    Ok(())
}

fn finalizer(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    let kept = App::new("StatefulSet", "kept", 0)
        .changed(|it| it["metadata"]["finalizers"] = json!(["lab.test/backup"]));
    start_on_one(cluster, &[(kept, 1)])?;
    let words = "default/kept-0 cannot be replaced until its finalizer lab.test/backup is removed";
    says(&one.sh("node-watcher drain --dry-run")?, words)?;
    let output = one.sh_exits(1, "node-watcher drain")?;
    says(&output, &format!("{words}, after 30s"))
}

/// The budget waits for a replacement that can never start.
fn missing_image(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    one.sh("ctr -n k8s.io images tag lab.test/lab:1 lab.test/rare:1")?;
    let rare = App::deployment("rare")
        .replicas(2)
        .changed(|it| it["spec"]["containers"][0]["image"] = "lab.test/rare:1".into());
    cluster.sh("kubectl create pdb rare --selector app=rare --min-available 1")?;
    start_on_one(cluster, &[(rare, 2)])?;
    says(
        &one.sh_exits(1, "node-watcher drain --terminating --deadline 20m")?,
        "cannot pull its image lab.test/rare:1",
    )?;
    let (fact, seconds) = final_fact(cluster)?;
    ensure!(seconds < 300, "it has waited for the reserve");
    let forced =
        items(&fact["forced"]).iter().filter(|it| it["subject"].to_string().contains("rare"));
    ensure!(forced.map(|it| &it["how"]).eq(["budget-overridden"]), "{fact}");
    let events = warnings(cluster, "one", "DrainForced")?;
    ensure!(
        events.iter().any(|it| it.contains("default/rare-") && it.contains("budget-overridden")),
        "{events:?}"
    );
    Ok(())
}

/// Until the reserve began, the first would leave the second 60 of the 70 seconds that it needs.
fn priorities(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    cluster.sh("kubectl create priorityclass high --value 1000")?;
    let low = App::new("Deployment", "low", 900).with("terminationGracePeriodSeconds", 900);
    let high = App::new("Deployment", "high", 70).with("terminationGracePeriodSeconds", 100);
    start_on_one(cluster, &[(low, 1), (high.with("priorityClassName", "high"), 1)])?;
    let output = one.sh("node-watcher drain --terminating --deadline 3m")?;
    says(&output, "stops after those of lower priority")?;
    says(&one.sh("cat /srv/ends/high")?, "ended")?;
    ensure!(
        output.contains("forced: default/low-") && !output.contains("forced: default/high-"),
        "{output}"
    );
    Ok(())
}

fn stuck_detach_and_storage_engine(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    let engine =
        App::deployment("engine").with("nodeSelector", json!({ "kubernetes.io/hostname": "one" }));
    let engine = engine.changed(|it| {
        it["metadata"]["labels"]["longhorn.io/component"] = "instance-manager".into()
    });
    let disk = start_db(cluster, true)?;
    start_on_one(cluster, &[(engine, 1)])?;
    cluster.site.write(PAUSED, "")?;
    one.sh("systemctl poweroff")?;
    let journal = one.until_off()?.as_text();
    let (fact, seconds) = final_fact(cluster)?;
    ensure!(fact["detach"] == true && seconds < 200 && disk.is_clean()?, "{fact}");
    says(&journal, "does not detach it, although this node has let go")?;
    let (before, _) =
        journal.split_once("pv-db is gone").context("the volume was not proven gone")?;
    let mut gates = before.lines().filter(|it| it.contains("Gate stop:default/engine-"));
    ensure!(
        gates.next_back().is_some_and(|it| it.ends_with("stops last")),
        "the engine went before its volume"
    );
    Ok(())
}
