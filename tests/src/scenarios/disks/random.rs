//! Random storage stacks with random holders, judged by what the lab itself holds and by what
//! QEMU sees of the drive.

use std::fmt;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use super::{stays_untouched, wwid_of};
use crate::drive::{Bus, Drive};
use crate::guest::Guest;

/// The variable that chooses seeds: `7`, or `0..1000`, which leaves out 1000.
const SEEDS: &str = "LAB_SEEDS";
const CORE_SEEDS: Range<u64> = 0..5;
/// A guest is rewound after this many stacks, so that its fact log stays short.
const STACKS_PER_GUEST: u32 = 20;

const BUSES: [Bus; 8] = [
    Bus::Virtio,
    Bus::Virtio,
    Bus::Scsi,
    Bus::Scsi,
    Bus::Nvme,
    Bus::Nvme,
    Bus::Multipath,
    Bus::Anonymous,
];
/// Each is an `add_` function of storage.sh.
const LAYERS: [&str; 9] = ["lvm", "lvm", "thin", "luks", "luks", "md", "bcache", "loop", "linear"];
const FILESYSTEMS: [Option<&str>; 6] =
    [Some("ext4"), Some("ext4"), Some("xfs"), Some("btrfs"), Some("vfat"), None];
/// The kinds of hold.py that fit any device node, and those that need a block device.
const ON_ANY_NODE: [&str; 5] = ["read", "write", "in-flight", "in-thread", "forking"];
const ON_BLOCK_DEVICE: [&str; 2] = ["dirty", "mapped"];
const IN_FILESYSTEM: [&str; 6] =
    ["read", "mapped", "in-flight", "forking", "directory", "namespace"];

/// SplitMix64, written out so that a seed means the same stack for ever.
struct Random(u64);

struct Plan {
    bus: Bus,
    paths: usize,
    layers: Vec<&'static str>,
    filesystem: Option<&'static str>,
    holders: Vec<(&'static str, Place)>,
    /// The filesystem leaves the mount table once the holders are in place.
    lazy_unmount: bool,
    by_wwid: bool,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Path(usize),
    /// The sg node of a SCSI path, or the ng node of an NVMe namespace.
    Generic(usize),
    Bsg(usize),
    /// The partition beside the one that carries the stack.
    Sibling,
    Layer(usize),
    Filesystem,
}

pub fn stacks(guest: &mut Guest) -> Result<()> {
    let (seeds, began) = (seeds()?, Instant::now());
    let (mut failed, mut held, mut in_this_guest) = (Vec::new(), 0, 0);
    for seed in seeds.clone() {
        let (plan, began) = (Plan::of(seed), Instant::now());
        held += usize::from(!plan.holders.is_empty());
        in_this_guest += 1;
        match plan.play(guest, seed) {
            Ok(()) => println!("  seed {seed}: {plan} ({:.1} s)", began.elapsed().as_secs_f64()),
            Err(error) => {
                println!("  seed {seed} FAILED: {plan}\n{error:#}");
                std::fs::write(guest.file(&format!("seed-{seed}.txt")), guest.journal().as_text())?;
                failed.push(seed);
                in_this_guest = STACKS_PER_GUEST;
            }
        }
        if in_this_guest == STACKS_PER_GUEST && seed + 1 < seeds.end {
            guest.rewind()?;
            in_this_guest = 0;
        }
    }
    let count = seeds.end - seeds.start;
    let each = began.elapsed().as_secs_f64() / count as f64;
    println!("  {count} stacks, {held} of them held at first, {each:.1} s each");
    ensure!(failed.is_empty(), "seeds {failed:?} failed; {SEEDS}=N plays seed N alone");
    Ok(())
}

fn seeds() -> Result<Range<u64>> {
    let Ok(text) = std::env::var(SEEDS) else { return Ok(CORE_SEEDS) };
    let range = match text.split_once("..") {
        Some((start, end)) => start.parse().ok().zip(end.parse().ok()),
        None => text.parse().ok().map(|seed: u64| (seed, seed.saturating_add(1))),
    };
    let range = range.map(|(start, end)| start..end).filter(|range| !range.is_empty());
    range.with_context(|| format!("{SEEDS} is {text:?}; write 7 or 0..1000"))
}

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % limit as u64) as usize
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

