//! The layouts that the probes share with the daemon. Their source is in the daemon's crate, so
//! that it can be packaged and built alone.

#![no_std]

#[path = "../../node-watcher/src/host/ebpf/layout.rs"]
mod layout;

pub use layout::*;
