//! Pins a running node: the JSON and exit status of its verbs, its routes, metrics, journal and
//! hooks, and the files that it stores.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::super::{facts::sleep_and_wake, items};
use super::recording::{Recording, lines, metrics, pin, variables};
use super::{
    install_hook, let_writer_stop, plug, release_verifies_log, start_blocked_writer,
    until_writer_blocks,
};
use crate::guest::Guest;
use crate::journal::Journal;
use crate::release::Version;
use crate::site::Site;

/// web.service takes the facts, and is the workload that has traffic.
const CONFIG: &str = "facts.webhook = 'http://127.0.0.1:8080/'
hooks.on_drained = ['/root/hook', 'on_drained']
traffic = { command = ['/root/hook', 'traffic'], timeout = '3s', quiet = '1s' }";

struct Node<'a> {
    site: &'a Site<'a>,
    guest: Guest,
    recording: Recording,
}

pub fn story(site: &Site) -> Result<()> {
    pin(site, "node", record)
}

fn record(site: &Site, version: Version) -> Result<Recording> {
    let guest = version.guest(site, "one", &[])?;
    let mut node = Node { site, guest, recording: Recording::default() };
    node.set_up()?;
    node.in_service()?;
    node.commanded_drain()?;
    node.releases()?;
    node.shutdown()?;
    node.next_boot()?;
    release_verifies_log(site, &mut node.guest)?;
    node.external_drain()?;
    release_verifies_log(site, &mut node.guest)?;
    Ok(node.recording)
}

