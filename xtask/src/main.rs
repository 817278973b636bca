//! Development commands. Each installs what it lacks, and says so first.

mod bench;
mod dist;
mod ebpf;
mod image;
mod manifests;
mod planted_bugs;
mod program;
mod release;
mod setup;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use lab::shell::run;
use program::Architecture;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Boot a throwaway guest, power it off, and watch the hold.
    Demo,
    /// Run the unit tests, the tests on this kernel, and the core guest scenarios.
    Test,
    /// Run guest scenarios.
    Lab {
        /// Scenarios to run.
        #[arg(required_unless_present_any = ["list", "all", "core"])]
        names: Vec<String>,
        /// List the scenarios.
        #[arg(long, conflicts_with_all = ["names", "all"])]
        list: bool,
        /// Run every scenario, and then the core ones on the other kernel.
        #[arg(long, conflicts_with_all = ["names", "core", "kernel"])]
        all: bool,
        /// Run the scenarios of `cargo xtask test`.
        #[arg(long, conflicts_with = "names")]
        core: bool,
        /// The guests' version of Linux.
        #[arg(long, default_value = lab::KERNELS[0], value_parser = lab::KERNELS)]
        kernel: String,
    },
    /// Play scenarios with what `lab` has built, as root.
    #[command(hide = true)]
    Play { programs: PathBuf, cache: PathBuf, kernel: String, names: Vec<String> },
    /// Measure node-watcher beside its peers. The machine should be otherwise idle.
    Bench {
        /// What to measure [default: everything]
        parts: Vec<bench::Part>,
    },
    /// Measure a program that has been built, as root.
    #[command(hide = true)]
    Measure { program: PathBuf, parts: Vec<bench::Part> },
    /// Build the .deb, the .rpm and the tarball in target/dist, and have lintian check the first.
    Dist {
        /// Package this program, and build none.
        #[arg(long, value_name = "FILE")]
        program: Option<PathBuf>,
        /// [default: this machine's]
        #[arg(long, conflicts_with = "program")]
        arch: Option<Architecture>,
    },
    /// Build the container image, as an OCI archive in target/dist.
    Image {
        #[arg(long, value_delimiter = ',', default_value = "amd64,arm64")]
        arch: Vec<Architecture>,
        /// Build the image of a controller that fences. Another architecture needs qemu-user-static.
        #[arg(long)]
        fence_agents: bool,
        /// Put this program into it, and build none.
        #[arg(long, value_name = "FILE", conflicts_with = "arch")]
        program: Option<PathBuf>,
    },
    /// Make the manifests in deploy/kubernetes from the chart.
    Manifests {
        /// Lint the chart, and fail if they are stale. Changes nothing.
        #[arg(long)]
        check: bool,
    },
    /// Plant bugs in a copy of the model, one at a time, and check that its tests catch each.
    PlantedBugs,
    /// Rebuild the committed eBPF object.
    Ebpf {
        /// Lint the probes, and fail if the committed object is stale. Changes nothing.
        #[arg(long)]
        check: bool,
    },
}

