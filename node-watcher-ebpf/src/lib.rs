//! The layouts that the probes share with the daemon. Their source is in the host crate, so
//! that it can be packaged and built alone.

#![no_std]

#[path = "../../crates/host/src/ebpf/layout.rs"]
mod layout;

pub use layout::*;
