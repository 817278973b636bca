//! What Nomad and Kubernetes have in common: three traits that each implements, and the logic that
//! is written once over them.
//!
//! - [`node::NodeAdapter`] is what the daemon asks of its cluster in a drain.
//! - [`platform::Platform`] is what the [`controller`] asks, to free the volumes of nodes that are down.
//!   [`fence::platform::FencePlatform`] adds what it needs to fence a silent one.
//! - [`roll::fleet::Fleet`] is what a [`roll`] asks, to reboot or retire nodes a few at a time.
//!
//! It depends on `facts`, `model` and `support`, and has no client of its own. Begin with the trait
//! that you need. These items are no public interface.

pub mod config;
pub mod controller;
mod decision;
pub mod fence;
pub mod finding;
mod leader;
mod marking;
pub mod member;
pub mod metrics;
pub mod node;
pub mod node_record;
pub mod platform;
mod power;
mod reconciler;
pub mod roll;
pub mod selector;
pub mod surge;
#[cfg(test)]
mod tests;
