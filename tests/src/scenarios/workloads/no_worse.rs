//! One busy host, powered off without the daemon and with it, and then drained and resumed.

use anyhow::{Context, Result, ensure};

use super::containers::OPTIONS;
use super::{Events, is_resumed};
use crate::guest::Guest;
use crate::scenarios::disks::has_free_disk;
use crate::scenarios::items;

/// Each with the file of its last write.
const WORKLOADS: [(&str, &str); 7] = [
    ("docker", "/srv/data/docker"),
    ("podman", "/srv/data/podman"),
    ("user", "/srv/data/user"),
    ("on-fuse", "/srv/data/cache/log"),
    ("on-nfs", "/srv/data/export/log"),
    ("on-nbd", "/srv/nbd/log"),
    ("on-auto", "/srv/auto/log"),
];
/// How long each of them needs after its signal.
const SECONDS: f64 = 3.0;
const UNITS: &str = "docker nfs-server nbd-server nbd-client srv-nbd.mount cache srv-nfs.mount srv-auto.automount \
    db shop on-fuse on-nfs on-nbd on-auto job.timer";
const PSQL: &str = "psql -U postgres -qAtc";

/// Two further disks are images on the root disk, so that they are there after a power-off.
fn set_up(guest: &mut Guest) -> Result<()> {
    guest.sh(r#"mkdir -p /srv/{db,auto,nbd,fuse,nfs}; truncate -s 200M /var/db.img; mkfs.ext4 -q /var/auto.img 16M; mkfs.ext4 -q /var/nbd.img 16M
        losetup /dev/loop1 /var/db.img; losetup /dev/loop2 /var/auto.img
        mkfs.ext4 -q $(stack /dev/loop1 db crypttab lvm | tail -1); sed -i s/nofail/noauto/ /etc/crypttab
        printf '%s\n' '/dev/vda /srv/data ext4 noauto' '/dev/db_lvm/data /srv/db ext4 noauto' '/dev/loop2 /srv/auto ext4 noauto,x-systemd.automount' \
            '/dev/nbd0 /srv/nbd ext4 noauto,_netdev,x-systemd.after=nbd-client.service' '127.0.0.1:/srv/data/export /srv/nfs nfs4 noauto' >>/etc/fstab
        mount /srv/data; mount /srv/db; mkdir -m 777 /srv/data/{cache,export}; chmod 777 /srv/data; chown postgres /srv/db
        mv /var/lib/postgresql/*/main /srv/db; sed -i "s|^data_directory.*|data_directory = '/srv/db/main'|; s/^ssl = on/ssl = off/" /etc/postgresql/*/main/postgresql.conf
        echo 'local all all trust' | tee /etc/postgresql/*/main/pg_hba.conf
        echo '/srv/data/export 127.0.0.1(rw,no_root_squash,no_subtree_check)' >/etc/exports
        printf '[nfsd]\ngrace-time=10\nlease-time=10\n' >/etc/nfs.conf; systemctl -q mask nfsdcld
        serve_nbd /var/nbd.img; make_image; add_app_user; cp -r /var/image /home/app; chown -R app /home/app"#)?;
    guest.sh(&format!(r#"unit db.service '[Service]' User=postgres Type=notify RuntimeDirectory=postgresql KillMode=mixed KillSignal=SIGINT \
            "ExecStart=$(echo /usr/lib/postgresql/*/bin/postgres) -D $(echo /etc/postgresql/*/main)"
        service shop 1 Wants=db.service After=db.service
        cat >/usr/local/bin/last-order <<<"{PSQL} 'insert into orders values (1)' && echo 'order acknowledged 0' >>/var/lab/events"
        echo 'ExecStopPost=sh /usr/local/bin/last-order' >>/etc/systemd/system/shop.service
        unit cache.service '[Service]' 'ExecStart=bindfs -f /srv/data/cache /srv/fuse' "ExecStartPost=sh -c 'until mountpoint -q /srv/fuse; do sleep 0.2; done'"
        service on-fuse '{SECONDS} /srv/fuse/log' After=cache.service
        for it in nfs nbd auto; do service on-$it "{SECONDS} /srv/$it/log" RequiresMountsFor=/srv/$it; done
        unit job.service '[Unit]' RequiresMountsFor=/srv/data '[Service]' Type=oneshot 'ExecStart=touch /srv/data/job'
        unit job.timer '[Timer]' OnActiveSec=20 OnUnitActiveSec=20
        user_service user '{SECONDS} /srv/data/user'
        start_docker; start {UNITS}; {PSQL} 'create table orders (n int)'"#))?;
    guest.sh(&format!(
        "unset INVOCATION_ID; run='run -d {OPTIONS} -v /srv/data:/data'
         docker $run --name docker --restart unless-stopped lab /bin/workload docker {SECONDS} /data/docker closed
         as_app podman $run --name podman --rootfs /home/app/image /bin/workload podman {SECONDS} /data/podman closed
         as_app systemctl --user start user"
    ))?;
    until_all_run(guest, 1)
}

fn until_all_run(guest: &mut Guest, times: usize) -> Result<()> {
    for (name, _) in WORKLOADS {
        guest.until(&format!("test $(grep -c '^{name} started' /var/lab/events) -ge {times}"))?;
    }
    Ok(())
}

/// Powers off and on, and returns what the workloads said, and which last writes were kept.
fn power_cycle(guest: &mut Guest) -> Result<(Events, Vec<&'static str>)> {
    guest.sh(": >/var/lab/events; systemctl poweroff")?;
    guest.until_off()?;
    guest.power_on()?;
    guest.write_functions()?;
    let events = Events::read(guest)?;
    guest.sh("systemctl daemon-reload; losetup /dev/loop1 /var/db.img; losetup /dev/loop2 /var/auto.img; udevadm trigger --settle /dev/loop1
        systemctl start systemd-cryptsetup@db_crypttab; vgchange -qay db_lvm; mount /srv/db; mount /srv/data
        modprobe nbd nbds_max=1; systemctl start nbd-server nbd-client srv-auto.automount; await grep -qvx 0 /sys/block/nbd0/size; mount /srv/nbd")?;
    let mut kept = Vec::new();
    for (name, file) in WORKLOADS {
        if guest.sh(&format!("tail -n 1 {file}; : >{file}"))? == "last write" {
            kept.push(name);
        }
    }
    guest.sh(&format!(
        ": >/var/lab/events; systemctl start user@1500 {UNITS}
        unset INVOCATION_ID; as_app podman start podman; as_app systemctl --user start user"
    ))?;
    // Nobody starts Docker's container here. Its restart policy has to.
    until_all_run(guest, 1)?;
    Ok((events, kept))
}

/// Its first signal, and how long it lived after that if it ended by itself.
fn treatment(events: &Events, name: &str) -> Option<(String, Option<f64>)> {
    let mut own = events
        .0
        .iter()
        .filter_map(|(event, at)| Some((event.strip_prefix(name)?.strip_prefix(' ')?, at)));
    let (signal, since) = own.find(|it| ["TERM", "INT"].contains(&it.0))?;
    Some((signal.to_owned(), own.find(|it| it.0 == "ended").map(|(_, at)| at - since)))
}

pub fn story(guest: &mut Guest) -> Result<()> {
    set_up(guest)?;
    guest.sh("systemctl stop node-watcher node-watcher-stop")?;
    let (plain, kept_by_plain) = power_cycle(guest)?;
    guest.until_status("the lock", |it| it["hold"]["state"] == "armed")?;
    let (held, kept) = power_cycle(guest)?;
    println!(
        "  last writes kept: {} by a plain shutdown, {} with the daemon",
        kept_by_plain.len(),
        kept.len()
    );
    ensure!(kept.len() == WORKLOADS.len(), "only {kept:?} have kept their last writes");
    for (name, _) in WORKLOADS {
        let (theirs, ours) = (treatment(&plain, name), treatment(&held, name));
        println!("  {name}: {theirs:.1?} without the daemon, {ours:.1?} with it");
        let (signal, time) = ours.context("no signal")?;
        // In a plain shutdown, systemd may signal a container's scope before its runtime does.
        let owners = if ["docker", "podman"].contains(&name) { "INT" } else { "TERM" };
        ensure!(signal == owners && time.is_some_and(|it| it >= SECONDS), "{held:?}");
        ensure!(owners == "INT" || theirs.is_none_or(|it| it.0 == signal), "{plain:?}");
    }
    for events in [&plain, &held] {
        events.are_in_order(&["shop TERM", "shop ended", "order acknowledged"])?;
    }
    ensure!(guest.sh(&format!("{PSQL} 'select count(*) from orders'"))? == "2");

    let facts = guest.ask("facts")?;
    let fact = items(&facts).iter().rfind(|it| it["kind"] == "final").context("no final fact")?;
    ensure!(
        fact["detach"] == true
            && items(&fact["forced"]).is_empty()
            && has_free_disk(&fact["volumes"], "data"),
        "{fact}"
    );
    let disks: Vec<_> = items(&fact["volumes"]).iter().flat_map(|it| items(&it["disks"])).collect();
    for path in ["/dev/loop1", "/dev/loop2"] {
        ensure!(
            disks.iter().any(|it| it["free"] == true && it["paths"][0]["path"] == path),
            "{path} is not free in {fact}"
        );
    }

    let mounts = guest.sh("mounts")?;
    guest.sh("node-watcher drain")?;
    is_resumed(guest, &mounts)?;
    guest.sh(&format!("all_active {UNITS}"))?;
    until_all_run(guest, 2)
}
