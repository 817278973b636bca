//! Writes to the console, and to everyone who is logged in.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Command, Stdio};

use nix::fcntl::OFlag;

/// Runs in a worker: a terminal can block a writer for ever.
pub fn broadcast(notice: &str) -> io::Result<()> {
    let flags = OFlag::O_NOCTTY | OFlag::O_NONBLOCK;
    let console = File::options().write(true).custom_flags(flags.bits()).open("/dev/console");
    let console = console.and_then(|mut it| it.write_all(notice.replace('\n', "\r\n").as_bytes()));
    let mut wall = Command::new("wall").stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    if let Some(mut input) = wall.stdin.take() {
        input.write_all(notice.as_bytes())?;
    }
    wall.wait().and(console)
}
