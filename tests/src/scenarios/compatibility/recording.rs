//! What a program printed and stored in a story. The release's recordings are the fixtures in
//! node-watcher/tests/release, and the current program's are compared with them.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::compare::losses;
use crate::guest::Guest;
use crate::release::Version;
use crate::site::Site;

#[derive(Default)]
pub struct Recording {
    outputs: Map<String, Value>,
    /// Stored files, by their path below `stored` among the fixtures.
    files: BTreeMap<String, Vec<u8>>,
}

pub fn fixtures(site: &Site) -> PathBuf {
    site.lab.checkout.join("node-watcher/tests/release")
}

/// Plays `story` with the current program, and fails if its output lacks anything of the fixture's.
/// When recording, it plays the release and writes the fixtures afresh.
pub fn pin(site: &Site, name: &str, story: fn(&Site, Version) -> Result<Recording>) -> Result<()> {
    let fixture = fixtures(site).join(format!("{name}.json"));
    if crate::is_recording() {
        let recording = story(site, Version::Release)?;
        for (name, content) in &recording.files {
            let file = fixtures(site).join("stored").join(name);
            fs::create_dir_all(file.parent().context("a file has no directory")?)?;
            fs::write(file, content)?;
        }
        return Ok(fs::write(fixture, recording.to_text())?);
    }
    let text = fs::read_to_string(&fixture).with_context(|| fixture.display().to_string())?;
    let (released, current) = (serde_json::from_str(&text)?, story(site, Version::Current)?);
    site.write("current.json", &current.to_text())?;
    let losses = losses(name, &released, &current.outputs.into());
    ensure!(losses.is_empty(), "current.json lacks what the release had:\n{}", losses.join("\n"));
    Ok(())
}

impl Recording {
    pub fn output(&mut self, name: &str, value: impl Into<Value>) {
        let earlier = self.outputs.insert(name.to_owned(), value.into());
        assert!(earlier.is_none(), "the story records {name:?} twice");
    }

    pub fn file(&mut self, name: &str, content: String) {
        self.files.insert(name.to_owned(), content.into_bytes());
    }

    /// Keeps every file that the daemon has stored at this `moment`, with the configuration and the
    /// identities that they belong to. The daemon is paused, so that the files agree.
    pub fn node_files(&mut self, guest: &mut Guest, moment: &str) -> Result<()> {
        let listing = guest.sh(
            "cd $(mktemp -d); daemon=$(systemctl show -P MainPID node-watcher); kill -STOP $daemon
             cp -r /var/lib/node-watcher state; cp -r /run/node-watcher runtime; kill -CONT $daemon
             cp /etc/node-watcher/config.toml /etc/machine-id /proc/sys/kernel/random/boot_id .
             cat /sys/class/dmi/id/product_uuid >product_uuid
             find * -type f -size +0 | while read -r file; do echo $file $(base64 -w0 $file); done",
        )?;
        for (file, content) in listing.lines().filter_map(|line| line.split_once(' ')) {
            self.files.insert(format!("{moment}/{file}"), BASE64_STANDARD.decode(content)?);
        }
        Ok(())
    }

    /// Runs a verb in the guest, and records its exit status and JSON. `case` tells apart the runs
    /// of one verb.
    pub fn verb(&mut self, guest: &mut Guest, verb: &str, case: &str) -> Result<()> {
        let (exit, printed) =
            guest.qemu.execute(&format!("node-watcher {verb} --json 2>/dev/null"))?;
        let name = if case.is_empty() { verb.to_owned() } else { format!("{verb} ({case})") };
        self.output(&name, json!({ "exit": exit, "json": lines(&printed)? }));
        Ok(())
    }

    /// An output a line.
    fn to_text(&self) -> String {
        let lines: Vec<String> =
            self.outputs.iter().map(|(name, value)| format!("{}: {value}", json!(name))).collect();
        format!("{{\n{}\n}}\n", lines.join(",\n"))
    }
}

/// The JSON values in a text.
pub fn lines(text: &str) -> Result<Vec<Value>> {
    let values = serde_json::Deserializer::from_str(text).into_iter();
    values.collect::<Result<_, _>>().with_context(|| format!("this is not JSON:\n{text}"))
}

/// The types and the series of a page of metrics. Only series that say what state the program is in
/// keep their value.
pub fn metrics(page: &str) -> Value {
    const STATES: [&str; 6] =
        ["hold_state", "drain_phase", "shutdown{", "probe_up", "stop_unit_active", "leader"];
    let types = page.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    let series = page.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let (series, _) = line.rsplit_once(' ')?;
        let series = if STATES.iter().any(|it| series.contains(it)) { line } else { series };
        Some(match series.split_once("version=\"") {
            Some((start, rest)) => format!("{start}version=\"\"{}", rest.split_once('"')?.1),
            None => series.to_owned(),
        })
    });
    json!({ "types": types.collect::<Vec<_>>(), "series": series.collect::<Vec<_>>() })
}

/// The `NODE_WATCHER_` variables in the output of `env`.
pub fn variables(environment: &str) -> Value {
    let ours = environment.lines().filter(|line| line.starts_with("NODE_WATCHER_"));
    ours.filter_map(|line| line.split_once('=')).collect()
}
