//! The files that make a program into an installed node-watcher, from a package or by itself.

mod man;
pub mod service;

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap_complete::Shell;
use facts::text::Text;
use host::systemd::{STOP_UNIT, UNIT};

/// Where a package puts the program, and where the shipped units look for it.
pub const PACKAGED: &str = "/usr/bin/node-watcher";
const RUNTIMES: [&str; 4] = ["docker", "cri-containerd", "crio", "libpod"];

pub struct Layout {
    systemd: &'static str,
    prefix: &'static str,
}

pub struct File {
    path: PathBuf,
    content: Vec<u8>,
    /// The hold depends on it. The others go below /usr, which may be read-only.
    pub is_needed: bool,
}

impl Layout {
    pub const PACKAGE: Self = Self { systemd: "/usr/lib/systemd", prefix: "/usr" };
    pub const LOCAL: Self = Self { systemd: "/etc/systemd", prefix: "/usr/local" };

    pub fn is_installed(&self) -> bool {
        Path::new(self.systemd).join("system").join(UNIT).is_file()
    }
}

pub fn files(layout: &Layout, program: &Path, cli: clap::Command) -> Result<Vec<File>> {
    let needed = |path: &str, content: &str| File {
        path: Path::new(layout.systemd).join(path),
        content: content.into(),
        is_needed: true,
    };
    let extra = |path: &str, content: Vec<u8>| File {
        path: Path::new(layout.prefix).join(path),
        content,
        is_needed: false,
    };
    let program = as_command(program)?;
    let mut files = vec![
        needed(
            &format!("system/{UNIT}"),
            &include_str!("../../systemd/node-watcher.service").replace(PACKAGED, &program),
        ),
        needed(
            &format!("system/{STOP_UNIT}"),
            &include_str!("../../systemd/node-watcher-stop.service").replace(PACKAGED, &program),
        ),
        needed(
            "logind.conf.d/zz-node-watcher.conf",
            include_str!("../../systemd/zz-node-watcher.conf"),
        ),
        extra(
            "lib/systemd/catalog/node-watcher.catalog",
            include_bytes!("../../systemd/node-watcher.catalog").into(),
        ),
        extra("share/node-watcher/config.example.toml", crate::config::manual::example().into()),
        extra("share/man/man8/node-watcher.8", man::of_program(&cli).into()),
        extra("share/man/man5/node-watcher.toml.5", man::of_configuration().into()),
    ];
    files.extend(RUNTIMES.map(|runtime| {
        needed(
            &format!("system/{runtime}-.scope.d/node-watcher-scope.conf"),
            include_str!("../../systemd/node-watcher-scope.conf"),
        )
    }));
    for (shell, path) in [
        (Shell::Bash, "share/bash-completion/completions/node-watcher"),
        (Shell::Zsh, "share/zsh/site-functions/_node-watcher"),
        (Shell::Fish, "share/fish/vendor_completions.d/node-watcher.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut without_hidden(&cli), "node-watcher", &mut script);
        files.push(extra(path, script));
    }
    Ok(files)
}

/// The completions would offer the hidden verbs too.
fn without_hidden(cli: &clap::Command) -> clap::Command {
    let verbs = cli.get_subcommands().filter(|verb| !verb.is_hide_set()).cloned();
    let bare = clap::Command::new("node-watcher").version(env!("CARGO_PKG_VERSION"));
    bare.args(cli.get_arguments()).subcommands(verbs)
}

/// As the first word of an `ExecStart=`.
fn as_command(program: &Path) -> Result<String> {
    let path = program
        .to_str()
        .filter(|it| !it.contains(|c: char| c.is_control() || "\"'\\$".contains(c)));
    let path = path.with_context(|| {
        format!("systemd cannot run {}; move it to a plainer path", Text::from(program))
    })?;
    ensure!(program.is_absolute(), "{path} is not an absolute path");
    let path = path.replace('%', "%%");
    Ok(if path.contains(' ') { format!("\"{path}\"") } else { path })
}

impl File {
    /// Whether an operator has set another limit for logind in the file that is there.
    pub fn has_own_limit(&self) -> bool {
        let limit = |text: &[u8]| {
            let text = String::from_utf8_lossy(text);
            text.lines().rfind(|it| it.starts_with("InhibitDelayMaxSec")).map(str::to_owned)
        };
        let theirs = fs::read(&self.path).ok().and_then(|it| limit(&it));
        theirs.is_some() && theirs != limit(&self.content)
    }

    pub fn write(&self, root: &Path) -> Result<()> {
        let path = root.join(self.path.strip_prefix("/")?);
        let write = || {
            // Whatever the umask: logind's and man's readers are not root.
            let missing: Vec<&Path> =
                path.ancestors().skip(1).take_while(|dir| !dir.exists()).collect();
            for dir in missing.into_iter().rev() {
                fs::create_dir(dir)?;
                fs::set_permissions(dir, Permissions::from_mode(0o755))?;
            }
            let draft = path.with_added_extension("new");
            fs::write(&draft, &self.content)?;
            fs::set_permissions(&draft, Permissions::from_mode(0o644))?;
            fs::rename(&draft, &path)
        };
        write().with_context(|| format!("writing {}", Text::from(path.as_path())))
    }

    pub fn remove(&self) -> Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() != ErrorKind::NotFound && self.path.exists() => {
                return Err(error).with_context(|| format!("removing {}", self.path.display()));
            }
            _ => {}
        }
        let is_ours = |dir: &&Path| {
            dir.ends_with("node-watcher") || dir.to_string_lossy().ends_with(".scope.d")
        };
        // This fails if anyone else has a file there.
        let _ = self.path.parent().filter(is_ours).map(fs::remove_dir);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_cannot_change_what_the_unit_runs() {
        let command = |path: &str| as_command(Path::new(path)).ok();
        assert_eq!(command("/opt/my tools/100%/nw").unwrap(), "\"/opt/my tools/100%%/nw\"");
        assert_eq!(command("/opt/a\nExecStartPre=/bin/false"), None);
        assert_eq!(command("/opt/a\" b"), None);
    }
}
