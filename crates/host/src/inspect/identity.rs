//! What a volume is beyond its device's name: UUID, serial, WWID, and where its data really is.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use facts::device::{BlockDevice, Transport};
use facts::text::Text;
use facts::volume::StorageKind;
use model::storage::inspection::Subject;
use model::storage::mounts::Storage;

use super::fuse;
use crate::devices::{self, attribute, entries};
use crate::disks::{generic, identity, layers, uuids};
use crate::tcp_table;

const NBD_PORT: u16 = 10809;

/// Opens no device. What cannot be read any more stays as it was.
pub fn learn(subject: &Subject) -> Storage {
    let mut storage = subject.storage.clone();
    for device in storage.devices.iter_mut().filter(|it| identity::is_present(it)) {
        *device = identity::describe(device);
        for (transport, peer) in remotes(device) {
            device.mapped = Some(transport);
            storage.peers.extend(peer);
        }
        if !subject.is_disks {
            storage.uuid = uuids::recorded(device).or(storage.uuid);
        }
        if !layers::beneath(device).is_empty() {
            let links = identity::udev(device, "S:").into_iter().chain(mapper_link(device));
            storage
                .aliases
                .extend(links.map(|it| Text::from(Path::new("/dev").join(it.as_path()))));
        }
    }
    storage.disks = identity::disks_of(&storage);
    storage.peers.sort();
    storage.peers.dedup();
    storage.aliases.sort();
    storage.aliases.dedup();
    storage
}

/// For a volume that is mounted, which is the only time that a FUSE server can be told.
pub fn identify(subject: &Subject) -> Result<Storage> {
    let mut storage = learn(subject);
    if storage.kind == StorageKind::Fuse {
        storage.servers = fuse::servers(subject)?;
    }
    Ok(storage)
}

fn mapper_link(device: &BlockDevice) -> Option<Text> {
    Some(Path::new("mapper").join(device.name.as_ref()?.as_path()).into())
}

/// How the device, or those that it is stacked on, are mapped from another machine.
fn remotes(device: &BlockDevice) -> Vec<(Transport, Vec<IpAddr>)> {
    let disk = devices::disk_of(device).unwrap_or_else(|| device.clone());
    let dir = fs::canonicalize(devices::sysfs(disk.number)).unwrap_or_default();
    let session = |it: &&Path| {
        it.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"session"))
    };
    let addresses_of =
        |dir: PathBuf| attribute(&dir, "address").filter(|it| it.contains("traddr="));
    let fabrics: Vec<String> =
        generic::nvme_controllers(&disk).into_iter().filter_map(addresses_of).collect();
    if let Some(session) = dir.ancestors().find(session) {
        let connections = entries(session).flat_map(|it| entries(&it.join("iscsi_connection")));
        let peers = connections.filter_map(|it| attribute(&it, "persistent_address")?.parse().ok());
        vec![(Transport::Iscsi, peers.collect())]
    } else if disk.path.as_str().starts_with("/dev/nbd") {
        vec![(Transport::Nbd, nbd_servers(&dir).iter().map(SocketAddr::ip).collect())]
    } else if let Some(id) = disk.path.as_str().strip_prefix("/dev/rbd") {
        let monitors = attribute(Path::new("/sys/bus/rbd/devices"), &format!("{id}/config_info"));
        vec![(
            Transport::Rbd,
            addresses(monitors.unwrap_or_default().split(' ').next().unwrap_or_default()),
        )]
    } else if !fabrics.is_empty() {
        let fields = fabrics.iter().flat_map(|address| address.split(','));
        let peers = fields.filter_map(|it| it.strip_prefix("traddr=")?.parse().ok());
        vec![(Transport::NvmeFabric, peers.collect())]
    } else {
        layers::beneath(&disk).iter().flat_map(remotes).collect()
    }
}

/// The addresses in a list such as `10.0.0.1:6789,[fd00::1]:6789`.
pub fn addresses(list: &str) -> Vec<IpAddr> {
    let address = |text: &str| {
        text.parse().ok().or_else(|| text.parse::<SocketAddr>().ok().map(|it| it.ip()))
    };
    list.split(',').filter_map(address).collect()
}

/// The kernel does not say which socket is a device's. It is one of its client's while that
/// runs; failing that, the connections to nbd's own port are the candidates.
pub fn nbd_servers(dir: &Path) -> Vec<SocketAddr> {
    let client = attribute(dir, "pid").map(|pid| format!("/proc/{pid}")).unwrap_or_default();
    let (own, all) =
        (tcp_table::sockets(Path::new(&client)), tcp_table::established(Path::new("/proc/self")));
    let has_own = all.iter().any(|it| own.contains(&it.inode));
    let its = all
        .iter()
        .filter(|it| if has_own { own.contains(&it.inode) } else { it.remote.port() == NBD_PORT });
    its.map(|it| it.remote).collect()
}

/// Every device that matches `UUID=...`, `LABEL=...` or the like. udev's links would show only
/// one of two clones.
pub fn tagged(tag: &Text) -> Result<Vec<BlockDevice>> {
    let mut blkid = Command::new("blkid");
    blkid.env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin").stdin(Stdio::null());
    let found = blkid.args(["-c", "/dev/null", "-o", "device", "-t"]).arg(tag.as_path()).output();
    let paths = found.context("running blkid")?.stdout;
    Ok(paths
        .split(|byte| *byte == b'\n')
        .filter_map(|it| devices::by_node(Text::new(it).as_path()))
        .collect())
}
