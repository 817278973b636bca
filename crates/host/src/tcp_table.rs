//! The established TCP connections of a process's network namespace, as /proc lists them.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use crate::devices;

pub struct Connection {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub inode: u64,
}

/// `process` is a directory in /proc.
pub fn established(process: &Path) -> Vec<Connection> {
    let tables =
        ["net/tcp", "net/tcp6"].map(|it| devices::attribute(process, it).unwrap_or_default());
    tables.iter().flat_map(|it| it.lines()).filter_map(connection).collect()
}

/// The inode numbers of a process's sockets.
pub fn sockets(process: &Path) -> Vec<u64> {
    let inode = |link: &Path| {
        fs::read_link(link)
            .ok()?
            .to_str()?
            .strip_prefix("socket:[")?
            .strip_suffix(']')?
            .parse()
            .ok()
    };
    devices::entries(&process.join("fd")).filter_map(|it| inode(&it)).collect()
}

fn connection(line: &str) -> Option<Connection> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, local, remote, "01", _, _, _, _, _, inode, ..] = fields[..] else { return None };
    Some(Connection {
        local: endpoint(local)?,
        remote: endpoint(remote)?,
        inode: inode.parse().ok()?,
    })
}

fn endpoint(field: &str) -> Option<SocketAddr> {
    let (address, port) = field.split_once(':')?;
    // Printed as 32-bit words in the machine's byte order.
    let bytes = hex::decode(address).ok()?;
    let words = bytes.as_chunks::<4>().0.iter();
    let bytes: Vec<u8> = words.flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    let address: IpAddr = match <[u8; 4]>::try_from(bytes.as_slice()) {
        Ok(short) => Ipv4Addr::from(short).into(),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some((address, u16::from_str_radix(port, 16).ok()?).into())
}
