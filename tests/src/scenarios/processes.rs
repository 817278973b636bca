//! The process tree against /proc.

use anyhow::{Result, ensure};

use super::says;
use crate::guest::Guest;

pub fn storm(guest: &mut Guest) -> Result<()> {
    guest.write("/run/storm.py", include_str!("../../guest/storm.py"))?;
    guest.write("/run/compare.py", include_str!("../../guest/compare.py"))?;
    // The daemon is idle first, so everything that follows can only have come from the probes.
    let before = guest.ask("status")?;
    ensure!(before["problems"] == serde_json::json!([]), "{}", before["problems"]);

    guest.sh("systemd-run --unit=storm -p KillMode=process python3 /run/storm.py 1500")?;
    guest.until("test -e /run/storm-done")?;
    guest.sh("python3 /run/compare.py")?;
    let after = &guest.ask("status")?["processes"];
    ensure!(after["source"] == "ebpf" && after["resyncs"] == 1 && after["lost"] == 0, "{after}");
    ensure!(after["events"].as_u64() > Some(3000), "{after}");

    // The daemon sleeps through more events than the ring holds.
    guest.sh("daemon=$(systemctl show -P MainPID node-watcher); kill -STOP $daemon
         python3 -c 'import os
name = os.open(\"/proc/self/comm\", os.O_WRONLY)
for _ in range(30000): os.write(name, b\"flood\")'
         pkill -o -x orphan; setsid -f sleep 1000; kill -CONT $daemon")?;
    guest.sh("python3 /run/compare.py")?;
    let after = &guest.ask("status")?["processes"];
    ensure!(after["lost"].as_u64() > Some(0) && after["resyncs"] == 2, "{after}");
    guest.until_events("events-lost", 1)?;

    // Without the capabilities that eBPF needs, it falls back and says so in all three places.
    guest.sh("mkdir /run/systemd/system/node-watcher.service.d; pkill -x escapee")?;
    let deny = "[Service]\nCapabilityBoundingSet=~CAP_BPF CAP_SYS_ADMIN";
    guest.write("/run/systemd/system/node-watcher.service.d/deny.conf", deny)?;
    guest.sh("systemctl daemon-reload; systemctl restart node-watcher; setsid -f sleep 1001")?;
    says(&guest.sh("node-watcher status")?, "no process probes")?;
    says(guest.until_events("degraded", 1)?.event("degraded")?.message(), "no process probes")?;
    let metrics = guest.sh("curl -sf http://127.0.0.1:9917/metrics")?;
    says(&metrics, "node_watcher_probe_up{probe=\"process\"} 0")?;
    guest.sh("python3 /run/compare.py")?;
    guest.mount_data()?;
    guest.sh("node-watcher volumes; umount /srv/data")?;
    says(&guest.sh_exits(3, "node-watcher check /srv/data")?, "without the opener probe")
}
