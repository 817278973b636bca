//! A job behind HAProxy, with one allocation in the guest and one beside it.

use anyhow::{Result, ensure};

use super::super::says;
use super::super::traffic::power_off;
use super::{guest, until_well};
use crate::haproxy::Haproxy;
use crate::nomad::Nomad;
use crate::site::{ADDRESS, Site};

pub fn story(site: &Site) -> Result<()> {
    let mut one = guest(site, "one")?;
    let nomad = Nomad::start(site, false)?;
    nomad.join(&mut one, "")?;
    nomad.configure(&mut one, &Haproxy::setting())?;
    nomad.until_ready("one")?;
    // Longer than the lab waits for a guest to go down.
    let proxy = open_shop(&nomad, "shop", "10m")?;
    until_well(&mut one)?;
    let (journal, failed) = power_off("With the step", &mut one)?;
    ensure!(failed == 0 && journal.events("traffic-cut").is_empty());
    says(&journal.as_text(), "is out of service discovery; no request for 2s")?;
    journal.event("drain-finished")?;
    ensure!(proxy.has("one", "DOWN")?, "its place was not handed back to its health check");
    drop(proxy);

    one.power_on()?;
    nomad.until_eligible("one")?;
    nomad.configure(&mut one, "")?;
    let _proxy = open_shop(&nomad, "stall", "0s")?;
    says(&one.sh("node-watcher drain --dry-run")?, "has no shutdown_delay")?;
    // Its meta has it waited for, but nothing tells HAProxy.
    nomad.configure(&mut one, "traffic.timeout = '1s'")?;
    ensure!(power_off("Without it", &mut one)?.1 > 0, "nothing fails even without the step");
    Ok(())
}

fn open_shop(nomad: &Nomad, name: &str, delay: &str) -> Result<Haproxy> {
    let nodes = ["one", "spare"];
    nomad.only_on("one", &nodes)?;
    nomad.run(
        "shop",
        name,
        &format!("-var 'program={}' -var delay={delay}", nomad.site.program("lab-web")),
    )?;
    nomad.spread(name, &nodes)?;
    let server = |address: &String| {
        let is_spare = address.starts_with(&format!("{ADDRESS}:"));
        format!(" server {} {address} check\n", nodes[usize::from(is_spare)])
    };
    let proxy =
        Haproxy::start(nomad.site, &nomad.addresses(name)?.iter().map(server).collect::<String>())?;
    nodes.iter().try_for_each(|node| proxy.until(node, "UP"))?;
    Ok(proxy)
}
