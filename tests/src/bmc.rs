//! OpenIPMI's simulated BMC, in charge of a guest's power, for the real `fence_ipmilan`.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::guest::Guest;
use crate::shell::Process;
use crate::site::Site;
use crate::wait_for;

pub const PASSWORD: &str = "lab-bmc-password";

pub struct Bmc<'a> {
    site: &'a Site<'a>,
    guest: &'static str,
    pub port: u16,
    _process: Process,
}

impl<'a> Bmc<'a> {
    pub fn start(site: &'a Site<'a>, name: &'static str, guest: &Guest) -> Result<Self> {
        let (port, dir) = (6200 + u16::from(guest.number()), site.dir.display());
        let chassis = site.lab.checkout.join("tests/guest/chassis.py");
        let config = format!(
            "name \"{name}\"\nset_working_mc 0x20\nstartlan 1\naddr 127.0.0.1 {port}\npriv_limit admin\n\
             allowed_auths_admin md5\nguid {}\nendlan\nchassis_control \"{} {dir} {name}\"\n\
             user 2 true \"admin\" \"{PASSWORD}\" admin 60 md5\n",
            guest.uuid().replace('-', ""),
            chassis.display()
        );
        let file = format!("bmc-{name}.conf");
        site.write(&file, &config)?;
        let commands = "mc_setbmc 0x20\nmc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02\nmc_enable 0x20\n";
        site.write("bmc.commands", commands)?;
        let command = ["ipmi_sim", "-c", &file, "-f", "bmc.commands", "-s", "/mnt", "-n", "-p"];
        Ok(Self {
            site,
            guest: name,
            port,
            _process: site.serve(&format!("bmc-{name}"), &command)?,
        })
    }

    /// Each order that it has been given: "off" or "on".
    pub fn orders(&self) -> Vec<String> {
        let orders = self.site.read(&format!("{}.power", self.guest)).unwrap_or_default();
        orders.lines().map(str::to_owned).collect()
    }

    /// Turns one of the faults of chassis.py on or off.
    pub fn set(&self, fault: &str, is_on: bool) -> Result<()> {
        let verb = if is_on { "touch" } else { "rm -f" };
        self.site.sh(&format!("{verb} {}.{fault}", self.guest)).map(drop)
    }

    /// Boots the guest, once the BMC has been told to.
    pub fn boot_when_told(&self, guest: &mut Guest) -> Result<()> {
        let wanted = format!("{}.wanted", self.guest);
        wait_for("the order to power on", || Ok(self.site.read(&wanted).ok()))?;
        guest.power_on()?;
        self.set("wanted", false)
    }
}

/// Writes the devices file, with a port for each node.
pub fn write_devices(site: &Site, password: &str, ports: &[(&str, u16)]) -> Result<()> {
    let all = format!(
        "[all]\nip = '127.0.0.1'\nlanplus = true\ncipher = 3\nusername = 'admin'\npassword = '{password}'\n"
    );
    let nodes = ports.iter().map(|(name, port)| format!("[nodes.{name}]\nipport = {port}\n"));
    site.write("devices.new", &(all + &nodes.collect::<String>()))?;
    site.sh("mv devices.new devices.toml").map(drop)
}

/// The controller's settings for these BMCs.
pub fn settings(site: &Site, more: &str) -> String {
    let file = site.dir.join("devices.toml");
    format!(
        "[controller.fence]\nagent = 'fence_ipmilan'\ndevices_file = '{}'\n{more}\n",
        file.display()
    )
}

/// Runs `node-watcher failovers` with the configuration of the controller called `controller`.
pub fn failovers(site: &Site, flags: &str) -> Result<String> {
    site.sh(&format!("{} --config controller.toml failovers {flags}", site.program("node-watcher")))
}

/// Waits until the failover with this index has ended, and checks that it took these steps.
pub fn until_ended(site: &Site, index: usize, steps: &str) -> Result<()> {
    let failover = wait_for("the failover to end", || {
        let all: Value = serde_json::from_str(&failovers(site, "--json")?)?;
        let failover = all["failovers"][index].clone();
        Ok(Some(failover).filter(|it| it["stage"] == "done" || it["stage"] == "abandoned"))
    })?;
    let timeline = failover["timeline"].as_array().into_iter().flatten();
    let taken: Vec<&str> = timeline.filter_map(|it| it["step"].as_str()).collect();
    ensure!(taken.join(" ") == steps, "expected {steps}: {failover:#}");
    Ok(())
}
