//! `lab-csi node NAME` mounts disks in a guest. `lab-csi controller DIR` runs beside the guests,
//! and attaches DIR/VOLUME.img to them. Either listens at `CSI_ENDPOINT`.

mod grpc;
mod messages;
#[path = "../../src/monitor.rs"]
mod monitor;
mod node;

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use messages::{Attach, Capabilities, Flag, Name, NodeInfo, PluginInfo, Registration};
use monitor::Monitor;
use prost::Message;
use tokio::signal::unix::{SignalKind, signal};

const DRIVER: &str = "lab.csi.test";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let endpoint = std::env::var("CSI_ENDPOINT").context("CSI_ENDPOINT")?;
    let socket = endpoint.trim_start_matches("unix://").to_owned();
    let place = std::env::args().nth(2).context("usage: lab-csi node NAME | controller DIR")?;
    // A container's first process ignores a signal that it has no handler for.
    let (mut terminate, path) = (signal(SignalKind::terminate())?, socket.clone());
    tokio::select! {
        ended = grpc::serve(&path, move |method, request| answer(method, request, &place, &socket)) => ended,
        _ = terminate.recv() => Ok(()),
    }
}

fn answer(method: &str, request: &[u8], place: &str, socket: &str) -> Result<Vec<u8>> {
    let done = |()| Vec::new();
    Ok(match method {
        "GetPluginInfo" => PluginInfo { name: DRIVER.into(), version: "1".into() }.encode_to_vec(),
        // CONTROLLER_SERVICE and STAGE_UNSTAGE_VOLUME are both number 1.
        "GetPluginCapabilities" | "NodeGetCapabilities" => Capabilities::of(1).encode_to_vec(),
        // PUBLISH_UNPUBLISH_VOLUME
        "ControllerGetCapabilities" => Capabilities::of(2).encode_to_vec(),
        "Probe" => Flag::ready().encode_to_vec(),
        "NodeGetInfo" => NodeInfo { node: place.into() }.encode_to_vec(),
        "ValidateVolumeCapabilities" | "NotifyRegistrationStatus" => Vec::new(),
        // kubelet's, which spares the lab a registrar.
        "GetInfo" => Registration {
            kind: "CSIPlugin".into(),
            name: DRIVER.into(),
            endpoint: socket.into(),
            versions: vec!["1.0.0".into()],
        }
        .encode_to_vec(),
        "ControllerPublishVolume" => {
            let Attach { volume, node } = Attach::decode(request)?;
            let image = Path::new(place).join(format!("{volume}.img"));
            let plugged = Monitor::of_guest(&node).plug(&volume, &image);
            plugged.or_else(|it| unless(it, &["Duplicate", "already in use"])).map(done)?
        }
        "ControllerUnpublishVolume" => {
            let Attach { volume, node } = Attach::decode(request)?;
            // The scenarios read here what the orchestrator has asked for.
            let mut log = File::options()
                .append(true)
                .create(true)
                .open(Path::new(place).join("detaches.log"))?;
            writeln!(log, "ControllerUnpublishVolume {volume} {node}")?;
            let unplugged = Monitor::of_guest(&node)
                .detach(&volume, &Path::new(place).join(format!("{volume}.img")));
            unplugged.or_else(|it| unless(it, &["not found", "refused"])).map(done)?
        }
        "NodeStageVolume" => node::stage(&Message::decode(request)?).map(done)?,
        "NodePublishVolume" => node::publish(&Message::decode(request)?).map(done)?,
        "NodeUnpublishVolume" => node::unpublish(&Name::decode(request)?).map(done)?,
        "NodeUnstageVolume" => node::unstage(&Name::decode(request)?).map(done)?,
        _ => bail!("{method} is not implemented"),
    })
}

/// CSI calls are repeated, so having been done already is no error.
fn unless(error: anyhow::Error, harmless: &[&str]) -> Result<()> {
    if harmless.iter().any(|it| error.to_string().contains(it)) { Ok(()) } else { Err(error) }
}
