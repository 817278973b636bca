//! The machine, observed and acted on: the kernel, systemd, logind, and the storage tools.
//!
//! It depends on `facts` and `model` for its types, and decides nothing about a drain. Whatever
//! can block runs in a child process: begin with [`worker`], whose jobs lead to the rest.
//! `inspect/proof.rs` is the only source of the verdict `gone`. These items are no public interface.

mod agent_hold;
pub mod clock;
pub mod connections;
pub mod containers;
mod copies;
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
pub mod namespaces;
pub mod network;
mod nfs_exports;
mod pinned;
pub mod processes;
pub mod procfs;
pub mod proofs;
mod readiness;
mod restore;
pub mod signals;
mod sock_diag;
pub mod standalone;
mod survey;
pub mod systemctl;
pub mod systemd;
mod tcp_table;
mod tool;
mod units;
pub mod wall;
pub mod worker;
mod writeback;
