//! The configuration in effect: the defaults, with each file's keys laid over them.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};

use cloud::config::ProviderKind;
use confique::{Config as _, Layer};
use facts::text::Text;
use model::settings::OrchestratorKind;
use serde_json::{Value, json};

use super::error::{ConfigError, Origin};
use super::files::{self, Setting};
use super::sections::Sections;

#[derive(Clone, Debug)]
pub struct Config {
    sections: Sections,
    /// The file of `--config`.
    pub named: Option<PathBuf>,
    pub files: Vec<PathBuf>,
    /// Where each key that a file sets was last set.
    pub origins: BTreeMap<&'static str, Origin>,
}

impl Default for Config {
    fn default() -> Self {
        let sections =
            Sections::builder().load().expect("every key has a valid default or is optional");
        Self { sections, named: None, files: Vec::new(), origins: BTreeMap::new() }
    }
}

impl Deref for Config {
    type Target = Sections;

    fn deref(&self) -> &Sections {
        &self.sections
    }
}

impl DerefMut for Config {
    fn deref_mut(&mut self) -> &mut Sections {
        &mut self.sections
    }
}

impl Config {
    /// The default file may be absent; one that was named may not.
    pub fn load(named: Option<&Path>) -> Result<Self, ConfigError> {
        let (files, mut origins) = (files::list(named)?, BTreeMap::new());
        let mut merged: files::Layer = Layer::default_values();
        for file in &files {
            for Setting { key, origin, layer } in files::settings(file)? {
                merged = layer.with_fallback(merged);
                origins.insert(key.name.as_str(), origin);
            }
        }
        let named = named.and_then(|it| std::path::absolute(it).ok());
        let config = Self { sections: Sections::from_layer(merged)?, named, files, origins };
        config.validate()?;
        Ok(config)
    }

    /// Whether they say the same, however their files are laid out.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.sections == other.sections
    }

    /// Each value by section and key. It is null for a key that is unset and has no default.
    pub fn to_json(&self) -> Value {
        json!(self.sections)
    }

    /// Where the socket is, and with it whatever lasts only for this boot.
    pub fn runtime_dir(&self) -> &Path {
        self.daemon.socket.parent().unwrap_or(Path::new("/"))
    }

    /// The rules that concern more than one key.
    fn validate(&self) -> Result<(), ConfigError> {
        let refuse = |key: &str, problem: String| match self.origins.get(key) {
            Some(at) => Err(ConfigError::Key { at: at.clone(), key: key.into(), problem }),
            None => Ok(()),
        };
        if let Some(path) =
            self.volumes.include.iter().find(|path| self.volumes.exclude.contains(path))
        {
            refuse(
                "volumes.exclude",
                format!("{} is in volumes.include too", Text::from(path.as_path())),
            )?;
        }
        if self.orchestrator.kind != Some(OrchestratorKind::External) {
            let problem = || "has no effect unless orchestrator.kind is \"external\"".to_owned();
            if !self.external.command.is_empty() {
                refuse("external.command", problem())?;
            }
            if self.external.webhook.is_some() {
                refuse("external.webhook", problem())?;
            }
        }
        let kind = self.orchestrator.kind.map_or("", OrchestratorKind::word);
        for (key, (section, _)) in
            self.origins.keys().filter_map(|key| Some((key, key.split_once('.')?)))
        {
            if matches!(section, "nomad" | "kubernetes") && section != kind {
                refuse(key, format!("has no effect unless orchestrator.kind is \"{section}\""))?;
            }
        }
        if !self.controller.trust_on_first_use && self.controller.keys_file.is_none() {
            refuse(
                "controller.trust_on_first_use",
                "would leave no key to trust; set controller.keys_file".to_owned(),
            )?;
        }
        let fence = &self.controller.fence;
        if fence.agent.is_none() {
            for key in self.origins.keys().filter(|it| it.starts_with("controller.fence.")) {
                refuse(key, "has no effect unless controller.fence.agent is set".to_owned())?;
            }
        } else if !fence.is_off_trusted() && self.controller.power_command.is_empty() {
            let problem = "may call a suspended or saved machine off; have controller.power_command \
                           confirm it, or set controller.fence.trust_off";
            refuse("controller.fence.agent", problem.to_owned())?;
        }
        let in_cluster = self.orchestrator.kind.is_some_and(OrchestratorKind::is_cluster);
        for (key, is_on) in [
            ("shutdown.leave_on_poweroff", self.shutdown.leave_on_poweroff),
            ("roll.obey", !self.roll.obey.is_empty()),
            ("roll.reboot_when_required", self.roll.reboot_when_required),
        ] {
            if is_on && !in_cluster {
                refuse(key, "needs a cluster as orchestrator.kind".to_owned())?;
            }
        }
        if self.cloud.provider.is_none() {
            refuse("cloud.endpoint", "has no effect unless cloud.provider is set".to_owned())?;
        }
        if self.cloud.provider != Some(ProviderKind::Aws) {
            for key in ["cloud.lifecycle_hook", "cloud.autoscaling_endpoint"] {
                refuse(key, "has no effect unless cloud.provider is \"aws\"".to_owned())?;
            }
        }
        if !self.roll.reboot_when_required {
            refuse(
                "roll.window",
                "has no effect unless roll.reboot_when_required is true".to_owned(),
            )?;
        }
        Ok(())
    }
}
