//! What the kernel's NFS server exports. `exportfs` looks at the paths, so all this runs in a worker.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use facts::text::Text;
use model::unit::Export;

use crate::{devices, mountinfo};

pub const SERVER_UNIT: &str = "nfs-server.service";
const CONTROL: &str = "/proc/fs/nfsd";

/// Empty unless the server runs.
pub fn active() -> Vec<Export> {
    let is_running = devices::attribute(Path::new(CONTROL), "threads").is_some_and(|it| it != "0");
    if is_running { listed() } else { Vec::new() }
}

fn listed() -> Vec<Export> {
    mountinfo::lines(&fs::read("/var/lib/nfs/etab").unwrap_or_default()).filter_map(parse).collect()
}

/// Reads `PATH<tab>CLIENT(OPTIONS)`.
fn parse(line: &[u8]) -> Option<Export> {
    let (path, rest) = line.split_at(line.iter().position(|byte| *byte == b'\t')?);
    let (client, options) = str::from_utf8(rest).ok()?.trim().strip_suffix(')')?.split_once('(')?;
    Some(Export { path: mountinfo::unescape(path), client: client.into(), options: options.into() })
}

/// As `exportfs` takes it.
pub fn argument(export: &Export) -> Text {
    let client = match export.client.as_str().split_once('/') {
        _ if !export.client.as_str().contains(':') => export.client.as_str().to_owned(),
        Some((network, length)) => format!("[{network}]/{length}"),
        None => format!("[{}]", export.client.as_str()),
    };
    Text::new([client.as_bytes(), export.path.as_bytes()].join(&b':'))
}

/// Whether an export takes in a filesystem that is mounted below it.
pub fn crosses_into(export: &Export, point: &Text) -> bool {
    export.options.as_str().split(',').any(|it| it == "crossmnt")
        && point.as_path().starts_with(export.path.as_path())
}

pub fn withdraw(exports: &[Export]) -> Result<()> {
    let now = listed();
    for export in exports.iter().filter(|it| has(&now, it)) {
        exportfs(&[b"-u", b"--", argument(export).as_bytes()])?;
        // It ends the clients' locks and, from Linux 6.9, their open files. Without that the unmount
        // fails, and says so.
        let _ = fs::write(
            Path::new(CONTROL).join("unlock_filesystem"),
            [export.path.as_bytes(), b"\n"].concat(),
        );
    }
    exportfs(&[b"-f"])
}

pub fn restore(exports: &[Export]) -> Result<()> {
    let now = listed();
    let mut missing = exports.iter().filter(|it| !has(&now, it));
    missing.try_for_each(|it| {
        exportfs(&[b"-i", b"-o", it.options.as_bytes(), b"--", argument(it).as_bytes()])
    })
}

fn has(table: &[Export], export: &Export) -> bool {
    table.iter().any(|it| (&it.path, &it.client) == (&export.path, &export.client))
}

fn exportfs(arguments: &[&[u8]]) -> Result<()> {
    let mut command = Command::new("exportfs");
    command.stdin(Stdio::null()).args(arguments.iter().map(|it| OsStr::from_bytes(it)));
    let done = command.output().context("running exportfs")?;
    ensure!(done.status.success(), "{}", Text::new(done.stderr.trim_ascii()));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_the_table_becomes_an_argument() {
        let export = parse(b"/srv/my\\040data\tfd00::/64(rw,sync)").unwrap();
        assert_eq!(argument(&export), "[fd00::]/64:/srv/my data".into());
        assert_eq!(export.options, "rw,sync".into());
    }

    #[test]
    fn only_a_crossmnt_export_takes_in_the_mounts_below_it() {
        let crosses = |line: &[u8], point: &str| crosses_into(&parse(line).unwrap(), &point.into());
        assert!(crosses(b"/srv\t*(rw,crossmnt)", "/srv/data"));
        assert!(
            !crosses(b"/srv\t*(rw,crossmnt)", "/srv2") && !crosses(b"/srv\t*(rw)", "/srv/data")
        );
    }
}
