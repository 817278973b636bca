//! Where a workload listens and what comes in there, seen from its own network namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use facts::process::ProcessId;
use model::traffic::{DoneEndpoint, Sample};
use nix::ifaddrs::getifaddrs;
use nix::sched::CloneFlags;

use crate::sock_diag::{self, Endings, Socket};
use crate::{namespaces, procfs};

const WINDOW: Duration = Duration::from_secs(1);

/// A network namespace that some of a workload's processes are in.
#[derive(Default)]
struct Home {
    path: PathBuf,
    is_hosts: bool,
    /// The inodes of their sockets.
    sockets: BTreeSet<u32>,
}

/// The addresses at which the processes take connections from outside their namespace.
pub fn endpoints(processes: &[ProcessId]) -> Result<BTreeSet<SocketAddr>> {
    let mut found = BTreeSet::new();
    for home in homes(processes)? {
        found.extend(home.visit(|| home.endpoints())?);
    }
    Ok(found)
}

pub fn sample(processes: &[ProcessId], done_endpoint: Option<&DoneEndpoint>) -> Result<Sample> {
    let (mut sample, began) = (Sample { watched: WINDOW, ..Sample::default() }, Instant::now());
    for home in homes(processes)? {
        home.visit(|| home.watch(done_endpoint, &mut sample))?;
    }
    // With nothing to watch, the quiet period still has to pass.
    std::thread::sleep(WINDOW.saturating_sub(began.elapsed()));
    Ok(sample)
}

fn homes(processes: &[ProcessId]) -> io::Result<Vec<Home>> {
    let hosts = fs::metadata("/proc/self/ns/net")?.ino();
    let mut homes: BTreeMap<u64, Home> = BTreeMap::new();
    let mut add = |process: &ProcessId| {
        if procfs::sight(process.pid)?.is_none_or(|now| now.id != *process) {
            return Ok(());
        }
        let dir = procfs::dir(process.pid);
        let links = fs::read_dir(dir.join("fd"))?.flatten().flat_map(|it| fs::read_link(it.path()));
        let inode = |link: PathBuf| {
            link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse::<u32>().ok()
        };
        let (sockets, path): (Vec<u32>, _) =
            (links.filter_map(inode).collect(), dir.join("ns/net"));
        let namespace = fs::metadata(&path)?.ino();
        if !sockets.is_empty() {
            let home = || Home { path, is_hosts: namespace == hosts, ..Home::default() };
            homes.entry(namespace).or_insert_with(home).sockets.extend(sockets);
        }
        io::Result::Ok(())
    };
    for process in processes {
        add(process)
            .or_else(|error| if procfs::has_vanished(&error) { Ok(()) } else { Err(error) })?;
    }
    Ok(homes.into_values().collect())
}

impl Home {
    fn visit<T: Send>(&self, visit: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        if self.is_hosts {
            visit()
        } else {
            namespaces::inside(&self.path, CloneFlags::CLONE_NEWNET, visit)
        }
    }

    fn listeners(&self) -> io::Result<Vec<Socket>> {
        Ok(sock_diag::listeners()?
            .into_iter()
            .filter(|it| self.sockets.contains(&it.inode))
            .collect())
    }

    fn endpoints(&self) -> Result<Vec<SocketAddr>> {
        let addresses: Vec<IpAddr> = getifaddrs()?
            .filter_map(|it| {
                let address = it.address?;
                let v4 = address.as_sockaddr_in().map(|it| IpAddr::V4(it.ip()));
                v4.or(address.as_sockaddr_in6().map(|it| IpAddr::V6(it.ip())))
            })
            .collect();
        let mut found = Vec::new();
        for Socket { local, only_v6, .. } in self.listeners()? {
            if !local.ip().is_unspecified() {
                found.push(local);
                continue;
            }
            let takes = |it: &&IpAddr| if it.is_ipv4() { !only_v6 } else { local.is_ipv6() };
            found.extend(
                addresses.iter().filter(takes).map(|ip| SocketAddr::new(*ip, local.port())),
            );
        }
        found.retain(|it| self.is_hosts || !it.ip().is_loopback());
        Ok(found)
    }

