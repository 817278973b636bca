//! Completes a worker's survey with what systemd and the container runtimes say.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use facts::text::Text;
use facts::verdict::HoldKind;
use facts::volume::VolumeId;
use facts::workload::{Workload, WorkloadKind};
use futures_util::future::join_all;
use model::provider::{Provider, ProviderKind};
use model::storage::inspection::Subject;
use model::survey::Survey;
use model::system_units::is_essential;
use model::unit::{Container, Export, Owner, Unit};
use tokio::time::{Instant, timeout_at};

use crate::inspect::{Findings, Invocation, Sighting, exports_unit};
use crate::standalone::Standalone;
use crate::systemd::{mount_unit, unit_at};
use crate::units::Service;
use crate::units::graph::Graph;
use crate::units::manager::{Managers, UserManager};
use crate::worker::Job;
use crate::{containers, nfs_exports, procfs};

const USERS_TIMEOUT: Duration = Duration::from_secs(15);

impl Standalone {
    pub async fn survey(&self, subjects: Vec<Subject>) -> Result<Survey> {
        let Findings { mut survey, containers, clients, exports } =
            self.workers.run(Job::Survey(subjects.clone(), self.reader)).await?;
        let Ok(managers) = self.managers() else { return Ok(survey) };
        let (mut graph, managed) =
            (Graph::new(managers), Vec::from_iter(subjects.iter().filter(|it| it.managed)));
        add_declared_users(&mut survey, &managed, &mut graph).await?;
        add_containers(&mut survey, containers, &clients, &mut graph).await?;
        add_exports(&mut survey, &managed, exports, &mut graph).await?;
        for provider in survey
            .providers
            .iter_mut()
            .filter(|it| matches!(it.kind, ProviderKind::FuseServer { .. }))
        {
            let points = subjects
                .iter()
                .filter(|it| it.storage.id == provider.serves)
                .flat_map(|it| &it.points);
            provider.kind = ProviderKind::FuseServer {
                is_its_unit: is_its_unit(provider, &Vec::from_iter(points), managers).await,
            };
        }
        add_units(&mut survey, &self.configured, &mut graph).await?;
        Ok(survey)
    }
}

/// A service that opens its files only now and then is invisible to a scan.
async fn add_declared_users(
    survey: &mut Survey,
    subjects: &[&Subject],
    graph: &mut Graph<'_>,
) -> Result<()> {
    let points = subjects.iter().flat_map(|subject| {
        subject.known_at.iter().map(|it| (&subject.storage.id, it, mount_unit(it)))
    });
    // systemd has no unit for a path whose name would be longer than this.
    let mounts: Vec<(&VolumeId, &Text, Text)> =
        points.filter(|it| it.2.as_bytes().len() < 256).collect();
    if mounts.is_empty() {
        return Ok(());
    }
    graph.load(&Vec::from_iter(mounts.iter().map(|it| it.2.clone()))).await?;
    for (id, point, unit) in &mounts {
        survey.dependents.entry((*id).clone()).or_default().extend(graph.users_of(unit).await?);
        survey.defined_mounts.extend(graph.get(unit).await?.is_defined.then(|| (*point).clone()));
    }
    let managers = graph.managers;
    let of_user = async |user: UserManager| -> Result<Vec<(VolumeId, Vec<Text>)>> {
        let (mut graph, mut found) = (Graph::new(managers), Vec::new());
        let units: Vec<Text> = mounts.iter().map(|it| user.qualify(it.2.as_str())).collect();
        graph.load(&units).await?;
        for ((id, ..), unit) in mounts.iter().zip(&units) {
            found.push(((*id).clone(), graph.users_of(unit).await?));
        }
        Ok(found)
    };
    // No user can fail a survey, or delay it for long.
    let asked: Vec<_> = UserManager::running()
        .into_iter()
        .map(|it| tokio::time::timeout(USERS_TIMEOUT, of_user(it)))
        .collect();
    for (id, units) in join_all(asked).await.into_iter().flatten().flatten().flatten() {
        survey.dependents.entry(id).or_default().extend(units);
    }
    Ok(())
}

/// A container whose runtime does not answer is left to be stopped through its scope.
async fn add_containers(
    survey: &mut Survey,
    seen: BTreeMap<Text, Sighting>,
    clients: &[Invocation],
    graph: &mut Graph<'_>,
) -> Result<()> {
    let managers = graph.managers;
    let mut services: BTreeMap<u32, Vec<(Text, Service)>> = BTreeMap::new();
    for uid in seen.values().flat_map(|it| [0, it.container.uid]).collect::<BTreeSet<u32>>() {
        services.insert(uid, managers.services(uid).await.unwrap_or_default());
    }
    let inspections: Vec<_> = seen.values().map(|it| containers::inspect(&it.container)).collect();
    let answers = join_all(inspections).await;
    for ((name, sighting), answer) in seen.into_iter().zip(answers) {
        let details = match answer {
            Ok(Some(details)) => details,
            Ok(None) => continue,
            Err(error) => {
                tracing::warn!(
                    "The {} cannot be stopped through its runtime: {}",
                    sighting.container,
                    facts::text::one_line(error)
                );
                continue;
            }
        };
        let find =
            |uid: u32| containers::services::running(&sighting, &details, &services[&uid], clients);
        let runner = find(sighting.container.uid).or_else(|| find(0));
        let is_started_for_us = runner.as_ref().is_some_and(|it| it.starts_it);
        let run_by = runner.map(|it| it.unit);
        let Unit { before, stops_first, .. } = match containers::runtime_unit(&sighting.container) {
            // In a plain shutdown it would run until its runtime stops.
            Some(runtime) if run_by.is_none() => graph.unit(&runtime).await?,
            _ => Unit { before: Vec::from_iter(run_by.clone()), ..Unit::default() },
        };
        let unit = Unit {
            active: true,
            restartable: !details.removes_itself && !is_started_for_us,
            before,
            stops_first,
            owner: Owner::Runtime(Container {
                name: details.name,
                starts_at_boot: details.starts_at_boot && run_by.is_none(),
                run_by,
                ..sighting.container
            }),
            ..Unit::default()
        };
        survey.units.insert(name, unit);
    }
    Ok(())
}

