//! The guides for Nomad and for a roll, on two clients that each run a part of a service. One has
//! a volume too.

use anyhow::{Result, ensure};

use super::super::nomad::{guest_of, until_well};
use super::picture;
use crate::guest::Guest;
use crate::guide::Guide;
use crate::nomad::Nomad;
use crate::release::Version;
use crate::site::{ADDRESS, Site};
use crate::{is_recording, wait_up_to};

const NODES: [&str; 2] = ["one", "two"];

pub fn story(site: &Site) -> Result<()> {
    let mut guests =
        [guest_of(site, Version::Current, NODES[0])?, guest_of(site, Version::Current, NODES[1])?];
    let nomad = Nomad::start(site, false)?;
    site.sh(&format!("ln -s '{}/deploy' deploy", site.lab.checkout.display()))?;
    for (guest, name) in guests.iter_mut().zip(NODES) {
        nomad.join(guest, "")?;
        guest.sh("cd /etc/node-watcher; rm config.toml environment token; systemctl restart node-watcher")?;
        nomad.until_ready(name)?;
    }
    nomad.add_volume(NODES.len())?;
    nomad.set_eligible("spare", false)?;
    nomad.only_on("one", &NODES)?;
    nomad.run("db", "db", "")?;
    nomad.until_running("db", "one", 1)?;
    nomad.run("web", "web", "")?;
    nomad.spread("web", &NODES)?;
    nomad.set_eligible("spare", true)?;
    install(Guide::open(site.lab, "nomad")?, &nomad, &mut guests)?;
    nomad.until_running("db", "two", 1)?;
    nomad.until_plugins(NODES.len())?;
    patch_a_fleet(Guide::open(site.lab, "patch-a-fleet")?, &nomad, &mut guests)
}

fn on_each(guests: &mut [Guest], script: &str) -> Result<String> {
    guests.iter_mut().map(|guest| guest.sh(script)).collect()
}

fn install(mut guide: Guide, nomad: &Nomad, guests: &mut [Guest; 2]) -> Result<()> {
    guide.run(|script| nomad.sh(script))?;
    let token = nomad.site.read("nomad.token")?;
    let copy = format!("cd /tmp; echo {} >nomad.token", token.trim());
    guide.run(|script| on_each(guests, &format!("{copy}\n{script}")))?;
    let one = &mut guests[0];
    until_well(one)?;
    for _ in ["doctor", "the dry run", "the power-off"] {
        guide.on(one)?;
    }
    one.until_off()?;
    ensure!(nomad.running("web", "one")?.is_empty() && !nomad.is_eligible("one")?);
    one.power_on()?;
    nomad.until_eligible("one")?;
    guide.on(one)?;
    if is_recording() {
        let file = nomad.site.lab.checkout.join("docs/timeline.svg");
        std::fs::write(file, picture::of(&one.ask("report")?)?)?;
    }
    guide.finish()
}

fn patch_a_fleet(mut guide: Guide, nomad: &Nomad, guests: &mut [Guest; 2]) -> Result<()> {
    let site = nomad.site;
    guide.run(|script| on_each(guests, script))?;
    guests.iter_mut().try_for_each(|guest| until_well(guest).map(drop))?;
    guide.run(|script| nomad.sh(script))?;
    let setting = format!(
        "export PATH='{}':$PATH NOMAD_ADDR=http://{ADDRESS}:4646 NOMAD_TOKEN={}",
        site.lab.programs.display(),
        site.read("roll.token")?.trim()
    );
    let as_operator = |script: &str| site.sh(&format!("{setting}\n{script} 2>&1"));
    guide.run(as_operator)?;
    guide.run(|script| {
        let mut driver = site.serve("roll", &["sh", "-c", &format!("{setting}\n{script}")])?;
        // A guest's reboot ends its QEMU.
        let status = wait_up_to(std::time::Duration::from_secs(900), "the roll", || {
            for guest in guests.iter_mut() {
                if guest.is_off()? {
                    guest.switch_on()?;
                }
            }
            Ok(driver.0.try_wait()?)
        })?;
        let printed = site.read("roll.log")?;
        ensure!(status.success(), printed);
        Ok(printed)
    })?;
    guide.run(as_operator)?;
    guide.finish()
}
