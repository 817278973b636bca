//! The tests of fencing that need no cluster.

mod agent;
mod devices;
mod simulation;
