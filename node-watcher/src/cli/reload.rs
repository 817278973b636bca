//! `reload`

use anyhow::{Result, bail};

use super::client::{Client, ClientError};
use super::output::Output;
use crate::daemon::protocol::{Question, Reply};

/// Returns once the daemon answers under its new configuration.
pub fn run(client: &Client, out: Output) -> Result<()> {
    let Reply::Done(message) = client.ask(Question::Reload)? else { bail!(ClientError::Garbled) };
    client.status_across_restarts()?;
    out.done(&message)
}
