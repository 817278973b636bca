//! The control socket: the only way to change anything.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use facts::log::FactCache;
use model::event::{Event, EventKind};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::OwnedWriteHalf;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::sync::broadcast::error::RecvError;
use tokio::time::timeout;

use super::handle::Handle;
use super::protocol::{Reply, Request};

const MOST_CLIENTS: usize = 256;
const LARGEST_REQUEST: u64 = 64 * 1024;
const TIMEOUT: Duration = Duration::from_secs(10);

pub fn bind(path: &Path) -> Result<UnixListener> {
    if let Ok(existing) = fs::symlink_metadata(path) {
        ensure!(existing.file_type().is_socket(), "{} exists, and is no socket", path.display());
        if std::os::unix::net::UnixStream::connect(path).is_ok() {
            bail!("another node-watcher is running: it listens on {}", path.display());
        }
        fs::remove_file(path).with_context(|| format!("replacing {}", path.display()))?;
    }
    let listener =
        UnixListener::bind(path).with_context(|| format!("binding {}", path.display()))?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

pub async fn serve(listener: UnixListener, daemon: Handle) {
    let places = Arc::new(Semaphore::new(MOST_CLIENTS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let daemon = daemon.clone();
        tokio::spawn(async move {
            // A client that goes away is its own concern.
            let _ = converse(stream, daemon).await;
            drop(place);
        });
    }
}

async fn converse(stream: UnixStream, daemon: Handle) -> Result<()> {
    let peer = stream.peer_cred()?.uid();
    let (input, mut output) = stream.into_split();
    let mut input = BufReader::new(input.take(LARGEST_REQUEST));
    let mut line = String::new();
    timeout(TIMEOUT, input.read_line(&mut line)).await??;
    if line.len() as u64 == LARGEST_REQUEST {
        return send(&mut output, &Reply::Refused("the request is larger than 64 KiB".into()))
            .await;
    }
    if peer != 0 && peer != nix::unistd::geteuid().as_raw() {
        return send(&mut output, &Reply::Refused("only root may use this socket".into())).await;
    }
    let answer = async {
        match serde_json::from_str(&line) {
            Ok(Request::Ask(question)) => send(&mut output, &daemon.ask(question).await?).await,
            Ok(Request::Events { all }) => events(&mut output, all, &daemon).await,
            Ok(Request::Facts { since, follow }) => facts(&mut output, since, follow, daemon).await,
            Ok(Request::MayDetach(subject)) => {
                send(&mut output, &Reply::Decision(daemon.may_detach(&subject).await)).await
            }
            Err(error) => {
                let refusal = format!("the daemon does not understand the request: {error}");
                send(&mut output, &Reply::Refused(refusal)).await
            }
        }
    };
    // A quiet stream would otherwise keep its place long after its reader has gone.
    tokio::select! {
        biased;
        result = answer => result,
        _ = input.read_u8() => Ok(()),
    }
}

async fn send(output: &mut OwnedWriteHalf, reply: &Reply) -> Result<()> {
    Ok(output.write_all((serde_json::to_string(reply)? + "\n").as_bytes()).await?)
}

async fn events(output: &mut OwnedWriteHalf, all: bool, daemon: &Handle) -> Result<()> {
    let mut events = if all { &daemon.all_events } else { &daemon.events }.subscribe();
    send(output, &Reply::Done("subscribed".to_owned())).await?;
    loop {
        let event = match events.recv().await {
            Ok(event) => Event::clone(&event),
            Err(RecvError::Lagged(count)) => Event::new(
                EventKind::EventsLost,
                format!("This reader fell behind by {count} events"),
            ),
            Err(RecvError::Closed) => return Ok(()),
        };
        send(output, &Reply::Event(event)).await?;
    }
}

async fn facts(
    output: &mut OwnedWriteHalf,
    mut since: u64,
    follow: bool,
    mut daemon: Handle,
) -> Result<()> {
    loop {
        daemon.facts.mark_unchanged();
        let page = FactCache::after(&daemon.facts, since, 200).await?;
        match page.last() {
            Some(last) => {
                since = last.seq;
                for fact in page {
                    send(output, &Reply::Fact(Box::new(fact))).await?;
                }
            }
            None if follow => daemon.facts.changed().await?,
            None => {
                let damage = {
                    let cache = daemon.facts.borrow();
                    cache.damage.clone().or(cache.failure.clone())
                };
                return send(output, &Reply::End { damage }).await;
            }
        }
    }
}
