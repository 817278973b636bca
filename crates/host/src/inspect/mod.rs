//! Finding a volume's holders, and proving that it has none. All of it can block in the kernel,
//! so it runs only in a worker.

mod claims;
mod footprint;
mod fuse;
mod holders;
mod identity;
mod openers;
mod proof;
mod references;
mod scan;
mod survey;

pub use identity::{addresses, learn, tagged};
pub use openers::ensure_idle;
pub use proof::prove;
pub use references::locate_with;
pub use survey::{audit, survey};
