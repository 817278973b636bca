//! What a CSI driver's attacher does: it plugs a disk in for each VolumeAttachment, and pulls it
//! out when that is deleted.

use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde_json::{Value, json};

use crate::disk::Disk;
use crate::kubernetes::request;
use crate::monitor::Monitor;

/// While the site has this file, the attacher does nothing.
pub const PAUSED: &str = "attacher.paused";

const ATTACHMENTS: &str = "apis/storage.k8s.io/v1/volumeattachments";

#[derive(Clone, Debug)]
pub struct Move {
    pub disk: String,
    pub node: String,
    pub at: SystemTime,
    /// For a detach: whether the filesystem was clean then.
    pub detached_clean: Option<bool>,
}

pub struct Attacher {
    moves: Arc<Mutex<Vec<Move>>>,
    /// Dropping it ends the thread.
    _stop: Sender<()>,
}

impl Attacher {
    pub fn start(dir: PathBuf) -> Self {
        let (moves, (stop, stopped)) = (Arc::<Mutex<Vec<Move>>>::default(), channel());
        let log = moves.clone();
        std::thread::spawn(move || {
            while stopped.recv_timeout(Duration::from_millis(500)) == Err(RecvTimeoutError::Timeout)
            {
                if dir.join(PAUSED).exists() {
                    continue;
                }
                let list = request(&dir, ATTACHMENTS, None).unwrap_or_default();
                let made = list["items"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|it| reconcile(&dir, it).ok()?);
                for made in made {
                    log.lock().into_iter().for_each(|mut log| log.push(made.clone()));
                }
            }
        });
        Self { moves, _stop: stop }
    }

    pub fn moves(&self) -> Vec<Move> {
        self.moves.lock().map(|it| it.clone()).unwrap_or_default()
    }
}

fn reconcile(dir: &std::path::Path, attachment: &Value) -> Result<Option<Move>> {
    let text =
        |pointer: &str| attachment.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let (node, disk) =
        (text("/spec/nodeName"), text("/spec/source/persistentVolumeName").replace("pv-", "disk-"));
    let (path, image) =
        (format!("{ATTACHMENTS}/{}", text("/metadata/name")), dir.join(format!("{disk}.img")));
    let finalizers =
        |list: Value| request(dir, &path, Some(json!({ "metadata": { "finalizers": list } })));
    let mut detached_clean = None;
    if !text("/metadata/deletionTimestamp").is_empty() {
        // A guest that is off has nothing plugged in.
        let _ = Monitor::of_guest(node).detach(&disk, &image);
        detached_clean = Some(Disk { image }.is_clean()?);
        finalizers(Value::Null)?;
    } else if attachment["status"]["attached"] != true {
        finalizers(json!(["lab.csi.test/attacher"]))?;
        Monitor::of_guest(node).plug(&disk, &image)?;
        request(dir, &format!("{path}/status"), Some(json!({ "status": { "attached": true } })))?;
    } else {
        return Ok(None);
    }
    Ok(Some(Move { disk, node: node.to_owned(), at: SystemTime::now(), detached_clean }))
}
