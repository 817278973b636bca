//! Pods behind HAProxy, which the lab keeps in step with their EndpointSlices as an ingress
//! controller would. Two of three replicas are on the guest, and two have to stay.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use super::super::traffic::power_off;
use super::super::{items, says};
use super::guest;
use crate::guest::Guest;
use crate::haproxy::{self, Haproxy};
use crate::journal::Journal;
use crate::kubernetes::{Kubernetes, request};
use crate::site::Site;

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

pub fn story(site: &Site) -> Result<()> {
    let (mut one, mut two) = (guest(site, "one")?, guest(site, "two")?);
    let cluster = Kubernetes::start(site)?;
    for (guest, name) in [(&mut one, "one"), (&mut two, "two")] {
        cluster.join(guest, name, "")?;
        let address = guest.address();
        site.sh(&format!("ip route add {}.0/24 via {address}", address.replace("77.0", "88")))?;
    }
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
    let _proxy = Haproxy::start(site, " server-template pod 8 10.88.0.1:8080 disabled")?;
    let (dir, is_over, mut slots) = (&site.dir, &AtomicBool::new(false), BTreeMap::new());
    let mut fewest = follow_endpoints(dir, &mut slots)?;
    std::thread::scope(|scope| {
        let ingress = scope.spawn(move || {
            for _ in (0..2000).take_while(|_| !is_over.load(Relaxed)) {
                fewest = fewest.min(follow_endpoints(dir, &mut slots)?);
                std::thread::sleep(Duration::from_millis(500));
            }
            anyhow::Ok(fewest)
        });
        let result = power_off(title, one);
        is_over.store(true, Relaxed);
        let fewest = ingress.join().map_err(|_| anyhow!("the ingress panicked"))??;
        result.map(|(journal, failed)| (journal, failed, fewest))
    })
}

/// Returns how many are ready.
fn follow_endpoints(dir: &Path, slots: &mut BTreeMap<String, usize>) -> Result<usize> {
    let slices = request(
        dir,
        "apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name=shop",
        None,
    )?;
    let endpoints = items(&slices["items"]).iter().flat_map(|it| items(&it["endpoints"]));
    let ready = endpoints.filter(|it| it["conditions"]["ready"] == true);
    let ready: Vec<&str> = ready.filter_map(|it| it["addresses"][0].as_str()).collect();
    for address in &ready {
        let next = slots.len() + 1;
        slots.entry((*address).to_owned()).or_insert(next);
    }
    for (address, slot) in slots.iter() {
        let state = if ready.contains(&address.as_str()) { "ready" } else { "maint" };
        haproxy::tell(&format!(
            "set server web/pod{slot} addr {address}; set server web/pod{slot} state {state}"
        ))?;
    }
    Ok(ready.len())
}
