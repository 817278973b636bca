//! `volumes`

use anyhow::Result;
use facts::text::listed;
use facts::volume::VolumeReport;
use serde_json::json;

use super::client::Client;
use super::output::{Output, table};

pub fn run(client: &Client, out: Output) -> Result<()> {
    let volumes = client.status()?.volumes;
    out.show(&json!({ "volumes": volumes }), || {
        let header = ["ID", "MOUNT POINT", "DEVICE", "TYPE", "ROLE", "VERDICT"].map(String::from);
        table([header].into_iter().chain(volumes.iter().map(row)))
    })
}

fn row(volume: &VolumeReport) -> [String; 6] {
    [
        volume.id.to_string(),
        if volume.mount_points.is_empty() { "-".to_owned() } else { listed(&volume.mount_points) },
        volume.backing(),
        volume.fstype.as_ref().map_or_else(|| volume.kind.to_string(), ToString::to_string),
        volume.role.to_string(),
        match volume.claims.as_slice() {
            [] => volume.state(),
            claims => format!("{}; claimed as {}", volume.state(), listed(claims)),
        },
    ]
}
