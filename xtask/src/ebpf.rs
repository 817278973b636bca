//! Builds the probes into the object that the daemon embeds.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use lab::shell::{output, run};

use crate::{cargo, checkout, setup, target_dir};

const OBJECT: &str = "crates/host/src/ebpf/probes.o";
const LINKER_VERSION: &str = "0.13.0";
const LLVM: &str = "/usr/lib/llvm-22";

pub fn build(check: bool) -> Result<()> {
    let toolchain = Toolchain::install()?;
    run(&mut toolchain.cargo("build"))?;
    let built = target_dir().join("bpfel-unknown-none/probes/probes");
    let stripped = built.with_extension("o");
    // Debug information and the names of local symbols carry the builder's paths, or hashes of
    // them. The loader needs neither, and without them the object is the same everywhere.
    let tool = |name: &str| Command::new(Path::new(LLVM).join("bin").join(name));
    let symbols = output(tool("llvm-nm").args(["--no-sort", "--format=just-symbols"]).arg(&built))?;
    let hashed = symbols.lines().filter(|name| name.starts_with("_R") || name.starts_with("anon."));
    run(tool("llvm-objcopy")
        .args(["--strip-debug", "--remove-section=.BTF*", "--remove-section=.rel.BTF*"])
        .args(hashed.enumerate().map(|(index, name)| format!("--redefine-sym={name}=local{index}")))
        .args([&built, &stripped]))?;
    let fresh = fs::read(&stripped)?;
    let committed = checkout().join(OBJECT);
    if check {
        run(toolchain.cargo("clippy").args(["--", "-D", "warnings"]))?;
        ensure!(
            fs::read(&committed).is_ok_and(|object| object == fresh),
            "{OBJECT} is stale: run `cargo xtask ebpf` and commit the result"
        );
        println!("{OBJECT} is up to date");
    } else {
        fs::write(&committed, &fresh).with_context(|| format!("writing {OBJECT}"))?;
        println!("wrote {OBJECT} ({} bytes)", fresh.len());
    }
    Ok(())
}

struct Toolchain {
    linker: PathBuf,
    /// The standard library's source, where it is not in the toolchain's own place.
    library: Option<PathBuf>,
}

impl Toolchain {
    fn install() -> Result<Self> {
        setup::packages(&["llvm-22"])?;
        Ok(Self { linker: linker()?, library: library_source()? })
    }

    fn cargo(&self, verb: &str) -> Command {
        let mut command = cargo();
        command
            .args([verb, "--locked", "-p", "node-watcher-ebpf", "--bin", "probes"])
            .args(["--features", "probes", "--profile", "probes"])
            .args(["--target", "bpfel-unknown-none", "-Zbuild-std=core"])
            // The BPF target has no prebuilt `core`, and building it is still unstable.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", &self.linker)
            // Fixed, so that the object is the same whichever machine builds it.
            .env("RUSTFLAGS", "--cfg=bpf_target_arch=\"x86_64\"");
        if let Some(library) = &self.library {
            command.env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
        }
        command
    }
}

fn linker() -> Result<PathBuf> {
    let root = setup::cache_dir()?.join(format!("bpf-linker-{LINKER_VERSION}"));
    let linker = root.join("bin/bpf-linker");
    if !linker.exists() {
        setup::packages(&[
            "llvm-22-dev",
            "libpolly-22-dev",
            "libzstd-dev",
            "zlib1g-dev",
            "libxml2-dev",
            "libffi-dev",
        ])?;
        println!("Building bpf-linker {LINKER_VERSION} into {}", root.display());
        let mut path = OsString::from(format!("{LLVM}/bin:"));
        path.push(std::env::var_os("PATH").unwrap_or_default());
        run(cargo()
            .args(["install", "bpf-linker", "--version", LINKER_VERSION, "--locked"])
            .args(["--no-default-features", "--features", "llvm-22", "--root"])
            .arg(&root)
            .env("PATH", path)
            .env("LLVM_PREFIX", LLVM))?;
    }
    Ok(linker)
}

pub fn library_source() -> Result<Option<PathBuf>> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let sysroot = output(Command::new("rustc").args(["--print", "sysroot"]))?;
    if Path::new(&sysroot).join(LIBRARY).exists() {
        return Ok(None);
    }
    let version = output(Command::new("rustc").arg("--version"))?;
    let version = version.split(' ').nth(1).context("reading rustc's version")?;
    let prefix = setup::cache_dir()?.join(format!("rust-src-{version}"));
    if !prefix.join(LIBRARY).exists() {
        println!("Installing rust-src with rustup, or failing that from conda-forge");
        if run(Command::new("rustup").args(["component", "add", "rust-src"])).is_ok() {
            return Ok(None);
        }
        run(Command::new("micromamba")
            .args(["create", "-y", "-c", "conda-forge", "--no-deps", "-p"])
            .arg(&prefix)
            .arg(format!("rust-src={version}")))
        .context("the probes need the rust-src component")?;
    }
    Ok(Some(prefix.join(LIBRARY)))
}
