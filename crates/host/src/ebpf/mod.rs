//! Loads the probes. Each may fail alone; the daemon goes on with those that it has.

pub mod btf;
mod iterators;
mod layout;
mod reader;
mod ring;

use anyhow::{Context, Result, ensure};
use aya::programs::{BtfTracePoint, FEntry, FExit, Iter, RawTracePoint};
use aya::{Ebpf, EbpfLoader, Endianness};
use bytemuck::Zeroable;
use facts::text::one_line;

use btf::{Btf, BtfError};
use layout::TaskOffsets;

pub use layout::Reference;
pub use reader::KernelReader;
pub use ring::{Ring, Signal};

/// Built by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("probes.o");
pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

const PROCESS_PROBES: [(&str, &str); 5] = [
    ("on_exit", "sched_process_exit"),
    ("on_move", "cgroup_attach_task"),
    ("on_rename", "task_rename"),
    ("on_exec", "sched_process_exec"),
    ("on_fork", "sched_process_fork"),
];

/// The probes, or for each the reason why it is missing.
pub struct Probes {
    pub processes: Result<(), String>,
    pub superblocks: Result<(), String>,
    /// Who mounts, and who unmounts lazily.
    pub mounts: Result<(), String>,
    pub openers: Result<KernelReader, String>,
    pub ring: Option<Ring>,
    /// Dropping this detaches them.
    _loaded: Option<Ebpf>,
}

impl Probes {
    pub fn none(reason: &str) -> Self {
        Self {
            processes: Err(reason.to_owned()),
            superblocks: Err(reason.to_owned()),
            mounts: Err(reason.to_owned()),
            openers: Err(reason.to_owned()),
            ring: None,
            _loaded: None,
        }
    }

    /// Loads and attaches everything. Needs a tokio runtime.
    pub fn attach() -> Self {
        Self::try_attach().unwrap_or_else(|error| Self::none(&explain(error)))
    }

    /// Loads only the opener probe, which attaches to nothing.
    pub fn reader_only() -> Self {
        let unused = Self::none("not loaded");
        match Object::load() {
            Ok(mut object) => {
                let openers = object.load_reader().map_err(explain);
                Self { openers, _loaded: Some(object.ebpf), ..unused }
            }
            Err(_) => unused,
        }
    }

    fn try_attach() -> Result<Self> {
        let mut object = Object::load()?;
        let ring = Ring::new(&mut object.ebpf)?;
        Ok(Self {
            processes: object.attach_processes().map_err(explain),
            superblocks: object.attach_superblocks().map_err(explain),
            mounts: object.attach_mounts().map_err(explain),
            openers: object.load_reader().map_err(explain),
            ring: Some(ring),
            _loaded: Some(object.ebpf),
        })
    }
}

/// A verifier's log can run to many kilobytes.
fn explain(error: anyhow::Error) -> String {
    one_line(error).chars().take(300).collect()
}

struct Object {
    ebpf: Ebpf,
    btf: aya::Btf,
    /// Whether each probe's offsets were found.
    task: Result<(), String>,
    superblock: Result<(), String>,
    references: Result<(), String>,
    reader: Result<reader::Offsets, BtfError>,
}

impl Object {
    fn load() -> Result<Self> {
        let bytes = std::fs::read(KERNEL_BTF).with_context(|| format!("reading {KERNEL_BTF}"))?;
        let fields = Btf::parse(&bytes)?;
        let (task, task_found) = or_zeros(task_offsets(&fields));
        let reader = reader::Offsets::find(&fields);
        let superblock = fields
            .offset("super_block", "s_dev")
            .and_then(|device| Ok([device, fields.offset("vfsmount", "mnt_sb")?]));
        let ([device, of_mount], device_found) = or_zeros(superblock);
        let (reference, references) = or_zeros(iterators::offsets(&fields));
        let btf = aya::Btf::parse(&bytes, Endianness::default())?;
        let ebpf = EbpfLoader::new()
            .btf(Some(&btf))
            .override_global("TASK", bytemuck::bytes_of(&task), true)
            .override_global("SUPERBLOCK_DEVICE", &device, true)
            .override_global("MOUNT_SUPERBLOCK", &of_mount, true)
            .override_global("REFERENCE", bytemuck::bytes_of(&reference), true)
            .load(OBJECT)
            .context("loading the probes")?;
        Ok(Self { ebpf, btf, task: task_found, superblock: device_found, references, reader })
    }

