//! Runs an operator's command. Values reach it by environment and standard input, never by a shell.

use std::ffi::OsString;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use facts::text::Text;
use model::time::spoken;
use nix::sys::signal::{Signal, killpg};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

const LARGEST_ANSWER: u64 = 4096;

#[derive(Default)]
pub struct Call<'a> {
    /// The program and its arguments.
    pub command: &'a [String],
    /// Each name gets `NODE_WATCHER_` in front.
    pub variables: Vec<(&'static str, OsString)>,
    pub input: String,
    /// None lets it run for ever.
    pub timeout: Option<Duration>,
    /// Drop its standard error, which would fill the journal.
    pub quiet: bool,
}

impl Call<'_> {
    /// Succeeds if it exits 0. What it prints goes to the journal.
    pub async fn run(&self) -> Result<()> {
        let ran = self.perform(Stdio::inherit()).await.and_then(|(status, _)| {
            ensure!(status.success(), "{status}");
            Ok(())
        });
        ran.with_context(|| self.name())
    }

    /// Its status, and the beginning of what it printed.
    pub async fn ask(&self) -> Result<(ExitStatus, String)> {
        self.perform(Stdio::piped()).await.with_context(|| self.name())
    }

    fn name(&self) -> String {
        format!("command {}", self.command.first().map(Text::new).unwrap_or_default())
    }

    async fn perform(&self, output: Stdio) -> Result<(ExitStatus, String)> {
        let (program, arguments) = self.command.split_first().context("it is empty")?;
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(output)
            .process_group(0);
        if self.quiet {
            command.stderr(Stdio::null());
        }
        for ours in ["NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "LISTEN_FDS", "LISTEN_PID"] {
            command.env_remove(ours);
        }
        command.envs(
            self.variables.iter().map(|(name, value)| (format!("NODE_WATCHER_{name}"), value)),
        );
        let mut child = command.spawn()?;
        let mut group = Group(child.id());
        let (mut input, output) =
            (child.stdin.take().context("no standard input")?, child.stdout.take());
        let finished = async {
            // It need not read it.
            let _ = input.write_all(self.input.as_bytes()).await;
            drop(input);
            let mut answer = Vec::new();
            if let Some(mut output) = output {
                (&mut output).take(LARGEST_ANSWER).read_to_end(&mut answer).await?;
                tokio::io::copy(&mut output, &mut tokio::io::sink()).await?;
            }
            anyhow::Ok((child.wait().await?, String::from_utf8_lossy(&answer).into_owned()))
        };
        let timeout = self.timeout.unwrap_or(Duration::MAX);
        let ended = tokio::time::timeout(timeout, finished).await;
        let ended = ended.map_err(|_| anyhow!("still running after {}", spoken(timeout)))??;
        group.0 = None;
        Ok(ended)
    }
}

/// Ends a command, with its children, that is no longer waited for.
struct Group(Option<u32>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = killpg(nix::unistd::Pid::from_raw(leader as i32), Signal::SIGTERM);
        }
    }
}
