//! Rolls over two guests that each run a part of a service.

use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::super::says;
use super::{guest, guest_of, id};
use crate::guest::Guest;
use crate::nomad::Nomad;
use crate::release::{Version, Versions};
use crate::roll::{Operator, Seen, is_at};
use crate::site::{ADDRESS, Site};

const GUESTS: &str = "-l 'name in (one, two)' --min-healthy 3s";

pub fn reboot(site: &Site) -> Result<()> {
    reboot_with(site, Versions::CURRENT)
}

pub fn reboot_with(site: &Site, versions: Versions) -> Result<()> {
    let guest = |name: &str| guest_of(site, versions.nodes, name);
    let mut guests = [guest("one")?, guest("two")?];
    let nomad = Nomad::start(site, false)?;
    put_to_work(&nomad, &mut guests, &["one", "two", "spare"], "")?;
    let operator = operator(&nomad, versions.operator)?;
    let (healthy, seen) = (&|| serving(&nomad), &mut Seen::default());

    says(&operator.run(1, "reboot --all")?, "spare has not opted in")?;
    says(&operator.run(0, &format!("reboot {GUESTS} --dry-run"))?, "in this order, 1 at a time")?;
    let forgery =
        format!("nomad var put node-watcher-roll/orders/{} order=x", nomad.node_id("two")?);
    says(&nomad.sh(&format!("! NOMAD_TOKEN={} {forgery} 2>&1", nomad.token))?, "403")?;
    ensure!(operator.roll()?.is_null());

    let gates = "--before 'test -e ready' --after 'echo $NODE_WATCHER_NODE >>done'";
    let laptop = operator.start(&format!("reboot {GUESTS} {gates}"))?;
    site.until_logged("roll", 0, "--before has not passed")?;
    site.write("ready", "")?;
    operator.until("the drain", &mut guests, seen, healthy, |it| is_at(it, "one", "drain"))?;
    drop(laptop);
    says(&operator.run(1, "resume")?, "has a --before command")?;
    let mut desktop = operator.start(&format!("resume {gates}"))?;
    operator.until("the reboot", &mut guests, seen, healthy, |it| is_at(it, "one", "go"))?;
    operator.run(0, "pause")?;
    let paused =
        operator.until("one's return", &mut guests, seen, healthy, |it| it["done"] == 1)?;
    ensure!(paused["state"] == "paused" && is_at(&paused, "two", "waiting"), "{paused}");

    // Two drivers at once.
    let _third = operator.start(&format!("resume {gates}"))?;
    operator.until("the reboot", &mut guests, seen, healthy, |it| is_at(it, "two", "go"))?;
    operator.until("the end", &mut guests, seen, healthy, |it| it["state"] == "finished")?;
    println!("{seen:?}");
    ensure!(
        desktop.0.wait()?.success() && seen.went_down == [0, 1] && seen.healthy.first() >= Some(&2)
    );
    says(&site.read("done")?, "one\ntwo")
}

pub fn abort(site: &Site) -> Result<()> {
    let mut guests = [guest(site, "one")?, guest(site, "two")?];
    let nomad = Nomad::start(site, false)?;
    put_to_work(&nomad, &mut guests, &["one", "two"], "-var broken_on=spare")?;
    let operator = operator(&nomad, Version::Current)?;
    let (healthy, seen) = (&|| serving(&nomad), &mut Seen::default());
    let survivor = nomad.until_running("web", "two", 1)?;

    let mut driver = operator.start(&format!("retire {GUESTS}"))?;
    let roll =
        operator.until("the stop", &mut guests, seen, healthy, |it| it["state"] == "stopped")?;
    ensure!(driver.0.wait()?.code() == Some(1) && is_at(&roll, "two", "waiting"), "{roll}");
    says(&roll["nodes"][0].to_string(), "on spare is unhealthy")?;
    ensure!(seen.went_down.is_empty() && seen.healthy.first() >= Some(&1), "{seen:?}");
    ensure!(
        id(&nomad.until_running("web", "two", 1)?) == id(&survivor) && !nomad.is_eligible("two")?
    );
    ensure!(guests[1].ask("status")?["drain"].is_null());
    says(&operator.run(1, "reboot -l name=two")?, "two is to be retired by roll 1")?;

    says(&operator.run(0, "abort")?, "is aborted: 0 of 2 done")?;
    ensure!(nomad.is_eligible("one")? && nomad.is_eligible("two")?);
    guests[0].until_status("the resume", |it| it["drain"].is_null()).map(drop)
}

