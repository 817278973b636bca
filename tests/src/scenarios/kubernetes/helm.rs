//! The chart on two nodes, from the README's command to `helm uninstall`. `one` has no node-watcher
//! and a read-only /usr; `two` has one of its own.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::super::{has_last_write, is_locked, items, says};
use super::{has_taint, start_db};
use crate::guest::Guest;
use crate::kubernetes::{HELM, KUBELET, Kubernetes, condition};
use crate::site::Site;
use crate::wait_for;

pub const IMAGE: &str = "node-watcher-image.tar";
const UPGRADE: &str =
    "helm upgrade node-watcher deploy/helm/node-watcher -n node-watcher --reuse-values";

pub struct Operator<'a> {
    pub cluster: Kubernetes<'a>,
}

pub fn story(site: &Site) -> Result<()> {
    let programs = [KUBELET.find(&site.lab.cache)?, site.lab.programs.join(IMAGE)];
    let (mut one, mut two) = (site.guest("one", &programs)?, site.guest("two", &programs)?);
    let it = Operator { cluster: Kubernetes::start(site)? };
    let _proxy = it.cluster.serve_pods()?;
    one.sh("systemctl start node-watcher multi-user.target; node-watcher uninstall
            rm -r /usr/bin/node-watcher /var/lib/node-watcher /run/node-watcher /etc/node-watcher
            mount --bind /usr /usr; mount -o remount,bind,ro /usr")?;
    for (guest, name) in [(&mut one, "one"), (&mut two, "two")] {
        it.join(guest, name)?;
    }
    let readme = std::fs::read_to_string(site.lab.checkout.join("README.md"))?;
    let install = readme
        .lines()
        .find(|line| line.starts_with("helm install"))
        .context("the README has no `helm install`")?;
    it.sh(&format!(
        "{} --set controller.config.return_timeout=10s",
        install.replace("REGISTRY", "lab.test")
    ))?;
    it.until_agents_are_ready()?;
    one.sh("test -x /opt/bin/node-watcher; test ! -e /usr/local/bin/node-watcher")?;
    two.sh("test ! -e /usr/local/bin/node-watcher; grep kubernetes /etc/node-watcher/config.d/50-helm.toml")?;
    says(
        &it.sh("kubectl -n node-watcher logs -l app=node-watcher-agent --tail=50")?,
        "started: kubernetes orchestrator, enforce mode",
    )?;
    start_db(&it.cluster, true)?;
    it.cluster.sh("kubectl uncordon two")?;

    it.plugin(&mut one)?;
    it.changes(&mut one)?;
    it.upgrade_during_a_shutdown(&mut one)?;
    ensure!(it.cluster.attacher.moves().iter().any(|it| it.detached_clean == Some(true)));
    one.power_on()?;
    it.until_agents_are_ready()?;
    it.cluster.until_node("one", "back in service", |it| {
        it["spec"]["unschedulable"].is_null() && !has_taint(it, "/shutdown")
    })?;
    it.controller_frees_a_volume(&mut two)?;

    let said = it.sh("helm uninstall node-watcher -n node-watcher --wait 2>&1")?;
    for words in [
        "one: the program and its units are removed",
        "two: left as it is",
        "two: keeps the controller's taints",
        "Kept: each node's key",
    ] {
        says(&said, words)?;
    }
    ensure!(has_taint(&it.cluster.node("two"), "/out-of-service") && !is_locked(&mut one)?);
    one.until("! pgrep -x node-watcher")?;
    one.sh("test ! -e /opt/bin/node-watcher; test -s /var/lib/node-watcher/facts.log; test -s /var/lib/node-watcher/key.json
            test -z \"$(find /etc/systemd /etc/node-watcher -name '*node-watcher.*' -o -name '*helm*')\"")?;
    ensure!(it.sh("kubectl get validatingwebhookconfigurations -o name")?.is_empty());
    let drains = one.journal().events("drain-started").len();
    one.sh("systemctl poweroff")?;
    ensure!(one.until_off()?.events("drain-started").len() == drains, "a power-off is still held");
    Ok(())
}

impl Operator<'_> {
    /// Joins a guest to the cluster, and gives its containerd the image.
    pub fn join(&self, guest: &mut Guest, name: &str) -> Result<()> {
        self.cluster.join_for_pods(guest, name)?;
        let import = "ctr -n k8s.io images import --base-name lab.test/node-watcher";
        guest.sh(&format!("{import} /usr/local/bin/{IMAGE}")).map(drop)
    }

    /// As at an operator's machine, in a checkout, with helm and the plugin on the PATH.
    pub fn sh(&self, script: &str) -> Result<String> {
        let site = self.cluster.site;
        self.cluster.sh(&format!(
            "mkdir -p bin; ln -sf '{}' bin; ln -sf '{}' bin/kubectl-node_watcher; ln -sfn '{}/deploy' deploy
             export PATH=$PWD/bin:$PATH KUBECONFIG=$PWD/admin.conf HOME=$PWD\n{script}",
            HELM.find(&site.lab.cache)?.display(),
            site.program("node-watcher"),
            site.lab.checkout.display()
        ))
    }

    /// kubectl finds a plugin only if its name comes before any flag.
    fn ask(&self, arguments: &str) -> Result<String> {
        let kubectl = self.cluster.kubectl.display();
        let said = self.sh(&format!(
            "'{kubectl}' node-watcher {arguments} 2>&1 && echo exit 0 || echo exit $?"
        ))?;
        println!("$ kubectl node-watcher {arguments}\n{said}");
        Ok(said)
    }

    fn agent(&self, node: &str) -> Result<Value> {
        Ok(self.cluster.pods("app=node-watcher-agent", node)?.pop().unwrap_or_default())
    }

    pub fn until_agents_are_ready(&self) -> Result<()> {
        self.sh("kubectl -n node-watcher rollout status daemonset/agent --timeout=240s")?;
        ["one", "two"]
            .iter()
            .try_for_each(|node| self.cluster.until_ready("node-watcher-agent", node, 1).map(drop))
    }

    fn plugin(&self, one: &mut Guest) -> Result<()> {
        let status = self.ask("status")?;
        let row = |text: &str, node: &str| {
            text.lines()
                .find(|it| it.starts_with(node))
                .unwrap_or_default()
                .split_whitespace()
                .collect::<Vec<&str>>()
                .join(" ")
        };
        ensure!(
            row(&status, "one")
                == concat!("one ", env!("CARGO_PKG_VERSION"), " armed 5m 1 in use - -")
                && row(&status, "two").contains("armed 5m 0 in use"),
            status
        );
        ensure!(row(&self.ask("rehearse")?, "one").starts_with("one clean 2 1"));
        let short = self.ask("rehearse --deadline 20s --strict")?;
        ensure!(
            short.lines().nth(1).is_some_and(|it| it.starts_with("one"))
                && short.ends_with("exit 1"),
            short
        );
        ensure!(row(&short, "two").starts_with("two clean"), short);
        says(&short, "default/db-0 may take 30s to stop")?;
        ensure!(one.journal().events("drain-started").is_empty());
        says(&self.ask("doctor one")?, "This node is protected")?;
        says(&self.ask("facts may-detach one --serial none")?, "exit 3")?;

        // RBAC decides, and no pod can reach the port.
        self.cluster.certify("operator", "/O=node-watcher:operators/CN=operator")?;
        self.cluster.certify("viewer", "/CN=viewer")?;
        self.sh("kubectl create clusterrole lister --verb=get,list --resource=pods,nodes; kubectl create clusterrolebinding lister --clusterrole=lister --user=viewer")?;
        says(
            &self.ask("--kubeconfig viewer.conf drain two")?,
            "needs get and create on pods/portforward",
        )?;
        let address = self.agent("one")?["status"]["podIP"].as_str().unwrap_or_default().to_owned();
        one.sh_exits(7, &format!("curl -s {address}:9915 || curl -s 127.0.0.1:9915"))?;
        says(
            &one.sh(&format!("curl -sS {address}:9916/metrics"))?,
            "node_watcher_hold_state{state=\"armed\"} 1",
        )?;
        says(&self.ask("--kubeconfig operator.conf drain two")?, "ended: drained")?;
        says(&self.ask("--kubeconfig operator.conf resume two")?, "back in service")?;
        says(&self.ask("--kubeconfig operator.conf report two")?, "Longest")
    }

    /// A deleted pod restarts nothing, bad settings leave the daemon running, and a bypass shows.
    fn changes(&self, one: &mut Guest) -> Result<()> {
        let daemon =
            |one: &mut Guest| one.sh("systemctl show -p MainPID -p InvocationID node-watcher");
        let before = daemon(one)?;
        self.sh("kubectl -n node-watcher delete pod -l app=node-watcher-agent --field-selector spec.nodeName=one")?;
        self.until_agents_are_ready()?;
        one.sh("/opt/bin/node-watcher bypass --reason test")?;
        wait_for("the pod to be unready", || {
            Ok((condition(&self.agent("one")?, "Ready") == "False").then_some(()))
        })?;
        one.sh("/opt/bin/node-watcher resume")?;
        self.until_agents_are_ready()?;
        self.sh(&format!("{UPGRADE} --set config.shutdown.deadline=soon"))?;
        let log = wait_for("the refusal", || {
            Ok(self
                .sh("kubectl -n node-watcher logs -l app=node-watcher-agent")
                .ok()
                .filter(|it| it.contains("so the host stays as it was")))
        })?;
        says(&log, "50-helm.toml:3: shutdown.deadline")?;
        ensure!(daemon(one)? == before && is_locked(one)?);
        self.sh("helm rollback node-watcher -n node-watcher")?;
        self.until_agents_are_ready()?;
        ensure!(daemon(one)? == before);
        Ok(())
    }

    fn upgrade_during_a_shutdown(&self, one: &mut Guest) -> Result<()> {
        one.mount_data()?;
        one.sh("systemd-run -u writer -p KillMode=mixed -p TimeoutStopSec=5min -p 'ExecStop=/bin/sh -c \"until test -e /run/go; do sleep 1; done\"' slow-writer /srv/data/log 1")?;
        one.until("test -s /srv/data/log")?;
        one.sh("systemctl poweroff")?;
        let starts = one.until_events("drain-started", 1)?.events("started").len();
        self.sh(&format!("{UPGRADE} --set config.facts.keep=3000"))?;
        one.until_events("started", starts + 1)?;
        one.sh("grep 'keep = 3000' /etc/node-watcher/config.d/50-helm.toml; touch /run/go")?;
        let journal = one.until_off()?;
        ensure!(
            journal.events("drain-started").len() == 1
                && journal.event("drain-finished")?.at() < journal.going_down()?.at()
        );
        ensure!(super::fact(&self.cluster.node("one"))["outcome"] == "drained");
        has_last_write(&one.disk)
    }

    /// `two` has the volume now, and never returns from a reboot that keeps it attached.
    fn controller_frees_a_volume(&self, two: &mut Guest) -> Result<()> {
        self.cluster.until_ready("db", "two", 1)?;
        self.cluster.until_ready("node-watcher-controller", "one", 1)?;
        let moves = self.cluster.attacher.moves().len();
        two.configure("shutdown.on_reboot = 'keep'")?;
        two.sh("systemctl reboot")?;
        two.until_going_down()?;
        two.qemu.cut_power()?;
        ensure!(
            self.cluster
                .until_move("the detach", moves, |it| it.detached_clean.is_some())?
                .detached_clean
                == Some(true)
        );
        self.cluster.until_ready("db", "one", 1)?;
        let rehearsed: Value =
            serde_json::from_str(self.ask("rehearse --json")?.lines().next().unwrap_or_default())?;
        ensure!(items(&rehearsed["nodes"])[0]["outlook"] == "unknown");
        Ok(())
    }
}
