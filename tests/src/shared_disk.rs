//! A disk that every guest can write at once, as on a SAN, and that records who has written it.
//!
//! It is an NBD server. A detach does not take it away from a guest, so only a fence keeps a second
//! writer out.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail, ensure};

use crate::disk::Disk;
use crate::monitor::{SHARED, SHARED_ADDRESS};

/// The guest behind each write, in the order in which they reached the disk.
type History = Arc<Mutex<Vec<String>>>;

pub struct SharedDisk {
    pub disk: Disk,
    history: History,
}

impl SharedDisk {
    /// From now on, attaching the disk connects a guest to this server.
    pub fn serve(disk: Disk) -> Result<Self> {
        let (listener, history) = (TcpListener::bind(SHARED_ADDRESS)?, History::default());
        let image = Arc::new(File::options().read(true).write(true).open(&disk.image)?);
        File::create(disk.image.with_extension(SHARED))?;
        let shared = history.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (image, history) = (image.clone(), shared.clone());
                std::thread::spawn(move || converse(stream, &image, &history));
            }
        });
        Ok(Self { disk, history })
    }

    /// Who has written it, with each run of one guest's writes once. Two writers at a time alternate.
    pub fn writers(&self) -> Vec<String> {
        let mut writers = self.history.lock().map(|it| it.clone()).unwrap_or_default();
        writers.dedup();
        writers
    }

    pub fn writes(&self) -> usize {
        self.history.lock().map_or(0, |it| it.len())
    }
}

fn take<const LENGTH: usize>(stream: &mut TcpStream) -> Result<[u8; LENGTH]> {
    let mut bytes = [0; LENGTH];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn payload(stream: &mut TcpStream, length: u32) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// The fixed newstyle handshake, with no option but the export's name, which is the guest's.
fn negotiate(stream: &mut TcpStream, size: u64) -> Result<String> {
    const EXPORT_NAME: u32 = 1;
    const OPTION_REPLY: u64 = 0x0003_e889_0455_65a9;
    const UNSUPPORTED: u32 = 0x8000_0001;
    stream.write_all(b"NBDMAGICIHAVEOPT\x00\x03")?;
    take::<4>(stream)?;
    loop {
        ensure!(take(stream)? == *b"IHAVEOPT");
        let (option, length) = (take::<4>(stream)?, u32::from_be_bytes(take(stream)?));
        let data = payload(stream, length)?;
        if u32::from_be_bytes(option) == EXPORT_NAME {
            // It has flags, and takes flushes.
            stream.write_all(&[&size.to_be_bytes()[..], &[0, 0b101]].concat())?;
            return Ok(String::from_utf8(data)?);
        }
        let refusal =
            [&OPTION_REPLY.to_be_bytes()[..], &option, &UNSUPPORTED.to_be_bytes(), &[0; 4]];
        stream.write_all(&refusal.concat())?;
    }
}

fn converse(mut stream: TcpStream, image: &File, history: &History) -> Result<()> {
    const READ: u16 = 0;
    const WRITE: u16 = 1;
    const FLUSH: u16 = 3;
    const SUCCESS: [u8; 8] = [0x67, 0x44, 0x66, 0x98, 0, 0, 0, 0];
    stream.set_nodelay(true)?;
    let guest = negotiate(&mut stream, image.metadata()?.len())?;
    loop {
        take::<6>(&mut stream)?;
        let (command, cookie) = (u16::from_be_bytes(take(&mut stream)?), take::<8>(&mut stream)?);
        let offset = u64::from_be_bytes(take(&mut stream)?);
        let length = u32::from_be_bytes(take(&mut stream)?);
        let mut data = Vec::new();
        match command {
            READ => {
                data.resize(length as usize, 0);
                image.read_exact_at(&mut data, offset)?;
            }
            WRITE => {
                let written = payload(&mut stream, length)?;
                let Ok(mut history) = history.lock() else {
                    bail!("another connection has failed")
                };
                image.write_all_at(&written, offset)?;
                history.push(guest.clone());
            }
            FLUSH => {}
            _ => return Ok(()),
        }
        stream.write_all(&[&SUCCESS[..], &cookie, &data].concat())?;
    }
}
