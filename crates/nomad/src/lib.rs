//! Nomad, through its HTTP API: the node's adapter, the controller's, and a roll's.
//!
//! It depends on `fleet` for the traits, and on `facts`, `model` and `support`. Begin with
//! `adapter.rs`. These items are no public interface.
//!
//! A drain makes the node ineligible and stops each allocation in its stage. Nomad's own drain is
//! used only for batch work: it stops the next allocation even after an unhealthy replacement, and
//! stops a plugin that is a service before the volumes are unmounted.

mod access;
mod adapter;
mod address;
mod api;
mod batch;
pub mod config;
pub mod controller;
mod cordon;
mod disk_copy;
mod eligibility;
mod endpoint;
mod evict;
mod fence_messages;
mod forecast;
mod group_lock;
mod identity;
mod leave;
pub mod node;
mod permissions;
mod records;
pub mod roll;
mod roll_messages;
mod rpc;
mod succession;
mod surge;
#[cfg(test)]
mod tests;
mod tls;
mod variables;
mod view;
mod watch;