    fn attach_processes(&mut self) -> Result<()> {
        self.task.clone().map_err(anyhow::Error::msg)?;
        ensure!(
            crate::procfs::sees_every_process(),
            "the daemon is not in the host's PID namespace"
        );
        let attached = PROCESS_PROBES.iter().try_for_each(|(name, tracepoint)| {
            let program: &mut BtfTracePoint = program(&mut self.ebpf, name)?.try_into()?;
            program.load(tracepoint, &self.btf).with_context(|| format!("loading {name}"))?;
            program.attach().with_context(|| format!("attaching to {tracepoint}")).map(drop)
        });
        if attached.is_err() {
            // Some without the others would tell half a story.
            for (name, _) in PROCESS_PROBES {
                let program: &mut BtfTracePoint = program(&mut self.ebpf, name)?.try_into()?;
                let _ = program.unload();
            }
        }
        attached
    }

    fn attach_superblocks(&mut self) -> Result<()> {
        self.superblock.clone().map_err(anyhow::Error::msg)?;
        let program: &mut FExit = program(&mut self.ebpf, "on_superblock_end")?.try_into()?;
        program.load("generic_shutdown_super", &self.btf).context("loading the fexit probe")?;
        program.attach().context("attaching the fexit probe").map(drop)
    }

    fn attach_mounts(&mut self) -> Result<()> {
        self.superblock.clone().map_err(anyhow::Error::msg)?;
        for (name, function) in
            [("on_mount", "security_sb_kern_mount"), ("on_unmount", "security_sb_umount")]
        {
            let program: &mut FEntry = program(&mut self.ebpf, name)?.try_into()?;
            program.load(function, &self.btf).context("loading the fentry probe")?;
            program.attach().context("attaching the fentry probe")?;
        }
        Ok(())
    }

    fn load_reader(&mut self) -> Result<KernelReader> {
        let offsets = self.reader.clone()?;
        // Without them, a scan reads every process in /proc.
        let iterators = self.load_iterators().ok();
        let program: &mut RawTracePoint = program(&mut self.ebpf, "read_field")?.try_into()?;
        program.load().context("loading the opener probe")?;
        Ok(KernelReader::new(program.info()?.id(), offsets, iterators))
    }

    /// Returns the ids of their programs.
    fn load_iterators(&mut self) -> Result<[u32; 3]> {
        self.references.clone().map_err(anyhow::Error::msg)?;
        let mut ids = [0; 3];
        for (id, (name, walked)) in ids.iter_mut().zip(iterators::PROGRAMS) {
            let program: &mut Iter = program(&mut self.ebpf, name)?.try_into()?;
            program.load(walked, &self.btf)?;
            *id = program.info()?.id();
        }
        Ok(ids)
    }
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut aya::programs::Program> {
    ebpf.program_mut(name).with_context(|| format!("the object has no program {name}"))
}

fn or_zeros<T: Zeroable>(offsets: Result<T, BtfError>) -> (T, Result<(), String>) {
    match offsets {
        Ok(offsets) => (offsets, Ok(())),
        Err(error) => (T::zeroed(), Err(error.to_string())),
    }
}

fn task_offsets(btf: &Btf) -> Result<TaskOffsets, BtfError> {
    let task = |field: &'static str| btf.offset("task_struct", field);
    Ok(TaskOffsets {
        pid: task("pid")?,
        tgid: task("tgid")?,
        start_boottime: task("start_boottime")?,
        real_parent: task("real_parent")?,
        group_leader: task("group_leader")?,
        comm: task("comm")?,
        cgroups: task("cgroups")?,
        signal: task("signal")?,
        signal_live: btf.offset("signal_struct", "live")?,
    })
}
