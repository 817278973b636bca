//! The machine, observed and acted on.

pub mod clock;
pub mod devices;
pub mod ebpf;
pub mod fdstore;
pub mod inspect;
pub mod logind;
pub mod mountinfo;
pub mod mounting;
pub mod mounts;
pub mod processes;
pub mod procfs;
mod readiness;
pub mod systemd;
pub mod worker;
