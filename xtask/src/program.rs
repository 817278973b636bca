//! Static builds of node-watcher, for this machine or for another architecture. They need nothing of
//! the host's C library, which on a node image may be older than the builder's.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use lab::shell::{output, run};

use crate::{cargo, ebpf, setup, target_dir};

const STATIC: &str = "-Ctarget-feature=+crt-static";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// As Debian and OCI call it.
    pub fn name(self) -> &'static str {
        if self == Self::Arm64 { "arm64" } else { "amd64" }
    }

    /// As the kernel and RPM call it.
    pub fn machine(self) -> &'static str {
        if self == Self::Arm64 { "aarch64" } else { "x86_64" }
    }

    /// One of gcc's or binutils' programs.
    pub fn tool(self, name: &str) -> String {
        format!("{}-linux-gnu-{name}", self.machine())
    }
}

pub fn build(package: &str, architecture: Architecture, profile: &str) -> Result<PathBuf> {
    let mut command = cargo();
    command.args(["rustc", "--locked", "--profile", profile, "-p", package, "--bin", package]);
    if architecture == Architecture::NATIVE {
        run(command.args(["--", STATIC]))?;
        return Ok(target_dir().join(profile).join(package));
    }
    ensure!(architecture == Architecture::Arm64, "build for amd64 on an amd64 machine");
    setup::packages(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    // A directory of its own, because RUSTC_BOOTSTRAP has build scripts run again.
    let (target, dir) = ("aarch64-unknown-linux-gnu", target_dir().join("arm64"));
    command.args(["--target", target]).env("CARGO_TARGET_DIR", &dir);
    command.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", architecture.tool("gcc"));
    command.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS", STATIC);
    let sysroot = output(Command::new("rustc").args(["--print", "sysroot"]))?;
    if !Path::new(&sysroot).join("lib/rustlib").join(target).exists() {
        println!("Building the standard library too; `rustup target add {target}` would save that");
        command.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
        command.envs(ebpf::library_source()?.map(|it| ("__CARGO_TESTS_ONLY_SRC_ROOT", it)));
    }
    run(&mut command)?;
    Ok(dir.join(target).join(profile).join(package))
}
