//! The servers in the kernel, which keep files and devices open with no process.

use std::path::Path;

use facts::text::Text;
use facts::verdict::{HoldKind, Holder};

use crate::devices::{attribute, entries};
use crate::nfs_exports;

const CONFIGFS: &str = "/sys/kernel/config";

/// A holder for each path that nfsd, the NVMe target or the SCSI target serves.
pub fn all() -> Vec<Holder> {
    let holder = |name: &str, what: Text, remedy: String| Holder {
        name: Some(name.into()),
        ..Holder::new(HoldKind::OpenFile, what, remedy)
    };
    let mut found = Vec::new();
    for export in nfs_exports::active() {
        let remedy = format!("exportfs -u {}", nfs_exports::argument(&export).quoted());
        found.push(holder("nfsd", export.path, remedy));
    }
    let subsystems = entries(&Path::new(CONFIGFS).join("nvmet/subsystems"));
    for namespace in subsystems
        .flat_map(|it| entries(&it.join("namespaces")))
        .filter(|it| attribute(it, "enable").as_deref() == Some("1"))
    {
        let remedy = format!("echo 0 >{}", Text::from(namespace.join("enable")).quoted());
        found.extend(
            attribute(&namespace, "device_path").map(|it| holder("nvmet", Text::new(it), remedy)),
        );
    }
    for backstore in entries(&Path::new(CONFIGFS).join("target/core")).flat_map(|it| entries(&it)) {
        let Some(path) = attribute(&backstore, "udev_path").filter(|it| it.starts_with('/')) else {
            continue;
        };
        let kind = if path.starts_with("/dev/") { "block" } else { "fileio" };
        let name = Text::new(backstore.file_name().unwrap_or_default().as_encoded_bytes());
        found.push(holder(
            "LIO",
            Text::new(path),
            format!("targetcli /backstores/{kind} delete {}", name.quoted()),
        ));
    }
    found
}
