//! Runs an operator's command. Values reach it by environment and standard input, never by a shell.

use std::ffi::OsString;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use facts::text::Text;
use model::time::spoken;
use nix::sys::signal::{Signal, killpg};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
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

/// How a command ended, and the beginning of each of its outputs.
pub struct Captured {
    pub status: ExitStatus,
    pub output: String,
    pub errors: String,
}

impl Call<'_> {
    /// Succeeds if it exits 0. What it prints goes to the journal.
    pub async fn run(&self) -> Result<()> {
        let ran = self.perform(Stdio::inherit(), self.errors()).await.and_then(
            |Captured { status, .. }| {
                ensure!(status.success(), "{status}");
                Ok(())
            },
        );
        ran.with_context(|| self.name())
    }

    /// Its status, and the beginning of what it printed.
    pub async fn ask(&self) -> Result<(ExitStatus, String)> {
        let ran = self.perform(Stdio::piped(), self.errors()).await.with_context(|| self.name())?;
        Ok((ran.status, ran.output))
    }

    /// Nothing that it prints reaches the journal.
    pub async fn capture(&self) -> Result<Captured> {
        self.perform(Stdio::piped(), Stdio::piped()).await.with_context(|| self.name())
    }

    fn errors(&self) -> Stdio {
        if self.quiet { Stdio::null() } else { Stdio::inherit() }
    }

    fn name(&self) -> String {
        format!("command {}", self.command.first().map(Text::new).unwrap_or_default())
    }

    async fn perform(&self, output: Stdio, errors: Stdio) -> Result<Captured> {
        let (program, arguments) = self.command.split_first().context("it is empty")?;
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(output)
            .stderr(errors)
            .process_group(0);
        for ours in ["NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "LISTEN_FDS", "LISTEN_PID"] {
            command.env_remove(ours);
        }
        command.envs(
            self.variables.iter().map(|(name, value)| (format!("NODE_WATCHER_{name}"), value)),
        );
        let mut child = command.spawn()?;
        let mut group = Group(child.id());
        let mut input = child.stdin.take().context("no standard input")?;
        let finished = async {
            // It need not read it.
            let _ = input.write_all(self.input.as_bytes()).await;
            drop(input);
            let (output, errors) =
                tokio::try_join!(beginning(child.stdout.take()), beginning(child.stderr.take()))?;
            anyhow::Ok(Captured { status: child.wait().await?, output, errors })
        };
        let timeout = self.timeout.unwrap_or(Duration::MAX);
        let ended = tokio::time::timeout(timeout, finished).await;
        let ended = ended.map_err(|_| anyhow!("still running after {}", spoken(timeout)))??;
        group.0 = None;
        Ok(ended)
    }
}

/// Reads a pipe to its end.
async fn beginning(pipe: Option<impl AsyncRead + Unpin>) -> Result<String> {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        (&mut pipe).take(LARGEST_ANSWER).read_to_end(&mut bytes).await?;
        tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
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
