//! `roll` and the controller open the records that the release left in Nomad in the middle of a
//! roll. What they write back has to keep all that the release's own rewriting kept.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use super::super::nomad::roll::operator;
use super::fleet::{roll, stored};
use super::recording::{Recording, fixtures, pin};
use crate::nomad::Nomad;
use crate::release::Version;
use crate::site::Site;
use crate::wait_for;

pub fn story(site: &Site) -> Result<()> {
    pin(site, "records", record)
}

fn record(site: &Site, version: Version) -> Result<Recording> {
    let (nomad, mut recording) = (Nomad::start(site, false)?, Recording::default());
    let fixture = |name: &str| fs::read_to_string(fixtures(site).join("stored/cluster").join(name));
    // A roll reads the order and the report only of a node that exists, so the spare client stands
    // in for it. To the controller the node is deleted, which makes it rewrite the dossier.
    let (node, spare) = (fixture("node-id")?, nomad.node_id("spare")?);
    let (board, dossier) =
        ("node-watcher-roll/board", format!("node-watcher-controller/nodes/{node}"));
    for (item, path) in [
        ("board", board),
        ("order", &format!("node-watcher-roll/orders/{spare}")),
        ("report", &format!("node-watcher/reports/{spare}")),
        ("dossier", &dossier),
    ] {
        let mut text = fixture(&format!("{item}.json"))?;
        if item != "dossier" {
            text = text.replace(&node, &spare);
        }
        site.write("variable.json", &json!({ "Items": { item: text } }).to_string())?;
        nomad.sh(&format!("api var/{path} -X PUT --data-binary @variable.json"))?;
    }
    let read = |path: &str| -> Result<Value> {
        Ok(serde_json::from_str(&stored(&nomad, path)?.replace(&spare, &node))?)
    };

    let operator = operator(&nomad, version)?;
    roll(&mut recording, &operator, 0, "status")?;
    roll(&mut recording, &operator, 0, "pause")?;
    recording.output("board, paused", read(board)?);
    roll(&mut recording, &operator, 0, "abort")?;
    roll(&mut recording, &operator, 0, "reboot -l name=spare --dry-run")?;

    let _controller = nomad.controller(version, "")?;
    let mut rewritten = wait_for("the controller to rewrite the dossier", || {
        Ok(Some(read(&dossier)?).filter(|it| it["deleted"].is_object()))
    })?;
    rewritten["deleted"] = Value::Null;
    recording.output("dossier, rewritten", rewritten);
    Ok(recording)
}
