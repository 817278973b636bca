//! Every way in which a machine goes down.

use anyhow::{Context, Result, ensure};

use super::{gate_says, has_last_write, items, says};
use crate::guest::Guest;
use crate::journal::{Entry, Journal};

/// A writer that the boot would start, and that systemd therefore stops after the stop unit.
fn put_to_work(guest: &mut Guest, to_stop: &str) -> Result<()> {
    guest.mount_data()?;
    guest.start_writer(to_stop, "90s")?;
    guest.sh("mkdir -p /run/systemd/system/multi-user.target.wants
        ln -s /etc/systemd/system/writer.service /run/systemd/system/multi-user.target.wants; systemctl daemon-reload")?;
    guest
        .until_status("both layers", |it| {
            it["hold"]["stop_unit"] == true && it["hold"]["state"] == "armed"
        })
        .map(drop)
}

/// The daemon, and not systemd, has freed the volume, while D-Bus was still up.
fn was_held(guest: &mut Guest, kind: &str) -> Result<Journal> {
    if kind == "halt" {
        crate::wait_for("the halt", || {
            Ok(guest.console()?.contains("System halted").then_some(()))
        })?;
        guest.qemu.cut_power()?;
    }
    let journal = guest.until_off()?;
    let last = journal.events("fact").pop().context("no fact")?;
    says(last.message(), &format!("{kind} ends as drained: 1 of 1 volumes gone, may be detached"))?;
    let by_dbus =
        |it: &&Entry| it.field("UNIT") == "dbus.service" && it.field("JOB_TYPE") == "stop";
    ensure!(journal.0.iter().filter(by_dbus).all(|it| it.at() > last.at()));
    has_last_write(&guest.disk)?;
    Ok(journal)
}

pub fn stop_unit(guest: &mut Guest) -> Result<()> {
    put_to_work(guest, "12")?;
    guest.sh("systemctl restart node-watcher-stop")?;
    ensure!(guest.ask("status")?["drain"].is_null(), "a restart of the stop unit began a drain");
    guest.sh("systemctl start --no-block poweroff.target")?;
    guest.until_status("the hold", |it| gate_says(it, "stop:writer", "stopping slow-writer"))?;
    guest.sh("systemctl cancel")?;
    guest.until_events("resumed", 1)?;
    guest.until("systemctl is-active writer && test $(systemctl show -P ActiveState node-watcher-stop) = active")?;
    ensure!(!guest.ask("facts")?.to_string().contains("\"detach\":true"));

    guest.sh("systemctl start --no-block poweroff.target")?;
    guest.until_status("the hold", |it| gate_says(it, "stop:writer", "stopping slow-writer"))?;
    guest.sh("kill -9 $(systemctl show -P MainPID node-watcher)")?;
    let journal = was_held(guest, "poweroff")?;
    ensure!(journal.events("drain-started").len() == 2 && journal.events("started").len() == 2);
    Ok(())
}

pub fn called_off_after_a_crash(guest: &mut Guest) -> Result<()> {
    put_to_work(guest, "40")?;
    guest.sh("systemctl start --no-block poweroff.target")?;
    guest.until_status("the hold", |it| gate_says(it, "stop:writer", "stopping slow-writer"))?;
    guest.sh("kill -9 $(systemctl show -P MainPID node-watcher)")?;
    guest.until_events("started", 2)?;
    guest.sh("node-watcher status; systemctl cancel")?;
    guest.until_events("resumed", 1)?;
    for unit in ["writer", "node-watcher", "node-watcher-stop"] {
        guest.until(&format!("systemctl is-active {unit}"))?;
    }
    guest.until("node-watcher doctor").map(drop)
}

pub fn all(guest: &mut Guest) -> Result<()> {
    for (route, kind) in [
        ("systemctl poweroff", "poweroff"),
        ("systemctl reboot", "reboot"),
        ("systemctl halt", "halt"),
        ("systemctl start --no-block poweroff.target", "poweroff"),
        ("monitor: system_powerdown", "shutdown"),
        ("monitor: sendkey ctrl-alt-delete", "reboot"),
    ] {
        put_to_work(guest, "2")?;
        match route.strip_prefix("monitor: ") {
            Some(order) => guest.qemu.monitor.order(&[order])?,
            None => drop(guest.sh(route)?),
        }
        was_held(guest, kind).context(route)?;
        println!("  held: {route}");
        guest.power_on()?;
    }

    // A suspend and a cancelled plan drain nothing. The plan that stands is held when it is due.
    put_to_work(guest, "2")?;
    guest.sh("shutdown +1; shutdown -c")?;
    super::facts::sleep_and_wake(guest)?;
    guest.sh("shutdown +1")?;
    let asked: f64 = guest.sh("cut -d ' ' -f 1 /proc/uptime")?.parse()?;
    let journal = was_held(guest, "poweroff")?;
    ensure!(journal.event("drain-started")?.at() > asked + 50.0, "it was drained before its time");
    println!("  held: shutdown +1");

    guest.power_on()?;
    put_to_work(guest, "65")?;
    guest.write("/run/zzz.conf", "[Login]\nInhibitDelayMaxSec=30")?;
    guest.sh("install -D -t /run/systemd/logind.conf.d /run/zzz.conf; systemctl kill -s HUP systemd-logind")?;
    guest.until("node-watcher status | grep 'only 30s, as /run/systemd/logind.conf.d/zzz.conf says.*hold the rest'")?;
    guest.sh("systemctl poweroff")?;
    let journal = was_held(guest, "poweroff")?;
    ensure!(journal.event("shutdown-job")?.at() + 30.0 < journal.event("drain-finished")?.at());
    println!("  held: past logind's 30 s");

    guest.power_on()?;
    for forced in [true, false] {
        put_to_work(guest, "2")?;
        let since = guest.ask("status")?["last_fact"].clone();
        guest.until("grep -q /srv/data /var/lib/node-watcher/in-use.json && sync")?;
        match forced {
            true => guest
                .sh("setsid -f sh -c 'sleep 1; reboot -f'")
                .and_then(|_| guest.until_off().map(drop))?,
            false => guest.qemu.cut_power()?,
        }
        guest.power_on()?;
        let facts = guest.ask(&format!("facts --since {since}"))?;
        let ended =
            items(&facts).iter().find(|it| it["kind"] == "boot-ended").context("no boot-ended")?;
        ensure!(
            !facts.to_string().contains("\"gone\"") && ended["outcome"] == "unrecorded",
            "{facts}"
        );
        ensure!(ended["not_released"][0]["mount_points"][0] == "/srv/data", "{ended}");
    }
    Ok(())
}

pub fn container(guest: &mut Guest) -> Result<()> {
    put_to_work(guest, "5")?;
    guest.sh("mkdir -p /tmp/root/bin; cp /bin/busybox /tmp/root/bin
        mkdir -p /etc/docker; echo '{\"iptables\": false, \"bridge\": \"none\"}' >/etc/docker/daemon.json
        systemctl start docker; tar -C /tmp/root -c . | docker import - lab:1
        docker run -d --network none --security-opt apparmor=unconfined lab:1 /bin/busybox sh -c 'trap exit TERM; /bin/busybox sleep 9999 & wait'
        systemctl start --no-block reboot.target")?;
    let journal = was_held(guest, "reboot")?;
    // dockerd may end it before systemd's own stop job has had its turn.
    let has_ended = |it: &&Entry| {
        it.field("UNIT").starts_with("docker-") && it.message().contains("Deactivated")
    };
    let end = journal.0.iter().find(has_ended).context("the container never ended")?;
    ensure!(end.at() > journal.event("drain-finished")?.at(), "the container ended in the drain");
    Ok(())
}
