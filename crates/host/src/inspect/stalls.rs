//! Finds why a volume has stopped taking requests.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use facts::device::BlockDevice;
use facts::text::Text;
use facts::volume::{StorageKind, VolumeId};
use model::storage::inspection::Subject;
use model::storage::mounts::{Mount, Storage};
use model::storage::stall::Stall;

use super::providers::endpoints;
use crate::devices::{self, attribute};
use crate::disks::{generic, layers};
use crate::ebpf::KernelReader;
use crate::{mountinfo, mounting, mounts, procfs};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// `unmounted` are the mounts that those volumes had, where the table has them no more.
pub fn diagnose(
    subjects: &[Subject],
    unmounted: Vec<Mount>,
    reader: Option<KernelReader>,
) -> io::Result<BTreeMap<VolumeId, Stall>> {
    let table = [mountinfo::read(mounts::OWN_TABLE)?, unmounted].concat();
    let servers = |it: &Subject| match it.storage.kind {
        StorageKind::Network => endpoints(&it.storage, &table),
        _ => Vec::new(),
    };
    let silent = silent(subjects.iter().flat_map(servers).collect());
    let stall = |subject: &Subject| match subject.storage.kind {
        StorageKind::Network => Some(servers(subject))
            .filter(|it| !it.is_empty() && it.iter().all(|at| silent.contains(at)))
            .map(Stall::ServerSilent),
        StorageKind::Fuse => stopped_server(&subject.storage),
        StorageKind::Block | StorageKind::Raw => {
            dead_device(&subject.storage).or_else(|| frozen(subject, &table, reader))
        }
    };
    Ok(subjects.iter().filter_map(|it| Some((it.storage.id.clone(), stall(it)?))).collect())
}

/// Those that take no connection.
fn silent(servers: BTreeSet<SocketAddr>) -> Vec<SocketAddr> {
    std::thread::scope(|scope| {
        let try_one = |at: SocketAddr| {
            scope.spawn(move || TcpStream::connect_timeout(&at, CONNECT_TIMEOUT).err().map(|_| at))
        };
        let attempts: Vec<_> = servers.into_iter().map(try_one).collect();
        attempts.into_iter().filter_map(|it| it.join().ok()?).collect()
    })
}

fn stopped_server(storage: &Storage) -> Option<Stall> {
    let mut servers = storage.servers.iter().map(|it| it.process.pid);
    servers
        .find(|pid| {
            attribute(&procfs::dir(*pid), "status").is_some_and(|it| it.contains("\nState:\tT"))
        })
        .map(Stall::FuseServerStopped)
}

fn frozen(subject: &Subject, table: &[Mount], reader: Option<KernelReader>) -> Option<Stall> {
    let own = table.iter().filter(|it| {
        Some(it.filesystem) == subject.storage.filesystem && subject.points.contains(&it.point)
    });
    // Opening one that is on FUSE would wait for its server.
    let (root, mount) = own
        .filter(|it| it.fstype.as_str() != "fuseblk")
        .find_map(|it| Some((mounting::open_root(it)?, it)))?;
    mounting::is_frozen(&root, reader).then(|| Stall::Frozen(mount.point.clone()))
}

fn dead_device(storage: &Storage) -> Option<Stall> {
    let read = |device: &BlockDevice, name: &str| attribute(&devices::sysfs(device.number), name);
    let all = layers::downwards(&storage.devices);
    if let Some(suspended) = all.iter().find(|it| read(it, "dm/suspended").as_deref() == Some("1"))
    {
        return read(suspended, "dm/name").map(|name| Stall::Suspended(Text::new(name)));
    }
    let is_dead = |path: &BlockDevice| {
        let controllers = generic::nvme_controllers(path);
        match controllers.as_slice() {
            [] => read(path, "device/state").is_some_and(|it| {
                ["blocked", "offline", "transport-offline"].contains(&it.as_str())
            }),
            _ => controllers
                .iter()
                .all(|it| attribute(it, "state").is_some_and(|state| state != "live")),
        }
    };
    if let Some(map) = all.iter().find(|it| devices::is_multipath(it)) {
        let name = read(map, "dm/name").map(Text::new);
        return devices::stacked_under(map)
            .iter()
            .all(is_dead)
            .then(|| Stall::NoPath(map.path.clone(), name));
    }
    let disks: Vec<&BlockDevice> = all.iter().filter(|it| layers::beneath(it).is_empty()).collect();
    disks
        .first()
        .filter(|_| disks.iter().all(|it| is_dead(it)))
        .map(|it| Stall::NoPath(it.path.clone(), None))
}
