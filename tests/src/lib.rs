//! The guest lab: real kernels and a real systemd under QEMU, and the scenarios that run there.

mod demo;
mod disk;
mod guest;
mod image;
mod journal;
mod qemu;
mod scenarios;
pub mod shell;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

pub use demo::demo;
use guest::Guest;
use image::Image;
use journal::Journal;
pub use scenarios::SCENARIOS;

/// Debian packages that the lab and the tests on this kernel need.
pub const HOST_PACKAGES: &[&str] = &[
    "qemu-system-x86",
    "mmdebstrap",
    "debian-archive-keyring",
    "e2fsprogs",
    "python3-jsonschema",
    "openssl",
];

pub struct Scenario {
    pub name: &'static str,
    pub shows: &'static str,
    /// Whether `cargo xtask test` runs it.
    pub core: bool,
    story: fn(&mut Guest) -> Result<()>,
}

pub struct Lab {
    checkout: PathBuf,
    binary: PathBuf,
    image: Image,
    runs: PathBuf,
}

impl Lab {
    pub fn prepare(checkout: &Path, binary: &Path, cache: &Path) -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "the lab's guests run this machine's x86-64 build");
        Ok(Self {
            checkout: checkout.to_owned(),
            binary: binary.to_owned(),
            image: Image::cached(checkout, cache)?,
            runs: cache.join("runs"),
        })
    }

    /// Plays a story in a fresh guest. If it fails, the journal and the console are kept.
    fn play(&self, name: &str, story: fn(&mut Guest) -> Result<()>) -> Result<()> {
        let dir = self.runs.join(format!("{name}-{}", std::process::id()));
        fs::create_dir_all(&dir)?;
        let Err(error) = Guest::create(self, &dir).and_then(|mut guest| story(&mut guest)) else {
            return Ok(fs::remove_dir_all(&dir)?);
        };
        fs::write(dir.join("journal.txt"), Journal::read(&dir.join("journal.json")).as_text())?;
        let _ = fs::remove_file(dir.join("root.img"));
        bail!("{error:#}\nThe guest's journal.txt and console.log are in {}", dir.display())
    }
}

pub fn named(names: &[String]) -> Result<Vec<&'static Scenario>> {
    let find = |name: &String| {
        let scenario = SCENARIOS.iter().find(|scenario| scenario.name == name);
        scenario.with_context(|| format!("no scenario is called {name:?}; see --list"))
    };
    names.iter().map(find).collect()
}

pub fn run<'a>(lab: &Lab, scenarios: impl IntoIterator<Item = &'a Scenario>) -> Result<()> {
    let (mut passed, mut failed) = (0, 0);
    for Scenario { name, story, .. } in scenarios {
        let started = Instant::now();
        match lab.play(name, *story) {
            Ok(()) => {
                passed += 1;
                println!("scenario {name} ... ok ({} s)", started.elapsed().as_secs());
            }
            Err(error) => {
                failed += 1;
                println!("scenario {name} ... FAILED\n{error}");
            }
        }
    }
    println!("lab: {passed} passed, {failed} failed");
    ensure!(failed == 0, "{failed} scenarios failed");
    Ok(())
}

/// Polls until `look` finds something. The limit only turns a hang into a failure.
fn wait_for<T>(what: &str, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let limit = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(found) = look().with_context(|| format!("waiting for {what}"))? {
            return Ok(found);
        }
        ensure!(Instant::now() < limit, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
