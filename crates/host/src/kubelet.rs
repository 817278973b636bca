//! What kubelet leaves on the machine for a volume.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use facts::claim::Claim;
use facts::text::Text;
use model::storage::mounts::Storage;
use serde_json::Value;

use crate::{devices, loops};

/// Reads `vol_data.json` files.
pub fn claims(csi_metadata: &BTreeSet<Text>) -> Result<Vec<Claim>> {
    let read = |file: &Text| {
        let data: Value = serde_json::from_slice(&std::fs::read(file.as_path()).ok()?).ok()?;
        let field = |name: &str| data[name].as_str().filter(|it| !it.is_empty()).map(Text::from);
        let (volume, plugin, handle) =
            (field("specVolID"), field("driverName"), field("volumeHandle"));
        Some(Claim { volume, namespace: None, plugin, handle })
    };
    let claims: Vec<Claim> = csi_metadata.iter().filter_map(read).collect();
    ensure!(!claims.is_empty(), "kubelet's record of it cannot be read");
    Ok(claims)
}

/// Does nothing if the loop device has come to stand for something else.
pub fn detach_loop(path: &Text, on: &Storage) -> Result<()> {
    let backing = devices::by_node(path.as_path()).as_ref().and_then(loops::backing);
    if on.devices.iter().any(|device| backing.is_some_and(|(_, it)| it == Some(device.number))) {
        let status = Command::new("losetup")
            .arg("--detach")
            .arg(path.as_path())
            .output()
            .context("losetup")?
            .status;
        ensure!(status.success(), "losetup ended with {status}");
    }
    Ok(())
}
