//! Annotations whose value is JSON, with a version first.

use std::time::SystemTime;

use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// It is written as 1, and no other number is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct Version;

impl From<Version> for u32 {
    fn from(_: Version) -> Self {
        1
    }
}

impl TryFrom<u32> for Version {
    type Error = &'static str;

    fn try_from(number: u32) -> Result<Self, Self::Error> {
        if number == 1 { Ok(Self) } else { Err("an unknown version") }
    }
}

/// None if it is missing, or cannot be read.
pub fn read<T: DeserializeOwned>(object: &impl Resource, name: &str) -> Option<T> {
    serde_json::from_str(object.annotations().get(name)?).ok()
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
