//! The names of the keys, in the order of their declaration.

use std::sync::LazyLock;

use confique::Config;
use confique::meta::{FieldKind, LeafKind, Meta};
use serde_json::Value;

use super::sections::Sections;

pub struct Key {
    /// As between the brackets: that of a section within another has a dot.
    pub section: String,
    pub field: &'static str,
    /// `SECTION.FIELD`
    pub name: String,
    /// It has no default, whatever `config show` prints for it.
    pub is_optional: bool,
}

pub static KEYS: LazyLock<Vec<Key>> = LazyLock::new(|| keys_of("", &Sections::META));

fn keys_of(section: &str, meta: &'static Meta) -> Vec<Key> {
    let mut keys = Vec::new();
    for field in meta.fields {
        let name = format!("{section}.{}", field.name).trim_start_matches('.').to_owned();
        match field.kind {
            FieldKind::Nested { meta } => keys.extend(keys_of(&name, meta)),
            FieldKind::Leaf { kind, .. } => keys.push(Key {
                section: section.to_owned(),
                field: field.name,
                name,
                is_optional: matches!(kind, LeafKind::Optional),
            }),
        }
    }
    keys
}

impl Key {
    /// `config` is what `Config::to_json` gives.
    pub fn value_in<'a>(&self, config: &'a Value) -> &'a Value {
        self.name.split('.').fold(config, |within, name| &within[name])
    }
}
