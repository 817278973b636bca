//! Whether a volume is free, and if not, who has it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::process::{Pid, ProcessId};
use crate::text::{Text, listed};
use crate::words;
use crate::workload::Workload;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "verdict", rename_all = "lowercase")]
pub enum Verdict {
    Mounted,
    /// An empty list means that it is in use and the holder is unknown.
    Held {
        holders: Vec<Holder>,
    },
    Gone {
        proof: Proof,
    },
    Unknown {
        reason: String,
        /// Asking again will not help, so a drain does not wait for it.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        lasting: bool,
    },
}

words! {
    VerdictKind {
        Mounted = "mounted",
        Held = "held",
        Gone = "gone",
        Unknown = "unknown",
    }
}

words! {
    Proof {
        /// No device leads to its disks any more, and its superblock has ended.
        DeviceRemoved = "device-removed",
        /// Its filesystem has ended, and it has no device that could be claimed: it never had one,
        /// or that is closed or offline.
        SuperblockEnded = "superblock-ended",
        /// The superblock has ended, and so has the FUSE server.
        ServerExited = "superblock-ended-and-server-exited",
        /// An exclusive open was granted, and the kernel counted no other opener.
        ExclusiveOpen = "exclusive-open",
        /// Only in the facts of version 0.1.0, which took a scan of /proc for the kernel's count.
        ExclusiveOpenAndScan = "exclusive-open-and-scan",
    }
}

words! {
    /// How something keeps a volume in use.
    HoldKind {
        OpenFile = "open-file",
        WorkingDirectory = "working-directory",
        RootDirectory = "root-directory",
        Executable = "executable",
        Mapping = "mapping",
        RawDevice = "raw-device",
        /// A mount in another mount namespace.
        Namespace = "namespace",
        /// A device-mapper or md device on top.
        StackedDevice = "stacked-device",
        LoopDevice = "loop-device",
        Swap = "swap",
        /// An overlay mount with a layer on it.
        Overlay = "overlay",
        FuseServer = "fuse-server",
        /// Another mount of a network filesystem that has the same superblock. It is no leak.
        Shared = "shared",
        /// Our own fence, on a part of the device.
        Fence = "fence",
    }
}

words! {
    /// Whether what was written reached the storage. Gone is not clean.
    #[derive(Default)]
    Writeback {
        Succeeded = "succeeded",
        Failed = "failed",
        #[default]
        Unknown = "unknown",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub how: HoldKind,
    /// The file, mount point or device concerned.
    pub what: Text,
    pub pid: Option<Pid>,
    pub name: Option<Text>,
    pub workload: Option<Workload>,
    /// When the process started, in clock ticks since boot.
    pub started: Option<u64>,
    /// Its parent, and so on upwards, each as `name[pid]`.
    pub ancestry: Vec<String>,
    /// The inode number of the mount namespace.
    pub namespace: Option<u64>,
    /// A shell command that would end this hold.
    pub remedy: String,
    /// It could not be tied to the volume, but uses a path that has ceased to exist.
    pub suspected: bool,
}

impl Holder {
    pub fn new(how: HoldKind, what: Text, remedy: String) -> Self {
        let (pid, name, workload, started, namespace) = (None, None, None, None, None);
        Self {
            how,
            what,
            pid,
            name,
            workload,
            started,
            ancestry: Vec::new(),
            namespace,
            remedy,
            suspected: false,
        }
    }

    /// The process whose end would end this hold, unless it is one that has to end by itself.
    pub fn evictable(&self) -> Option<ProcessId> {
        let spared = self.suspected || matches!(self.how, HoldKind::Fence | HoldKind::FuseServer);
        self.process().filter(|_| !spared)
    }

    pub fn process(&self) -> Option<ProcessId> {
        Some(ProcessId { pid: self.pid?, started: self.started? })
    }
}

impl Verdict {
    pub fn unknown(reason: impl Into<String>) -> Self {
        Self::Unknown { reason: reason.into(), lasting: false }
    }

    pub fn unknowable(reason: impl Into<String>) -> Self {
        Self::Unknown { reason: reason.into(), lasting: true }
    }

    pub fn is_gone(&self) -> bool {
        matches!(self, Self::Gone { .. })
    }

    /// udev opens a device for a moment after every change, and so does another inspection.
    pub fn is_fleeting(&self) -> bool {
        let passing = |holder: &Holder| {
            let name = holder.name.as_ref().map(Text::as_str).unwrap_or_default();
            holder.suspected
                || name.contains("udev")
                || ["node-watcher", "blkid", "losetup"].contains(&name)
        };
        matches!(self, Self::Held { holders } if holders.iter().all(passing))
    }

    pub fn kind(&self) -> VerdictKind {
        match self {
            Self::Mounted => VerdictKind::Mounted,
            Self::Held { .. } => VerdictKind::Held,
            Self::Gone { .. } => VerdictKind::Gone,
            Self::Unknown { .. } => VerdictKind::Unknown,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mounted => write!(out, "mounted"),
            Self::Held { holders } if holders.is_empty() => write!(out, "held, holder unknown"),
            Self::Held { holders } if holders.iter().all(|it| it.how == HoldKind::Shared) => {
                write!(out, "shared with {}", listed(holders.iter().map(|it| &it.what)))
            }
            Self::Held { holders } => write!(out, "held by {}", listed(holders)),
            Self::Gone { proof } => write!(out, "gone (proof: {proof})"),
            Self::Unknown { reason, .. } => write!(out, "unknown: {reason}"),
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.suspected {
            write!(out, "perhaps ")?;
        }
        let (Some(pid), Some(name)) = (self.pid, &self.name) else {
            // A server in the kernel has a name and no process.
            return match &self.name {
                Some(name) => write!(out, "{name} ({} {})", self.how, self.what),
                None => write!(out, "{} {}", self.how, self.what),
            };
        };
        write!(out, "{name}[{pid}]")?;
        if let Some(workload) = &self.workload {
            write!(out, " of {workload}")?;
        }
        write!(out, " ({} {})", self.how, self.what)
    }
}
