//! The `[cloud]` section of the configuration.

use std::str::FromStr;

use facts::words;
use serde::Serialize;
use support::value;
use ureq::http::Uri;

words! {
    ProviderKind {
        Aws = "aws",
        Gce = "gce",
        Azure = "azure",
    }
}

/// docs/configuration.md describes each key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, confique::Config)]
pub struct CloudConfig {
    #[config(deserialize_with = value::word)]
    pub provider: Option<ProviderKind>,
    #[config(deserialize_with = value::parsed)]
    pub endpoint: Option<Endpoint>,
    #[config(deserialize_with = value::name)]
    pub lifecycle_hook: Option<String>,
    #[config(deserialize_with = value::parsed)]
    pub autoscaling_endpoint: Option<Endpoint>,
}

/// A scheme, a host and perhaps a port.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Endpoint(pub(crate) String);

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(given: &str) -> Result<Self, Self::Err> {
        let bare = given.trim_end_matches('/');
        let is_usable = |url: Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url
                    .authority()
                    .is_some_and(|it| !it.host().is_empty() && !it.as_str().contains('@'))
                && url.path_and_query().is_none_or(|it| it == "/")
        };
        match bare.parse().is_ok_and(is_usable) {
            true => Ok(Self(bare.to_owned())),
            false => Err("is not an http:// or https:// URL without a path"),
        }
    }
}
