//! The machine, observed and acted on.

pub mod clock;
pub mod connections;
pub mod devices;
pub mod disks;
pub mod ebpf;
pub mod fdstore;
pub mod fence;
pub mod inspect;
pub mod kubelet;
pub mod logind;
mod loops;
pub mod memory;
pub mod mountinfo;
pub mod mounting;
pub mod mounts;
mod namespaces;
pub mod network;
mod pinned;
pub mod processes;
pub mod procfs;
mod readiness;
pub mod signals;
mod sock_diag;
pub mod systemctl;
pub mod systemd;
pub mod worker;
mod writeback;
