//! One controller's way to the API and to the BMCs. Requests are slow, fail, or lose their answers.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use tokio::time::sleep;

use super::world::{State, World, claim};
use crate::fence::agent::{Identity, Inspection, PowerSwitch};
use crate::fence::messages::{Answer, Request};
use crate::fence::platform::FencePlatform;
use crate::fence::record::{Fence, Fences, Machine, Step, Volume};
use crate::member::{LeftoverAttachments, Level, Member};
use crate::node_record::NodeRecord;
use crate::platform::Platform;
use crate::surge::Ending;

pub type Shared = Arc<Mutex<World>>;

pub struct Link {
    pub world: Shared,
    pub cut_off_until: Cell<u64>,
    /// Until that second, its watch shows this list and no error.
    pub stalled: RefCell<(u64, Vec<Member>)>,
}

pub struct Bmcs(pub Shared);

fn number(id: &str) -> usize {
    id.parse().unwrap()
}

impl Link {
    async fn call<T>(&self, work: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        let delay = || {
            let mut world = self.world.lock().unwrap();
            Duration::from_millis(if world.rarely(30) { world.below(1500) } else { 5 })
        };
        sleep(delay()).await;
        let is_reachable = {
            let world = self.world.lock().unwrap();
            world.now() >= world.api_down_until.max(self.cut_off_until.get())
        };
        if !is_reachable {
            sleep(Duration::from_secs(10)).await;
            bail!("no answer");
        }
        let result = work(&mut self.world.lock().unwrap());
        sleep(delay()).await;
        ensure!(!self.world.lock().unwrap().rarely(600), "the answer is lost");
        result
    }
}

impl Platform for &Link {
    async fn lead(&self, candidate: &str) -> Result<bool> {
        self.call(|world| {
            let (holder, renewed) = &world.lease;
            let wins = holder == candidate || holder.is_empty() || world.now() > renewed + 15;
            if wins {
                world.lease = (candidate.to_owned(), world.now());
            }
            Ok(wins)
        })
        .await
    }

    async fn node_records(&self) -> Result<BTreeMap<String, Result<NodeRecord>>> {
        self.call(|it| {
            Ok(it.node_records.iter().map(|(id, it)| (id.clone(), Ok(it.clone()))).collect())
        })
        .await
    }

    async fn store(&self, id: &str, record: Option<&NodeRecord>) -> Result<()> {
        self.world.lock().unwrap().node_records.insert(id.to_owned(), record.unwrap().clone());
        Ok(())
    }

    async fn members(&self) -> Result<Vec<Member>> {
        sleep(Duration::from_secs(1)).await;
        let (world, mut stalled) = (self.world.lock().unwrap(), self.stalled.borrow_mut());
        let is_cut_off = world.now() < world.api_down_until.max(self.cut_off_until.get());
        if world.now() >= stalled.0 && !is_cut_off || stalled.1.is_empty() {
            stalled.1 = world.nodes.iter().map(|it| it.member.clone()).collect();
        }
        Ok(stalled.1.clone())
    }

    async fn leftovers(&self, member: &Member) -> Result<LeftoverAttachments> {
        let has_work = self.world.lock().unwrap().nodes[number(&member.id)].has_volume;
        Ok(LeftoverAttachments { has_work, ..LeftoverAttachments::default() })
    }

    async fn set_level(&self, member: &Member, level: Level, _: &str) -> Result<()> {
        self.call(|world| {
            let (now, number) = (world.now(), number(&member.id));
            ensure!(world.nodes[number].member.version == member.version, "it has changed");
            ensure!(!world.refuses_marks, "refused");
            world.nodes[number].mark(level);
            if level == Level::Freed {
                world.require(!world.nodes[number].is_writer, "never two writers", number);
                world.freed.push((now, number));
            }
            Ok(())
        })
        .await
    }

    async fn is_cleared(&self, member: &Member, _: &[String]) -> Result<bool> {
        let node = &self.world.lock().unwrap().nodes[number(&member.id)];
        Ok(!node.has_volume || node.member.level != Level::Freed || node.member.up)
    }

    async fn tend_surges(&self) -> Result<Vec<Ending>> {
        std::future::pending().await
    }

    async fn warn(&self, _: &Member, reason: &'static str, _: &str) {
        self.world.lock().unwrap().warnings.insert(reason);
    }
}

