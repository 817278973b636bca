//! Finds what serves each volume, and the volumes that this needs in turn.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use facts::device::BlockDevice;
use facts::process::Pid;
use facts::text::Text;
use facts::verdict::Holder;
use facts::volume::{StorageKind, VolumeId};
use facts::workload::WorkloadKind;
use model::provider::{Provider, ProviderKind};
use model::storage::inspection::Subject;
use model::storage::mounts::{Mount, Storage};
use model::unit::Export;

use super::scan::Scan;
use super::{fuse, identity};
use crate::devices::{self, attribute, entries};
use crate::disks::layers;
use crate::{nfs_exports, procfs, systemd, tcp_table};

pub struct Evidence<'a> {
    pub subjects: &'a [Subject],
    pub holders: &'a BTreeMap<VolumeId, Vec<Holder>>,
    pub exports: &'a [Export],
    pub scan: &'a Scan,
    pub by_mount_point: OnceCell<HashMap<&'a Path, &'a Subject>>,
}

/// The name under which a drain withdraws the exports on one volume.
pub fn exports_unit(volume: &Text) -> Text {
    Text::new(
        [
            b"exports/",
            systemd::escape(volume.as_bytes().strip_prefix(b"/").unwrap_or_default()).as_bytes(),
        ]
        .concat(),
    )
}

/// Where a volume's servers listen, as far as that is over TCP and known.
pub fn endpoints(storage: &Storage, mounts: &[Mount]) -> Vec<SocketAddr> {
    if storage.kind == StorageKind::Network {
        let port =
            mounts.iter().find(|it| Some(it.filesystem) == storage.filesystem).and_then(port_of);
        return storage.peers.iter().filter_map(|peer| Some((*peer, port?).into())).collect();
    }
    if storage.peers.is_empty() {
        return Vec::new();
    }
    let endpoint = |address: &str, port: &str| {
        Some(SocketAddr::new(address.parse().ok()?, port.parse().ok()?))
    };
    let iscsi = entries(Path::new("/sys/class/iscsi_connection")).filter_map(|it| {
        endpoint(&attribute(&it, "persistent_address")?, &attribute(&it, "persistent_port")?)
    });
    let nvme = entries(Path::new("/sys/class/nvme")).filter_map(|it| {
        let address = attribute(&it, "address")?;
        let field = |name: &str| address.split(',').find_map(|it| it.strip_prefix(name));
        endpoint(field("traddr=")?, field("trsvcid=")?)
    });
    let nbd = nbd_devices(storage).into_iter().flat_map(|it| identity::nbd_servers(&it));
    iscsi.chain(nvme).chain(nbd).filter(|it| storage.peers.contains(&it.ip())).collect()
}

fn port_of(mount: &Mount) -> Option<u16> {
    let usual = match mount.fstype.as_str() {
        "nfs" | "nfs4" if mount.option("proto").is_some_and(|it| it.starts_with("tcp")) => 2049,
        "cifs" | "smb3" => 445,
        _ => return None,
    };
    Some(mount.option("port").and_then(|it| it.parse().ok()).filter(|it| *it != 0).unwrap_or(usual))
}

/// Their directories in sysfs.
fn nbd_devices(storage: &Storage) -> Vec<PathBuf> {
    let is_nbd = |it: &BlockDevice| {
        it.path.as_str().starts_with("/dev/nbd") && devices::disk_of(it).is_none()
    };
    layers::downwards(&storage.devices)
        .into_iter()
        .filter(is_nbd)
        .map(|it| devices::sysfs(it.number))
        .collect()
}

