//! Docker's API, on the default socket of root's daemon or of a user's.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use facts::text::{Text, one_line};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use model::unit::Container;
use serde_json::Value;
use tokio::net::UnixStream;

use super::Details;

const LARGEST_ANSWER: usize = 4 << 20;
/// The exit status of a process that SIGKILL has ended.
const KILLED: u64 = 128 + 9;

pub fn socket(container: &Container) -> PathBuf {
    match container.uid {
        0 => "/run/docker.sock".into(),
        uid => format!("/run/user/{uid}/docker.sock").into(),
    }
}

pub async fn inspect(container: &Container) -> Result<Option<Details>> {
    let found = call(container, Method::GET, "json").await?;
    let is_unless_stopped =
        |it: &Value| it["HostConfig"]["RestartPolicy"]["Name"] == "unless-stopped";
    Ok(found.map(|it| Details { starts_at_boot: is_unless_stopped(&it), ..details(&it) }))
}

/// With no parameter, a stop uses the container's own signal and timeout.
pub async fn order(container: &Container, verb: &str) -> Result<()> {
    call(container, Method::POST, verb).await.map(drop)
}

/// Podman describes a container in the same form.
pub fn details(described: &Value) -> Details {
    let text = |value: &Value| Text::from(value.as_str().unwrap_or_default());
    let (state, config) = (&described["State"], &described["Config"]);
    let project = ["working_dir", "config_files"]
        .map(|it| config["Labels"][format!("com.docker.compose.project.{it}")].as_str());
    Details {
        name: text(&described["Name"]).as_str().trim_start_matches('/').into(),
        image: text(&config["Image"]),
        is_running: state["Running"] == true || state["Restarting"] == true,
        was_killed: state["ExitCode"] == KILLED,
        removes_itself: described["HostConfig"]["AutoRemove"] == true,
        starts_at_boot: false,
        project: project
            .into_iter()
            .flatten()
            .flat_map(|it| it.split(','))
            .map(Text::from)
            .collect(),
    }
}

/// None if there is no such container.
async fn call(container: &Container, method: Method, verb: &str) -> Result<Option<Value>> {
    let stream = UnixStream::connect(socket(container)).await.context("reaching Docker")?;
    // A user's socket could be a link to root's.
    ensure!(stream.peer_cred()?.uid() == container.uid, "Docker's socket is another user's");
    let request =
        Request::builder().method(method).uri(format!("/containers/{}/{verb}", container.id));
    let request = request.header("host", "docker").body(Empty::<Bytes>::new())?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    // It ends when the sender is dropped.
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body =
        Limited::new(body, LARGEST_ANSWER).collect().await.map_err(|error| anyhow!(error))?;
    let body: Value = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
    match head.status {
        StatusCode::NOT_FOUND if verb != "start" => Ok(None),
        status if status.is_success() || status == StatusCode::NOT_MODIFIED => Ok(Some(body)),
        status => bail!(
            "Docker answers {status}: {}",
            one_line(body["message"].as_str().unwrap_or_default())
        ),
    }
}
