//! Two replicas behind HAProxy, which Kubernetes itself stops.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::super::says;
use super::solo;
use crate::ingress::{self, Source};
use crate::kubernetes::Kubernetes;
use crate::site::Site;

const SOLO: Source = Source::Service("solo");
const NO_SURGE: &str = "/annotations/d";
const OPT_IN: &str = "kubectl label namespace default node-watcher/drain-traffic=true";
const OPT_OUT: &str = "kubectl label namespace default node-watcher/drain-traffic-";

pub fn story(site: &Site) -> Result<()> {
    let (cluster, mut one, mut two) = solo::routed_cluster(site)?;
    let controller = solo::controller(&cluster)?;
    solo::start_on_one(&cluster, NO_SURGE, 2)?;
    let control = ingress::during(site, SOLO, "A rollout with nothing", || rollouts(&cluster, 1))?;
    ensure!(control.failed > 0, "nothing fails even without the hold");

    cluster.sh(OPT_IN)?;
    ingress::during(site, SOLO, "Ten rollouts", || rollouts(&cluster, 10))?.lost_nothing()?;
    ingress::during(site, SOLO, "kubectl delete, scale and drain", || other_stops(&cluster))?
        .lost_nothing()?;

    // It fails open, without the daemons and without the controller.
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