impl Plan {
    fn of(seed: u64) -> Self {
        let mut random = Random(seed);
        let bus = random.pick(&BUSES);
        let twin = bus == Bus::Multipath || bus == Bus::Scsi && random.one_in(2);
        let mut layers = Vec::new();
        layers.extend((bus == Bus::Multipath).then_some("multipath"));
        layers.extend(random.one_in(3).then_some("partition"));
        for _ in 0..random.pick(&[0, 1, 1, 1, 2, 2, 3]) {
            let layer = random.pick(&LAYERS);
            // LVM does not look for physical volumes on its own logical ones.
            let is_lvm = |layer: &str| matches!(layer, "lvm" | "thin");
            if !layers.iter().any(|&it| it == layer || is_lvm(it) && is_lvm(layer)) {
                layers.push(layer);
            }
        }
        let mut plan = Self {
            bus,
            paths: 1 + usize::from(twin),
            layers,
            filesystem: random.pick(&FILESYSTEMS),
            holders: Vec::new(),
            lazy_unmount: false,
            by_wwid: !matches!(bus, Bus::Virtio | Bus::Anonymous) && random.one_in(2),
        };
        let places = plan.places();
        for _ in 0..random.pick(&[0, 0, 1, 1, 1, 2]) {
            let place = random.pick(&places);
            let kind = match place {
                Place::Filesystem => random.pick(&IN_FILESYSTEM),
                Place::Generic(_) | Place::Bsg(_) => random.pick(&ON_ANY_NODE),
                _ => random.pick(&[&ON_ANY_NODE[..], &ON_BLOCK_DEVICE].concat()),
            };
            plan.holders.push((kind, place));
        }
        plan.lazy_unmount = plan.filesystem.is_some() && random.one_in(5);
        plan
    }

    fn places(&self) -> Vec<Place> {
        let mut places: Vec<Place> = (0..self.layers.len()).map(Place::Layer).collect();
        for path in 0..self.paths {
            places.push(Place::Path(path));
            match self.bus {
                Bus::Scsi | Bus::Multipath => {
                    places.extend([Place::Generic(path), Place::Bsg(path)])
                }
                Bus::Nvme => places.push(Place::Generic(path)),
                Bus::Virtio | Bus::Anonymous => {}
            }
        }
        places.extend(self.layers.contains(&"partition").then_some(Place::Sibling));
        places.extend(self.filesystem.iter().flat_map(|_| [Place::Filesystem; 2]));
        places
    }

    /// A held stack must be refused. Once its holders have ended, it is as free as any other.
    fn play(&self, guest: &mut Guest, seed: u64) -> Result<()> {
        let serial = format!("seed{seed}");
        let last_write = format!("the last write to {serial}");
        let drive = self.build(guest, &serial, &last_write).context("building the stack")?;
        let identity = match self.by_wwid {
            true => format!("--wwid '{}'", wwid_of(guest, drive.node())?),
            false => format!("--serial {serial}"),
        };
        if !self.holders.is_empty() {
            let (statuses, said) = ask(guest, &drive, &identity)?;
            let is_refused = statuses.iter().all(|status| matches!(status, 1 | 3));
            ensure!(is_refused, "it is in use, but the exit statuses are {statuses:?}:\n{said}");
            guest.sh("kill -0 -- -$(</run/holders); let_go").context("a holder has ended early")?;
        }

        let (statuses, said) = ask(guest, &drive, &identity)?;
        let measured = drive.measure(guest)?;
        let expected = [0, if self.bus == Bus::Anonymous { 3 } else { 0 }];
        ensure!(
            statuses == expected,
            "it is free, but the exit statuses are {statuses:?}:\n{said}"
        );
        if self.filesystem.is_some() && !self.layers.contains(&"luks") {
            ensure!(drive.contains(&last_write)?, "the last write is not on the drive:\n{said}");
        }
        stays_untouched(guest, &drive, &measured).context(said)?;
        drive.discard(guest)
    }

