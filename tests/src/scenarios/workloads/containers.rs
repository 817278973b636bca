//! Containers are stopped and started through their runtimes. None of these keeps a file open.

use anyhow::{Result, ensure};

use super::{Events, round_trip};
use crate::guest::Guest;

/// Options for `docker run` and `podman run`.
pub const OPTIONS: &str = "--network none --stop-signal INT --stop-timeout 60 -v /var/lab:/var/lab";

fn were_stopped_and_started(guest: &mut Guest, names: &[&str]) -> Result<()> {
    for name in names {
        guest.until(&format!("test $(grep -c '^{name} started' /var/lab/events) = 2; grep 'last write' /srv/data/{name}"))?;
        let events = Events::read(guest)?;
        events.are_in_order(&[&format!("{name} INT"), &format!("{name} ended")])?;
        ensure!(events.count(&format!("{name} TERM")) == 0, "{events:?}");
    }
    Ok(())
}

pub fn docker(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh(&format!(
        "make_image; start_docker; run='run {OPTIONS} -v /srv/data:/data'
         docker $run -d --restart unless-stopped lab /bin/workload alone 2 /data/alone closed
         unit app.service '[Service]' Restart=always 'ExecStop=docker stop app' \\
             \"ExecStart=docker $run --rm --name app lab /bin/workload app 2 /data/app closed\"
         service client 3 After=docker.service
         docker $run -d --name hooked lab /bin/workload hooked 0 /data/hooked closed
         unit hook.service '[Service]' Type=oneshot RemainAfterExit=yes 'ExecStop=docker stop hooked'
         start app client hook
         docker run -d {OPTIONS} -v /:/host:ro lab /bin/workload monitor 0
         ctr run -d --rootfs --null-io --label io.containerd.image.config.stop-signal=SIGINT \\
             --mount type=bind,src=/srv/data,dst=/data,options=rbind --mount type=bind,src=/var/lab,dst=/var/lab,options=rbind \\
             /var/image bare /bin/workload bare 2 /data/bare closed
         have_started alone app monitor bare client hooked"
    ))?;
    round_trip(guest, "none_active app")?;
    were_stopped_and_started(guest, &["alone", "app", "bare", "hooked"])?;
    let events = Events::read(guest)?;
    events.are_in_order(&["client ended", "alone INT"])?;
    ensure!(events.count("monitor INT") + events.count("monitor TERM") == 0, "{events:?}");
    Ok(())
}

pub fn podman(guest: &mut Guest) -> Result<()> {
    guest.mount_data()?;
    guest.sh(&format!(
        "make_image; chmod 777 /srv/data; add_app_user; cp -r /var/image /home/app; chown -R app /home/app
         unset INVOCATION_ID; run='run -d {OPTIONS} -v /srv/data:/data --restart always --rootfs'
         podman $run /var/image /bin/workload rootful 2 /data/rootful closed
         as_app podman $run /home/app/image /bin/workload rootless 2 /data/rootless closed
         have_started rootful rootless"
    ))?;
    round_trip(guest, "all_active user@1500")?;
    were_stopped_and_started(guest, &["rootful", "rootless"])
}
