//! Which overlays have a layer in a directory.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use facts::text::Text;

use super::mounts::Mount;

/// By each layer, the places of its overlays in the list of mounts that this was made from.
#[derive(Debug, Default)]
pub struct Overlays(BTreeMap<PathBuf, Vec<usize>>);

impl Overlays {
    pub fn of<'a>(mounts: impl Iterator<Item = &'a Mount>) -> Self {
        let mut layers: BTreeMap<Text, Vec<usize>> = BTreeMap::new();
        for (at, mount) in mounts.enumerate() {
            mount.layers().into_iter().for_each(|layer| layers.entry(layer).or_default().push(at));
        }
        let mut overlays = Self::default();
        for (layer, places) in layers {
            overlays.0.entry(layer.as_path().to_owned()).or_default().extend(places);
        }
        overlays
    }

    /// Those that have a layer at or below one of the directories, in the order of the list.
    pub fn below(&self, directories: &[Text]) -> Vec<usize> {
        let below = |directory: &Text| {
            let from = (Bound::Included(directory.as_path()), Bound::Unbounded);
            let layers = self.0.range::<Path, _>(from);
            Vec::from_iter(layers.take_while(|(layer, _)| layer.starts_with(directory.as_path())))
        };
        in_order(directories.iter().flat_map(below).map(|(_, places)| places))
    }

    /// Those that have a layer of which `is_it` holds, in the order of the list.
    pub fn with(&self, is_it: impl Fn(&Path) -> bool) -> Vec<usize> {
        in_order(self.0.iter().filter(|(layer, _)| is_it(layer)).map(|(_, places)| places))
    }
}

fn in_order<'a>(places: impl Iterator<Item = &'a Vec<usize>>) -> Vec<usize> {
    let mut all: Vec<usize> = places.flatten().copied().collect();
    all.sort_unstable();
    all.dedup();
    all
}
