//! The orchestrator's view in version 1 of state.json.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use facts::claim::Claim;
use facts::text::Text;

use super::convert::{Stored, stored_enum, stored_struct};
use crate::cluster::{
    Attachment, ClusterWorkload, Data, Life, Lineage, Mark, Replacement, StopStage, View,
};
use crate::membership::Membership;
use crate::traffic::{DoneEndpoint, Evidence, Exposure, TrafficPolicy};

stored_struct!(#[derive(Default)] #[serde(default)] MembershipV1 for Membership {
    copied { root: Option<Text>, round: u64, resuming: bool, }
    converted { view: ViewV1, }
    rest: Membership::default()
});

stored_struct!(#[derive(Default)] #[serde(default)] ViewV1 for View {
    copied {
        round: u64,
        schedulable: bool,
        draining: bool,
        excluded: Option<bool>,
        unready: Option<String>,
        agent_silent: bool,
        #[serde(rename = "blind")] incomplete_list: Option<String>,
        warnings: Vec<String>,
    }
    converted {
        mark: Option<MarkV1>,
        #[serde(rename = "tenants")] workloads: Vec<WorkloadV1>,
        attachments: Vec<AttachmentV1>,
    }
});

stored_enum!(MarkV1 for Mark { ThisBoot, EarlierBoot, Superseded, });

stored_struct!(AttachmentV1 for Attachment {
    copied { claim: Claim, in_use: bool, attached: bool, #[serde(rename = "tenants")] workloads: Vec<Text>, }
    converted {}
});

stored_struct!(#[derive(Default)] #[serde(default)] WorkloadV1 for ClusterWorkload {
    copied {
        id: Text,
        name: Text,
        #[serde(rename = "turn")] stage: StopStage,
        stays: bool,
        returns: bool,
        rank: i32,
        objection: Option<String>,
        roll_accepts: bool,
        pinned: Option<String>,
        has_stop_hook: bool,
        surges: bool,
        blocked: Option<String>,
        stranded: bool,
        grace: Duration,
    }
    converted {
        life: LifeV1,
        lineage: Option<LineageV1>,
        data: DataV1,
        replacement: ReplacementV1,
        exposure: ExposureV1,
    }
});

stored_enum!(#[derive(Default)] LifeV1 for Life { Running, Stopping, #[default] Ended, });

stored_struct!(LineageV1 for Lineage {
    copied { namespace: String, kind: String, owner: String, }
    converted {}
});

stored_enum!(#[derive(Default)] DataV1 for Data {
    #[default] None,
    Awaited,
    Copying(to: String),
    Ended(to: String),
    Lost(reason: String),
} stored as {
    Arrived => Ended,
});

stored_enum!(#[derive(Default)] ReplacementV1 for Replacement {
    #[default] None,
    Awaited(state: String),
    Unplaceable(state: String),
    Starting(state: String),
    Healthy(state: String),
    Unhealthy(state: String),
} stored as {
    Failing => Starting,
});

stored_struct!(#[derive(Default)] #[serde(default)] ExposureV1 for Exposure {
    copied {
        #[serde(rename = "kin")] replica_group: String,
        #[serde(rename = "circle")] budget_group: String,
        forwarded: Vec<SocketAddr>,
        gate: Option<bool>,
        delay: Duration,
        deregistered: bool,
        held: bool,
    }
    converted { #[serde(rename = "terms")] policy: TrafficPolicyV1, }
});

stored_struct!(#[derive(Default)] #[serde(default)] TrafficPolicyV1 for TrafficPolicy {
    copied { timeout: Option<Duration>, quiet: Option<Duration>, }
    converted { done: Option<DoneEndpointV1>, }
});

stored_struct!(DoneEndpointV1 for DoneEndpoint {
    copied { port: u16, path: String, }
    converted {}
});

stored_struct!(#[derive(Default)] #[serde(default)] EvidenceV1 for Evidence {
    copied { open: usize, busy: usize, done: bool, quiet: Duration, patterns: BTreeSet<String>, }
    converted {}
});
