//! Kubernetes: the node's adapter, the controller's, and a roll's. A node needs no more rights
//! than its kubelet has.
//!
//! It depends on `fleet` for the traits, and on `facts`, `model` and `support`. Begin with
//! `adapter.rs`. These items are no public interface.

mod adapter;
pub mod agents;
mod annotation;
mod attachments;
mod client;
pub mod config;
pub mod controller;
mod cordon;
mod events;
mod evict;
mod fence_messages;
mod forecast;
pub mod hold;
pub mod kubelet;
pub mod node;
mod permissions;
mod placement;
mod pods;
mod publish;
mod replacements;
pub mod roll;
mod roll_messages;
mod room;
mod session;
mod surge;
#[cfg(test)]
mod tests;
mod traffic;
mod unstaged;
mod watch;
