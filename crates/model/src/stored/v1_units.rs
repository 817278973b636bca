//! Units, their owners and providers in version 1 of state.json.

use facts::process::ProcessId;
use facts::text::Text;
use facts::volume::VolumeId;
use facts::workload::Workload;
use serde::{Deserialize, Serialize};

use super::convert::{Stored, stored_enum, stored_struct};
use crate::provider::{Provider, ProviderKind};
use crate::unit::{Container, Export, Owner, Runtime, Unit};

stored_struct!(UnitV1 for Unit {
    copied {
        active: bool,
        restartable: bool,
        // Version 0.1.0 had timers and paths here too. They are stopped and started as sockets are.
        #[serde(rename = "triggers")] sockets: Vec<Text>,
        #[serde(default, rename = "first_triggers")] triggers: Vec<Text>,
        dependents: Vec<Text>,
        before: Vec<Text>,
        #[serde(default)] stops_first: Vec<Text>,
        #[serde(default)] before_mounts: Vec<Text>,
    }
    converted { #[serde(default)] owner: OwnerV1, }
});

#[derive(Debug, Default, Serialize, Deserialize)]
enum OwnerV1 {
    #[default]
    Systemd,
    Swap(Text),
    Runtime(ContainerV1),
    NfsServer(Vec<ExportV1>),
    NfsExports(Vec<ExportV1>),
}

impl Stored for OwnerV1 {
    type Runtime = Owner;

    fn save(owner: &Owner) -> Self {
        match owner {
            Owner::Systemd => Self::Systemd,
            Owner::Swap(file) => Self::Swap(file.clone()),
            Owner::Runtime(container) => Self::Runtime(Stored::save(container)),
            Owner::NfsServer(exports) => Self::NfsServer(Stored::save(exports)),
            Owner::NfsExports(exports) => Self::NfsExports(Stored::save(exports)),
        }
    }

    fn load(self) -> Owner {
        match self {
            Self::Systemd => Owner::Systemd,
            Self::Swap(file) => Owner::Swap(file),
            Self::Runtime(container) => Owner::Runtime(container.load()),
            Self::NfsServer(exports) => Owner::NfsServer(exports.load()),
            Self::NfsExports(exports) => Owner::NfsExports(exports.load()),
        }
    }
}

stored_struct!(ContainerV1 for Container {
    copied {
        uid: u32,
        namespace: Text,
        id: Text,
        name: Text,
        init: ProcessId,
        run_by: Option<Text>,
        starts_at_boot: bool,
    }
    converted { runtime: RuntimeV1, }
});

stored_enum!(RuntimeV1 for Runtime { Docker, Podman, Containerd, });

stored_struct!(ExportV1 for Export {
    copied { path: Text, client: Text, options: Text, }
    converted {}
});

stored_struct!(ProviderV1 for Provider {
    copied {
        serves: VolumeId,
        process: Option<ProcessId>,
        workload: Option<Workload>,
        unit: Option<Text>,
        needs: Vec<VolumeId>,
    }
    converted { kind: ProviderKindV1, }
});

stored_enum!(ProviderKindV1 for ProviderKind {
    FuseServer { is_its_unit: bool },
    Client,
    Server,
    Automount,
    Autofs,
    Image { file: Text, options: Option<Text> },
});