impl Node<'_> {
    fn set_up(&mut self) -> Result<()> {
        install_hook(&mut self.guest)?;
        self.guest.sh("mkdir /srv/{whole,partition,removed}
             systemctl start node-watcher multi-user.target; node-watcher facts key >/root/keys
             systemd-run --unit=web /usr/local/bin/lab-web 8080")?;
        self.guest.configure(CONFIG)?;
        self.guest.sh("systemd-run --unit=events -p StandardOutput=file:/root/events -p StandardError=journal node-watcher events --all --json")?;
        self.guest.until("journalctl -u events | grep Following")?;
        self.guest.mount_data()?;
        start_blocked_writer(&mut self.guest)
    }

    fn in_service(&mut self) -> Result<()> {
        self.guest.until("node-watcher doctor")?;
        self.verbs(
            "in service",
            &[
                "status",
                "doctor",
                "volumes",
                "check /srv/data",
                "check /srv/nothing",
                "drain --dry-run",
                "confirm",
                "hurry",
                "report",
                "facts key",
            ],
        )?;
        let mut processes = self.guest.ask("ps")?;
        let list = processes["processes"].as_array_mut().context("no processes")?;
        list.retain(|it| it["name"] == "lab-web" || it["pid"] == 1);
        self.recording.output("ps", processes);
        for (method, route) in [
            ("GET", "/healthz"),
            ("GET", "/metrics"),
            ("GET", "/v1/status"),
            ("GET", "/v1/facts?since=0"),
            ("GET", "/v1/facts?since=1&wait=1"),
            ("GET", "/v1/facts?since=999"),
            ("GET", "/v1/facts?since=x"),
            ("GET", "/nothing"),
            ("POST", "/v1/status"),
        ] {
            self.route(method, route, "in service")?;
        }
        sleep_and_wake(&mut self.guest)
    }

    fn commanded_drain(&mut self) -> Result<()> {
        self.verbs("begun", &["drain --detach"])?;
        until_writer_blocks(&mut self.guest)?;
        self.verbs("draining", &["status"])?;
        self.route("GET", "/metrics", "draining")?;
        self.keep("draining")?;
        let_writer_stop(&mut self.guest)?;
        self.guest.until("test -e /root/hooks/on_drained-drained.env")?;
        self.verbs("drained", &["drain", "status", "resume"])?;
        self.guest.until("test -e /root/hooks/traffic-restore.env")?;
        self.hooks(&["on_drained-drained", "traffic-withdraw", "traffic-restore"])?;

        self.verbs("", &["bypass --reason maintenance"])?;
        self.keep("bypassed")?;
        self.verbs("bypassed", &["status", "resume"])
    }

    /// Leaves a whole disk and a partition fenced, and a third disk removed.
    fn releases(&mut self) -> Result<()> {
        let [whole, parted, removed] =
            ["whole", "parted", "removed"].map(|serial| plug(self.site, &mut self.guest, serial));
        let (whole, parted, removed) = (whole?, parted?, removed?);
        let mount = |device: &str, name: &str| {
            format!("mount {device} /srv/{name}; node-watcher check /srv/{name} || test $? = 1")
        };
        self.guest.sh(&mount(&whole, "whole"))?;
        self.guest.sh(
            "systemd-run --unit=holder -p WorkingDirectory=/srv/whole -p Type=exec sleep infinity
             umount --lazy /srv/whole",
        )?;
        self.verbs("held", &["check /srv/whole", "release /srv/whole"])?;
        self.guest.sh("systemctl stop holder")?;
        self.verbs("free", &["check /srv/whole --wait 60s"])?;
        self.guest.sh(&mount(&whole, "whole"))?;
        self.verbs("", &["release /srv/whole --no-fence"])?;
        self.guest.sh(&mount(&whole, "whole"))?;
        self.verbs("", &["release /srv/whole", "unfence /srv/whole"])?;
        self.guest.sh(&format!("{}; node-watcher release /srv/whole", mount(&whole, "whole")))?;

        self.guest.sh(&format!(
            "printf ',24M\\n,\\n' | sfdisk -q --wipe always {parted}; udevadm settle
             mke2fs -q -t ext4 {parted}1; udevadm settle; {}",
            mount(&format!("{parted}1"), "partition")
        ))?;
        self.verbs("", &["release /srv/partition"])?;

        self.guest.sh(&mount(&removed, "removed"))?;
        self.guest.qemu.monitor.unplug("removed")?;
        self.guest.until(&format!("! test -e {removed}"))?;
        self.guest.sh("umount /srv/removed")?;
        self.verbs("removed", &["check /srv/removed --wait 60s"])?;
        self.verbs("fenced", &["volumes", "check /srv/whole"])?;
        self.route("GET", "/metrics", "fenced")?;
        self.keep("fenced")
    }

    fn shutdown(&mut self) -> Result<()> {
        self.guest.sh("touch /run/writer-may-stop; systemctl stop writer; mountpoint /srv/data")?;
        start_blocked_writer(&mut self.guest)?;
        let events = lines(&self.guest.sh("cat /root/events")?)?;
        self.recording.output("events --all", distinct(events));
        self.guest.sh("systemctl poweroff")?;
        until_writer_blocks(&mut self.guest)?;
        self.verbs("holding", &["status"])?;
        self.keep("holding")?;
        self.recording.file("keys", self.guest.sh("cat /root/keys")? + "\n");
        let_writer_stop(&mut self.guest)?;
        let journal = self.guest.until_off()?;
        self.recording.output("journal", entries(&journal));
        Ok(())
    }

    fn next_boot(&mut self) -> Result<()> {
        self.guest.power_on()?;
        self.guest.sh(
            "systemctl start node-watcher; systemd-run --unit=web /usr/local/bin/lab-web 8080",
        )?;
        self.verbs(
            "next boot",
            &["facts rotate-key", "facts verify --keys /root/keys", "report --list"],
        )?;
        let status = self.guest.ask("status")?;
        self.recording.output("status.previous_shutdown", status["previous_shutdown"].clone());
        let facts = self.guest.ask("facts")?;
        self.recording.output("facts", distinct(items(&facts).to_vec()));
        let at_power_off = r#"sed '/"kind":"boot-ended"/,$d' /var/lib/node-watcher/facts.log"#;
        self.recording.file("facts-at-power-off.log", self.guest.sh(at_power_off)? + "\n");
        self.keep("next-boot")
    }

    fn external_drain(&mut self) -> Result<()> {
        self.guest.write(
            "/etc/node-watcher/config.toml",
            "orchestrator.kind = 'external'\nexternal.command = ['/root/hook', 'external']\nfacts.keep = 10",
        )?;
        self.guest.mount_data()?;
        self.verbs("external", &["reload", "drain --detach"])?;
        self.guest.until("test -e /root/hooks/external-drain.env")?;
        self.verbs("external", &["confirm", "hurry", "resume"])?;
        self.hooks(&["external-drain", "external-resume"])?;
        self.recording
            .output("journal (next boot)", entries(&self.guest.until_events("resumed", 1)?));
        self.guest.sh("node-watcher facts --json | grep '\"kind\":\"checkpoint\"'")?;
        self.keep("trimmed")
    }

    fn verbs(&mut self, case: &str, verbs: &[&str]) -> Result<()> {
        verbs.iter().try_for_each(|verb| self.recording.verb(&mut self.guest, verb, case))
    }

    fn keep(&mut self, moment: &str) -> Result<()> {
        self.recording.node_files(&mut self.guest, moment)
    }

    fn route(&mut self, method: &str, route: &str, case: &str) -> Result<()> {
        let answer = self.guest.sh(&format!(
            "curl -sS -X {method} -o /run/body -w '%{{http_code}} %{{content_type}}\\n' \
             'http://127.0.0.1:9917{route}'; cat /run/body"
        ))?;
        let (head, body) = answer.split_once('\n').unwrap_or((&answer, ""));
        let body = match route {
            "/metrics" => metrics(body),
            _ => serde_json::from_str(body).unwrap_or(json!({ "message": body })),
        };
        self.recording
            .output(&format!("{method} {route} ({case})"), json!({ "head": head, "body": body }));
        Ok(())
    }

    fn hooks(&mut self, calls: &[&str]) -> Result<()> {
        for call in calls {
            let environment = self.guest.sh(&format!("cat /root/hooks/{call}.env"))?;
            let input = lines(&self.guest.sh(&format!("cat /root/hooks/{call}.input"))?)?;
            let given = json!({ "variables": variables(&environment), "input": input });
            self.recording.output(&format!("hook {call}"), given);
        }
        Ok(())
    }
}

