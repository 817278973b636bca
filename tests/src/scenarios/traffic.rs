//! A plain service behind HAProxy, with a second server beside the guest.

use anyhow::{Result, ensure};

use super::{gate_says, says};
use crate::guest::Guest;
use crate::haproxy::{self, Haproxy};
use crate::journal::Journal;
use crate::load;
use crate::site::{ADDRESS, Site};

/// Returns the journal, and how many requests failed.
pub fn power_off(title: &str, guest: &mut Guest) -> Result<(Journal, usize)> {
    load::during(title, || guest.sh("systemctl poweroff").and_then(|_| guest.until_off()))
}

pub fn story(site: &Site) -> Result<()> {
    let mut one = site.guest("one", &[])?;
    let serve = || site.serve("spare", &[&site.program("lab-web"), "8080"]);
    let spare = serve()?;
    let servers =
        format!(" server one {}:8080 check\n server spare {ADDRESS}:8080 check", one.address());
    let proxy = Haproxy::start(site, &servers)?;
    one.write(
        "/etc/systemd/system/web.service",
        "[Service]\nExecStart=/usr/local/bin/lab-web 8080",
    )?;
    let hook = r#"traffic.command = ['sh', '-c', 'echo $NODE_WATCHER_EVENT $NODE_WATCHER_WORKLOAD $NODE_WATCHER_ENDPOINTS >>/root/told']"#;
    one.configure(&(Haproxy::setting() + hook))?;
    one.sh("systemctl start web")?;
    proxy.until("one", "UP")?;

    let (journal, failed) = power_off("With the step", &mut one)?;
    ensure!(failed == 0 && journal.events("traffic-cut").is_empty());
    says(&journal.as_text(), "open connection")?;

    // It gets its traffic back when it is healthy, and not before.
    one.power_on()?;
    one.until("node-watcher status | grep 'web.service stays withdrawn: nothing listens'")?;
    ensure!(proxy.has("one", "DRAIN")?);
    one.sh("systemctl start web")?;
    proxy.until("one", "UP")?;
    let told = one.until("grep -B1 '^restore web.service' /root/told")?;
    says(&told, &format!("withdraw web.service {}:8080", one.address()))?;

    // The last healthy server keeps its traffic.
    drop(spare);
    proxy.until("spare", "DOWN")?;
    one.sh("node-watcher drain --detach")?;
    one.until_status("the wait", |it| gate_says(it, "traffic:web", "last healthy server"))?;
    ensure!(proxy.has("one", "UP")?);
    let _spare = serve()?;
    one.sh("node-watcher drain")?;
    ensure!(proxy.has("one", "DRAIN")?);
    one.sh("node-watcher resume")?;
    proxy.until("one", "UP")?;

    // What an operator has drained stays drained.
    haproxy::tell("set server web/one state drain")?;
    one.sh(": >/root/told; node-watcher drain; node-watcher resume")?;
    one.until(
        "grep restore /root/told && grep '\"withdrawn\":\\[\\]' /var/lib/node-watcher/traffic.json",
    )?;
    ensure!(proxy.has("one", "DRAIN")?);
    haproxy::tell("set server web/one state ready")?;

    // A proxy that does not answer stops a commanded drain, and the others are put back.
    one.configure(&format!("{}traffic.timeout = '3s'", Haproxy::setting().replace("9002", "9")))?;
    says(&one.sh_exits(1, "node-watcher drain")?, "is left running: HAProxy 10.77.0.1:9:")?;
    proxy.until("one", "UP")?;
    one.sh("node-watcher resume")?;

    one.configure("")?;
    ensure!(power_off("Without it", &mut one)?.1 > 0, "nothing fails even without the step");
    Ok(())
}
