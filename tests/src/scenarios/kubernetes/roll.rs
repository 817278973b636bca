//! Two guests are rebooted in turn, and one is then retired.

use anyhow::{Result, ensure};

use super::super::says;
use super::guest_of;
use crate::kubernetes::{Kubernetes, condition};
use crate::release::Versions;
use crate::roll::{Operator, Seen, is_at};
use crate::site::Site;

pub fn story(site: &Site) -> Result<()> {
    story_with(site, Versions::CURRENT)
}

pub fn story_with(site: &Site, versions: Versions) -> Result<()> {
    let guest = |name: &str| guest_of(site, versions.nodes, name);
    let mut guests = [guest("one")?, guest("two")?];
    let cluster = Kubernetes::start(site)?;
    for (guest, name) in guests.iter_mut().zip(["one", "two"]) {
        cluster.join(guest, name, "")?;
        cluster.configure(
            guest,
            "roll.obey = ['reboot', 'retire']\nroll.reboot_when_required = true",
        )?;
    }
    cluster.until_ready("csi", "two", 1)?;
    cluster.sh("kubectl cordon two")?;
    cluster.apply("tests/kubernetes/web.yaml")?;
    cluster.until_ready("web", "one", 2)?;
    cluster
        .sh("kubectl uncordon two; kubectl label node one zone=b; kubectl label node two zone=c")?;
    cluster.apply("deploy/kubernetes/roll.yaml")?;
    cluster.certify("operator", "/O=node-watcher:roll/CN=operator")?;
    let kubeconfig = site.dir.join("operator.conf");
    let config = format!(
        "orchestrator.kind = 'kubernetes'\nkubernetes.kubeconfig = '{}'",
        kubeconfig.display()
    );
    let (operator, seen) = (Operator::new(site, versions.operator, &config)?, &mut Seen::default());
    let healthy = &|| {
        let pods = [cluster.pods("app=web", "one")?, cluster.pods("app=web", "two")?].concat();
        let live = pods.iter().filter(|it| it["metadata"]["deletionTimestamp"].is_null());
        Ok(live.filter(|it| condition(it, "Ready") == "True").count())
    };
    let forgery = "kubectl --kubeconfig one.conf annotate node two node-watcher/roll-order=x";
    says(&cluster.sh(&format!("! {forgery} 2>&1"))?, "Forbidden")?;

    guests[1].sh("touch /run/reboot-required")?;
    cluster.until_node("two", "its wish", |it| {
        it["metadata"]["labels"]["node-watcher/wants-reboot"] == "true"
    })?;
    let asking = operator.run(0, "reboot --all --when-asked --dry-run")?;
    ensure!(asking.contains("\ntwo ") && !asking.contains("\none "), "{asking}");

    // The limit would let both go, and the domain does not.
    let _driver = operator.start("reboot --all --max 2 --domain zone --min-healthy 3s")?;
    for (number, name) in ["one", "two"].into_iter().enumerate() {
        let roll =
            operator.until("the reboot", &mut guests, seen, healthy, |it| is_at(it, name, "go"))?;
        ensure!(is_at(&roll, "two", "waiting") || is_at(&roll, "one", "passed"), "{roll}");
        operator.until("the boot", &mut guests, seen, healthy, |it| {
            it["done"] == number + 1 || it.to_string().contains("has booted")
        })?;
        operator.until("the return", &mut guests, seen, healthy, |it| it["done"] == number + 1)?;
    }
    ensure!(seen.went_down == [0, 1], "{seen:?}");

    seen.retired.insert(0);
    let _driver = operator.start("retire -l zone=b --min-healthy 3s")?;
    operator.until("the power-off", &mut guests, seen, healthy, |it| is_at(it, "one", "go"))?;
    operator.until("the end", &mut guests, seen, healthy, |it| it["state"] == "finished")?;
    println!("{seen:?}");
    ensure!(cluster.node("one").is_null() && seen.healthy.first() >= Some(&1));
    Ok(())
}