/// The daemon's own fields of each event in the journal.
fn entries(journal: &Journal) -> Vec<Value> {
    #[rustfmt::skip]
    const FIELDS: [&str; 10] = [
        "MESSAGE_ID", "PRIORITY", "SYSLOG_IDENTIFIER",
        "NW_EVENT", "NW_VOLUME", "NW_DEVICE", "NW_VERDICT", "NW_GATE", "NW_OUTCOME", "NW_SEQ",
    ];
    let ours = journal.0.iter().filter(|entry| !entry.field("NW_EVENT").is_empty());
    let fields = ours.map(|entry| {
        let present = FIELDS.into_iter().filter(|name| !entry.field(name).is_empty());
        present.map(|name| (name, entry.field(name))).collect()
    });
    distinct(fields.collect())
}

/// Keeps one of each set of events or facts that differ only in their time, number and wording.
/// Whether a gate is ever seen to wait, or the daemon to lack something for a moment, is a matter of
/// timing. So of those, only the wait for the writer is kept.
fn distinct(all: Vec<Value>) -> Vec<Value> {
    let is_chance = |it: &Value| {
        let field = |name: &str, in_journal: &str| it[name].as_str().or(it[in_journal].as_str());
        match field("event", "NW_EVENT") {
            Some("gate-waiting") => field("gate", "NW_GATE") != Some("stop:writer.service"),
            event => matches!(event, Some("degraded" | "events-lost")),
        }
    };
    let essence = |it: &Value| {
        let mut fields: Map<String, Value> = it.as_object().cloned().unwrap_or_default();
        fields.retain(|name, _| {
            !matches!(&**name, "time" | "seq" | "NW_SEQ" | "signature" | "message")
        });
        Value::from(fields).to_string()
    };
    let kept: BTreeMap<String, Value> =
        all.into_iter().filter(|it| !is_chance(it)).map(|it| (essence(&it), it)).collect();
    kept.into_values().collect()
}
