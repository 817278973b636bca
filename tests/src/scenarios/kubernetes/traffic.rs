//! Pods behind HAProxy, which the lab keeps in step with their EndpointSlices as an ingress
//! controller would. Two of three replicas are on the guest, and two have to stay.

use anyhow::{Result, ensure};

use super::super::says;
use super::solo;
use crate::guest::Guest;
use crate::ingress::{self, Outcome, Source};
use crate::journal::Journal;
use crate::kubernetes::Kubernetes;
use crate::site::Site;

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

pub fn story(site: &Site) -> Result<()> {
    let (cluster, mut one, _two) = solo::routed_cluster(site)?;
    open_shop(&cluster, "")?;
    let (journal, failed, fewest) = power_off_behind_haproxy("With the gate", site, &mut one)?;
    ensure!(
        failed == 0 && fewest == 2 && journal.events("traffic-cut").is_empty(),
        "fewest: {fewest}"
    );
    journal.event("drain-finished")?;
    says(&journal.as_text(), "is out of its Services")?;
    ensure!(cluster.node("one")["metadata"]["labels"][EXCLUDED] == "node-watcher");

    one.power_on()?;
    cluster.until_node("one", "back in service", |it| {
        it["metadata"]["labels"][EXCLUDED].is_null() && it["spec"]["unschedulable"].is_null()
    })?;
    cluster.sh(&format!("kubectl delete --cascade=foreground deployment shop; kubectl label node one {EXCLUDED}=theirs"))?;
    open_shop(&cluster, "/readinessGates/d")?;
    let (_, failed, _) = power_off_behind_haproxy("Without it", site, &mut one)?;
    ensure!(failed > 0, "nothing fails even without the gate");
    ensure!(cluster.node("one")["metadata"]["labels"][EXCLUDED] == "theirs");
    Ok(())
}

fn open_shop(cluster: &Kubernetes, edit: &str) -> Result<()> {
    let file = cluster.site.lab.checkout.join("tests/kubernetes/shop.yaml");
    cluster.until_ready("csi", "two", 1)?;
    cluster.sh(&format!(
        "kubectl cordon two; sed '{edit}' '{}' | kubectl apply -f -",
        file.display()
    ))?;
    cluster.until_ready("shop", "one", 2)?;
    cluster.sh(
        "kubectl uncordon two; kubectl cordon one; kubectl scale deployment shop --replicas=3",
    )?;
    cluster.until_ready("shop", "two", 1)?;
    cluster.sh("kubectl uncordon one").map(drop)
}

/// Returns the journal, the failed requests, and the fewest endpoints that were ready.
fn power_off_behind_haproxy(
    title: &str,
    site: &Site,
    one: &mut Guest,
) -> Result<(Journal, usize, usize)> {
    let power_off = || one.sh("systemctl poweroff").and_then(|_| one.until_off());
    let Outcome { value, failed, fewest } =
        ingress::during(site, Source::Service("shop"), title, power_off)?;
    Ok((value, failed, fewest))
}
