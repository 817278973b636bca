//! What a daemon hands on to the next one in the same boot, perhaps a newer version.
//!
//! The format has types of its own, so that the model's can change without changing it. A new field
//! needs a default. Any other change needs a new version, with a conversion from this one.

mod convert;
pub mod v1;
mod v1_cluster;
mod v1_drain;
mod v1_storage;
mod v1_units;