impl Evidence<'_> {
    pub fn providers(&self) -> Vec<Provider> {
        let mut found = self.local_servers();
        for subject in self.subjects {
            found.extend(self.fuse_servers(subject));
            found.extend(self.nbd_clients(subject));
            found.extend(self.images(subject));
            found.extend(self.automounters(subject));
        }
        found.iter_mut().for_each(|provider| provider.needs.retain(|it| *it != provider.serves));
        found
    }

    /// The mounted volume that a path lies on.
    pub fn volume_at(&self, path: &Path) -> Option<&Subject> {
        let by_mount_point = self.by_mount_point.get_or_init(|| {
            let subjects = self.subjects.iter();
            subjects
                .flat_map(|it| it.points.iter().map(move |point| (point.as_path(), it)))
                .collect()
        });
        path.ancestors().find_map(|dir| by_mount_point.get(dir).copied())
    }

    /// A process needs the volumes that it has open, and those that its command line names.
    fn process(&self, served: &Subject, kind: ProviderKind, pid: Pid) -> Option<Provider> {
        let process = procfs::sight(pid).ok()??;
        let held =
            self.holders.iter().filter(|(_, holders)| holders.iter().any(|it| it.pid == Some(pid)));
        let words = procfs::command_line(pid);
        let paths = words.iter().chain([&served.storage.source]).flat_map(local_paths);
        let named =
            paths.filter_map(|it| self.volume_at(Text::new(it).as_path())).map(|it| &it.storage.id);
        let needs: BTreeSet<&VolumeId> = held.map(|(id, _)| id).chain(named).collect();
        Some(Provider {
            serves: served.storage.id.clone(),
            kind,
            process: Some(process.id),
            unit: process.workload.as_ref().and_then(|it| it.stop_name()),
            workload: process.workload,
            needs: needs.into_iter().cloned().collect(),
        })
    }

    fn fuse_servers(&self, subject: &Subject) -> Vec<Provider> {
        let is_fuse = subject.storage.kind == StorageKind::Fuse
            || subject.storage.fstype == Some("fuseblk".into());
        if !is_fuse || subject.points.is_empty() {
            return Vec::new();
        }
        // Whether its unit does nothing else is for systemd to say.
        let kind = ProviderKind::FuseServer { is_its_unit: false };
        fuse::certain_servers(subject, &self.scan.own.mounts)
            .into_iter()
            .filter_map(|pid| self.process(subject, kind.clone(), pid))
            .collect()
    }

    fn nbd_clients(&self, subject: &Subject) -> Vec<Provider> {
        let client = |dir: PathBuf| {
            // The kernel names the thread.
            let pid =
                Pid(procfs::status_number(Pid(attribute(&dir, "pid")?.parse().ok()?), "Tgid:")?);
            let holders = self.holders.get(&subject.storage.id);
            let has_it_open =
                holders.is_some_and(|it| it.iter().any(|holder| holder.pid == Some(pid)));
            self.process(
                subject,
                if has_it_open { ProviderKind::Client } else { ProviderKind::Server },
                pid,
            )
        };
        nbd_devices(&subject.storage).into_iter().filter_map(client).collect()
    }

    fn images(&self, subject: &Subject) -> Vec<Provider> {
        let below = layers::downwards(&subject.storage.devices);
        let loops = self
            .scan
            .loops()
            .iter()
            .filter(|it| below.contains(&it.device) && !it.path.as_path().starts_with("/dev"));
        let image = |it: &super::scan::Loop| {
            let setting = |name: &str| {
                attribute(&devices::sysfs(it.device.number).join("loop"), name).unwrap_or_default()
            };
            let goes_with_unmount =
                setting("autoclear") == "1" && subject.storage.devices == [it.device.clone()];
            let options = goes_with_unmount.then(|| {
                Text::new(format!(
                    "loop,offset={},sizelimit={}",
                    setting("offset"),
                    setting("sizelimit")
                ))
            });
            Provider {
                needs: Vec::from_iter(
                    self.volume_at(it.path.as_path()).map(|on| on.storage.id.clone()),
                ),
                ..without_process(
                    subject,
                    ProviderKind::Image { file: it.path.clone(), options },
                    None,
                )
            }
        };
        loops.map(image).collect()
    }

    /// An autofs mount is at the volume's mount point, or else directly around it.
    fn automounters(&self, subject: &Subject) -> Vec<Provider> {
        let covers = |autofs: &&Mount| {
            let at = Some(autofs.point.as_path());
            let is_its = |it: &Text| {
                it.as_path() == autofs.point.as_path()
                    || it.as_path().parent() == at
                        && autofs.filesystem_options.as_str().contains("indirect")
            };
            autofs.fstype.as_str() == "autofs" && subject.known_at.iter().any(is_its)
        };
        let automounter = |autofs: &Mount| match Pid(autofs.option("pgrp")?.parse().ok()?) {
            Pid(1) => Some(without_process(
                subject,
                ProviderKind::Automount,
                Some(systemd::unit_at(&autofs.point, "automount")),
            )),
            daemon => {
                let workload = procfs::sight(daemon)
                    .ok()??
                    .workload
                    .filter(|it| it.kind == WorkloadKind::Unit);
                Some(without_process(
                    subject,
                    ProviderKind::Autofs,
                    workload.and_then(|it| it.unit),
                ))
            }
        };
        self.scan.own.mounts.iter().filter(covers).filter_map(automounter).collect()
    }

    /// A volume's server is on this machine if some namespace here has the far end of its connection.
    fn local_servers(&self) -> Vec<Provider> {
        let remote =
            self.subjects.iter().map(|it| (it, endpoints(&it.storage, &self.scan.own.mounts)));
        let remote: Vec<(&Subject, Vec<SocketAddr>)> =
            remote.filter(|(_, at)| !at.is_empty()).collect();
        let mut found = Vec::new();
        for (is_hosts, pids) in if remote.is_empty() { Vec::new() } else { network_namespaces() } {
            let connections = tcp_table::established(&procfs::dir(pids[0]));
            let owners = std::cell::LazyCell::new(|| {
                Vec::from_iter(
                    pids.iter().map(|pid| (*pid, tcp_table::sockets(&procfs::dir(*pid)))),
                )
            });
            for (subject, at) in &remote {
                let served: Vec<u64> = connections
                    .iter()
                    .filter(|it| at.contains(&it.local))
                    .map(|it| it.inode)
                    .collect();
                if served.is_empty() {
                    continue;
                }
                let servers: Vec<Pid> = owners
                    .iter()
                    .filter(|(_, own)| served.iter().any(|it| own.contains(it)))
                    .map(|it| it.0)
                    .collect();
                if servers.is_empty() && is_hosts && subject.storage.kind == StorageKind::Network {
                    found.extend(self.nfsd(subject));
                }
                found.extend(
                    servers
                        .into_iter()
                        .filter_map(|pid| self.process(subject, ProviderKind::Server, pid)),
                );
            }
        }
        found
    }

    /// Where the share's name matches no export, as below an NFSv4 root, any may be meant.
    fn nfsd(&self, subject: &Subject) -> Vec<Provider> {
        let share = subject
            .storage
            .source
            .as_str()
            .split_once(":/")
            .map(|(_, path)| Path::new("/").join(path));
        let is_it =
            |it: &&Export| share.as_ref().is_some_and(|share| share.starts_with(it.path.as_path()));
        let has_match = self.exports.iter().any(|it| is_it(&it));
        let exported = self
            .exports
            .iter()
            .filter(|it| !has_match || is_it(it))
            .filter_map(|it| self.volume_at(it.path.as_path()));
        let by_volume = exported.map(|on| Provider {
            needs: vec![on.storage.id.clone()],
            ..without_process(subject, ProviderKind::Server, on.points.first().map(exports_unit))
        });
        by_volume
            .chain([without_process(
                subject,
                ProviderKind::Server,
                Some(nfs_exports::SERVER_UNIT.into()),
            )])
            .collect()
    }
}

