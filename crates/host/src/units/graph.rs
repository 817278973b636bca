//! Follows systemd's dependencies from a unit or a mount, asking about each unit only once.

use std::collections::BTreeMap;

use anyhow::Result;
use facts::text::Text;
use model::system_units::{gives_access, is_essential};
use model::unit::{Owner, Unit};

use super::description::Description;
use super::manager::{Managers, UserManager};
use crate::systemd::mount_point;

/// Whatever is ordered before one of these sets the network up.
const NETWORK_TARGETS: [&str; 4] =
    ["network-online.target", "network-pre.target", "network.target", "nss-lookup.target"];

pub struct Graph<'a> {
    pub managers: Managers<'a>,
    known: BTreeMap<Text, Description>,
}

fn is_kind(name: &Text, kinds: &[&str]) -> bool {
    name.as_str().rsplit_once('.').is_some_and(|(_, kind)| kinds.contains(&kind))
}

impl<'a> Graph<'a> {
    pub fn new(managers: Managers<'a>) -> Self {
        Self { managers, known: BTreeMap::new() }
    }

    pub async fn get(&mut self, name: &Text) -> Result<Description> {
        self.load(std::slice::from_ref(name)).await?;
        Ok(self.known.get(name).cloned().unwrap_or_default())
    }

    /// All the names are of one manager.
    pub async fn load(&mut self, names: &[Text]) -> Result<()> {
        let new: Vec<Text> =
            names.iter().filter(|it| !self.known.contains_key(it)).cloned().collect();
        if !new.is_empty() {
            let described = self.managers.describe(&new).await?;
            self.known.extend(new.into_iter().zip(described));
        }
        Ok(())
    }

    /// The units that declare a need for a mount: those that run, and those that a trigger would start.
    pub async fn users_of(&mut self, mount: &Text) -> Result<Vec<Text>> {
        let Description { is_active: is_mounted, before, dependents, .. } = self.get(mount).await?;
        let mut named: Vec<Text> = before.into_iter().chain(dependents).collect();
        named.retain(|it| is_kind(it, &["service", "socket", "path", "automount", "swap"]));
        named.sort();
        named.dedup();
        self.load(&named).await?;
        let mut users = Vec::new();
        for name in named {
            let it = self.get(&name).await?;
            let is_user = match it.is_active {
                true => is_mounted && self.has_work(&name).await?,
                false => !self.active(&it.triggered_by).await?.is_empty(),
            };
            if is_user && !self.keeps_machine_going(&name).await? {
                users.push(name);
            }
        }
        Ok(users)
    }

    pub async fn unit(&mut self, name: &Text) -> Result<Unit> {
        let own = self.get(name).await?;
        let (sockets, triggers): (Vec<Text>, Vec<Text>) = self
            .active(&own.triggered_by)
            .await?
            .into_iter()
            .partition(|it| is_kind(it, &["socket"]));
        // A timer's run, or the server of one connection, is not started again by hand.
        let is_one_run = own.is_starting && !triggers.is_empty()
            || base_name(name).as_str().contains('@')
                && sockets.iter().any(|it| !base_name(it).as_str().contains('@'));
        let mut unit = Unit {
            owner: Owner::Systemd,
            active: own.is_active && !is_one_run,
            restartable: !is_kind(name, &["scope"]) && !own.is_transient,
            sockets,
            triggers,
            dependents: self.dependents(name).await?,
            before_mounts: own.before.iter().filter_map(mount_point).collect(),
            ..Unit::default()
        };
        // Other kinds of unit come before the targets of the early boot, and so before everything.
        if own.is_active && is_kind(name, &["service", "scope"]) {
            self.add_later_units(name, name, &mut unit).await?;
            for dependent in unit.dependents.clone() {
                let mut theirs = Unit { dependents: unit.dependents.clone(), ..Unit::default() };
                self.add_later_units(&dependent, name, &mut theirs).await?;
                if is_kind(&dependent, &["service"]) && !theirs.before.contains(name) {
                    theirs.stops_first.retain(|it| !unit.before.contains(it));
                    unit.before.extend(theirs.stops_first.iter().cloned());
                    unit.stops_first.extend(theirs.stops_first);
                }
            }
        }
        Ok(unit)
    }

    /// Adds to `unit` all that a plain shutdown stops before `first`. Order holds only between
    /// units that it does stop. A mount is followed no further, since its users are found anyway.
    async fn add_later_units(&mut self, first: &Text, own: &Text, unit: &mut Unit) -> Result<()> {
        let mut next = vec![first.clone()];
        while let Some(name) = next.pop() {
            let (mounts, others): (Vec<Text>, Vec<Text>) =
                self.get(&name).await?.before.into_iter().partition(|it| is_kind(it, &["mount"]));
            let points: Vec<Text> = mounts
                .iter()
                .filter_map(mount_point)
                .filter(|it| !unit.before_mounts.contains(it))
                .collect();
            unit.before_mounts.extend(points);
            for later in self.active(&others).await? {
                if unit.before.contains(&later) || later == *first {
                    continue;
                }
                unit.before.push(later.clone());
                if later == *own
                    || !self.get(&later).await?.conflicts_with_shutdown
                        && !unit.dependents.contains(&later)
                {
                    continue;
                }
                if is_kind(&later, &["service", "scope"])
                    && self.has_work(&later).await?
                    && !self.keeps_machine_going(&later).await?
                {
                    unit.stops_first.push(later.clone());
                }
                next.push(later);
            }
        }
        Ok(())
    }

    /// The active units that systemd stops along with one.
    pub async fn dependents(&mut self, name: &Text) -> Result<Vec<Text>> {
        let (mut found, mut next) = (Vec::new(), vec![name.clone()]);
        while let Some(unit) = next.pop() {
            let direct = self.get(&unit).await?.dependents;
            for dependent in self.active(&direct).await? {
                if dependent != *name && !found.contains(&dependent) {
                    found.push(dependent.clone());
                    next.push(dependent);
                }
            }
        }
        Ok(found)
    }

    async fn active(&mut self, names: &[Text]) -> Result<Vec<Text>> {
        self.load(names).await?;
        Ok(names
            .iter()
            .filter(|it| self.known.get(it).is_some_and(|it| it.is_active))
            .cloned()
            .collect())
    }

    /// Stopping a service that has exited may do nothing, while starting it would run it again.
    async fn has_work(&mut self, name: &Text) -> Result<bool> {
        Ok(!self.get(name).await?.has_exited
            || !self.managers.service(name).await?.stop_commands.is_empty())
    }

    /// Whether the machine could not run or be reached without it.
    async fn keeps_machine_going(&mut self, name: &Text) -> Result<bool> {
        let is_network =
            self.get(name).await?.before.iter().any(|it| NETWORK_TARGETS.contains(&it.as_str()));
        Ok(is_network || is_essential(&base_name(name)) || gives_access(&base_name(name)))
    }
}

/// Without the user's manager.
fn base_name(name: &Text) -> Text {
    UserManager::of(name).map_or_else(|| name.clone(), |(_, unit)| unit)
}
