//! The TCP sockets of the calling thread's network namespace, by sock_diag.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Instant;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::nlas::{Nla, TcpInfo};
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags,
};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, sockopt};

/// SKNLGRP_INET_TCP_DESTROY and SKNLGRP_INET6_TCP_DESTROY.
const ENDINGS: u32 = 1 << 0 | 1 << 2;

pub struct Socket {
    /// It is never given to another.
    pub cookie: [u8; 8],
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub inode: u32,
    /// Bytes that are unread, or unacknowledged.
    pub queued: u32,
    /// A listener that takes no IPv4.
    pub only_v6: bool,
    pub info: Option<TcpInfo>,
}

/// Hears of each socket as it ends. Most connections are too short for any listing to show.
pub struct Endings(OwnedFd);

impl From<InetResponse> for Socket {
    fn from(InetResponse { header, nlas }: InetResponse) -> Self {
        let id = header.socket_id;
        let only_v6 = nlas.contains(&Nla::SkV6Only(true));
        let info = nlas.into_iter().find_map(|nla| match nla {
            Nla::TcpInfo(info) => Some(info),
            _ => None,
        });
        Self {
            cookie: id.cookie,
            local: (id.source_address.to_canonical(), id.source_port).into(),
            peer: (id.destination_address.to_canonical(), id.destination_port).into(),
            inode: header.inode,
            queued: header.recv_queue.saturating_add(header.send_queue),
            only_v6,
            info,
        }
    }
}

fn open() -> nix::Result<OwnedFd> {
    let (family, protocol) = (socket::AddressFamily::Netlink, SockProtocol::NetlinkSockDiag);
    socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)
}

pub fn listeners() -> io::Result<Vec<Socket>> {
    list(StateFlags::LISTEN)
}

/// Those that can still carry a request or an answer.
pub fn connections() -> io::Result<Vec<Socket>> {
    list(StateFlags::all() - StateFlags::LISTEN - StateFlags::TIME_WAIT - StateFlags::CLOSE)
}

fn list(states: StateFlags) -> io::Result<Vec<Socket>> {
    let (socket, mut found) = (open()?, Vec::new());
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let (extensions, states) = (ExtensionFlags::INFO, states.clone());
        let request = InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id };
        let mut request = NetlinkMessage::from(SockDiagMessage::InetRequest(request));
        request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        socket::send(socket.as_raw_fd(), &bytes, MsgFlags::empty())?;
        while !receive(&socket, &mut |socket| found.push(socket))? {}
    }
    Ok(found)
}

/// Reads one datagram. Returns whether it ended a listing.
fn receive(socket: &OwnedFd, take: &mut impl FnMut(Socket)) -> io::Result<bool> {
    let mut bytes = [0; 32 * 1024];
    let length = socket::recv(socket.as_raw_fd(), &mut bytes, MsgFlags::empty())?;
    let mut rest = &bytes[..length];
    while !rest.is_empty() {
        let message =
            NetlinkMessage::<SockDiagMessage>::deserialize(rest).map_err(io::Error::other)?;
        rest = rest.get((message.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
        match message.payload {
            NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(it)) => take((*it).into()),
            NetlinkPayload::Done(done) if done.code == 0 => return Ok(true),
            NetlinkPayload::Done(done) => return Err(io::Error::from_raw_os_error(-done.code)),
            NetlinkPayload::Error(error) => return Err(error.to_io()),
            _ => {}
        }
    }
    Ok(false)
}

impl Endings {
    pub fn follow() -> io::Result<Self> {
        let socket = open()?;
        // A host's namespace has every other workload's connections too.
        let _ = socket::setsockopt(&socket, sockopt::RcvBufForce, &(8 << 20));
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, ENDINGS))?;
        Ok(Self(socket))
    }

    /// Returns whether none was lost.
    pub fn until(&self, end: Instant, mut take: impl FnMut(Socket)) -> io::Result<bool> {
        let mut is_whole = true;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let left = PollTimeout::try_from(left.as_millis() + 1).map_err(io::Error::other)?;
            if poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], left)? == 0 {
                break;
            }
            match receive(&self.0, &mut take) {
                Err(error) if error.raw_os_error() == Some(Errno::ENOBUFS as i32) => {
                    is_whole = false
                }
                other => drop(other?),
            }
        }
        Ok(is_whole)
    }
}