pub fn asked_and_retired(site: &Site) -> Result<()> {
    let mut guests = [guest(site, "one")?, guest(site, "two")?];
    let nomad = Nomad::start(site, false)?;
    put_to_work(&nomad, &mut guests, &["one", "two"], "")?;
    let operator = operator(&nomad, Version::Current)?;
    let (healthy, seen) = (&|| serving(&nomad), &mut Seen::default());

    // Both need a reboot, and only one is in its window.
    for (guest, day) in guests.iter_mut().zip(["today", "+3 days"]) {
        let day = guest.sh(&format!("touch /run/reboot-required; date -d '{day}' +%a"))?;
        let window = format!("roll.window = '{day} 00:00-24:00'");
        nomad.configure(
            guest,
            &format!("roll.obey = ['retire']\nroll.reboot_when_required = true\n{window}"),
        )?;
    }
    let service = operator.start("reboot --all --when-asked --min-healthy 3s")?;
    operator.until("the reboot", &mut guests, seen, healthy, |it| is_at(it, "one", "go"))?;
    let roll = operator.until("the return", &mut guests, seen, healthy, |it| it["done"] == 1)?;
    ensure!(roll["state"] == "running" && seen.went_down == [0], "{roll} {seen:?}");
    drop(service);

    seen.retired.insert(1);
    let _driver = operator.start("retire -l name=two --min-healthy 3s")?;
    operator.until("the power-off", &mut guests, seen, healthy, |it| is_at(it, "two", "go"))?;
    operator.until("the end", &mut guests, seen, healthy, |it| it["state"] == "finished")?;
    ensure!(
        nomad.node("two")?.is_null()
            && seen.went_down == [0, 1]
            && seen.healthy.first() >= Some(&1),
        "{seen:?}"
    );
    Ok(())
}

/// Runs `web` once on each of `nodes`.
pub fn put_to_work(nomad: &Nomad, guests: &mut [Guest], nodes: &[&str], flags: &str) -> Result<()> {
    for (guest, name) in guests.iter_mut().zip(nodes) {
        nomad.join(guest, "")?;
        nomad.configure(guest, "roll.obey = ['reboot', 'retire']")?;
        nomad.until_ready(name)?;
    }
    nomad.only_on("one", nodes)?;
    nomad.run("web", "web", flags)?;
    nomad.spread("web", nodes)?;
    nomad.set_eligible("spare", true)
}

/// An operator with the policy that is shipped.
pub fn operator<'a>(nomad: &Nomad<'a>, version: Version) -> Result<Operator<'a>> {
    let site = nomad.site;
    let policy = std::fs::read_to_string(site.lab.checkout.join("deploy/nomad-roll-policy.hcl"))?;
    site.write("token", &nomad.token_with("roll", &policy)?)?;
    let token = site.dir.join("token");
    Operator::new(
        site,
        version,
        &format!(
            "orchestrator.kind = 'nomad'\nnomad.address = 'http://{ADDRESS}:4646'\nnomad.token_file = '{}'",
            token.display()
        ),
    )
}

/// The registered instances that really take a connection.
fn serving(nomad: &Nomad) -> Result<usize> {
    let accepts = |address: &&String| {
        address
            .parse()
            .is_ok_and(|it| TcpStream::connect_timeout(&it, Duration::from_secs(3)).is_ok())
    };
    Ok(nomad.addresses("web-app")?.iter().filter(accepts).count())
}
