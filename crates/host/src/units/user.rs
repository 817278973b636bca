//! A user's systemd. It is asked by a `systemctl` that runs as that user, so that nothing the user
//! has put in the place of its socket gets root's word.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use facts::process::Pid;
use facts::text::Text;
use nix::unistd::{Uid, User};
use tokio::process::Command;

use super::description::{Description, Service};
use crate::{devices, tool};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UserManager(pub u32);

/// One unit's part of what `systemctl show` prints. A command's property comes once for each command.
struct Properties<'a>(BTreeMap<&'a str, Vec<&'a str>>);

impl UserManager {
    pub fn running() -> Vec<Self> {
        let has_manager = |dir: &Path| dir.join("systemd").symlink_metadata().is_ok();
        let dirs = devices::entries(Path::new("/run/user")).filter(|it| has_manager(it));
        dirs.filter_map(|dir| dir.file_name()?.to_str()?.parse().ok()).map(Self).collect()
    }

    /// Reads `user@UID.service/UNIT`.
    pub fn of(name: &Text) -> Option<(Self, Text)> {
        let (uid, unit) = name.as_str().strip_prefix("user@")?.split_once(".service/")?;
        Some((Self(uid.parse().ok()?), unit.into()))
    }

    pub fn qualify(self, unit: &str) -> Text {
        Text::new(format!("user@{}.service/{unit}", self.0))
    }

    pub async fn describe(self, units: &[Text]) -> Result<Vec<Description>> {
        let wanted = "ActiveState,SubState,Transient,FragmentPath,Conflicts,Before,TriggeredBy,RequiredBy,BoundBy,ConsistsOf";
        let describe = |it: Properties<'_>| {
            let names = |name: &str| {
                it.list(name).iter().map(|unit| self.qualify(unit)).collect::<Vec<Text>>()
            };
            let description = Description {
                is_transient: it.get("Transient") == "yes",
                is_defined: !it.get("FragmentPath").is_empty(),
                conflicts_with_shutdown: it
                    .list("Conflicts")
                    .iter()
                    .any(|unit| unit == "shutdown.target"),
                has_exited: it.get("SubState") == "exited",
                before: names("Before"),
                triggered_by: names("TriggeredBy"),
                dependents: ["RequiredBy", "BoundBy", "ConsistsOf"]
                    .into_iter()
                    .flat_map(names)
                    .collect(),
                ..Description::default()
            };
            description.in_state(it.get("ActiveState"))
        };
        Ok(Properties::of_each(&self.show(wanted, units).await?).map(describe).collect())
    }

    /// `pattern` is a name, or a glob that matches the services that are loaded.
    pub async fn services(self, pattern: &Text) -> Result<Vec<(Text, Service)>> {
        let wanted =
            "Id,ActiveState,MainPID,ExecStart,ExecStop,ExecStopPost,WorkingDirectory,Result";
        let service = |it: Properties<'_>| {
            let is_active = Description::default().in_state(it.get("ActiveState")).is_active;
            let commands = |name: &str| if is_active { it.commands(name) } else { Vec::new() };
            let service = Service {
                main: it.get("MainPID").parse().ok().filter(|pid| *pid != 0).map(Pid),
                start_commands: commands("ExecStart"),
                stop_commands: [commands("ExecStop"), commands("ExecStopPost")].concat(),
                directory: it.get("WorkingDirectory").into(),
                has_timed_out: it.get("Result") == "timeout",
            };
            (self.qualify(it.get("Id")), service)
        };
        Ok(Properties::of_each(&self.show(wanted, std::slice::from_ref(pattern)).await?)
            .map(service)
            .collect())
    }

    /// `verb` waits for its job, however long that takes.
    pub async fn order(self, verb: &[&str], unit: &Text) -> Result<()> {
        tool::output(self.systemctl().await?.args(verb).arg("--").arg(unit.as_path()))
            .await
            .map(drop)
    }

    async fn show(self, properties: &str, units: &[Text]) -> Result<String> {
        let shown = async {
            let mut command = self.systemctl().await?;
            tool::output(
                command
                    .args(["show", "-p", properties, "--"])
                    .args(units.iter().map(Text::as_path)),
            )
            .await
        };
        tokio::time::timeout(TIMEOUT, shown)
            .await
            .ok()
            .with_context(|| format!("the systemd of user {} does not answer", self.0))?
    }

    async fn systemctl(self) -> Result<Command> {
        const NO_GROUP: u32 = 65534;
        let user =
            tokio::task::spawn_blocking(move || User::from_uid(Uid::from_raw(self.0))).await?;
        let mut command = Command::new("systemctl");
        command.uid(self.0).gid(user.ok().flatten().map_or(NO_GROUP, |it| it.gid.as_raw()));
        // The daemon's environment may hold an orchestrator's token.
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("XDG_RUNTIME_DIR", format!("/run/user/{}", self.0));
        command.arg("--user");
        Ok(command)
    }
}

impl<'a> Properties<'a> {
    fn of_each(shown: &'a str) -> impl Iterator<Item = Self> {
        shown.split("\n\n").map(|unit| {
            let mut values: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
            for (name, value) in unit.lines().filter_map(|line| line.split_once('=')) {
                values.entry(name).or_default().push(value);
            }
            Self(values)
        })
    }

    fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |values| values[0])
    }

    fn list(&self, name: &str) -> Vec<String> {
        shlex::split(self.get(name)).unwrap_or_default()
    }

    /// Each is shown as `{ path=... ; argv[]=WORDS ; ignore_errors=... }`.
    fn commands(&self, name: &str) -> Vec<Vec<Text>> {
        let words = |shown: &&str| {
            Some(
                shown
                    .split_once("argv[]=")?
                    .1
                    .split_once(" ; ignore_errors=")?
                    .0
                    .split(' ')
                    .map(Text::from)
                    .collect(),
            )
        };
        self.0.get(name).into_iter().flatten().filter_map(words).collect()
    }
}
