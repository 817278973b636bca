//! Parses /proc/PID/mountinfo, in which every path is bytes.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use facts::device::DeviceNumber;
use facts::text::Text;
use model::storage::mounts::{Mount, MountId};

/// About a million mounts: ten times what the kernel allows by default.
pub const LARGEST_TABLE: u64 = 256 << 20;

pub fn too_large() -> io::Error {
    io::Error::new(io::ErrorKind::FileTooLarge, "the mount table is larger than 256 MiB")
}

pub fn read(file: impl AsRef<Path>) -> io::Result<Vec<Mount>> {
    read_from(File::open(file)?)
}

pub fn read_from(source: impl Read) -> io::Result<Vec<Mount>> {
    let mut table = Vec::new();
    fill(source, &mut table)?;
    parse(&table)
}

pub fn fill(source: impl Read, table: &mut Vec<u8>) -> io::Result<()> {
    table.clear();
    if source.take(LARGEST_TABLE + 1).read_to_end(table)? as u64 > LARGEST_TABLE {
        *table = Vec::new();
        return Err(too_large());
    }
    Ok(())
}

/// One bad line fails the whole table: a mount that was skipped would look unmounted.
pub fn parse(table: &[u8]) -> io::Result<Vec<Mount>> {
    lines(table).map(line).collect()
}

pub fn lines(table: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memchr_iter(b'\n', table).chain([table.len()]);
    ends.map(move |end| &table[std::mem::replace(&mut start, end + 1)..end])
        .filter(|it| !it.is_empty())
}

pub fn line(line: &[u8]) -> io::Result<Mount> {
    parse_line(line)
        .ok_or_else(|| io::Error::other(format!("bad mountinfo line: {}", Text::new(line))))
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|byte| *byte == b' ');
    let mut word = || str::from_utf8(fields.next()?).ok();
    let id = MountId(word()?.parse().ok()?);
    let parent = MountId(word()?.parse().ok()?);
    let filesystem = DeviceNumber::parse(word()?)?;
    let [root, point, options] = [(); 3].map(|()| fields.next().map(unescape));
    let peers = |field: &&[u8]| field.starts_with(b"shared:") || field.starts_with(b"master:");
    let follows = fields.by_ref().take_while(|field| *field != b"-").filter(peers).count() > 0;
    let [fstype, source, filesystem_options] = [(); 3].map(|()| fields.next().map(unescape));
    Some(Mount {
        id,
        parent,
        filesystem,
        root: root?,
        point: point?,
        options: options?,
        fstype: fstype?,
        source: source?,
        filesystem_options: filesystem_options?,
        follows,
    })
}

/// Undoes the kernel's `\ooo`.
pub fn unescape(mut field: &[u8]) -> Text {
    if !field.contains(&b'\\') {
        return Text::new(field);
    }
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return Text::new(bytes),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn escape(path: &[u8]) -> Vec<u8> {
        let byte = |byte: &u8| match byte {
            b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
            _ => vec![*byte],
        };
        path.iter().flat_map(byte).collect()
    }

    proptest::proptest! {
        #[test]
        fn any_path_and_source_come_back_whole(point: Vec<u8>, source: Vec<u8>) {
            let line = [
                b"31 1 8:16 / ", &escape(&point)[..], b" rw shared:1 master:2 - ext4 ",
                &escape(&source), b" rw\n",
            ];
            let mounts = parse(&line.concat()).unwrap();
            assert_eq!(mounts[0].point, Text::new(point));
            assert_eq!(mounts[0].source, Text::new(source));
            assert_eq!(mounts[0].filesystem, DeviceNumber { major: 8, minor: 16 });
        }
    }

    #[test]
    fn a_cut_line_fails_the_table() {
        assert!(parse(b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 8:2 / /srv rw - ex").is_err());
    }
}
