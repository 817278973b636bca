//! `unfence`

use anyhow::{Context, Result, bail, ensure};
use facts::text::Text;
use facts::volume::VolumeId;

use super::check::Checker;
use super::client::{Client, ClientError};
use super::output::Output;
use super::target::Target;
use crate::config::Config;
use crate::daemon::protocol::{Question, Reply};

pub fn run(client: &Client, config: &Config, name: &Text, out: Output) -> Result<()> {
    // The log calls the volume fenced until the daemon has said otherwise.
    if let Err(error @ ClientError::NotRunning(_)) = client.status() {
        return Err(error).context("run `systemctl start node-watcher` first, because the daemon must record that the fence is dropped");
    }
    let target = Target::resolve(name, client, None).with_context(|| name.to_string())?;
    let mut volumes: Vec<_> = target.volumes.iter().map(|volume| volume.id.clone()).collect();
    let mut was_fenced = target.volumes.iter().any(|volume| volume.fenced);
    // A fence can outlive the daemon's memory of it.
    if let Some(storage) = target.storage.clone().filter(|_| target.mounted_at.is_empty())
        && !was_fenced
        && Checker::new(client, config).judge(storage.clone())?.fence.is_some()
    {
        let volume = match target.covering_volumes().first() {
            Some(volume) => volume.id.clone(),
            None => client.volume(Question::Adopt(Box::new(storage)))?.id,
        };
        client.volume(Question::Check { volume: volume.clone(), fence: false })?;
        volumes.push(volume);
        was_fenced = true;
    }
    for volume in volumes {
        put_back(client, volume)?;
    }
    out.done(&if was_fenced {
        format!("Dropped the fence on {name}. It can be mounted again")
    } else {
        format!("{name} is not fenced")
    })
}

/// Returns once the fence is down, and the mappings that were closed beneath the volume are open.
pub fn put_back(client: &Client, volume: VolumeId) -> Result<()> {
    match client.ask(Question::Unfence(volume))? {
        Reply::Volume(volume) => ensure!(!volume.fenced, "the fence is still there"),
        Reply::Done(warning) => eprintln!("node-watcher: {warning}"),
        _ => bail!(ClientError::Garbled),
    }
    Ok(())
}
