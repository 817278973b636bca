//! Podman has no daemon, so its command line is run, as the container's user.

use anyhow::Result;
use model::unit::Container;
use serde_json::Value;

use super::{Details, docker};
use crate::tool;

pub async fn inspect(container: &Container) -> Result<Option<Details>> {
    match podman(container, &["container", "inspect", "--", container.id.as_str()]).await {
        Ok(described) => Ok(Some(docker::details(&serde_json::from_str::<Value>(&described)?[0]))),
        Err(error) => {
            let listed = podman(container, &["ps", "--all", "--quiet", "--no-trunc"]).await?;
            if listed.lines().any(|id| id == container.id.as_str()) { Err(error) } else { Ok(None) }
        }
    }
}

pub async fn order(container: &Container, verb: &str) -> Result<()> {
    podman(container, &[verb, "--", container.id.as_str()]).await.map(drop)
}

async fn podman(container: &Container, arguments: &[&str]) -> Result<String> {
    tool::output(tool::outside_our_unit(container.uid).arg("podman").args(arguments)).await
}
