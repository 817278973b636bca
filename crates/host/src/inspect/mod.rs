//! Finding a volume's holders, and proving that it has none. All of it can block in the kernel,
//! so it runs only in a worker.

mod binds;
mod claims;
mod containers;
mod footprint;
mod fuse;
mod holders;
mod identity;
mod kernel_servers;
mod openers;
mod proof;
mod providers;
mod references;
mod scan;
mod screening;
mod stalls;
mod survey;

pub use binds::copies;
pub use containers::{Invocation, Sighting};
pub use holders::of_held as holders_of_held;
pub use identity::{addresses, identify, learn, tagged};
pub use openers::ensure_idle;
pub use proof::{Proved, is_removed, prove};
pub use providers::exports_unit;
pub use references::locate_with;
pub use stalls::diagnose;
pub use survey::{Findings, audit, survey, task_containers};
