//! Reboots or retires a cluster's nodes, a few at a time.
//!
//! All rolls share one roll state in the orchestrator, which is changed only by check-and-set. Any
//! number of processes may drive a roll, and any of them may die at any moment.

pub mod control;
pub mod driver;
pub mod fleet;
pub mod gates;
pub mod node;
pub(crate) mod requests;
pub mod state;
mod steps;
#[cfg(test)]
pub(crate) mod tests;
