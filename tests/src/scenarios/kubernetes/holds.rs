//! The edges of a held deletion: a shared budget, a caller that gives up, and a pod's own terms.

use std::cell::RefCell;

use anyhow::{Result, ensure};

use super::super::{says, steps};
use super::solo;
use crate::guest::Guest;
use crate::ingress::{self, Source};
use crate::kubernetes::{Kubernetes, condition};
use crate::site::Site;
use crate::wait_for;

const SOLO: Source = Source::Service("solo");

pub fn story(site: &Site) -> Result<()> {
    let (cluster, one, two) = solo::routed_cluster(site)?;
    let (one, two) = (RefCell::new(one), RefCell::new(two));
    let _controller = solo::controller(&cluster)?;
    cluster.sh("kubectl label namespace default node-watcher/drain-traffic=true")?;
    steps(
        &[
            &|| least_privilege(&cluster),
            &|| two_nodes_one_budget(&cluster, &mut one.borrow_mut(), &mut two.borrow_mut()),
            &|| given_up(&cluster),
            &|| own_terms(&cluster, &mut one.borrow_mut()),
        ],
        || {
            cluster
                .sh("kubectl label --overwrite pod -l app=solo node-watcher/drain-traffic=false")
                .map(drop)
        },
    )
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
            let other = scope.spawn(|| one.sh("node-watcher drain --deadline 70s || true"));
            two.sh("node-watcher drain --deadline 70s || true")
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
    Ok(())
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
