//! A guest's journal, which the guest copies out as it is written.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde_json::Value;

pub struct Entry(Value);

impl Entry {
    /// A field's text, or nothing if the entry lacks it.
    pub fn field(&self, name: &str) -> &str {
        self.0[name].as_str().unwrap_or_default()
    }

    pub fn message(&self) -> &str {
        self.field("MESSAGE")
    }

    /// By the guest's clock.
    pub fn wall_time(&self) -> SystemTime {
        let micros = self.field("__REALTIME_TIMESTAMP").parse().unwrap_or_default();
        SystemTime::UNIX_EPOCH + Duration::from_micros(micros)
    }

    /// Seconds since the guest booted.
    pub fn at(&self) -> f64 {
        self.field("__MONOTONIC_TIMESTAMP").parse::<f64>().unwrap_or(f64::NAN) / 1e6
    }
}

pub struct Journal(pub Vec<Entry>);

impl Journal {
    pub(crate) fn read(file: &Path) -> Self {
        let bytes = std::fs::read(file).unwrap_or_default();
        // The last line may be half written.
        let lines = bytes.split(|byte| *byte == b'\n');
        Self(lines.filter_map(|line| serde_json::from_slice(line).ok().map(Entry)).collect())
    }

    /// node-watcher's events of one kind.
    pub fn events(&self, name: &str) -> Vec<&Entry> {
        self.0.iter().filter(|entry| entry.field("NW_EVENT") == name).collect()
    }

    pub fn event(&self, name: &str) -> Result<&Entry> {
        self.events(name).first().copied().with_context(|| format!("no {name} in the journal"))
    }

    /// logind's word that the delay is over and systemd takes it from here.
    pub fn going_down(&self) -> Result<&Entry> {
        const SHUTDOWN: &str = "98268866d1d54a499c4e98921d93bc40";
        let entry = self.0.iter().find(|entry| entry.field("MESSAGE_ID") == SHUTDOWN);
        entry.context("logind never said that the system goes down")
    }

    pub(crate) fn as_text(&self) -> String {
        let line = |entry: &Entry| {
            let source = entry.field("SYSLOG_IDENTIFIER");
            format!("[{:7.2}] {source}: {}\n", entry.at(), entry.message())
        };
        self.0.iter().map(line).collect()
    }
}
