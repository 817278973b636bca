//! Puts the program and the chart's settings on the host, and takes them off again.
//!
//! A host that has node-watcher from a package or a tarball keeps that, and gets only the settings.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use ::host::systemctl;
use ::host::systemd::UNIT;
use anyhow::{Context, Result, bail, ensure};
use facts::log::files;
use facts::text::{Text, listed, one_line};
use ring::digest::{Context as Digest, SHA256};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{host, say};
use crate::install::{Layout, PACKAGED};

const CONFIG_DIR: &str = "/etc/node-watcher";
const SETTINGS: &str = "config.d/50-helm.toml";
const RECORD: &str = "/etc/node-watcher/helm.json";
const TRIAL_DIR: &str = "/run/node-watcher-trial";

pub struct Installation {
    settings: String,
    /// The program goes into the first of these from which it can be run.
    program_dirs: Vec<PathBuf>,
    /// Held during a change. It is true once the release has been uninstalled.
    is_removed: Mutex<bool>,
}

/// What the chart has put on this host. The program is named before it is written.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Record {
    program: Option<PathBuf>,
    /// Of the program and the settings with which the daemon was last started.
    checksum: Option<String>,
}

impl Record {
    fn read() -> Result<Self> {
        Ok(files::load(Path::new(RECORD))?.unwrap_or_default())
    }

    fn store(&self) -> Result<()> {
        Ok(files::store(Path::new(RECORD), self.clone())?)
    }

    /// The program of an installation that is not the chart's.
    fn hosts_own(&self) -> Result<Option<PathBuf>> {
        if Layout::PACKAGE.is_installed() {
            return Ok(Some(PACKAGED.into()));
        }
        if self.program.is_some() || !Layout::LOCAL.is_installed() {
            return Ok(None);
        }
        let start = host::run(host::command("systemctl").args([
            "show",
            "--value",
            "-p",
            "ExecStart",
            UNIT,
        ]))?;
        let program = start.strip_prefix("{ path=").and_then(|it| it.split(" ; ").next());
        Ok(Some(program.context("node-watcher.service is installed, and names no program")?.into()))
    }
}

impl Installation {
    pub fn new(settings: String, program_dirs: Vec<PathBuf>) -> Self {
        Self { settings, program_dirs, is_removed: Mutex::new(false) }
    }

    pub fn asks_to_observe(&self) -> bool {
        let settings: toml::Table = self.settings.parse().unwrap_or_default();
        settings.get("shutdown").and_then(|it| it.get("mode")?.as_str()) == Some("observe")
    }

    /// The one that the daemon runs. For use inside [`host::visit`].
    pub fn program(&self) -> Result<PathBuf> {
        let record = Record::read()?;
        record.hosts_own()?.or(record.program).context("node-watcher is not installed on this host")
    }

    /// Runs a verb on the host, and reads its JSON.
    pub fn ask<T: DeserializeOwned + Send>(&self, verb: &str) -> Result<T> {
        host::visit(|| {
            let done = host::command(self.program()?).args(["--json", verb]).output()?;
            let complaint = || {
                one_line(
                    String::from_utf8_lossy(&done.stderr)
                        .trim()
                        .trim_start_matches("node-watcher: "),
                )
            };
            serde_json::from_slice(&done.stdout).ok().with_context(complaint)
        })
    }

    /// The daemon is restarted only if something has changed, and only with settings that it accepts.
    pub fn apply(&self) -> Result<()> {
        let is_removed = self.is_removed.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        ensure!(!*is_removed, "the release has been uninstalled");
        let image = fs::read("/proc/self/exe")?;
        host::visit(|| {
            ensure!(
                systemctl::is_running(),
                "this host does not run systemd, which node-watcher needs; nothing was installed"
            );
            let mut record = Record::read()?;
            let (theirs, settings) = (record.hosts_own()?, Path::new(CONFIG_DIR).join(SETTINGS));
            let mut digest = Digest::new(&SHA256);
            digest.update(self.settings.as_bytes());
            digest.update(if theirs.is_some() { &[] } else { &image });
            let checksum = Some(hex::encode(digest.finish()));
            let is_there = theirs.is_some()
                || Layout::LOCAL.is_installed()
                    && record.program.as_ref().is_some_and(|it| it.exists());
            if record.checksum == checksum
                && is_there
                && fs::read_to_string(&settings).is_ok_and(|it| it == self.settings)
            {
                return Ok(());
            }
            self.try_settings(theirs.as_deref().unwrap_or(Path::new("/proc/self/exe")))
                .context("the chart's settings are refused, so the host stays as it was")?;
            fs::create_dir_all(settings.parent().unwrap_or(&settings))?;
            let was_unfinished = record.checksum.take().is_none();
            match &theirs {
                Some(program) => {
                    record.store()?;
                    replace(&settings, self.settings.as_bytes(), 0o644)?;
                    host::run(host::command("systemctl").args(["try-restart", UNIT]))?;
                    say(&format!(
                        "This host has its own {}, which is left as it is. It now has the chart's settings",
                        Text::from(program.as_path())
                    ));
                }
                None => {
                    let program = self.place_program(&image, &mut record)?;
                    replace(&settings, self.settings.as_bytes(), 0o644)?;
                    host::run(host::command(&program).arg("install"))?;
                    // `install` takes whatever it finds stopped for an operator's choice.
                    let systemctl = |words: &[&str]| {
                        host::run(host::command("systemctl").args(words).arg(UNIT))
                    };
                    if was_unfinished || systemctl(&["is-failed"]).is_ok() {
                        let _ = systemctl(&["reset-failed"]);
                        systemctl(&["enable", "--now"])?;
                    }
                    say(&format!(
                        "Installed version {} as {}",
                        env!("CARGO_PKG_VERSION"),
                        Text::from(program.as_path())
                    ));
                }
            }
            Record { checksum, ..record }.store()
        })
    }

