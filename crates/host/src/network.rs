//! Whether this node can still reach its storage servers, by rtnetlink.
//!
//! A change to any link, address or route prompts the question, and the kernel's own route
//! lookup answers it. So policy rules count, and a lost notification (ENOBUFS) loses nothing.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use facts::text::Text;
use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{self, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType};
use tokio::io::Interest;

use crate::readiness::Readiness;

const GROUPS: libc::c_int = libc::RTMGRP_LINK
    | libc::RTMGRP_IPV4_IFADDR
    | libc::RTMGRP_IPV4_ROUTE
    | libc::RTMGRP_IPV4_RULE
    | libc::RTMGRP_IPV6_IFADDR
    | libc::RTMGRP_IPV6_ROUTE;

fn open() -> nix::Result<OwnedFd> {
    let family = socket::AddressFamily::Netlink;
    socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute)
}

pub struct NetworkWatch {
    socket: OwnedFd,
    readiness: Readiness,
}

impl NetworkWatch {
    pub fn new() -> io::Result<Self> {
        let socket = open()?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, GROUPS as u32))?;
        Ok(Self { readiness: Readiness::new(&socket, Interest::READABLE)?, socket })
    }

    pub async fn changed(&self) {
        self.readiness.wait().await;
        let next = || socket::recv(self.socket.as_raw_fd(), &mut [0; 1], MsgFlags::MSG_DONTWAIT);
        while let Ok(_) | Err(Errno::ENOBUFS) = next() {}
    }
}

/// The peers that cannot be reached, each with the reason. A link's details can block behind the
/// kernel's network lock, so this runs in a worker.
pub fn unreachable(peers: &[IpAddr]) -> io::Result<BTreeMap<IpAddr, String>> {
    let socket = open()?;
    let mut lost = BTreeMap::new();
    for peer in peers {
        lost.extend(obstacle(&socket, *peer)?.map(|reason| (*peer, reason)));
    }
    Ok(lost)
}

fn obstacle(socket: &OwnedFd, peer: IpAddr) -> io::Result<Option<String>> {
    let mut route = RouteMessage::default();
    (route.header.address_family, route.header.destination_prefix_length) = match peer {
        IpAddr::V4(_) => (AddressFamily::Inet, 32),
        IpAddr::V6(_) => (AddressFamily::Inet6, 128),
    };
    route.attributes.push(RouteAttribute::Destination(peer.into()));
    let Some(Message::NewRoute(route)) = ask(socket, Message::GetRoute(route))? else {
        return Ok(Some(format!("no route to {peer}")));
    };
    let mut link = LinkMessage::default();
    for attribute in route.attributes {
        if let RouteAttribute::Oif(index) = attribute {
            link.header.index = index;
        }
    }
    // A route stays in the table when its link only loses its carrier.
    let Some(Message::NewLink(link)) = ask(socket, Message::GetLink(link))? else {
        return Ok(None);
    };
    let name = link.attributes.iter().find_map(|attribute| match attribute {
        LinkAttribute::IfName(name) => Some(Text::new(name)),
        _ => None,
    });
    let down = !link.header.flags.contains(LinkFlags::LowerUp);
    Ok(down.then(|| format!("{}, the link to {peer}, has no carrier", name.unwrap_or_default())))
}

/// None if the kernel refuses the request.
fn ask(socket: &OwnedFd, request: Message) -> io::Result<Option<Message>> {
    let mut request = NetlinkMessage::from(request);
    request.header.flags = NLM_F_REQUEST;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    socket::send(socket.as_raw_fd(), &bytes, MsgFlags::empty())?;
    bytes.resize(64 * 1024, 0);
    let length = socket::recv(socket.as_raw_fd(), &mut bytes, MsgFlags::empty())?;
    let reply =
        NetlinkMessage::<Message>::deserialize(&bytes[..length]).map_err(io::Error::other)?;
    Ok(match reply.payload {
        NetlinkPayload::InnerMessage(message) => Some(message),
        _ => None,
    })
}
