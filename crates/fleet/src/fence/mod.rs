//! `[controller.fence]`: frees the volumes of a node that has fallen silent, once its machine is seen
//! to be off or its daemon has proven them gone. docs/fencing.md states the rules.
//!
//! `fencer.rs` has one pass. `begin.rs` decides which node is fenced, and `advance.rs` takes each
//! fence through its stages.

mod advance;
pub mod agent;
pub(crate) mod begin;
pub mod check;
pub mod config;
mod devices;
pub(crate) mod fencer;
pub mod ipmi;
pub mod messages;
pub(crate) mod metrics;
pub mod platform;
pub mod record;
mod rules;
mod silence;
#[cfg(test)]
mod tests;
