//! Runs one of ClusterLabs' fence agents: `key=value` lines on its standard input, and no arguments.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use facts::text::{Text, one_line};
use facts::words;
use support::hook::{Call, Captured};

use super::config::{AgentKind, FenceConfig};
use super::devices::{Device, Devices};
use super::ipmi;
use super::record::Machine;
use crate::config::ControllerConfig;
use crate::power::{self, Power};

/// What the controller does to a machine from outside.
#[async_trait]
pub trait PowerSwitch: Send + Sync {
    /// It changes nothing. It fails unless the answer is known to be about this machine, as far as
    /// that can be known.
    async fn inspect(&self, machine: &Machine) -> Result<Inspection>;

    /// Succeeds only when the machine has been seen to be off afterwards.
    async fn switch_off(&self, machine: &Machine) -> Result<()>;

    async fn switch_on(&self, machine: &Machine) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Inspection {
    pub is_off: bool,
    pub identity: Identity,
}

words! {
    /// How the device is known to be the node's.
    Identity {
        /// The BMC's GUID is the node's system UUID.
        Guid = "guid",
        /// The agent is given the node's instance id or UUID.
        Instance = "instance",
        Unchecked = "unchecked",
    }
}

pub struct FenceAgent {
    program: String,
    config: FenceConfig,
    power_command: Vec<String>,
}

impl FenceAgent {
    /// None if fencing is off. It fails if the agent or the devices file cannot be used.
    pub fn open(config: &ControllerConfig) -> Result<Option<Self>> {
        let Some(name) = &config.fence.agent else { return Ok(None) };
        Devices::read(&config.fence.devices_file, config.fence.agent_kind())
            .context("controller.fence.devices_file")?;
        let program = find(name).with_context(|| {
            format!("controller.fence.agent: {} is not installed here", Text::new(name))
        })?;
        Ok(Some(Self {
            program: program.to_string_lossy().into_owned(),
            config: config.fence.clone(),
            power_command: config.power_command.clone(),
        }))
    }

    /// The file is read each time, so that a password can be changed.
    async fn device(&self, machine: &Machine) -> Result<Device> {
        let (file, kind) = (self.config.devices_file.clone(), self.config.agent_kind());
        tokio::task::spawn_blocking(move || Devices::read(&file, kind)).await??.of(machine)
    }

    async fn run(&self, device: &Device, action: &str, timeout: Duration) -> Result<Captured> {
        let (device, variables) = match self.config.agent_kind() {
            AgentKind::Ipmi => ipmi::without_password(device),
            _ => (device.clone(), Vec::new()),
        };
        let (command, input) = (std::slice::from_ref(&self.program), device.input(action));
        Call { command, variables, input, timeout: Some(timeout), quiet: false }.capture().await
    }

    /// A shell, or Python itself, exits with 2 as well, so the agent has to print its answer too.
    async fn is_off(&self, device: &Device, machine: &Machine) -> Result<bool> {
        let ran = self.run(device, "status", self.config.status_timeout).await?;
        let prints = |answer: &str| ran.output.lines().any(|line| line == answer);
        match ran.status.code() {
            Some(0) if prints("Status: ON") => Ok(false),
            Some(2) if prints("Status: OFF") => self.confirm_off(machine).await.map(|()| true),
            _ => bail!("{} gives no status: {}", self.config.agent_name(), complaint(&ran, device)),
        }
    }

    async fn confirm_off(&self, machine: &Machine) -> Result<()> {
        if !self.config.is_off_trusted() {
            let (power, answer) = power::ask(&self.power_command, machine, false).await;
            ensure!(power == Power::Off, "{} calls it off, but {answer}", self.config.agent_name());
        }
        Ok(())
    }

    async fn identify(&self, device: &Device, machine: &Machine) -> Result<Identity> {
        let kind = self.config.agent_kind();
        if kind == AgentKind::ByPlug && device.is_addressed_by_identity {
            return Ok(Identity::Instance);
        }
        if !self.config.check_identity {
            return Ok(Identity::Unchecked);
        }
        let remedy =
            "or set controller.fence.check_identity = false, and check the devices yourself";
        ensure!(
            kind != AgentKind::ByPlug,
            "nothing shows that its device is its own: use {{instance}} or {{uuid}} as plug, {remedy}"
        );
        ensure!(
            kind == AgentKind::Ipmi,
            "this agent cannot show that a device is the node's own: check the devices yourself, and set controller.fence.check_identity = false"
        );
        ensure!(
            !machine.uuid.is_empty(),
            "its system UUID is not known: on Nomad give it as the meta system_uuid, {remedy}"
        );
        let is_its = async {
            let (command, input) = ipmi::guid_command(&self.config, device)?;
            let timeout = Some(self.config.status_timeout);
            let ran =
                Call { command: &command, input, timeout, ..Call::default() }.capture().await?;
            ensure!(ran.status.success(), complaint(&ran, device));
            ipmi::is_guid_of(&ran.output, &machine.uuid)
        };
        ensure!(
            is_its.await.context("its BMC's identity cannot be read")?,
            "its BMC belongs to another machine: the BMC's GUID is not the node's system UUID, {}",
            Text::new(&machine.uuid)
        );
        Ok(Identity::Guid)
    }

    async fn switch(&self, device: &Device, action: &str) -> Result<()> {
        let (ran, name) =
            (self.run(device, action, self.config.off_timeout).await?, self.config.agent_name());
        ensure!(
            ran.status.success(),
            "{name} cannot switch it {action}: {}",
            complaint(&ran, device)
        );
        Ok(())
    }
}

#[async_trait]
impl PowerSwitch for FenceAgent {
    async fn inspect(&self, machine: &Machine) -> Result<Inspection> {
        let device = self.device(machine).await?;
        let (is_off, identity) =
            tokio::join!(self.is_off(&device, machine), self.identify(&device, machine));
        Ok(Inspection { is_off: is_off?, identity: identity? })
    }

    async fn switch_off(&self, machine: &Machine) -> Result<()> {
        let device = self.device(machine).await?;
        // The file may have changed since the inspection.
        self.identify(&device, machine).await?;
        self.switch(&device, "off").await?;
        ensure!(self.is_off(&device, machine).await?, "it is still on after being switched off");
        Ok(())
    }

    async fn switch_on(&self, machine: &Machine) -> Result<()> {
        let device = self.device(machine).await?;
        self.identify(&device, machine).await?;
        self.switch(&device, "on").await
    }
}

/// Packages put the agents into /usr/sbin, which is not on an ordinary user's PATH.
fn find(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).chain([Path::new("/usr/sbin").to_owned()]);
    dirs.map(|dir| dir.join(name)).find(|it| it.is_absolute() && it.is_file())
}

/// The last line that it has written on standard error, without the secrets.
fn complaint(ran: &Captured, device: &Device) -> String {
    let errors = device.redact(&ran.errors);
    let mut lines: Vec<&str> = errors.lines().filter(|it| !it.trim().is_empty()).collect();
    // The limit on what is read may have cut a secret in two.
    if !errors.ends_with('\n') && lines.len() > 1 {
        lines.pop();
    }
    // The agents' log lines begin with the time, which would make each failure look new.
    let last = lines.last().map_or("", |it| it.split_once("ERROR: ").map_or(it, |it| it.1));
    match one_line(last) {
        said if said.is_empty() => ran.status.to_string(),
        said => said,
    }
}
