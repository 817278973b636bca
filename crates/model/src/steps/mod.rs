//! Runs a plan, with one file for each kind of step.
//!
//! It is level-triggered. On every pass, each step looks at what is true now and asks for whatever
//! is missing, so a lost task or a restarted daemon needs no special path. [`execute`] makes the
//! pass, and [`state`] has all that the steps remember between passes.

pub mod agent;
mod choice;
mod claim;
pub mod context;
mod copies;
mod cordon;
mod diagnosis;
mod disks;
mod evict;
mod exclusion;
pub mod execute;
mod handover;
mod leftovers;
mod process_index;
pub mod proof;
pub mod refresh;
pub mod results;
pub mod state;
pub mod surge;
pub mod survey;
pub mod takeover;
mod traffic;
mod traffic_drain;
mod unit;
mod volume;
