//! `node-watcher roll` on an operator's machine, and the power of the guests that it reboots.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::guest::Guest;
use crate::release::Version;
use crate::shell::Process;
use crate::site::Site;
use crate::wait_for;

pub struct Operator<'a> {
    site: &'a Site<'a>,
    program: PathBuf,
}

/// What was seen while a roll ran.
#[derive(Debug, Default)]
pub struct Seen {
    /// The guests, in the order in which they went down.
    pub went_down: Vec<usize>,
    /// Each number of healthy instances.
    pub healthy: BTreeSet<usize>,
    /// Those that are down for good.
    pub retired: BTreeSet<usize>,
}

impl<'a> Operator<'a> {
    pub fn new(site: &'a Site<'a>, version: Version, config: &str) -> Result<Self> {
        site.write("operator.toml", config)?;
        Ok(Self { site, program: version.program(site.lab)? })
    }

    fn line(&self, arguments: &str) -> String {
        format!("'{}' --config operator.toml roll {arguments}", self.program.display())
    }

    /// Returns all that it printed.
    pub fn run(&self, expected: i32, arguments: &str) -> Result<String> {
        let said = self.site.sh(&format!("{} 2>&1 && echo 0 || echo $?", self.line(arguments)))?;
        let (said, status) = said.rsplit_once('\n').unwrap_or(("", &said));
        ensure!(status == expected.to_string(), "`roll {arguments}` exited {status}:\n{said}");
        Ok(said.to_owned())
    }

    /// Its output goes to roll.log.
    pub fn start(&self, arguments: &str) -> Result<Process> {
        self.site.serve("roll", &["sh", "-c", &format!("exec {}", self.line(arguments))])
    }

    /// The latest roll.
    pub fn roll(&self) -> Result<Value> {
        let status: Value = serde_json::from_str(&self.run(0, "status --json")?)?;
        Ok(status["rolls"].as_array().and_then(|it| it.last()).cloned().unwrap_or_default())
    }

    /// Starts each guest that goes down, and counts the healthy instances, until the roll `holds`.
    pub fn until(
        &self,
        what: &str,
        guests: &mut [Guest],
        seen: &mut Seen,
        healthy: &impl Fn() -> Result<usize>,
        holds: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        wait_for(what, || {
            for (number, guest) in guests.iter_mut().enumerate() {
                if guest.is_off()?
                    && !(seen.retired.contains(&number) && seen.went_down.last() == Some(&number))
                {
                    guest.journal().event("drain-finished")?;
                    seen.went_down.push(number);
                    if !seen.retired.contains(&number) {
                        guest.switch_on()?;
                    }
                }
            }
            seen.healthy.insert(healthy()?);
            std::thread::sleep(std::time::Duration::from_millis(400));
            let roll = self.roll()?;
            ensure!(holds(&roll) || roll["state"] != "stopped", "{roll}");
            Ok(holds(&roll).then_some(roll))
        })
    }
}

pub fn is_at(roll: &Value, node: &str, state: &str) -> bool {
    let mut nodes = roll["nodes"].as_array().into_iter().flatten();
    nodes.any(|it| it["node"] == node && it["state"] == state)
}
