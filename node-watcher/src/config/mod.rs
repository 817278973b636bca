//! The configuration: /etc/node-watcher/config.toml, then config.d/*.toml in order of name.

mod error;
mod files;
mod keys;
mod load;
pub mod manual;
mod sections;
#[cfg(test)]
mod tests;
mod values;
mod window;

pub use error::ConfigError;
pub use files::DEFAULT_FILE;
pub use keys::KEYS;
pub use load::Config;
pub use sections::{DEFAULT_SOCKET, ExternalConfig, HooksConfig, RollConfig, TrafficConfig};
pub use values::Proxy;
pub use values::UnitName;