async fn add_exports(
    survey: &mut Survey,
    subjects: &[&Subject],
    exports: Vec<(Export, Option<VolumeId>)>,
    graph: &mut Graph<'_>,
) -> Result<()> {
    for subject in subjects {
        let own = exports.iter().filter(|(export, on)| {
            on.as_ref() == Some(&subject.storage.id)
                || subject.points.iter().any(|it| nfs_exports::crosses_into(export, it))
        });
        let own: Vec<Export> = own.map(|it| it.0.clone()).collect();
        if let Some(name) = subject.points.first().filter(|_| !own.is_empty()).map(exports_unit) {
            survey.exports.insert(subject.storage.id.clone(), name.clone());
            survey.units.insert(
                name,
                Unit {
                    owner: Owner::NfsExports(own),
                    active: true,
                    restartable: true,
                    ..Unit::default()
                },
            );
        }
    }
    let server = Text::from(nfs_exports::SERVER_UNIT);
    if !survey.exports.is_empty() && graph.get(&server).await?.is_active {
        survey.exported = exports.iter().filter_map(|it| it.1.clone()).collect();
        let owner = Owner::NfsServer(exports.into_iter().map(|it| it.0).collect());
        survey.units.insert(server.clone(), Unit { owner, ..graph.unit(&server).await? });
        survey.nfs_server = Some(server);
    }
    Ok(())
}

/// Whether a FUSE server is a container's, or its service's own process or the child of that.
async fn is_its_unit(provider: &Provider, points: &[&Text], managers: Managers<'_>) -> bool {
    let (Some(unit), Some(process), Some(workload)) =
        (&provider.unit, provider.process, &provider.workload)
    else {
        return false;
    };
    if workload.is_container() {
        return true;
    }
    let Ok(service) = managers.service(unit).await else { return false };
    let parent = procfs::sight(process.pid).ok().flatten().map(|it| it.parent);
    service.main.is_some_and(|main| main == process.pid || Some(main) == parent)
        || service.start_commands.iter().flatten().any(|word| points.contains(&word))
}

/// Describes every unit that the survey names, and those that would have to stop with them.
async fn add_units(survey: &mut Survey, configured: &[Text], graph: &mut Graph<'_>) -> Result<()> {
    let holders = || survey.holders.values().chain(survey.binds.values()).flatten();
    let is_clusters =
        |it: &&Workload| it.kind == WorkloadKind::Pod || survey.containers.contains_key(&it.name);
    let workloads = holders()
        .filter_map(|it| it.workload.as_ref())
        .filter(|it| it.unit.is_some() && !is_clusters(it));
    let providers = survey.providers.iter().filter(|it| match &it.workload {
        Some(own) => own.unit.is_some() && !is_clusters(&own),
        None => it.is_automounter(),
    });
    let swaps: BTreeMap<Text, Text> = holders()
        .filter(|it| it.how == HoldKind::Swap)
        .map(|it| (unit_at(&it.what, "swap"), it.what.clone()))
        .collect();
    let mut next: Vec<Text> = workloads
        .filter_map(Workload::stop_name)
        .chain(providers.filter_map(|it| it.unit.clone()))
        .collect();
    next.extend(survey.dependents.values().flatten().cloned());
    next.retain(|it| !is_essential(it));
    next.extend(configured.iter().cloned());
    next.extend(
        survey
            .units
            .values()
            .flat_map(|it| {
                it.container()
                    .into_iter()
                    .flat_map(|it| &it.run_by)
                    .chain(&it.stops_first)
                    .chain(&it.triggers)
            })
            .cloned(),
    );
    let mut deadlines: BTreeMap<u32, Instant> = BTreeMap::new();
    while let Some(name) = next.pop() {
        if survey.units.contains_key(&name) {
            continue;
        }
        let mut unit = match UserManager::of(&name) {
            None => graph.unit(&name).await?,
            // No user can fail a survey, or delay it for long. The unit's own step tries again.
            Some((user, _)) => {
                let end = *deadlines.entry(user.0).or_insert(Instant::now() + USERS_TIMEOUT);
                let Ok(Ok(unit)) = timeout_at(end, graph.unit(&name)).await else { continue };
                unit
            }
        };
        if let Some(file) = swaps.get(&name)
            && !graph.get(&name).await?.is_defined
        {
            unit.owner = Owner::Swap(file.clone());
        }
        next.extend(unit.stops_first.iter().chain(&unit.triggers).cloned());
        survey.units.insert(name, unit);
    }
    Ok(())
}
