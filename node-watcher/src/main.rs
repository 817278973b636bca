//! node-watcher holds a node's shutdown until its workloads are drained and its volumes are
//! proven free. docs/architecture.md is the map of these modules.

mod cli;
mod config;
mod daemon;
mod doctor;
mod facts;
mod fleet;
mod hook;
mod host;
mod install;
mod model;
mod orchestrator;
mod report;
mod text;
mod timeline;
mod traffic;
mod webhook;

fn main() -> std::process::ExitCode {
    cli::main()
}
