//! What `drain --volume` has to take out along with its target.

use facts::text::Text;
use facts::volume::{Role, VolumeId};

use super::context::Context;
use crate::storage::volume::Volume;
use crate::survey::Survey;

/// Adds the volumes that are mounted inside a chosen one, or are served from it.
pub fn widen(survey: &Survey, cx: &mut Context<'_>) {
    if cx.scope.only.is_none() {
        return;
    }
    loop {
        let more = cx.world.volumes.ids(|it| {
            it.is_mounted()
                && it.role == Role::Managed
                && !it.orchestrated
                && !cx.scope.is_chosen(&it.storage.id)
                && needs_a_chosen_one(it, cx)
        });
        if more.is_empty() {
            return note_other_needs(survey, cx);
        }
        cx.scope.choose(more);
    }
}

fn needs_a_chosen_one(volume: &Volume, cx: &Context<'_>) -> bool {
    let mut outer = cx.host().volumes().filter(|it| it.is_mounted()).flat_map(|it| &it.points);
    let is_around =
        |outer: &Text| volume.points.iter().any(|it| it.as_path().starts_with(outer.as_path()));
    let providers = cx.scope.providers.iter().filter(|it| it.serves == volume.storage.id);
    outer.any(is_around) || providers.flat_map(|it| &it.needs).any(|id| cx.scope.is_chosen(id))
}

/// A unit that is stopped shows no more what else it uses, and that may be taken out next.
fn note_other_needs(survey: &Survey, cx: &mut Context<'_>) {
    let mut needs: Vec<(Text, &VolumeId)> = Vec::new();
    for (id, holders) in survey.holders.iter().chain(&survey.binds) {
        needs
            .extend(holders.iter().filter_map(|it| Some((it.workload.as_ref()?.stop_name()?, id))));
    }
    for (id, units) in &survey.dependents {
        needs.extend(units.iter().map(|unit| (unit.clone(), id)));
    }
    for (unit, id) in needs.into_iter().filter(|(_, id)| !cx.scope.is_chosen(id)) {
        // Starting one that requires it would start it too.
        let known = cx.scope.units.get(&unit).into_iter();
        let later = known.flat_map(|it| it.dependents.iter().chain(&it.stops_first));
        for unit in later.cloned().chain([unit.clone()]) {
            cx.undo.needs.entry(unit).or_default().insert(id.clone());
        }
    }
}
