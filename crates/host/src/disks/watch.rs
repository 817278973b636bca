//! The events that can make an authorising fact untrue: a disk that is attached, and a write
//! to a fenced device. Neither watch opens a device.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};

use facts::device::{BlockDevice, DeviceNumber};
use facts::text::Text;
use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType,
};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::Interest;

use super::generic;
use crate::devices;
use crate::readiness::Readiness;

/// The kernel's own events, and udev's, which come once it has read a device's UUID.
const GROUPS: u32 = 0b11;

pub struct DiskWatch {
    socket: OwnedFd,
    readiness: Readiness,
}

impl DiskWatch {
    pub fn new() -> io::Result<Self> {
        let protocol = SockProtocol::NetlinkKObjectUEvent;
        let socket = socket::socket(
            AddressFamily::Netlink,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            protocol,
        )?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, GROUPS))?;
        Ok(Self { readiness: Readiness::new(&socket, Interest::READABLE)?, socket })
    }

    /// Returns when a block device has been added or changed, or when events were lost.
    pub async fn changed(&self) {
        let mut is_news = false;
        while !is_news {
            self.readiness.wait().await;
            let mut event = [0; 8192];
            loop {
                match socket::recv(self.socket.as_raw_fd(), &mut event, MsgFlags::MSG_DONTWAIT) {
                    Ok(length) => {
                        let mut fields = event[..length].split(|byte| *byte == 0);
                        is_news |= fields.any(|field| field == b"SUBSYSTEM=block");
                    }
                    Err(Errno::ENOBUFS) => is_news = true,
                    Err(_) => break,
                }
            }
        }
    }
}

/// Sees only what goes through the nodes in /dev: a device's own, its partitions' and its generic ones.
pub struct WriteWatch {
    inotify: OwnedFd,
    readiness: Readiness,
    watched: BTreeMap<DeviceNumber, (Vec<i32>, BlockDevice)>,
}

impl WriteWatch {
    pub fn new() -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let readiness = Readiness::new(&inotify, Interest::READABLE)?;
        Ok(Self { inotify, readiness, watched: BTreeMap::new() })
    }

    /// Watches these devices and no others. One that cannot be watched is left to its next proof.
    pub fn keep<'a>(&mut self, devices: impl Iterator<Item = &'a BlockDevice>) {
        let wanted: BTreeMap<DeviceNumber, &BlockDevice> =
            devices.map(|it| (it.number, it)).collect();
        let is_over = |number: &DeviceNumber, (_, device): &mut (Vec<i32>, BlockDevice)| {
            wanted.get(number).is_none_or(|it| *it != device)
        };
        let over = self.watched.extract_if(.., is_over).flat_map(|(_, (watches, _))| watches);
        // A partition's node has one watch, however many devices it is watched for.
        for watch in over.collect::<Vec<i32>>() {
            if !self.watched.values().any(|(watches, _)| watches.contains(&watch)) {
                let _ = inotify::remove_watch(&self.inotify, watch);
            }
        }
        let watch = |node: Text| {
            let events = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
            inotify::add_watch(&self.inotify, node.as_path(), events).ok()
        };
        for (number, device) in wanted {
            self.watched.entry(number).or_insert_with(|| {
                let partitions = devices::partitions(device).into_iter().map(|it| it.path);
                let generic = generic::own_nodes(device).into_iter().map(|it| it.path);
                let nodes = partitions.chain(generic).chain([device.path.clone()]);
                (nodes.filter_map(watch).collect(), device.clone())
            });
        }
    }

    /// The devices that have been written to. It may be none.
    pub async fn written(&self) -> Vec<BlockDevice> {
        self.readiness.wait().await;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut hit = std::collections::BTreeSet::new();
        while let Ok(event) = events.next() {
            if event
                .events()
                .intersects(inotify::ReadFlags::MODIFY | inotify::ReadFlags::CLOSE_WRITE)
            {
                hit.insert(event.wd());
            }
        }
        self.watched
            .values()
            .filter(|(watches, _)| watches.iter().any(|it| hit.contains(it)))
            .map(|(_, it)| it.clone())
            .collect()
    }
}
