//! A detach is authorised only for a disk that is really free. These scenarios run on Debian 13,
//! and their scripts use the functions of `tests/guest/storage.sh`.

pub mod closing;
pub mod identity;
pub mod lasting;
pub mod random;
pub mod ways;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::items;
use crate::drive::{Bus, Drive, Measurement};
use crate::guest::Guest;

/// Attaches a drive with ext4 on its `layers`, mounted at /srv/SERIAL. The file `kept` there holds
/// the serial. Returns the node of each layer too.
pub fn mounted(
    guest: &mut Guest,
    bus: Bus,
    serial: &str,
    layers: &str,
) -> Result<(Drive, Vec<String>)> {
    let drive = Drive::plug(guest, bus, serial)?;
    let layers = fill(guest, drive.node(), serial, layers)?;
    Ok((drive, layers))
}

fn fill(guest: &mut Guest, node: &str, name: &str, layers: &str) -> Result<Vec<String>> {
    let said = guest.sh(&format!("stack {node} {name} {layers}"))?;
    let layers: Vec<String> =
        said.lines().filter(|line| line.starts_with("/dev/")).map(str::to_owned).collect();
    let top = layers.last().map_or(node, String::as_str);
    guest.sh(&format!(
        "format_and_mount ext4 {top} /srv/{name}; echo {name} >/srv/{name}/kept; udevadm settle
         await is_listed /srv/{name}"
    ))?;
    Ok(layers)
}

fn uuid_of(guest: &mut Guest, node: &str) -> Result<String> {
    guest.sh(&format!("blkid -p -s UUID -o value {node}"))
}

fn wwid_of(guest: &mut Guest, node: &str) -> Result<String> {
    let dir = node.replace("/dev/", "/sys/block/");
    guest.sh(&format!("cat {dir}/wwid 2>/dev/null || cat {dir}/device/wwid"))
}

/// `release` must refuse: the target is in use.
fn is_not_released(guest: &mut Guest, target: &str) -> Result<String> {
    let (status, said) = guest.qemu.execute(&format!("node-watcher release {target}"))?;
    ensure!(matches!(status, 1 | 3), "{target} is in use, but `release` exited {status}:\n{said}");
    Ok(said)
}

/// Asks the command and HTTP, which must agree. `by` is `serial`, `wwid` or `uuid`.
fn may_detach(guest: &mut Guest, by: &str, value: &str) -> Result<(bool, String)> {
    let (status, said) =
        guest.qemu.execute(&format!("node-watcher facts may-detach --{by} '{value}'"))?;
    let http = guest.sh(&format!(
        "curl -sGo /dev/null -w '%{{http_code}}' --data-urlencode '{by}={value}' \
         http://127.0.0.1:9917/v1/may-detach"
    ))?;
    ensure!(
        matches!((status, http.as_str()), (0, "200") | (1, "409") | (3, "404")),
        "for {by} {value}, may-detach exited {status} and HTTP answered {http}:\n{said}"
    );
    Ok((status == 0, said))
}

pub fn is_authorised(guest: &mut Guest, by: &str, value: &str) -> Result<()> {
    let (yes, said) = may_detach(guest, by, value)?;
    ensure!(yes, "{by} {value} is free, but may not be detached:\n{said}");
    Ok(())
}

pub fn is_not_authorised(guest: &mut Guest, by: &str, value: &str) -> Result<()> {
    if by != "uuid" {
        let facts = guest.ask("facts")?;
        let fact = read_by_hand(items(&facts), by, value).unwrap_or(&Value::Null);
        ensure!(fact.is_null(), "{by} {value} is in use, but this fact authorises it:\n{fact}");
    }
    let (yes, said) = may_detach(guest, by, value)?;
    ensure!(!yes, "{by} {value} is in use, but may be detached:\n{said}");
    Ok(())
}

/// The fact that a consumer acts on if it was written for version 0.1.0, which had no `may-detach`,
/// and matches a field of `devices`. Such consumers must not be misled either.
fn read_by_hand<'a>(facts: &'a [Value], field: &str, value: &str) -> Option<&'a Value> {
    let names = |volume: &Value| items(&volume["devices"]).iter().any(|it| it[field] == value);
    facts.iter().fold(None, |standing: Option<&Value>, fact| {
        let volume = &fact["volume"];
        let is_fenced = volume["verdict"] == "gone" && volume["fenced"] == true;
        match fact["kind"].as_str() {
            Some("volume") if names(volume) => {
                (is_fenced || volume["proof"] == "device-removed").then_some(fact)
            }
            Some("final")
                if fact["detach"] == true && items(&fact["volumes"]).iter().any(names) =>
            {
                Some(fact)
            }
            Some("retraction") => standing.filter(|it| it["kind"] != "final"),
            _ => standing,
        }
    })
}

/// Releases a free drive, which must then be authorised, and stay as it is.
fn is_released(guest: &mut Guest, drive: &Drive) -> Result<()> {
    guest.sh(&format!("udevadm settle; node-watcher release {}", drive.node()))?;
    let measured = drive.measure(guest)?;
    is_authorised(guest, "serial", &drive.serial)?;
    stays_untouched(guest, drive, &measured)
}

/// Nothing is left on a drive, nothing can claim it, and no write is still to come.
fn stays_untouched(guest: &mut Guest, drive: &Drive, measured: &Measurement) -> Result<()> {
    guest.sh(&format!("is_fenced {}", drive.nodes().collect::<Vec<_>>().join(" ")))?;
    let now = drive.measure(guest)?;
    ensure!(now == *measured, "written to after the fact: {measured:?}, and then {now:?}");
    Ok(())
}

pub fn final_fact(guest: &mut Guest) -> Result<Value> {
    let facts = guest.ask("facts")?;
    items(&facts).iter().rfind(|fact| fact["kind"] == "final").cloned().context("no final fact")
}

/// Whether one of a fact's volumes says that all of this disk is free.
pub fn has_free_disk(volumes: &Value, serial: &str) -> bool {
    let gone = items(volumes).iter().filter(|volume| volume["verdict"] == "gone");
    gone.flat_map(|volume| items(&volume["disks"]))
        .any(|disk| disk["serial"] == serial && disk["free"] == true)
}
