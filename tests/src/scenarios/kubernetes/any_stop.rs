//! Two replicas behind HAProxy, which Kubernetes itself stops.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::super::says;
use super::solo;
use crate::guest::Guest;
use crate::ingress::{self, Source};
use crate::kubernetes::{Kubernetes, condition};
use crate::site::Site;
use crate::wait_for;

const SOLO: Source = Source::Service("solo");
const NO_SURGE: &str = "/annotations/d";
const OPT_IN: &str = "kubectl label namespace default node-watcher/drain-traffic=true";
const OPT_OUT: &str = "kubectl label namespace default node-watcher/drain-traffic-";

pub fn story(site: &Site) -> Result<()> {
    let (cluster, mut one, mut two) = solo::routed_cluster(site)?;
    let controller = solo::controller(&cluster)?;
    least_privilege(&cluster)?;
    solo::start_on_one(&cluster, NO_SURGE, 2)?;
    let control = ingress::during(site, SOLO, "A rollout with nothing", || rollouts(&cluster, 1))?;
    ensure!(control.failed > 0, "nothing fails even without the hold");

    cluster.sh(OPT_IN)?;
    ingress::during(site, SOLO, "Ten rollouts", || rollouts(&cluster, 10))?.lost_nothing()?;
    ingress::during(site, SOLO, "kubectl delete, scale and drain", || other_stops(&cluster))?
        .lost_nothing()?;
    two_nodes_one_budget(&cluster, &mut one, &mut two)?;
    given_up(&cluster)?;
    own_terms(&cluster, &mut one)?;

    // It fails open, without the daemons and without the controller.
    solo::start_on_one(&cluster, NO_SURGE, 2)?;
    for guest in [&mut one, &mut two] {
        guest.sh("systemctl stop node-watcher")?;
    }
    rollouts(&cluster, 1)?;
    says(&site.read("controller.log")?, "the daemon on its node does not report")?;
    drop(controller);
    rollouts(&cluster, 1)?;

    // What it is measured against: a sleep as long as the default traffic.timeout, and the shortest
    // that covers this lab's slow requests and its ingress.
    cluster.sh(OPT_OUT)?;
    for seconds in [30, 7] {
        let sleep = format!(
            "s/^ *image.*/&\\n          lifecycle: {{preStop: {{sleep: {{seconds: {seconds}}}}}}}/; s/^ *automount.*/&\\n      terminationGracePeriodSeconds: 40/"
        );
        solo::start_on_one(&cluster, &format!("{NO_SURGE}; {sleep}"), 2)?;
        ingress::during(
            site,
            SOLO,
            &format!("Rollouts with a preStop sleep of {seconds} s"),
            || rollouts(&cluster, 3),
        )?;
    }
    Ok(())
}

/// Prints the mean time until `kubectl rollout status` returns, and until the old pods are gone.
fn rollouts(cluster: &Kubernetes, count: u32) -> Result<()> {
    let (mut reported, began) = (0.0, Instant::now());
    for _ in 0..count {
        let began = Instant::now();
        cluster.sh("kubectl set env deployment/solo RELEASE=$RANDOM$RANDOM; kubectl rollout status --timeout=200s deployment/solo")?;
        reported += began.elapsed().as_secs_f64();
        solo::until_whole(cluster, 2)?;
    }
    let (reported, whole) =
        (reported / f64::from(count), began.elapsed().as_secs_f64() / f64::from(count));
    println!(
        "A rollout is reported done after {reported:.1} s, and its old pods are gone after {whole:.1} s"
    );
    Ok(())
}

fn other_stops(cluster: &Kubernetes) -> Result<()> {
    cluster.sh(&format!("kubectl delete pod {}", solo::name(&solo::pods(cluster)?[0])))?;
    solo::until_whole(cluster, 2)?;
    for count in [1, 2] {
        cluster.sh(&format!("kubectl scale deployment solo --replicas={count}"))?;
        solo::until_whole(cluster, count)?;
    }
    for node in ["two", "one"] {
        cluster.sh(&format!(
            "kubectl drain {node} --ignore-daemonsets --timeout=200s 2>&1; kubectl uncordon {node}"
        ))?;
        solo::until_whole(cluster, 2)?;
    }
    Ok(())
}

