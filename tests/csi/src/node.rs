//! The node service. Files in /run/lab-csi make it misbehave when it unstages:
//!
//! | File | Effect |
//! |---|---|
//! | `slow` | It waits until the file is removed. |
//! | `leak` | It leaves the volume mounted at /mnt/leak, and reports success. |

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::messages::{Access, Name, Publish, Stage};

pub fn stage(Stage { volume, path, access }: &Stage) -> Result<()> {
    let (device, path) = (device(volume)?, on_host(path));
    if is_block(access) || is_mounted(&path) {
        return Ok(());
    }
    fs::create_dir_all(&path)?;
    run("mount", &[&device, &path])
}

pub fn publish(Publish { volume, staged, path, access }: &Publish) -> Result<()> {
    let path = on_host(path);
    if is_mounted(&path) {
        Ok(())
    } else if is_block(access) {
        fs::write(&path, "")?;
        run("mount", &["--bind", &device(volume)?, &path])
    } else {
        fs::create_dir_all(&path)?;
        run("mount", &["--bind", &on_host(staged), &path])
    }
}

pub fn unpublish(Name { path, .. }: &Name) -> Result<()> {
    let path = on_host(path);
    unmount(&path)?;
    let _ = fs::remove_dir(&path).or_else(|_| fs::remove_file(&path));
    Ok(())
}

pub fn unstage(Name { path, .. }: &Name) -> Result<()> {
    let path = on_host(path);
    while Path::new("/run/lab-csi/slow").exists() {
        std::thread::sleep(Duration::from_millis(200));
    }
    if Path::new("/run/lab-csi/leak").exists() && is_mounted(&path) {
        fs::create_dir_all("/mnt/leak")?;
        run("mount", &["--bind", &path, "/mnt/leak"])?;
    }
    unmount(&path)
}

/// Nomad gives paths as a container would see them, even to a plugin that is in none.
fn on_host(path: &str) -> String {
    match (path.strip_prefix("/local/csi"), std::env::var("LAB_CSI_ROOT")) {
        (Some(rest), Ok(root)) => format!("{root}{rest}"),
        _ => path.to_owned(),
    }
}

/// The guest takes a moment to notice a disk.
fn device(volume: &str) -> Result<String> {
    let find = || {
        let mut disks = fs::read_dir("/sys/block").ok()?.flatten();
        let disk = disks
            .find(|it| fs::read_to_string(it.path().join("serial")).is_ok_and(|it| it == volume))?;
        Some(format!("/dev/{}", disk.file_name().display())).filter(|it| Path::new(it).exists())
    };
    let mut looks = (0..100).map(|_| {
        find().or_else(|| {
            std::thread::sleep(Duration::from_millis(200));
            None
        })
    });
    looks.find_map(|it| it).with_context(|| format!("{volume} is not attached"))
}

fn is_block(access: &Option<Access>) -> bool {
    access.as_ref().is_some_and(|it| it.block.is_some())
}

fn is_mounted(path: &str) -> bool {
    fs::read_to_string("/proc/self/mountinfo").is_ok_and(|it| it.contains(&format!(" {path} ")))
}

fn unmount(path: &str) -> Result<()> {
    if is_mounted(path) { run("umount", &[path]) } else { Ok(()) }
}

fn run(program: &str, arguments: &[&str]) -> Result<()> {
    let done = Command::new(program).args(arguments).output()?;
    ensure!(done.status.success(), "{program}: {}", String::from_utf8_lossy(&done.stderr));
    Ok(())
}
