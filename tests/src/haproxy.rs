//! Two real HAProxy processes in front of the same servers. Neither retries a request that fails.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result};

use crate::shell::Process;
use crate::site::{ADDRESS, Site};
use crate::wait_for;

pub const FRONTS: [u16; 2] = [8001, 8002];
const ADMINS: [u16; 2] = [9001, 9002];

pub struct Haproxy {
    _processes: Vec<Process>,
}

/// Sends a command to both, and returns their answers.
pub fn tell(command: &str) -> Result<Vec<String>> {
    let tell = |port: &u16| {
        let (mut stream, mut answer) = (TcpStream::connect((ADDRESS, *port))?, String::new());
        stream.write_all(format!("{command}\n").as_bytes())?;
        stream.read_to_string(&mut answer)?;
        Ok(answer)
    };
    ADMINS.iter().map(tell).collect()
}

/// The fewest servers that either would send a new request to.
pub fn serving() -> Result<usize> {
    // The configuration's `disabled` leaves the bit 4 set for good.
    let serves = |row: &&str| {
        matches!(row.split(' ').collect::<Vec<&str>>()[..], [_, _, _, _, _, "2", "0" | "4", ..])
    };
    Ok(tell("show servers state web")?
        .iter()
        .map(|it| it.lines().filter(serves).count())
        .min()
        .unwrap_or(0))
}

impl Haproxy {
    /// `servers` is the end of the backend `web`.
    pub fn start(site: &Site, servers: &str) -> Result<Self> {
        let start = |(front, admin): (u16, u16)| {
            let config = format!(
                "global\n maxconn 200\n nbthread 1\n stats socket {ADDRESS}:{admin} level admin\n\
                 defaults\n mode http\n retries 0\n timeout connect 5s\n timeout client 30s\n timeout server 30s\n\
                 listen web\n bind {ADDRESS}:{front}\n balance roundrobin\n http-reuse always\n\
                 option httpchk GET /health\n timeout check 10s\n default-server inter 1s\n{servers}\n"
            );
            let name = format!("haproxy-{front}");
            site.write(&format!("{name}.cfg"), &config)?;
            site.serve(&name, &["/usr/sbin/haproxy", "-db", "-f", &format!("{name}.cfg")])
        };
        let processes = FRONTS.into_iter().zip(ADMINS).map(start).collect::<Result<_>>()?;
        wait_for("HAProxy", || Ok(tell("show info").ok()))?;
        Ok(Self { _processes: processes })
    }

    /// The setting that has node-watcher use both.
    pub fn setting() -> String {
        format!("traffic.haproxy = {:?}\n", ADMINS.map(|port| format!("{ADDRESS}:{port}")))
    }

    /// Whether both have the server as `UP`, `DOWN` or `DRAIN`. One that is drained counts as only that.
    pub fn has(&self, server: &str, state: &str) -> Result<bool> {
        let mut states = Vec::new();
        for answer in tell("show servers state web")? {
            let mut rows = answer.lines().map(|line| line.split(' ').collect::<Vec<&str>>());
            let row = rows.find(|row| row.get(3) == Some(&server)).context("no such server")?;
            states.push(match (row[5], row[6], row[11]) {
                (_, "8", _) => "DRAIN",
                ("2", "0", "3") => "UP",
                ("0", "0", _) => "DOWN",
                _ => "other",
            });
        }
        Ok(states.iter().all(|it| *it == state))
    }

    pub fn until(&self, server: &str, state: &str) -> Result<()> {
        wait_for(&format!("{server} to be {state}"), || Ok(self.has(server, state)?.then_some(())))
    }
}
