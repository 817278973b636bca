//! The daemon's decisions: (state, observation, now) -> actions.
//!
//! It does no I/O and reads no clock. It depends only on the types of `facts`, and clippy.toml
//! forbids the standard library's files, sockets, processes and clocks. The daemon cannot reach its
//! state except through the methods of [`Model`]. These items are no public interface.
//!
//! Begin with [`Model::observe`] and [`Model::actions`]. Then, from the bottom up:
//!
//! - `storage` and `world` keep the volumes, their proofs and their fences, drain or no drain.
//! - `plan` turns the host into steps, `steps` runs them, and `gates` has what each step can say.
//! - `drain` takes that from a trigger to the final fact, and undoes it.
//! - `stored` is the format in which one daemon hands all of this to the next.

pub mod cluster;
mod command;
pub mod drain;
pub mod event;
mod gates;
mod membership;
mod model;
mod observation;
mod plan;
pub mod process;
pub mod provider;
mod queries;
mod refusal;
mod requests;
mod results;
pub mod roll;
pub mod settings;
mod shutdown;
mod steps;
pub mod storage;
mod stored;
pub mod surge;
pub mod survey;
pub mod system_units;
pub mod task;
#[cfg(test)]
mod tests;
pub mod time;
pub mod traffic;
pub mod undo;
pub mod unit;
mod volume_drains;
mod world;

pub use command::Command;
pub use model::{Model, STOP_PHASE};
pub use observation::Observation;
pub use plan::rules::Request;
pub use refusal::Refusal;
pub use requests::{Answer, Pending};
pub use stored::v1::SavedState;
pub use task::Action;
pub use volume_drains::VolumeRequest;