    fn watch(&self, done_endpoint: Option<&DoneEndpoint>, sample: &mut Sample) -> Result<()> {
        let listeners: Vec<SocketAddr> = self.listeners()?.iter().map(|it| it.local).collect();
        if listeners.is_empty() {
            return Ok(());
        }
        // Only a port of the workload's own is asked, whatever its annotation says.
        if let Some(done_endpoint) = done_endpoint
            && let Some(listener) = listeners.iter().find(|it| it.port() == done_endpoint.port)
        {
            sample.done |= says_done(*listener, &done_endpoint.path).unwrap_or(false);
        }
        let is_inbound = |it: &Socket| {
            let takes = |listener: &SocketAddr| {
                listener.port() == it.local.port()
                    && (listener.ip().is_unspecified() || listener.ip() == it.local.ip())
            };
            // Inside a namespace of its own, that is a sidecar.
            listeners.iter().any(takes) && (self.is_hosts || !it.peer.ip().is_loopback())
        };
        let inbound = || {
            let all = sock_diag::connections()?.into_iter().filter(is_inbound);
            io::Result::Ok(all.map(|it| (it.cookie, it)).collect::<BTreeMap<[u8; 8], Socket>>())
        };
        let endings = Endings::follow()?;
        let before = inbound()?;
        let is_whole = endings.until(Instant::now() + WINDOW, |ended| {
            if is_inbound(&ended) {
                compare(before.get(&ended.cookie), &ended, sample);
            }
        })?;
        sample.flowing |= !is_whole;
        for socket in inbound()?.values() {
            compare(before.get(&socket.cookie), socket, sample);
            sample.open += 1;
            sample.busy += usize::from(is_busy(socket));
        }
        Ok(())
    }
}

/// Notes what a connection has carried since it was last seen.
fn compare(before: Option<&Socket>, now: &Socket, sample: &mut Sample) {
    let counts = |socket: Option<&Socket>| {
        let info = socket.and_then(|it| it.info.as_ref());
        info.map_or((0, 0, 0), |it| (it.data_segs_in, it.bytes_received, it.data_segs_out))
    };
    let ((came, bytes, went), earlier) = (counts(Some(now)), counts(before));
    let (came, bytes) = (came.saturating_sub(earlier.0), bytes.saturating_sub(earlier.1));
    if came == 0 {
        return sample.flowing |= before.is_some() && went > earlier.2;
    }
    // One check over TLS has several segments.
    let came = if before.is_some() { came } else { 1 };
    let pattern = format!("{} {} {}", now.peer.ip(), now.local.port(), bytes / u64::from(came));
    match sample.arrivals.len() {
        ..64 => *sample.arrivals.entry(pattern).or_default() += came,
        _ => sample.flowing = true,
    }
}

/// The client spoke last, or something is still on its way.
fn is_busy(socket: &Socket) -> bool {
    socket.queued > 0
        || socket.info.as_ref().is_some_and(|it| {
            it.data_segs_in > 0 && (it.data_segs_out == 0 || it.last_data_recv < it.last_data_sent)
        })
}

fn says_done(mut listener: SocketAddr, path: &str) -> io::Result<bool> {
    match listener.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => listener.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => listener.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    let mut stream = TcpStream::connect_timeout(&listener, WINDOW)?;
    stream.set_read_timeout(Some(WINDOW))?;
    let request =
        format!("GET {path} HTTP/1.0\r\nHost: {listener}\r\nUser-Agent: node-watcher\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    let mut status = [0; 12];
    stream.read_exact(&mut status)?;
    Ok(matches!(&status, [b'H', b'T', b'T', b'P', .., b' ', b'2', _, _]))
}

#[cfg(test)]
mod tests;
