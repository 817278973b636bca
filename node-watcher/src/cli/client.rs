//! The verbs' end of the control socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use facts::volume::VolumeReport;
use model::Command;
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;

use crate::daemon::protocol::{Question, Reply, Request};
use crate::report::status::Status;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a worker may take.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(330);

/// Sleeps between two looks at work that `began` then. Quick work is looked at more often.
pub fn pause(began: Instant) {
    let (shortest, longest) = (Duration::from_millis(5), Duration::from_millis(200));
    std::thread::sleep((began.elapsed() / 8).clamp(shortest, longest));
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("the daemon is not running: nothing listens on {}", .0.display())]
    NotRunning(PathBuf),
    #[error("only root may use {}", .0.display())]
    Denied(PathBuf),
    #[error("the daemon does not answer; `node-watcher bypass` works without it")]
    Silent,
    #[error("the daemon went away")]
    Gone,
    #[error("{0}")]
    Refused(String),
    #[error("the daemon's answer is not understood; is it another version?")]
    Garbled,
    #[error("cannot talk to the daemon: {0}")]
    Io(io::Error),
}

pub struct Client {
    socket: PathBuf,
}

pub struct Replies(BufReader<UnixStream>);

impl Client {
    pub fn new(socket: &Path) -> Self {
        Self { socket: socket.to_owned() }
    }

    pub fn connect(&self) -> Result<UnixStream, ClientError> {
        UnixStream::connect(&self.socket).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                ClientError::NotRunning(self.socket.clone())
            }
            ErrorKind::PermissionDenied => ClientError::Denied(self.socket.clone()),
            _ => ClientError::Io(error),
        })
    }

    /// Whoever listens on the socket is the daemon, even if it never gets to accept. Returns
    /// whether there was one.
    pub fn kill_daemon(&self) -> nix::Result<bool> {
        let daemon =
            self.connect().ok().and_then(|stream| getsockopt(&stream, PeerCredentials).ok());
        // The pid is 0 for a daemon in another PID namespace, and 0 would signal our own group.
        let Some(pid) = daemon.map(|it| it.pid()).filter(|pid| *pid > 1) else { return Ok(false) };
        kill(nix::unistd::Pid::from_raw(pid), Signal::SIGKILL).map(|()| true)
    }

    pub fn send(
        &self,
        request: &Request,
        timeout: Option<Duration>,
    ) -> Result<Replies, ClientError> {
        let mut stream = self.connect()?;
        stream.set_read_timeout(timeout)?;
        let line = serde_json::to_string(request).map_err(io::Error::from)? + "\n";
        stream.write_all(line.as_bytes())?;
        Ok(Replies(BufReader::new(stream)))
    }

    pub fn ask(&self, question: Question) -> Result<Reply, ClientError> {
        let slow = !matches!(
            question,
            Question::Status
                | Question::Processes
                | Question::Command(_)
                | Question::History { .. }
        );
        let timeout = if slow { KERNEL_TIMEOUT } else { TIMEOUT };
        self.send(&Request::Ask(question), Some(timeout))?.receive()
    }

    pub fn status(&self) -> Result<Status, ClientError> {
        match self.ask(Question::Status)? {
            Reply::Status(status) => Ok(*status),
            _ => Err(ClientError::Garbled),
        }
    }

    /// The status, for a verb that watches a drain and should outlast a restart of the daemon.
    pub fn status_across_restarts(&self) -> Result<Status, ClientError> {
        let give_up = Instant::now() + 3 * TIMEOUT;
        loop {
            match self.status() {
                Err(ClientError::NotRunning(_) | ClientError::Gone | ClientError::Silent)
                    if Instant::now() < give_up =>
                {
                    std::thread::sleep(Duration::from_millis(200));
                }
                result => return result,
            }
        }
    }

    pub fn volume(&self, question: Question) -> Result<VolumeReport, ClientError> {
        match self.ask(question)? {
            Reply::Volume(volume) => Ok(*volume),
            _ => Err(ClientError::Garbled),
        }
    }

    pub fn command(&self, command: Command) -> Result<String, ClientError> {
        match self.ask(Question::Command(command))? {
            Reply::Done(message) => Ok(message),
            _ => Err(ClientError::Garbled),
        }
    }
}

impl Replies {
    pub fn receive(&mut self) -> Result<Reply, ClientError> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        if !line.ends_with('\n') {
            return Err(ClientError::Gone);
        }
        match serde_json::from_str(&line).map_err(|_| ClientError::Garbled)? {
            Reply::Refused(reason) => Err(ClientError::Refused(reason)),
            reply => Ok(reply),
        }
    }
}

impl From<io::Error> for ClientError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Self::Silent,
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::Gone,
            _ => Self::Io(error),
        }
    }
}
