//! node-watcher holds a node's shutdown until its workloads are drained and its volumes are
//! proven free.
//!
//! This is the program: its verbs, its configuration, and the daemon's event loop. It is the only
//! crate that depends on all the others. Begin with docs/architecture.md.

mod agent;
mod cli;
mod config;
mod daemon;
mod doctor;
mod install;
#[cfg(target_env = "gnu")]
mod name_service;
mod orchestrator;
mod outbox;
mod report;
mod timeline;
mod traffic;
mod webhook;
mod wrap;

fn main() -> std::process::ExitCode {
    #[cfg(target_env = "gnu")]
    name_service::use_built_in_modules();
    cli::main()
}
