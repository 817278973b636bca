//! What passes between `kubectl node-watcher` and an agent: one request, then lines of replies, all JSON.

use serde::{Deserialize, Serialize};

/// On the loopback address of the agent's own network namespace. Only a port-forward gets there, so
/// the API server's RBAC decides who may ask.
pub const PORT: u16 = 9915;
pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    pub order: Order,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// With the program's arguments.
    Run(Vec<String>),
    Uninstall,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reply {
    Stdout(String),
    Stderr(String),
    Exit(u8),
    /// Nothing has happened for a while. It keeps the connection from being closed as idle.
    Waiting,
}
