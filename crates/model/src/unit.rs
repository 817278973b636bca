//! Whatever a drain stops outside a cluster, with the owner that stops it and starts it again.
//!
//! Each is called a unit, and has the name that [`facts::workload::Workload::stop_name`] gives.

use std::fmt;

use facts::process::ProcessId;
use facts::text::Text;
use facts::words;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    pub owner: Owner,
    pub active: bool,
    /// False for one that is gone once it has stopped: a scope, a transient service, or a container
    /// that removes itself.
    pub restartable: bool,
    /// Active sockets that would start it again. They are stopped with it, since its clients may
    /// need them until then.
    pub sockets: Vec<Text>,
    /// Active timers and paths that would start it again.
    pub triggers: Vec<Text>,
    /// Active units that systemd stops along with it.
    pub dependents: Vec<Text>,
    /// Active units that a plain shutdown stops before it.
    pub before: Vec<Text>,
    /// Those of `before` that a drain stops for that reason alone.
    pub stops_first: Vec<Text>,
    /// The mount points that a plain shutdown unmounts before it stops this unit.
    pub before_mounts: Vec<Text>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Owner {
    /// The system's or a user's, as the unit's name says.
    #[default]
    Systemd,
    /// systemd can turn this swap file off, but has no file that would turn it on again.
    Swap(Text),
    Runtime(Container),
    /// The kernel's NFS server, with all that it exports. A restart forgets what was exported by hand.
    NfsServer(Vec<Export>),
    /// Only the exports that lie on one volume.
    NfsExports(Vec<Export>),
}

words! {
    Runtime {
        Docker = "Docker",
        Podman = "Podman",
        Containerd = "containerd",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub runtime: Runtime,
    /// The user whose runtime it is.
    pub uid: u32,
    /// containerd's.
    pub namespace: Text,
    pub id: Text,
    pub name: Text,
    pub init: ProcessId,
    /// The service that runs it, and so is the one to stop it and to start it again.
    pub run_by: Option<Text>,
    /// Its runtime would start it at the next boot, were it not for our stop.
    pub starts_at_boot: bool,
}

/// A line of the NFS server's table of exports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Export {
    pub path: Text,
    pub client: Text,
    pub options: Text,
}

impl Unit {
    pub fn container(&self) -> Option<&Container> {
        match &self.owner {
            Owner::Runtime(container) => Some(container),
            _ => None,
        }
    }

    /// Whether it runs, and nothing that `resume` starts would bring it back.
    pub fn is_lost_by_a_stop(&self) -> bool {
        self.active && !self.restartable && self.container().is_none_or(|it| it.run_by.is_none())
    }

    /// Takes in a later reading. By then the drain itself may have stopped the unit or its neighbours.
    pub(crate) fn merge(&mut self, later: Self) {
        if later.active && !self.active {
            (self.active, self.restartable) = (true, later.restartable);
        }
        // A container that has been started again has a new init.
        if later.active && later.container().is_some() {
            self.owner = later.owner;
        }
        for (known, found) in [
            (&mut self.sockets, later.sockets),
            (&mut self.triggers, later.triggers),
            (&mut self.dependents, later.dependents),
            (&mut self.before, later.before),
            (&mut self.stops_first, later.stops_first),
            (&mut self.before_mounts, later.before_mounts),
        ] {
            let new: Vec<Text> = found.into_iter().filter(|it| !known.contains(it)).collect();
            known.extend(new);
        }
    }
}

impl fmt::Display for Container {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} container {}", self.runtime, self.name)
    }
}