/// Those in a word such as `/a=RW:/b` or `cache=/a,dirs=/b:/c`. `host:/a` is on another machine.
fn local_paths(word: &Text) -> impl Iterator<Item = &[u8]> {
    let lists = word.as_bytes().split(|byte| *byte == b',').filter_map(|option| {
        let (key, list) = option.split_at(option.iter().position(|byte| *byte == b'/')?);
        (key.is_empty() || key.ends_with(b"=")).then_some(list)
    });
    lists.flat_map(|it| it.split(|byte| b":=".contains(byte))).filter(|it| it.starts_with(b"/"))
}

fn without_process(served: &Subject, kind: ProviderKind, unit: Option<Text>) -> Provider {
    Provider {
        serves: served.storage.id.clone(),
        kind,
        process: None,
        workload: None,
        unit,
        needs: Vec::new(),
    }
}

/// The processes of each, and whether it is the host's.
fn network_namespaces() -> Vec<(bool, Vec<Pid>)> {
    let inode = |dir: &Path| fs::metadata(dir.join("ns/net")).ok().map(|it| it.ino());
    let mut members: BTreeMap<u64, Vec<Pid>> = BTreeMap::new();
    for pid in procfs::pids(Path::new("/proc")).unwrap_or_default() {
        inode(&procfs::dir(pid))
            .into_iter()
            .for_each(|it| members.entry(it).or_default().push(pid));
    }
    let hosts = inode(Path::new("/proc/self"));
    members.into_iter().map(|(namespace, pids)| (Some(namespace) == hosts, pids)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_path_is_no_local_one() {
        for (word, expected) in [
            ("/a=RW:/b", vec!["/a", "/b"]),
            ("--cache-dir=/a", vec!["/a"]),
            ("ro,dirs=/b:/c", vec!["/b", "/c"]),
            ("backup:/srv/data", vec![]),
        ] {
            let word = Text::from(word);
            let found: Vec<&str> =
                local_paths(&word).map(|it| str::from_utf8(it).unwrap()).collect();
            assert_eq!(found, expected);
        }
    }
}
