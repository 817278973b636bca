//! The fences that are under way, and the latest that have ended. They are one stored document, which
//! is replaced only if it has not changed since it was read. So the limits hold even with two leaders.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use facts::claim::Claim;
use facts::words;
use serde::{Deserialize, Serialize};

use crate::member::Member;

const FORMAT: u32 = 1;
/// Nomad allows a Variable 64 KiB.
const LARGEST: usize = 56 * 1024;
const LONGEST_DETAIL: usize = 240;
pub const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fences {
    version: u32,
    /// The oldest first.
    pub fences: Vec<Fence>,
    /// The nodes whose devices have been seen to be off while they ran.
    pub foreign_devices: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fence {
    pub machine: Machine,
    /// The boot that went silent, and its last heartbeat. Nothing is done to any other.
    pub boot: Option<String>,
    pub heartbeat: String,
    /// The number of the node's newest fact when the fence began.
    pub seq: u64,
    pub stage: Stage,
    /// The final fact that frees the volumes. None means that the machine was seen to be off.
    pub proof: Option<u64>,
    /// What has to move. It is emptied when the fence ends.
    pub volumes: Vec<Volume>,
    /// How much longer it counts towards the limit for an hour. Each leader takes off the time that
    /// it has measured itself, so no two clocks are compared.
    pub counts_for: Duration,
    pub timeline: Vec<Entry>,
}

/// A node, as far as a fence agent has to know it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub id: String,
    pub name: String,
    pub instance: String,
    /// The firmware's UUID, where the cluster knows it.
    pub uuid: String,
}

/// A volume that only one node may write.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub namespace: String,
    /// That of its PersistentVolumeClaim, or its id in Nomad.
    pub name: String,
    /// What the node's facts call it.
    pub claim: Claim,
}

words! {
    Stage {
        /// The node's daemon has been asked to stop the workloads and prove the volumes gone.
        Evacuating = "evacuating",
        PoweringOff = "powering-off",
        /// There is proof, and the cluster has yet to be told.
        Freeing = "freeing",
        Detaching = "detaching",
        PoweringOn = "powering-on",
        /// The workloads have yet to be seen running elsewhere.
        Starting = "starting",
        Done = "done",
        /// It ended with nothing freed.
        Abandoned = "abandoned",
    }
}

words! {
    Step {
        Silent = "silent",
        Evacuating = "evacuating",
        Evacuated = "evacuated",
        Fenced = "fenced",
        Off = "off",
        Freed = "freed",
        Detached = "detached",
        PoweredOn = "powered-on",
        RunningElsewhere = "running-elsewhere",
        Abandoned = "abandoned",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub step: Step,
    /// By the clock of whoever was leading. It is shown, and decides nothing.
    pub time: SystemTime,
    pub detail: String,
}

impl Default for Fences {
    fn default() -> Self {
        Self { version: FORMAT, fences: Vec::new(), foreign_devices: BTreeSet::new() }
    }
}

impl Fences {
    /// None means that none is stored yet.
    pub fn parse(text: Option<&str>) -> Result<Self> {
        let Some(text) = text else { return Ok(Self::default()) };
        let value: serde_json::Value = serde_json::from_str(text)?;
        ensure!(value["version"] == FORMAT, "the record of fences is newer than this program");
        Ok(serde_json::from_value(value)?)
    }

    /// Drops the oldest fences that no longer matter, until the rest fits.
    pub(super) fn trim(&mut self) {
        let is_past = |it: &Fence| it.has_ended() && it.counts_for.is_zero();
        while serde_json::to_string(self).is_ok_and(|text| text.len() > LARGEST) {
            let Some(oldest) = self.fences.iter().position(is_past) else { return };
            self.fences.remove(oldest);
        }
    }
}

impl Machine {
    pub fn of(member: &Member) -> Self {
        Self {
            id: member.id.clone(),
            name: member.name.clone(),
            instance: member.instance.clone(),
            uuid: member.machine.clone(),
        }
    }
}

impl Fence {
    pub fn has_ended(&self) -> bool {
        self.stage >= Stage::Done
    }

    /// Whether it has no proof yet, and so counts towards `max_concurrent`.
    pub fn is_seeking_proof(&self) -> bool {
        self.stage < Stage::Freeing
    }

    /// Whether the node is still the machine and the boot that went silent, and has not been heard since.
    pub fn is_bound_to(&self, member: &Member) -> bool {
        !member.deleted
            && Machine::of(member) == self.machine
            && member.boot == self.boot
            && member.heartbeat.as_ref().is_some_and(|it| it.last == self.heartbeat)
    }
}

impl Entry {
    pub(super) fn now(step: Step, detail: &str) -> Self {
        let detail = detail[..detail.floor_char_boundary(LONGEST_DETAIL)].to_owned();
        Self { step, time: SystemTime::now(), detail }
    }
}

impl Step {
    /// The reason of its Event.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Silent => "FenceNodeSilent",
            Self::Evacuating => "FenceEvacuating",
            Self::Evacuated => "FenceEvacuated",
            Self::Fenced => "FencePoweringOff",
            Self::Off => "FenceConfirmedOff",
            Self::Freed => "FenceVolumesFreed",
            Self::Detached => "FenceVolumesDetached",
            Self::PoweredOn => "FencePoweredOn",
            Self::RunningElsewhere => "FenceRunningElsewhere",
            Self::Abandoned => "FenceAbandoned",
        }
    }
}
