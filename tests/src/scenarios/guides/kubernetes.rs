//! The guide for Kubernetes, on two nodes that have no node-watcher.

use anyhow::{Result, ensure};

use super::super::kubernetes::helm::{IMAGE, Operator};
use super::super::kubernetes::start_db;
use crate::guide::Guide;
use crate::kubernetes::{KUBELET, Kubernetes};
use crate::site::Site;

pub fn story(site: &Site) -> Result<()> {
    let programs = [KUBELET.find(&site.lab.cache)?, site.lab.programs.join(IMAGE)];
    let (mut one, mut two) = (site.guest("one", &programs)?, site.guest("two", &programs)?);
    let operator = Operator { cluster: Kubernetes::start(site)? };
    let cluster = &operator.cluster;
    let _proxy = cluster.serve_pods()?;
    for (guest, name) in [(&mut one, "one"), (&mut two, "two")] {
        guest.sh(
            "systemctl start node-watcher multi-user.target; node-watcher uninstall
            rm -r /usr/bin/node-watcher /var/lib/node-watcher /run/node-watcher /etc/node-watcher",
        )?;
        operator.join(guest, name)?;
    }
    start_db(cluster, true)?;
    cluster.sh("kubectl uncordon two")?;

    // The lab's `kubectl` is a function, whose flags would come before the plugin's name.
    let bin = cluster.kubectl.parent().unwrap_or(&site.dir).display();
    let shell =
        |script: &str| operator.sh(&format!("unset -f kubectl; PATH='{bin}':$PATH\n{script}"));
    let mut guide = Guide::open(site.lab, "kubernetes")?.with("REGISTRY", "lab.test");
    guide.run(shell)?;
    operator.until_agents_are_ready()?;
    for _ in ["the status", "the rehearsal"] {
        guide.run(shell)?;
    }
    guide.on(&mut one)?;
    one.until_off()?;
    cluster.until_ready("db", "two", 1)?;
    ensure!(cluster.attacher.moves().iter().any(|it| it.detached_clean == Some(true)));
    guide.run(shell)?;
    guide.finish()
}
