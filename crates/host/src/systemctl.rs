//! systemd for the verbs. As root, systemctl talks to it directly, and so needs no D-Bus.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use facts::text::one_line;

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").exists()
}

pub fn run(arguments: &[&str]) -> Result<String> {
    let done = Command::new("systemctl").args(arguments).env_remove("NOTIFY_SOCKET").output();
    let done = done.context("running systemctl")?;
    let complaint = one_line(String::from_utf8_lossy(&done.stderr));
    ensure!(done.status.success(), "systemctl {}: {complaint}", one_line(arguments.join(" ")));
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}

pub struct Properties(BTreeMap<String, String>);

impl Properties {
    /// `names` has commas between them.
    pub fn of(unit: &str, names: &str) -> Result<Self> {
        let shown = run(&["show", "-p", names, "--", unit])?;
        let pairs = shown.lines().filter_map(|line| line.split_once('='));
        Ok(Self(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()))
    }

    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn lists(&self, name: &str, item: &str) -> bool {
        self.get(name).split(' ').any(|it| it == item)
    }
}
