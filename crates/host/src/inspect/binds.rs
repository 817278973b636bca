//! Tells a mount that another namespace has made on purpose from one that it has only inherited.

use std::io;
use std::path::Path;

use facts::text::Text;
use facts::verdict::{HoldKind, Holder};
use model::storage::inspection::Subject;
use model::storage::mounts::{Mount, MountCopy};

use super::footprint::Footprint;
use super::holders::mounted_in;
use super::scan::{Anchor, Namespace, Scan};

/// One holder for each namespace that has bound the volume, or a directory around it.
pub fn binds(subject: &Subject, scan: &Scan) -> Vec<Holder> {
    let footprint = Footprint::of(subject, scan);
    let holder = |namespace: &Namespace| {
        let mut mounts = namespace.mounts.iter().filter(|it| footprint.has_mount(it));
        let bind = mounts.find(|it| origin_of(it, namespace, subject, scan).is_none())?;
        mounted_in(namespace, HoldKind::Namespace, bind, scan)
    };
    scan.namespaces.values().filter_map(holder).collect()
}

/// The inherited mounts of a volume, in the namespaces that have no others of it.
pub fn copies(subject: &Subject) -> io::Result<Vec<MountCopy>> {
    let scan = Scan::run()?;
    let footprint = Footprint::of(subject, &scan);
    let mut found = Vec::new();
    for namespace in scan.namespaces.values() {
        let (Anchor::Process(_, file) | Anchor::Pinned(file)) = &namespace.anchor else { continue };
        let copy = |mount: &Mount| {
            let origin = origin_of(mount, namespace, subject, &scan)?;
            Some(MountCopy {
                namespace: namespace.inode,
                file: file.as_path().into(),
                mount: mount.clone(),
                origin,
            })
        };
        let own = namespace.mounts.iter().rev().filter(|it| footprint.has_mount(it));
        found.extend(own.map(copy).collect::<Option<Vec<MountCopy>>>().unwrap_or_default());
    }
    Ok(found)
}

/// The host's mount point that a mount is a copy of. A copy lies where the host has the volume,
/// below a mount of the host's whole root.
fn origin_of(mount: &Mount, namespace: &Namespace, subject: &Subject, scan: &Scan) -> Option<Text> {
    let root = scan.own.mounts.iter().rfind(|it| it.point.as_path() == Path::new("/"))?;
    let roots = namespace
        .mounts
        .iter()
        .filter(|it| (it.filesystem, &it.root) == (root.filesystem, &root.root));
    // A snap has a root of its own, and is given /mnt and /media whether it uses them or not.
    let is_snap = namespace.mounts.iter().any(|it| it.point.as_str() == "/var/lib/snapd/hostfs");
    let roots = roots.map(|it| it.point.as_path()).chain(is_snap.then_some(Path::new("/")));
    let mut paths = roots.filter_map(|it| mount.point.as_path().strip_prefix(it).ok());
    paths
        .find_map(|path| {
            subject.known_at.iter().find(|it| it.as_path() == Path::new("/").join(path))
        })
        .cloned()
}
