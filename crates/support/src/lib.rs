//! What the daemon, the controller and the orchestrators' adapters all need for the operator's
//! settings: reading one value of the configuration, and running a configured command.
//!
//! It depends on `facts` and `model`. These items are no public interface.

pub mod hook;
pub mod value;
