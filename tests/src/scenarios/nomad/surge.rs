//! A job of one allocation in a guest, behind HAProxy: a drain, a power-off and a power cut.

use anyhow::{Result, ensure};

use super::super::says;
use super::{guest, solo, until_well};
use crate::guest::Guest;
use crate::haproxy::Haproxy;
use crate::ingress::{self, Source};
use crate::nomad::Nomad;
use crate::release::Version;
use crate::site::Site;

const SOLO: Source = Source::Nomad("solo");

pub fn story(site: &Site) -> Result<()> {
    let mut one = guest(site, "one")?;
    let mut nomad = Nomad::start(site, false)?;
    nomad.token = nomad.surge_token("nomad-policy")?;
    nomad.join(&mut one, "")?;
    nomad.configure(
        &mut one,
        &format!("orchestrator.placement_timeout = '10s'\n{}", Haproxy::setting()),
    )?;
    nomad.until_ready("one")?;
    let power_off = |one: &mut Guest| one.sh("systemctl poweroff").and_then(|_| one.until_off());
    let start_again = |one: &mut Guest| {
        solo::purge(&nomad)?;
        one.power_on()?;
        nomad.until_eligible("one")
    };

    // It stays on one address, and the only other node has room for only one more.
    solo::start_on_one(&nomad, "-var port=8080")?;
    until_well(&mut one)?;
    ingress::during(site, SOLO, "A drain, with a static port", || one.sh("node-watcher drain"))?
        .lost_nothing()?;
    solo::until_back(&nomad, "spare")?;
    one.sh("node-watcher resume")?;
    solo::purge(&nomad)?;

    let old = solo::start_on_one(&nomad, "")?;
    nomad.set_eligible("spare", false)?;
    let refused = || one.sh_exits(1, "node-watcher drain 2>&1");
    says(
        &ingress::during(site, SOLO, "A drain with no room", refused)?.lost_nothing()?,
        "no node for one more",
    )?;
    solo::until_back_with(&nomad, &old)?;
    one.sh("node-watcher resume")?;
    let journal =
        ingress::during(site, SOLO, "A power-off with no room", || power_off(&mut one))?.value;
    ensure!(journal.events("forced").is_empty());
    says(&journal.as_text(), "one more allocation, and this drain waits no longer")?;
    journal.event("drain-finished")?;
    ensure!(solo::count(&nomad)? == 1, "a power-off with no room has left the count raised");
    start_again(&mut one)?;

    solo::start_on_one(&nomad, "")?;
    let journal =
        ingress::during(site, SOLO, "A power-off", || power_off(&mut one))?.lost_nothing()?;
    journal.event("drain-finished")?;
    ensure!(solo::count(&nomad)? == 1, "the machine went down before the count was back");
    solo::until_back(&nomad, "spare")?;
    start_again(&mut one)?;

    solo::start_on_one(&nomad, "-var surge=false")?;
    let control =
        ingress::during(site, SOLO, "A power-off without a surge", || power_off(&mut one))?;
    ensure!(control.failed > 0, "nothing fails even without a surge");
    start_again(&mut one)?;

    // First with nobody but the node's next boot to put the count back, and then with the controller.
    cut_power_in_a_surge(&nomad, &mut one)?;
    one.power_on()?;
    solo::until_count(&nomad, 1)?;
    solo::until_no_record(&nomad)?;
    solo::purge(&nomad)?;
    nomad.until_eligible("one")?;
    cut_power_in_a_surge(&nomad, &mut one)?;
    let _controller = nomad.controller_with(
        Version::Current,
        &nomad.surge_token("nomad-controller-policy")?,
        "",
    )?;
    solo::until_back(&nomad, "spare").map(drop)
}

fn cut_power_in_a_surge(nomad: &Nomad, one: &mut Guest) -> Result<()> {
    solo::start_on_one(nomad, "-var 'script=test $NODE = one || sleep 8'")?;
    one.sh("sync; node-watcher drain --detach")?;
    solo::until_count(nomad, 2)?;
    one.qemu.cut_power()
}