fn main() -> ExitCode {
    let Err(error) = perform(Task::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn perform(task: Task) -> Result<()> {
    match task {
        Task::Demo => lab::demo(&prepare_lab()?),
        Task::Test => test(),
        Task::Lab { list: true, .. } => {
            for scenario in lab::SCENARIOS {
                println!("{:<20} {}", scenario.name, scenario.shows);
            }
            Ok(())
        }
        Task::Lab { all: true, .. } => {
            let lab = prepare_lab()?;
            let first = play(&lab, lab::SCENARIOS.iter().collect());
            first.and(play(&lab.on(lab::KERNELS[1]), core()))
        }
        Task::Lab { names, kernel, .. } => {
            let chosen = if names.is_empty() { core() } else { lab::named(&names)? };
            play(&prepare_lab()?.on(&kernel), chosen)
        }
        Task::Play { programs, cache, kernel, names } => lab::run(
            &lab::Lab::prepare(checkout(), &programs, &cache)?.on(&kernel),
            lab::named(&names)?,
        ),
        Task::Bench { parts } if parts.is_empty() => benchmark(bench::Part::value_variants()),
        Task::Bench { parts } => benchmark(&parts),
        Task::Measure { program, parts } => bench::on_this_kernel(&program, &parts),
        Task::Dist { program, arch } => {
            let (native, architecture) =
                (program.map_or_else(release, Ok)?, arch.unwrap_or(Architecture::NATIVE));
            let program = match architecture {
                Architecture::NATIVE => native.clone(),
                other => program::build("node-watcher", other, "release")?,
            };
            dist::all(
                &dist::Build { native: &native, program: &program, architecture },
                &target_dir().join("dist"),
            )
        }
        Task::Image { arch, fence_agents, program } => {
            let build = |it: Architecture| Ok((it, program::build("node-watcher", it, "release")?));
            let programs = match program {
                Some(program) => vec![(Architecture::NATIVE, program)],
                None => arch.into_iter().map(build).collect::<Result<Vec<_>>>()?,
            };
            setup::packages(if fence_agents {
                &["mmdebstrap", "debian-archive-keyring"]
            } else {
                &[]
            })?;
            let name = if fence_agents { "fence-agents-image" } else { "image" };
            let archive = target_dir().join(format!("dist/node-watcher-{name}.tar"));
            std::fs::create_dir_all(target_dir().join("dist"))?;
            image::build(&programs, fence_agents, &archive)
                .map(|()| println!("wrote {}", archive.display()))
        }
        Task::Manifests { check } => manifests::generate(check),
        Task::PlantedBugs => planted_bugs::run(),
        Task::Ebpf { check } => ebpf::build(check),
    }
}

fn test() -> Result<()> {
    let lab = prepare_lab()?;
    let mut tests = cargo();
    tests.args(["test", "--workspace", "--locked"]).env("SEEDS", "0..3000");
    if !setup::is_root() {
        println!("The tests on this kernel need root, so the test binaries run under sudo.");
        tests.args(["--config", "target.'cfg(unix)'.runner = 'sudo -E'"]);
    }
    run(&mut tests)?;
    play(&lab, core())
}

fn benchmark(parts: &[bench::Part]) -> Result<()> {
    setup::packages(bench::PEERS)?;
    let lab = parts.contains(&bench::Part::Poweroff).then(prepare_lab).transpose()?;
    let names =
        parts.iter().filter_map(|part| Some(part.to_possible_value()?.get_name().to_owned()));
    run(lab::shell::as_root("env")
        .arg(std::env::current_exe()?)
        .arg("measure")
        .arg(release()?)
        .args(names))?;
    lab.as_ref().map_or(Ok(()), bench::in_a_guest)
}

fn release() -> Result<PathBuf> {
    program::build("node-watcher", Architecture::NATIVE, "release")
}

fn core() -> Vec<&'static lab::Scenario> {
    lab::SCENARIOS.iter().filter(|scenario| scenario.core).collect()
}

fn play(lab: &lab::Lab, scenarios: Vec<&lab::Scenario>) -> Result<()> {
    scenarios.iter().filter_map(|it| it.artifact).try_for_each(prepare_artifact)?;
    if setup::is_root() || !scenarios.iter().any(|scenario| scenario.needs_root()) {
        return lab::run(lab, scenarios);
    }
    println!("A cluster needs a network namespace, so the scenarios run under sudo.");
    run(lab::shell::as_root("env")
        .arg(format!("PATH={}", std::env::var("PATH")?))
        .arg(std::env::current_exe()?)
        .arg("play")
        .args([target_dir().join("lab"), setup::cache_dir()?])
        .arg(&lab.kernel)
        .args(scenarios.iter().map(|scenario| scenario.name)))
}

fn prepare_lab() -> Result<lab::Lab> {
    setup::packages(lab::HOST_PACKAGES)?;
    release::build(&setup::cache_dir()?)?;
    for package in ["node-watcher", "lab-csi", "lab-web"] {
        program::build(package, Architecture::NATIVE, "lab")?;
    }
    dist::for_the_lab(&target_dir().join("lab"))?;
    lab::Lab::prepare(checkout(), &target_dir().join("lab"), &setup::cache_dir()?)
}

fn prepare_artifact(artifact: lab::Artifact) -> Result<()> {
    let (dir, native) = (target_dir().join("lab"), target_dir().join("lab/node-watcher"));
    match artifact {
        lab::Artifact::Image => image::build(
            &[(Architecture::NATIVE, native)],
            false,
            &dir.join("node-watcher-image.tar"),
        ),
        lab::Artifact::FenceAgents => setup::packages(&["fence-agents", "ipmitool", "openipmi"]),
        lab::Artifact::Arm64Packages => {
            setup::packages(&["qemu-system-arm", "kmod", "rpm"])?;
            let program = program::build("node-watcher", Architecture::Arm64, "lab")?;
            dist::for_another_lab(
                &dist::Build {
                    native: &native,
                    program: &program,
                    architecture: Architecture::Arm64,
                },
                &dir,
            )
        }
    }
}

fn cargo() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(checkout());
    // `cargo run` set these for this program. Build scripts that saw them would run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

fn checkout() -> &'static Path {
    let manifest = Path::new(env!("CARGO_MANIFEST_DIR"));
    manifest.parent().unwrap_or(manifest)
}

fn target_dir() -> PathBuf {
    checkout().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}
