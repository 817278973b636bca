//! A host that a seed generates, and what is true of it.

use std::collections::BTreeSet;

use super::super::*;
use crate::provider::{Provider, ProviderKind};

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    fn some_below(&mut self, limit: usize, one_in: usize) -> BTreeSet<usize> {
        (0..limit).filter(|_| self.below(one_in) == 0).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backing {
    Disk,
    /// Its server writes to that volume until some time after the unmount. Nothing may show that.
    Fuse {
        on: usize,
        is_seen: bool,
    },
    /// Its server has that volume open.
    Share {
        on: usize,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Filesystem {
    pub backing: Backing,
    pub is_mounted: bool,
    pub has_automount: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Service {
    pub name: Text,
    pub is_active: bool,
    pub open: BTreeSet<usize>,
    /// It opens these only now and then.
    pub declared: BTreeSet<usize>,
    /// The services that it is ordered after.
    pub after: BTreeSet<usize>,
    pub role: Part,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Part {
    #[default]
    Workload,
    Serves(usize),
    Mounts(usize),
    TimerOf(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub volumes: Vec<Filesystem>,
    pub services: Vec<Service>,
}

pub fn volume_id(volume: usize) -> VolumeId {
    id(1 + volume as u32)
}

pub fn point(volume: usize) -> String {
    format!("/v{volume}")
}

pub fn process(service: usize) -> ProcessId {
    ProcessId { pid: Pid(100 + service as u32), started: 1 }
}

impl Service {
    pub fn uses(&self, volume: usize) -> bool {
        self.open.contains(&volume) || self.declared.contains(&volume)
    }

    fn workload(&self) -> Option<Workload> {
        Workload::of_cgroup(format!("/{}", self.name).as_bytes())
    }
}

impl Host {
    pub fn generate(random: &mut Random) -> Self {
        let mut host = Self { volumes: Vec::new(), services: Vec::new() };
        let add = |host: &mut Self, kind: &str, service: Service| {
            let name = Text::new(format!("u{}.{kind}", host.services.len()));
            host.services.push(Service { name, ..service });
        };
        let running = |role: Part| Service { is_active: true, role, ..Service::default() };
        for volume in 0..1 + random.below(5) {
            let on = random.below(volume.max(1));
            let backing = match random.below(4) {
                0 if volume > 0 => Backing::Fuse {
                    on,
                    is_seen: host.volumes[on].backing != Backing::Disk || random.below(2) == 0,
                },
                1 if volume > 0 => Backing::Share { on },
                _ => Backing::Disk,
            };
            let has_automount = backing == Backing::Disk && random.below(4) == 0;
            host.volumes.push(Filesystem { backing, is_mounted: true, has_automount });
            match backing {
                Backing::Disk if has_automount => {
                    add(&mut host, "automount", running(Part::Mounts(volume)))
                }
                Backing::Disk => {}
                Backing::Fuse { .. } => add(&mut host, "service", running(Part::Serves(volume))),
                Backing::Share { on } => add(
                    &mut host,
                    "service",
                    Service { open: [on].into(), ..running(Part::Serves(volume)) },
                ),
            }
        }
        for _ in 0..random.below(7) {
            let (volumes, earlier) = (host.volumes.len(), host.services.len());
            let mut after = random.some_below(earlier, 3);
            after.retain(|it| matches!(host.services[*it].role, Part::Workload | Part::Serves(_)));
            let (open, declared) = (random.some_below(volumes, 5), random.some_below(volumes, 7));
            let is_active = random.below(5) != 0;
            add(
                &mut host,
                "service",
                Service { is_active, open, declared, after, ..Service::default() },
            );
            if random.below(4) == 0 {
                add(&mut host, "timer", running(Part::TimerOf(earlier)));
            }
        }
        host
    }

    pub fn named(&self, name: &Text) -> usize {
        self.services.iter().position(|it| it.name == *name).unwrap()
    }

    pub fn active(&self) -> impl Iterator<Item = (usize, &Service)> {
        self.services.iter().enumerate().filter(|(_, it)| it.is_active)
    }

    pub fn active_with(&self, role: Part) -> Option<usize> {
        self.active().find(|(_, it)| it.role == role).map(|it| it.0)
    }

    /// The active services that a plain shutdown would stop before this one.
    pub fn later_than(&self, service: usize) -> BTreeSet<usize> {
        let direct = self
            .active()
            .filter(|(_, it)| it.after.contains(&service) && self.services[service].is_active);
        direct.flat_map(|(later, _)| self.later_than(later).into_iter().chain([later])).collect()
    }

    /// Whether it needs the volume now, or would once its timer fires.
    pub fn is_user(&self, service: usize, volume: usize) -> bool {
        let it = &self.services[service];
        it.is_active && it.uses(volume)
            || it.declared.contains(&volume) && self.active_with(Part::TimerOf(service)).is_some()
    }

    pub fn table(&self, now: BootTime) -> MountTable {
        let mounted = self.volumes.iter().enumerate().filter(|(_, it)| it.is_mounted);
        let points: Vec<(String, u32)> =
            mounted.map(|(volume, _)| (point(volume), 1 + volume as u32)).collect();
        let mut table =
            table(&Vec::from_iter(points.iter().map(|(at, disk)| (at.as_str(), *disk))), now);
        for storage in &mut table.storage[1..] {
            storage.kind = match self.volumes[storage.devices[0].number.major as usize - 1].backing
            {
                Backing::Disk => StorageKind::Block,
                Backing::Fuse { .. } => StorageKind::Fuse,
                Backing::Share { .. } => StorageKind::Network,
            };
        }
        table
    }

    pub fn processes(&self) -> Vec<ProcessInfo> {
        let running =
            self.active().filter(|(_, it)| matches!(it.role, Part::Workload | Part::Serves(_)));
        running
            .map(|(at, it)| ProcessInfo {
                id: process(at),
                parent: Pid(0),
                name: "p".into(),
                workload: it.workload(),
            })
            .collect()
    }

    pub fn unit(&self, service: usize) -> Unit {
        let name = |it: usize| self.services[it].name.clone();
        let later: Vec<Text> = self.later_than(service).into_iter().map(name).collect();
        Unit {
            active: self.services[service].is_active,
            restartable: true,
            triggers: Vec::from_iter(self.active_with(Part::TimerOf(service)).map(name)),
            before: later.clone(),
            stops_first: later,
            ..Unit::default()
        }
    }

    pub fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        for (at, service) in self.services.iter().enumerate() {
            survey.units.insert(service.name.clone(), self.unit(at));
            for volume in (0..self.volumes.len()).filter(|it| self.is_user(at, *it)) {
                if service.declared.contains(&volume) {
                    survey
                        .dependents
                        .entry(volume_id(volume))
                        .or_default()
                        .push(service.name.clone());
                } else {
                    let (pid, started, workload) =
                        (Some(process(at).pid), Some(1), service.workload());
                    let holder = Holder {
                        pid,
                        started,
                        workload,
                        ..Holder::new(HoldKind::OpenFile, "f".into(), String::new())
                    };
                    survey.holders.entry(volume_id(volume)).or_default().push(holder);
                }
            }
        }
        survey.providers = self.active().filter_map(|(at, it)| self.provider(at, it)).collect();
        survey
    }

    fn provider(&self, at: usize, service: &Service) -> Option<Provider> {
        let (Part::Serves(volume) | Part::Mounts(volume)) = service.role else { return None };
        let (kind, needs) = match self.volumes[volume].backing {
            Backing::Disk => (ProviderKind::Automount, None),
            Backing::Fuse { on, is_seen } => {
                (ProviderKind::FuseServer { is_its_unit: true }, is_seen.then_some(on))
            }
            Backing::Share { on } => (ProviderKind::Server, Some(on)),
        };
        Some(Provider {
            serves: volume_id(volume),
            process: (kind != ProviderKind::Automount).then(|| process(at)),
            kind,
            workload: service.workload(),
            unit: Some(service.name.clone()),
            needs: Vec::from_iter(needs.map(volume_id)),
        })
    }
}