impl FencePlatform for &Link {
    async fn fences(&self) -> Result<(Fences, String)> {
        self.call(|world| Ok((world.fences.0.clone(), world.fences.1.to_string()))).await
    }

    async fn store_fences(&self, fences: &Fences, version: &str) -> Result<String> {
        self.call(|world| {
            ensure!(world.fences.1.to_string() == version, "another has written it");
            let seeking = fences.fences.iter().filter(|it| it.is_seeking_proof()).count();
            world.require(seeking <= world.config.fence.max_concurrent, "the limit at one time", 0);
            let stored = Fences::parse(Some(&serde_json::to_string(fences)?))?;
            world.fences = (stored, world.fences.1 + 1);
            Ok(world.fences.1.to_string())
        })
        .await
    }

    async fn read_again(&self, member: &Member) -> Result<Member> {
        self.call(|world| Ok(world.nodes[number(&member.id)].member.clone())).await
    }

    async fn movable_volumes(&self, member: &Member) -> Result<Vec<Volume>> {
        let volume = Volume { claim: claim(), ..Volume::default() };
        self.call(|it| {
            Ok(Vec::from_iter(it.nodes[number(&member.id)].has_volume.then_some(volume)))
        })
        .await
    }

    async fn ask_daemon(&self, member: &Member, request: Option<&Request>) -> Result<()> {
        self.call(|world| {
            let number = number(&member.id);
            // The daemon ignores a request about an earlier heartbeat.
            let heartbeat = &world.nodes[number].member.heartbeat.as_ref().unwrap().last;
            if request.is_some_and(|it| it.evacuate_within.is_some() && it.heartbeat == *heartbeat)
            {
                world.act_on(number);
            }
            world.nodes[number].request = request.cloned();
            Ok(())
        })
        .await
    }

    async fn daemons_answer(&self, member: &Member) -> Result<Option<Answer>> {
        self.call(|world| Ok(world.nodes[number(&member.id)].answer.clone())).await
    }

    async fn remove_workloads(&self, fence: &Fence) -> Result<()> {
        self.call(|world| {
            let number = number(&fence.machine.id);
            let node = &mut world.nodes[number];
            if node.member.level == Level::Freed {
                node.has_volume = false;
                world.require(!world.nodes[number].is_writer, "never two writers", number);
            }
            Ok(())
        })
        .await
    }

    async fn is_detached(&self, fence: &Fence) -> Result<bool> {
        self.call(|world| Ok(!world.nodes[number(&fence.machine.id)].has_volume)).await
    }

    async fn running_elsewhere(&self, _: &Fence) -> Result<Option<Vec<String>>> {
        self.call(|_| Ok(Some(vec!["another".to_owned()]))).await
    }

    async fn announce(&self, _: &str, step: Step, _: &str) {
        self.world.lock().unwrap().steps.insert(step);
    }
}

impl Bmcs {
    /// Waits for as long as a BMC takes, which may be longer than the agent is given.
    async fn reach(&self) -> Result<()> {
        let is_late = self.0.lock().unwrap().rarely(6);
        sleep(Duration::from_millis(if is_late { 20_000 } else { 700 })).await;
        ensure!(!is_late, "no answer");
        Ok(())
    }

    async fn is_off(&self, machine: &Machine) -> Result<bool> {
        let state = self.0.lock().unwrap().nodes[number(&machine.id)].state;
        self.reach().await.map(|()| matches!(state, State::Off | State::Suspended))
    }
}

#[async_trait]
impl PowerSwitch for Bmcs {
    async fn inspect(&self, machine: &Machine) -> Result<Inspection> {
        Ok(Inspection { is_off: self.is_off(machine).await?, identity: Identity::Guid })
    }

    async fn switch_off(&self, machine: &Machine) -> Result<()> {
        self.0.lock().unwrap().order_off(number(&machine.id));
        // An order whose answer is late may have been carried out all the same.
        let answered = self.reach().await;
        {
            let mut world = self.0.lock().unwrap();
            if !world.rarely(5) && !world.ignores_off {
                world.cut_power(number(&machine.id));
            }
        }
        answered?;
        ensure!(self.is_off(machine).await?, "it is still on");
        Ok(())
    }

    async fn switch_on(&self, machine: &Machine) -> Result<()> {
        self.reach().await.map(|()| self.0.lock().unwrap().power_on(number(&machine.id)))
    }
}
