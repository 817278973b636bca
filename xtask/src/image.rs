//! The container image, as an OCI archive. It holds the static program and nothing else, so it needs
//! no base image and no container runtime to build. That for a controller that fences has a small
//! Debian with ClusterLabs' fence agents as well.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use lab::shell::run;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::program::Architecture;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The same files give the same archive.
const TAR: &str =
    "tar --owner=0 --group=0 --numeric-owner --mtime=@0 --sort=name --mode=u=rwX,go=rX";
/// Its last hook takes out what mmdebstrap copies from the machine that builds it.
const DEBIAN: &str = "mmdebstrap --quiet --variant=essential \
    --include=fence-agents,ipmitool,openssh-client,python3-requests,ca-certificates \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='rm -f \"$1/etc/hostname\" \"$1/etc/resolv.conf\"'";

pub fn build(
    programs: &[(Architecture, PathBuf)],
    fence_agents: bool,
    archive: &Path,
) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let layout = dir.path().join("layout");
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let sh = |script: &str| run(Command::new("bash").args(["-ec", script]).current_dir(&dir));
    let blob = |kind: &str, content: &[u8]| {
        let digest = format!("{:x}", Sha256::digest(content));
        fs::write(layout.join("blobs/sha256").join(&digest), content)?;
        let kind = format!("application/vnd.oci.image.{kind}");
        anyhow::Ok(
            json!({ "mediaType": kind, "digest": format!("sha256:{digest}"), "size": content.len() }),
        )
    };
    let document = |kind: &str, mut content: Value| {
        (content["schemaVersion"], content["mediaType"]) =
            (2.into(), format!("application/vnd.oci.image.{kind}").into());
        blob(kind, content.to_string().as_bytes())
    };
    let mut manifests = Vec::new();
    for (architecture, program) in programs {
        fs::copy(program, dir.path().join("program"))?;
        let base = match fence_agents {
            true => format!("{DEBIAN} --architectures={} bookworm layer.tar", architecture.name()),
            false => "tar -cf layer.tar -T /dev/null".to_owned(),
        };
        sh(&format!(
            "rm -f layer.tar; {base}; install -Ds --strip-program={} program root/usr/bin/node-watcher
             {TAR} -C root -rf layer.tar usr; gzip -1nkf layer.tar",
            architecture.tool("strip")
        ))?;
        let unpacked =
            format!("sha256:{:x}", Sha256::digest(fs::read(dir.path().join("layer.tar"))?));
        let config = json!({
            "architecture": architecture.name(), "os": "linux",
            "config": { "Entrypoint": ["/usr/bin/node-watcher"], "User": "65534", "Env": ["PATH=/usr/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [unpacked] },
        });
        let config = blob("config.v1+json", config.to_string().as_bytes())?;
        let layer = blob("layer.v1.tar+gzip", &fs::read(dir.path().join("layer.tar.gz"))?)?;
        let mut manifest =
            document("manifest.v1+json", json!({ "config": config, "layers": [layer] }))?;
        manifest["platform"] = json!({ "architecture": architecture.name(), "os": "linux" });
        manifests.push(manifest);
    }
    let mut index = document("index.v1+json", json!({ "manifests": manifests }))?;
    let tag = format!("{VERSION}{}", if fence_agents { "-fence-agents" } else { "" });
    index["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
    fs::write(
        layout.join("index.json"),
        json!({ "schemaVersion": 2, "manifests": [index] }).to_string(),
    )?;
    fs::write(layout.join("oci-layout"), json!({ "imageLayoutVersion": "1.0.0" }).to_string())?;
    sh(&format!("{TAR} -C layout -cf archive.tar oci-layout index.json blobs"))?;
    Ok(fs::copy(dir.path().join("archive.tar"), archive).map(drop)?)
}
