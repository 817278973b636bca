//! Keeps the cluster's agent from being started, by anyone, until `resume` or the next boot.
//!
//! `systemctl mask --runtime` would not do: a unit file in /etc takes precedence over the mask.

use std::path::PathBuf;

use anyhow::{Context, Result};
use facts::text::Text;

use crate::systemd::Systemd;

/// The directory of the unit's drop-ins, and ours in it.
fn paths(unit: &Text) -> (PathBuf, PathBuf) {
    let dir = PathBuf::from(format!("/run/systemd/system/{}.d", unit.as_str()));
    (dir.clone(), dir.join("zz-node-watcher-evacuated.conf"))
}

pub async fn keep_stopped(systemd: &Systemd, unit: &Text) -> Result<()> {
    anyhow::ensure!(systemd.exists(unit).await?, "there is no {unit}; set orchestrator.unit");
    let (dir, file) = paths(unit);
    let text = format!(
        "# This node's volumes may be in use elsewhere. `node-watcher resume` removes this file.\n\
         [Unit]\nAssertPathExists=!{}\n",
        file.display()
    );
    let written = std::fs::create_dir_all(dir).and_then(|()| std::fs::write(&file, text));
    written.with_context(|| format!("writing {}", file.display()))?;
    systemd.reload().await
}

/// The assertion is about the drop-in itself, so it holds again without a reload.
pub fn allow(unit: &Text) -> Result<()> {
    match std::fs::remove_file(paths(unit).1) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
