//! A Docker task with a CSI volume, when the whole cluster goes down and when the machine is taken.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::super::says;
use super::{guest, id, until_well};
use crate::nomad::Nomad;
use crate::site::Site;

pub fn story(site: &Site) -> Result<()> {
    let mut one = guest(site, "one")?;
    let mut nomad = Nomad::start(site, false)?;
    one.sh(
        "echo '{\"bridge\": \"none\", \"iptables\": false}' >/etc/lab/docker.conf
         systemctl start containerd; systemd-run --unit=dockerd -p Type=notify -p TimeoutStartSec=5m \
             dockerd --config-file /etc/lab/docker.conf --containerd /run/containerd/containerd.sock
         tar -c /bin/busybox | docker import - lab:1",
    )?;
    let docker = "client {\noptions = { \"driver.allowlist\" = \"raw_exec,docker\" }\n}\n\
                  plugin \"docker\" {\nconfig {\ngc {\nimage = false\n}\n}\n}";
    nomad.join(&mut one, docker)?;
    let disk = nomad.add_volume(1)?;
    nomad.run("db", "db", "-var driver=docker")?;
    let before = nomad.until_running("db", "one", 1)?;
    until_well(&mut one)?;

    nomad.stop_server();
    let output = one.sh("node-watcher drain --in-place")?;
    says(&output, "nothing is asked of Nomad")?;
    says(
        &one.journal().as_text(),
        &format!("stop:db.db[0]/{} waiting: sent SIGTERM to busybox", &id(&before)[..8]),
    )?;
    ensure!(disk.snapshot()?.is_clean()? && disk.read("/log")?.ends_with("last write on one"));
    nomad.start_server()?;
    ensure!(nomad.is_eligible("one")?, "an in-place drain cordoned the node");
    one.sh("node-watcher resume")?;
    one.until(
        "test $(grep -c started /opt/nomad/data/client/csi/node/lab/staging/default/db/*/log) = 2",
    )?;

    let hooks = "hooks.notice = ['cat', '/run/notice']\nhooks.notice_interval = '1s'\n\
                 hooks.on_drained = ['sh', '-c', 'cat >>/run/drained']";
    nomad.configure(&mut one, hooks)?;
    ensure!(until_well(&mut one)?["drain"].is_null());
    one.sh("echo 2m >/run/notice")?;
    one.until_status("the drain's end", |it| it["drain"]["phase"] == "ended")?;
    let fact: Value = serde_json::from_str(&one.sh("sleep 3; cat /run/drained")?)?;
    ensure!(
        fact["manner"] == "terminating" && fact["outcome"] == "drained" && fact["detach"] == false,
        "{fact}"
    );
    ensure!(disk.is_clean()?);
    Ok(())
}