/// Each node has one of two replicas, and the budget can spare one. Nothing can be replaced.
fn two_nodes_one_budget(cluster: &Kubernetes, one: &mut Guest, two: &mut Guest) -> Result<()> {
    // A traffic policy has each daemon run its own traffic step, which is where two could overdraw.
    solo::start_on_one(cluster, "s,node-watcher/surge: .true.,node-watcher/traffic-quiet: 3s,", 1)?;
    cluster.sh("kubectl cordon one; kubectl scale deployment solo --replicas=2")?;
    cluster.until_ready("solo", "two", 1)?;
    cluster.sh("kubectl cordon two")?;
    let drains = || {
        std::thread::scope(|scope| {
            let other = scope.spawn(|| one.sh("node-watcher drain --deadline 40s; true"));
            two.sh("node-watcher drain --deadline 40s; true")
                .and(other.join().unwrap_or_else(|_| anyhow::bail!("it panicked")))
        })
    };
    ingress::during(cluster.site, SOLO, "Two drains under one budget", drains)?.lost_nothing()?;
    let outcomes =
        [one.ask("status")?, two.ask("status")?].map(|it| it["drain"]["outcome"].clone());
    ensure!(
        outcomes.contains(&"drained".into()) && outcomes.contains(&"aborted".into()),
        "{outcomes:?}"
    );
    one.sh("node-watcher resume").and(two.sh("node-watcher resume")).map(drop)
}

/// The caller goes away during the hold, so the pod is never deleted, and has to serve again.
fn given_up(cluster: &Kubernetes) -> Result<()> {
    let pod = solo::start_on_one(
        cluster,
        "s,node-watcher/surge: .true.,node-watcher/traffic-quiet: 20s,",
        1,
    )?;
    cluster.sh(&format!("! kubectl delete pod {} --request-timeout=3s 2>&1", solo::name(&pod)))?;
    ensure!(condition(&solo::pods(cluster)?[0], "Ready") == "False", "it was not withdrawn");
    ensure!(solo::until_whole(cluster, 1)?[0]["metadata"]["uid"] == pod["metadata"]["uid"]);
    wait_for("its marks to go", || {
        Ok(solo::pods(cluster)?[0]["metadata"]["labels"]["node-watcher/held"]
            .is_null()
            .then_some(()))
    })
}

/// A quiet period that is longer than a webhook may take, a preStop of its own, and a budget that
/// lets only a Ready pod go. The preStop begins only after the hold, and is not cut short.
fn own_terms(cluster: &Kubernetes, one: &mut Guest) -> Result<()> {
    let edit = "s,node-watcher/surge: .true.,node-watcher/traffic-quiet: 28s\\, node-watcher/traffic-timeout: 2m,
        s/minAvailable: 1/maxUnavailable: 1/; s/^ *automount.*/&\\n      terminationGracePeriodSeconds: 15/
        s,^ *image.*,&\\n          lifecycle: {preStop: {exec: {command: [sh\\, -c\\, \"sleep 8; date +%s >>/notes/pre-stop\"]}}},
        s,volumeMounts: \\[,&{name: notes\\, mountPath: /notes}\\, ,; s,volumes: \\[,&{name: notes\\, hostPath: {path: /root}}\\, ,";
    let pod = solo::start_on_one(cluster, edit, 1)?;
    let scale = "kubectl scale deployment solo --replicas=0; kubectl wait --for=delete pod -l app=solo --timeout=200s
                 kubectl scale deployment solo --replicas=1";
    for stop in [
        format!("kubectl delete pod {}", solo::name(&pod)),
        scale.to_owned(),
        "kubectl drain one --ignore-daemonsets --timeout=200s 2>&1".to_owned(),
    ] {
        cluster.sh("kubectl cordon two")?;
        cluster.until_ready("solo", "one", 1)?;
        let began: u64 = one.sh("rm -f /root/pre-stop; date +%s")?.parse()?;
        cluster.sh(&stop)?;
        let ran: u64 = one.sh("cat /root/pre-stop")?.parse()?;
        ensure!(ran >= began + 28 + 8, "its preStop ended after {} s", ran - began);
    }
    cluster.sh("kubectl label pod -l app=solo node-watcher/drain-traffic=false").map(drop)
}

/// The controller's account can change neither a pod's image nor what its webhooks see.
fn least_privilege(cluster: &Kubernetes) -> Result<()> {
    let pod = cluster.until_ready("csi", "one", 1)?.remove(0);
    let namespace = pod["metadata"]["namespace"].as_str().unwrap_or_default();
    let account = "kubectl --kubeconfig account.conf";
    let image = format!(
        r#"! {account} -n {namespace} patch pod {} --dry-run=server --type=json -p '[{{"op": "replace", "path": "/spec/containers/0/image", "value": "other"}}]' 2>&1"#,
        solo::name(&pod)
    );
    says(&wait_for("the policy", || Ok(cluster.sh(&image).ok()))?, "may not change a pod's spec")?;
    let rules = format!(
        "kubectl get validatingwebhookconfiguration node-watcher -o yaml | sed 's,- pods/status,- secrets,' >rules.yaml; ! {account} replace --validate=false -f rules.yaml 2>&1"
    );
    says(&cluster.sh(&rules)?, "may change only its webhooks' certificates and path")
}
