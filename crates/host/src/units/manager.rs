//! One way to ask about a unit and to act on it, whichever systemd has it.

use anyhow::Result;
use facts::process::Pid;
use facts::text::Text;
use futures_util::future::try_join_all;
use nix::sys::signal::Signal;

use super::description::{Description, Service};
pub use super::user::UserManager;
use crate::systemd::Systemd;

#[derive(Clone, Copy)]
pub struct Managers<'a>(pub &'a Systemd);

impl Managers<'_> {
    /// All the names are of one manager.
    pub async fn describe(self, names: &[Text]) -> Result<Vec<Description>> {
        let own: Vec<(UserManager, Text)> = names.iter().filter_map(UserManager::of).collect();
        match own.first() {
            Some(&(manager, _)) => {
                manager.describe(&Vec::from_iter(own.into_iter().map(|it| it.1))).await
            }
            None => {
                let mut all = Vec::new();
                // D-Bus limits the calls that may wait for an answer.
                for some in names.chunks(4) {
                    all.extend(
                        try_join_all(some.iter().map(|it| self.describe_systems(it))).await?,
                    );
                }
                Ok(all)
            }
        }
    }

    pub async fn is_active(self, name: &Text) -> Result<bool> {
        match UserManager::of(name) {
            Some((manager, unit)) => {
                Ok(manager.describe(&[unit]).await?.iter().any(|it| it.is_active))
            }
            None => self.0.is_active(name).await,
        }
    }

    pub async fn service(self, name: &Text) -> Result<Service> {
        if let Some((manager, unit)) = UserManager::of(name) {
            return Ok(manager.services(&unit).await?.pop().map(|it| it.1).unwrap_or_default());
        }
        let it = self.0.service(name).await?;
        let (main, start, stop, after_stop, directory, outcome) = tokio::try_join!(
            it.main_pid(),
            it.exec_start(),
            it.exec_stop(),
            it.exec_stop_post(),
            it.working_directory(),
            it.outcome()
        )?;
        let [start_commands, stop_commands] = [start, [stop, after_stop].concat()]
            .map(|all| all.into_iter().map(|it| it.1.iter().map(Text::new).collect()).collect());
        Ok(Service {
            main: (main != 0).then_some(Pid(main)),
            start_commands,
            stop_commands,
            directory: Text::new(directory),
            has_timed_out: outcome == "timeout",
        })
    }

    /// The active services of the system, or of one user.
    pub async fn services(self, uid: u32) -> Result<Vec<(Text, Service)>> {
        if uid != 0 {
            return UserManager(uid).services(&"*.service".into()).await;
        }
        let mut all = Vec::new();
        for (name, ..) in
            self.0.0.list_units_by_patterns(&["active", "activating"], &["*.service"]).await?
        {
            let name = Text::new(name);
            all.push((name.clone(), self.service(&name).await?));
        }
        Ok(all)
    }

    /// In the stop phase of a shutdown, the system's own jobs may be queued behind ours.
    pub async fn stop(self, name: &Text, stop_phase: bool) -> Result<()> {
        match UserManager::of(name) {
            Some((manager, unit)) => match manager.order(&["stop"], &unit).await {
                // It has been unloaded, or its manager has gone with the user's last session.
                Err(_)
                    if !self
                        .0
                        .is_active(&Text::new(format!("user@{}.service", manager.0)))
                        .await?
                        || !self.is_active(name).await? =>
                {
                    Ok(())
                }
                result => result,
            },
            None if stop_phase => self.0.stop_out_of_turn(name).await,
            None => self.0.stop(name).await,
        }
    }

    pub async fn start(self, name: &Text) -> Result<()> {
        match UserManager::of(name) {
            Some((manager, unit)) => manager.order(&["start"], &unit).await,
            None => self.0.start(name).await,
        }
    }

    pub async fn kill(self, name: &Text) -> Result<()> {
        match UserManager::of(name) {
            Some((manager, unit)) => manager.order(&["kill", "--signal=KILL"], &unit).await,
            None => self.0.signal(name, "all", Signal::SIGKILL).await,
        }
    }

    async fn describe_systems(self, name: &Text) -> Result<Description> {
        let it = self.0.unit(name).await?;
        let names = |list: Vec<String>| list.into_iter().map(Text::new).collect::<Vec<Text>>();
        let (state, triggered_by) = tokio::try_join!(it.active_state(), it.triggered_by())?;
        let known = Description { triggered_by: names(triggered_by), ..Description::default() }
            .in_state(&state);
        // Most are inactive, and of those only a mount's neighbours and a trigger's service matter.
        if !known.is_active && known.triggered_by.is_empty() && !name.as_str().ends_with(".mount") {
            return Ok(known);
        }
        let (sub_state, is_transient, fragment, conflicts, before, required_by, bound_by, parts) =
            tokio::try_join!(
                it.sub_state(),
                it.transient(),
                it.fragment_path(),
                it.conflicts(),
                it.before(),
                it.required_by(),
                it.bound_by(),
                it.consists_of()
            )?;
        Ok(Description {
            is_transient,
            is_defined: !fragment.is_empty(),
            conflicts_with_shutdown: conflicts.iter().any(|unit| unit == "shutdown.target"),
            has_exited: sub_state == "exited",
            before: names(before),
            dependents: names([required_by, bound_by, parts].concat()),
            ..known
        })
    }
}
