//! Why storage has stopped taking requests, and what an operator can do about it.

use std::fmt;
use std::net::SocketAddr;

use facts::process::Pid;
use facts::text::{Text, listed};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stall {
    /// With a mount point.
    Frozen(Text),
    /// With the name of a device-mapper device.
    Suspended(Text),
    ServerSilent(Vec<SocketAddr>),
    /// A device, with its name if it is a multipath map.
    NoPath(Text, Option<Text>),
    FuseServerStopped(Pid),
}

impl fmt::Display for Stall {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Frozen(point) => {
                write!(out, "it is frozen; thaw it with `fsfreeze --unfreeze {}`", point.quoted())
            }
            Self::Suspended(name) => {
                write!(out, "its device is suspended; run `dmsetup resume {}`", name.quoted())
            }
            Self::ServerSilent(servers) => write!(
                out,
                "its server {} does not answer; bring that back, or what is not yet written will be lost",
                listed(servers)
            ),
            Self::NoPath(device, None) => {
                write!(out, "every path to {device} is gone; restore one")
            }
            Self::NoPath(device, Some(map)) => write!(
                out,
                "every path to {device} is gone; restore one, or give up its writes with `dmsetup message {} 0 fail_if_no_path`",
                map.quoted()
            ),
            Self::FuseServerStopped(pid) => {
                write!(out, "its FUSE server is stopped; continue it with `kill -CONT {pid}`")
            }
        }
    }
}