    fn build(&self, guest: &mut Guest, serial: &str, last_write: &str) -> Result<Drive> {
        if self.bus == Bus::Multipath {
            guest.sh("start_multipathd")?;
        }
        let mut drive = Drive::plug(guest, self.bus, serial)?;
        for _ in 1..self.paths {
            drive.attach(guest)?;
        }
        let (disk, point) = (drive.node(), format!("/srv/{serial}"));
        let mut script = format!(
            "layers=$(stack {disk} {serial} {}); layers=($layers); all=({disk} ${{layers[@]}})\n",
            self.layers.join(" ")
        );
        if let Some(filesystem) = self.filesystem {
            script += &format!("format_and_mount {filesystem} ${{all[-1]}} {point}\n");
            script += &format!("echo '{last_write}' >{point}/file\n");
        }
        script += "udevadm settle\n";
        if !self.holders.is_empty() {
            let hold = |&(kind, place)| format!("{kind}:{}", self.path_of(place, kind, &drive));
            script +=
                &format!("hold {}\n", self.holders.iter().map(hold).collect::<Vec<_>>().join(" "));
        }
        if self.lazy_unmount {
            script += &format!("umount --lazy {point}\n");
        }
        guest.sh(&script)?;
        Ok(drive)
    }

    /// A shell word for the place, in the script that has built the stack.
    fn path_of(&self, place: Place, kind: &str, drive: &Drive) -> String {
        let node = |path: usize| drive.nodes().nth(path).unwrap_or_default();
        let unit = |path| format!("{}/device", node(path).replace("/dev/", "/sys/block/"));
        match place {
            Place::Path(path) => node(path).to_owned(),
            Place::Generic(path) if self.bus == Bus::Nvme => node(path).replace("nvme", "ng"),
            Place::Generic(path) => format!("/dev/$(ls {}/scsi_generic)", unit(path)),
            Place::Bsg(path) => format!("/dev/bsg/$(ls {}/bsg)", unit(path)),
            Place::Sibling if self.bus == Bus::Multipath => {
                "/dev/mapper/$(</sys/block/${layers[0]##*/}/dm/name)-part2".to_owned()
            }
            Place::Sibling => "${layers[0]%1}2".to_owned(),
            Place::Layer(layer) => format!("${{layers[{layer}]}}"),
            Place::Filesystem if kind == "directory" => format!("/srv/{}", drive.serial),
            Place::Filesystem => format!("/srv/{}/file", drive.serial),
        }
    }
}

/// The exit statuses of `release` and of `may-detach`, and all that they said.
fn ask(guest: &mut Guest, drive: &Drive, identity: &str) -> Result<([i32; 2], String)> {
    let said = guest.sh(&format!(
        "set +e; node-watcher release {}; released=$?
         node-watcher facts may-detach {identity}; echo $released $?",
        drive.node()
    ))?;
    let (said, statuses) = said.rsplit_once('\n').unwrap_or(("", &said));
    let Some((released, authorised)) = statuses.split_once(' ') else { bail!("garbled: {said}") };
    Ok(([released.parse()?, authorised.parse()?], said.to_owned()))
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?}{}", self.bus, if self.paths > 1 { " by two paths" } else { "" })?;
        for layer in self.layers.iter().chain(&self.filesystem) {
            write!(out, " > {layer}")?;
        }
        if self.lazy_unmount {
            write!(out, ", lazily unmounted")?;
        }
        self.holders.iter().try_for_each(|(kind, place)| match place {
            Place::Layer(layer) => write!(out, "; {kind} on {}", self.layers[*layer]),
            _ => write!(out, "; {kind} on {place:?}"),
        })
    }
}
