//! The guest lab: real kernels and a real systemd under QEMU, and the scenarios that run there.

mod attacher;
mod bmc;
pub mod cost;
mod demo;
mod disk;
mod drive;
mod guest;
mod guide;
mod haproxy;
mod image;
mod ingress;
mod journal;
mod kubeadm;
mod kubernetes;
mod load;
mod local_daemon;
mod monitor;
mod nomad;
mod qemu;
pub mod release;
mod roll;
mod scenarios;
mod shared_disk;
pub mod shell;
mod site;
mod snapshot;
mod tools;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

pub use demo::demo;
use guest::Guest;
use image::{Debian, Image};
use journal::Journal;
pub use kubernetes::HELM;
pub use scenarios::SCENARIOS;
use site::Site;
use tools::Tool;

/// Debian packages that the lab and the tests on this kernel need.
pub const HOST_PACKAGES: &[&str] = &[
    "qemu-system-x86",
    "qemu-utils",
    "mmdebstrap",
    "debian-archive-keyring",
    "e2fsprogs",
    "python3-jsonschema",
    "openssl",
    "busybox",
    "curl",
    "iproute2",
    "haproxy",
];

/// Those that Debian 12 has.
pub const KERNELS: [&str; 2] = ["6.1", "6.12"];

/// Held while an image or a snapshot is looked up, so that two scenarios do not both build it.
static CACHE: std::sync::Mutex<()> = std::sync::Mutex::new(());

pub struct Scenario {
    pub name: &'static str,
    pub shows: &'static str,
    /// Whether `cargo xtask test` runs it.
    pub core: bool,
    /// Whether it may run beside another. One that judges by time or by traffic may not.
    shares_machine: bool,
    pub artifact: Option<Artifact>,
    story: Story,
}

/// What has to be built or installed for a scenario, beside the programs.
#[derive(Clone, Copy)]
pub enum Artifact {
    Image,
    Arm64Packages,
    FenceAgents,
}

#[derive(Clone, Copy)]
enum Story {
    /// One guest, with no network.
    Alone(Debian, fn(&mut Guest) -> Result<()>),
    /// The image and the tools are installed first, while there is a route out.
    Cluster(&'static [Tool], fn(&Site) -> Result<()>),
}

impl Scenario {
    pub fn needs_root(&self) -> bool {
        matches!(self.story, Story::Cluster(..))
    }
}

pub struct Lab {
    checkout: PathBuf,
    /// Where static builds of node-watcher, lab-csi and lab-web are.
    programs: PathBuf,
    /// One of [`KERNELS`], for Debian 12 guests.
    pub kernel: String,
    cache: PathBuf,
}

impl Lab {
    pub fn prepare(checkout: &Path, programs: &Path, cache: &Path) -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "the lab's guests run this machine's x86-64 build");
        Ok(Self {
            checkout: checkout.to_owned(),
            programs: programs.to_owned(),
            kernel: KERNELS[0].to_owned(),
            cache: cache.to_owned(),
        })
    }

    pub fn on(self, kernel: &str) -> Self {
        Self { kernel: kernel.to_owned(), ..self }
    }

    fn passes(&self, Scenario { name, story, artifact, .. }: &Scenario) -> bool {
        let started = Instant::now();
        // A site has no route out, so this image is built before it.
        let image = matches!(artifact, Some(Artifact::Arm64Packages))
            .then(|| Image::cached(&self.checkout, &self.cache, Debian::Arm64));
        let played = image.transpose().and_then(|_| self.play(name, *story));
        match &played {
            Ok(()) => println!("scenario {name} ... ok ({} s)", started.elapsed().as_secs()),
            Err(error) => println!("scenario {name} ... FAILED\n{error}"),
        }
        played.is_ok()
    }

    /// Plays a story in fresh guests. If it fails, journals, consoles and logs are kept.
    fn play(&self, name: &str, story: Story) -> Result<()> {
        let dir = self.cache.join(format!("runs/{name}-{}", std::process::id()));
        fs::create_dir_all(&dir)?;
        let played = match story {
            Story::Alone(debian, story) => {
                Guest::restore(self, &dir, debian).and_then(|mut guest| story(&mut guest))
            }
            // A thread of its own, because the thread is what enters the site's namespace.
            Story::Cluster(tools, story) => std::thread::scope(|scope| {
                Image::cached(&self.checkout, &self.cache, Debian::Twelve)?;
                tools.iter().try_for_each(|tool| tool.find(&self.cache).map(drop))?;
                let thread = scope.spawn(|| story(&Site::enter(self, dir.clone())?));
                thread.join().unwrap_or_else(|_| bail!("the scenario panicked"))
            }),
        };
        let Err(error) = played else { return Ok(fs::remove_dir_all(&dir)?) };
        for guest in fs::read_dir(&dir)?.flatten().map(|it| it.path()).chain([dir.clone()]) {
            if fs::remove_file(guest.join("root.img")).is_ok() {
                let journal = Journal::read(&guest.join("journal.json"));
                fs::write(guest.join("journal.txt"), journal.as_text())?;
            }
        }
        bail!("{error:#}\nEach guest's journal.txt and console.log are under {}", dir.display())
    }
}

pub fn named(names: &[String]) -> Result<Vec<&'static Scenario>> {
    let find = |name: &String| {
        let scenario = SCENARIOS.iter().find(|scenario| scenario.name == name);
        scenario.with_context(|| format!("no scenario is called {name:?}; see --list"))
    };
    names.iter().map(find).collect()
}

/// Scenarios that can share the machine run side by side, one for each processor, but only one
/// cluster at a time. The others follow in turn.
pub fn run<'a>(lab: &Lab, scenarios: impl IntoIterator<Item = &'a Scenario>) -> Result<()> {
    let (shared, exclusive): (Vec<&Scenario>, Vec<&Scenario>) =
        scenarios.into_iter().partition(|it| it.shares_machine);
    let (clusters, lone): (Vec<&Scenario>, Vec<&Scenario>) =
        shared.iter().partition(|it| it.needs_root());
    let (next, failed) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let play = |scenario: &Scenario| {
        failed.fetch_add(usize::from(!lab.passes(scenario)), Ordering::Relaxed);
    };
    let take = || lone.get(next.fetch_add(1, Ordering::Relaxed)).copied();
    std::thread::scope(|scope| {
        for _ in 1..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| std::iter::from_fn(take).for_each(play));
        }
        clusters.iter().copied().chain(std::iter::from_fn(take)).for_each(play);
    });
    exclusive.iter().copied().for_each(play);
    let failed = failed.into_inner();
    let passed = shared.len() + exclusive.len() - failed;
    println!("lab, Linux {}: {passed} passed, {failed} failed", lab.kernel);
    ensure!(failed == 0, "{failed} scenarios failed");
    Ok(())
}

/// With `NODE_WATCHER_RECORD` set, a scenario stores what it sees instead of comparing it.
fn is_recording() -> bool {
    std::env::var_os("NODE_WATCHER_RECORD").is_some()
}

/// Polls until `look` finds something. The limit only turns a hang into a failure.
fn wait_for<T>(what: &str, look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    wait_up_to(Duration::from_secs(240), what, look)
}

fn wait_up_to<T>(
    limit: Duration,
    what: &str,
    mut look: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let limit = Instant::now() + limit;
    loop {
        if let Some(found) = look().with_context(|| format!("waiting for {what}"))? {
            return Ok(found);
        }
        ensure!(Instant::now() < limit, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