    /// Has `program` check a copy of the host's configuration that has our settings in it.
    fn try_settings(&self, program: &Path) -> Result<()> {
        let trial = Path::new(TRIAL_DIR);
        let _ = fs::remove_dir_all(trial);
        fs::create_dir_all(trial.join("config.d"))?;
        let link = |name: &Path| {
            std::os::unix::fs::symlink(Path::new(CONFIG_DIR).join(name), trial.join(name))
        };
        match Path::new(CONFIG_DIR).join("config.toml").exists() {
            true => link(Path::new("config.toml"))?,
            false => fs::write(trial.join("config.toml"), "")?,
        }
        for entry in fs::read_dir(Path::new(CONFIG_DIR).join("config.d")).into_iter().flatten() {
            let name = Path::new("config.d").join(entry?.file_name());
            if name != Path::new(SETTINGS) {
                link(&name)?;
            }
        }
        fs::write(trial.join(SETTINGS), &self.settings)?;
        let checked = host::run(
            host::command(program)
                .arg("--config")
                .arg(trial.join("config.toml"))
                .args(["config", "check"]),
        );
        fs::remove_dir_all(trial)?;
        checked
            .map(drop)
            .map_err(|error| anyhow::anyhow!(error.to_string().replace(TRIAL_DIR, CONFIG_DIR)))
    }

    /// /usr may be read-only, and other places may be mounted `noexec`.
    fn place_program(&self, image: &[u8], record: &mut Record) -> Result<PathBuf> {
        let mut failures = Vec::new();
        let candidates = self.program_dirs.iter().map(|dir| dir.join("node-watcher"));
        for program in record.program.clone().into_iter().chain(candidates) {
            let draft = program.with_added_extension("trial");
            let tried = || {
                ensure!(
                    record.program.as_ref() == Some(&program) || !program.exists(),
                    "it has a node-watcher that is not the chart's"
                );
                fs::create_dir_all(program.parent().unwrap_or(&program))?;
                replace(&draft, image, 0o755)?;
                host::run(host::command(&draft).arg("--version"))
            };
            if let Err(error) = tried() {
                let _ = fs::remove_file(&draft);
                failures.push(format!("{}: {}", Text::from(program.as_path()), one_line(error)));
                continue;
            }
            record.program = Some(program.clone());
            record.store()?;
            fs::rename(&draft, &program)?;
            return Ok(program);
        }
        bail!("the program can be put nowhere; set agent.programDirs: {}", listed(failures))
    }

    /// Returns what it has done. It is refused while a drain is under way.
    pub fn remove(&self) -> Result<String> {
        let mut is_removed =
            self.is_removed.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let done = host::visit(|| {
            let record = Record::read()?;
            let theirs = record.hosts_own()?;
            let mut warnings = String::new();
            if let (None, Some(program)) =
                (&theirs, record.program.as_ref().filter(|it| it.exists()))
            {
                let done = host::command(program).arg("uninstall").output()?;
                warnings = one_line(
                    String::from_utf8_lossy(&done.stderr).replace("node-watcher: ", "").trim(),
                );
                ensure!(done.status.success(), warnings);
            }
            let settings = Path::new(CONFIG_DIR).join(SETTINGS);
            let had_settings = settings.exists();
            for file in record.program.iter().chain([&settings, &RECORD.into()]) {
                fs::remove_file(file).or_else(|it| {
                    if it.kind() == ErrorKind::NotFound { Ok(()) } else { Err(it) }
                })?;
            }
            if theirs.is_some() && had_settings {
                host::run(host::command("systemctl").args(["try-restart", UNIT]))?;
            }
            Ok(match theirs {
                Some(_) => {
                    "the chart's settings are removed; the host's own node-watcher stays".to_owned()
                }
                None => format!(
                    "the program and its units are removed{}{warnings}",
                    if warnings.is_empty() { "" } else { "; " }
                ),
            })
        })?;
        *is_removed = true;
        Ok(done)
    }
}

/// After `uninstall`, a later chart must not take the same path for its own.
pub fn forget_chart() -> Result<()> {
    if Record::read().is_ok_and(|it| it.program.is_some()) {
        let _ = fs::remove_file(Path::new(CONFIG_DIR).join(SETTINGS));
        fs::remove_file(RECORD)?;
    }
    Ok(())
}

/// A power cut leaves the old file or the new one, and never a part of either.
fn replace(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let draft = path.with_added_extension("new");
    let write = || {
        let mut file = File::create(&draft)?;
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()
    };
    let written = write().and_then(|()| fs::rename(&draft, path));
    written
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .with_context(|| format!("writing {}", Text::from(path)))
}
