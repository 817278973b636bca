//! A real Nomad cluster at a site: a server and a spare client beside the guests, with ACLs on.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::disk::Disk;
use crate::guest::Guest;
use crate::release::Version;
use crate::shell::{Process, output};
use crate::site::{ADDRESS, Site};
use crate::tools::Tool;
use crate::wait_for;

pub const TOOL: Tool =
    Tool { program: "nomad", package: "nomad", version: "1.11", ask: &["--version"] };
/// The oldest version that is supported.
pub const OLDEST: Tool = Tool { version: "1.9", ..TOOL };
const COMMON: &str = include_str!("../nomad/common.hcl");
const MANAGEMENT: &str = "00000000-0000-4000-8000-000000000001";
/// The files of mutual TLS, as Nomad names them.
const CLI: [&str; 3] = ["nomad-agent-ca.pem", "global-cli-nomad.pem", "global-cli-nomad-key.pem"];

pub struct Nomad<'a> {
    pub site: &'a Site<'a>,
    program: PathBuf,
    tls: bool,
    server: Option<Process>,
    _spare: Option<Process>,
    /// A token with the policy that is shipped.
    pub token: String,
}

impl<'a> Nomad<'a> {
    /// The spare client takes no work until it is made eligible.
    pub fn start(site: &'a Site<'a>, tls: bool) -> Result<Self> {
        Self::start_version(site, &TOOL, tls)
    }

    pub fn start_version(site: &'a Site<'a>, tool: &Tool, tls: bool) -> Result<Self> {
        // An emulated guest can be slow with its heartbeats.
        Self::start_with(site, tool, tls, "1m")
    }

    pub fn start_with_default_heartbeats(site: &'a Site<'a>) -> Result<Self> {
        Self::start_with(site, &TOOL, false, "10s")
    }

    fn start_with(site: &'a Site<'a>, tool: &Tool, tls: bool, grace: &str) -> Result<Self> {
        let program = tool.find(&site.lab.cache)?;
        let mut nomad =
            Self { site, program, tls, server: None, _spare: None, token: String::new() };
        nomad.sh(&format!(
            "nomad tls ca create; nomad tls cert create -cli; nomad tls cert create -client
             nomad tls cert create -server -additional-ipaddress {ADDRESS}"
        ))?;
        let server = format!(
            "server {{\nenabled = true\nbootstrap_expect = 1\nheartbeat_grace = \"{grace}\"\n\
                      csi_volume_claim_gc_interval = \"10s\"\ncsi_volume_claim_gc_threshold = \"1s\"\n}}\n"
        );
        let data = format!("data_dir = \"{}/server\"\n", site.dir.display());
        site.write("common.hcl", COMMON)?;
        site.write(
            "server.hcl",
            &(place("server") + &data + &server + &nomad.tls_block("server", ".")),
        )?;
        nomad.start_server()?;
        nomad.sh(&format!("echo {MANAGEMENT} | nomad acl bootstrap -"))?;
        let mut policies = vec!["nomad-policy"];
        policies.extend((tool.version == TOOL.version).then_some("nomad-plan-policy"));
        nomad.token = nomad.token_of(&policies)?;
        nomad._spare = Some(nomad.client("spare", 5646)?);
        nomad.set_eligible("spare", false)?;
        Ok(nomad)
    }

    /// Starts a client beside the server. Its data directory is the site's directory NAME.
    pub fn client(&self, name: &str, port: u16) -> Result<Process> {
        // A plugin's socket is below the data directory, whose path therefore has to be short.
        let client = format!(
            "data_dir = \"/mnt\"\nports {{\nhttp = {port}\n}}\nclient {{\nenabled = true\n\
             network_interface = \"lab\"\noptions = {{ \"driver.allowlist\" = \"raw_exec\" }}\n}}\n"
        );
        self.site.write(
            &format!("{name}.hcl"),
            &(place(name) + &client + &self.tls_block("client", ".")),
        )?;
        let agent = self.agent(name)?;
        self.until_ready(name).map(|()| agent)
    }

    /// A token with some of the policies in deploy/.
    pub fn token_of(&self, policies: &[&str]) -> Result<String> {
        let deploy = self.site.lab.checkout.join("deploy");
        for name in policies {
            self.sh(&format!("nomad acl policy apply {name} '{}/{name}.hcl'", deploy.display()))?;
        }
        self.sh(&format!(
            "nomad acl token create -policy {} -t '{{{{.SecretID}}}}'",
            policies.join(" -policy ")
        ))
    }

    pub fn start_server(&mut self) -> Result<()> {
        self.server = Some(self.agent("server")?);
        wait_for("a leader", || Ok(self.get("status/leader").ok().filter(|it| it != "").map(drop)))
    }

    pub fn stop_server(&mut self) {
        self.server = None;
    }

    fn agent(&self, name: &str) -> Result<Process> {
        let program = self.program.display().to_string();
        self.site
            .serve(name, &[&program, "agent", "-config=common.hcl", &format!("-config={name}.hcl")])
    }

    fn tls_block(&self, role: &str, dir: &str) -> String {
        let block = format!(
            "tls {{\nhttp = true\nrpc = true\nverify_https_client = true\nverify_server_hostname = true\n\
             ca_file = \"{dir}/nomad-agent-ca.pem\"\ncert_file = \"{dir}/global-{role}-nomad.pem\"\n\
             key_file = \"{dir}/global-{role}-nomad-key.pem\"\n}}\n"
        );
        if self.tls { block } else { String::new() }
    }

    /// Starts an agent in the guest, and has node-watcher use it. `extra` is more of its HCL.
    pub fn join(&self, guest: &mut Guest, extra: &str) -> Result<()> {
        let [ca, cert, key] = CLI;
        let mut environment = format!("NOMAD_TOKEN={}", self.token);
        if self.tls {
            for file in [ca, cert, key, "global-client-nomad.pem", "global-client-nomad-key.pem"] {
                guest.write(&format!("/etc/lab/{file}"), &self.site.read(file)?)?;
            }
            environment = format!(
                "NOMAD_CACERT=/etc/lab/{ca}\nNOMAD_CLIENT_CERT=/etc/lab/{cert}\nNOMAD_CLIENT_KEY=/etc/lab/{key}"
            );
        }
        let client = format!(
            "data_dir = \"/opt/nomad/data\"\nadvertise {{\nhttp = \"{0}\"\nrpc = \"{0}\"\nserf = \"{0}\"\n}}\n\
             client {{\nenabled = true\nnetwork_interface = \"eth0\"\n\
             options = {{ \"driver.allowlist\" = \"raw_exec,exec\" }}\n}}\n",
            guest.address()
        );
        guest.write("/etc/lab/1-common.hcl", COMMON)?;
        guest.write("/etc/lab/2-client.hcl", &(client + &self.tls_block("client", "/etc/lab")))?;
        guest.write("/etc/lab/3-extra.hcl", extra)?;
        guest.write("/etc/systemd/system/nomad.service", include_str!("../nomad/nomad.service"))?;
        guest.write("/etc/node-watcher/environment", &environment)?;
        guest.write("/etc/node-watcher/token", &self.token)?;
        guest.sh("systemctl enable --now nomad")?;
        self.configure(guest, "")
    }

    /// With TLS the token comes from a file, and without it from the environment.
    pub fn configure(&self, guest: &mut Guest, extra: &str) -> Result<()> {
        let token = if self.tls { "nomad.token_file = '/etc/node-watcher/token'" } else { "" };
        guest.configure(&format!("orchestrator.kind = 'nomad'\n{token}\n{extra}"))
    }

    /// Runs a script in which `nomad` and `api PATH` have the management token.
    pub fn sh(&self, script: &str) -> Result<String> {
        let [ca, cert, key] = CLI;
        let (mut scheme, mut tls, mut curl) = ("http", String::new(), String::new());
        if self.tls {
            scheme = "https";
            tls = format!("NOMAD_CACERT={ca} NOMAD_CLIENT_CERT={cert} NOMAD_CLIENT_KEY={key}");
            curl = format!("--cacert {ca} --cert {cert} --key {key}");
        }
        self.site.sh(&format!(
            "export NOMAD_ADDR={scheme}://{ADDRESS}:4646 NOMAD_TOKEN={MANAGEMENT} {tls}
             nomad() {{ '{}' \"$@\"; }}
             api() {{ curl -gsS --fail-with-body -m 20 {curl} -H \"X-Nomad-Token: $NOMAD_TOKEN\" \"$NOMAD_ADDR/v1/$@\"; }}
             {script}",
            self.program.display()
        ))
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.sh(&format!("api '{path}'"))?)?)
    }

    pub fn token_with(&self, name: &str, policy: &str) -> Result<String> {
        self.site.write("policy.hcl", policy)?;
        self.sh(&format!(
            "nomad acl policy apply {name} policy.hcl >&2
             nomad acl token create -policy {name} -t '{{{{.SecretID}}}}'"
        ))
    }

    /// Starts a controller with the policy that is shipped. Its log is controller.log.
    pub fn controller(&self, version: Version, extra: &str) -> Result<Process> {
        self.controller_with(version, &self.token_of(&["nomad-controller-policy"])?, extra)
    }

    /// A token with one policy of deploy/, and that for surges as its comment says for this version.
    pub fn surge_token(&self, beside: &str) -> Result<String> {
        let deploy = self.site.lab.checkout.join("deploy");
        self.sh(&format!(
            "cd '{}'; nomad acl policy apply {beside} {beside}.hcl >&2
             nomad acl policy apply surge nomad-surge-policy.hcl >&2 ||
                 sed 's/\"scale-job.*\"/\"submit-job\"/' nomad-surge-policy.hcl | nomad acl policy apply surge - >&2
             nomad acl token create -policy {beside} -policy surge -t '{{{{.SecretID}}}}'",
            deploy.display()
        ))
    }

    pub fn controller_with(&self, version: Version, token: &str, extra: &str) -> Result<Process> {
        let site = self.site;
        site.write("controller.token", token)?;
        let (dir, scheme) = (site.dir.display(), if self.tls { "https" } else { "http" });
        let mut config = format!(
            "orchestrator.kind = 'nomad'\nnomad.address = '{scheme}://{ADDRESS}:4646'\n\
             nomad.token_file = '{dir}/controller.token'\n"
        );
        if self.tls {
            // The RPC port takes no certificate of the command line's.
            config += &format!(
                "nomad.ca_file = '{dir}/nomad-agent-ca.pem'\nnomad.cert_file = '{dir}/global-client-nomad.pem'\n\
                 nomad.key_file = '{dir}/global-client-nomad-key.pem'\n"
            );
        }
        config += extra;
        version.controller(site, "controller", &config, &[])
    }

    /// The node of this name, or null.
    pub fn node(&self, name: &str) -> Result<Value> {
        let nodes = self.get("nodes")?;
        let node = nodes.as_array().into_iter().flatten().find(|node| node["Name"] == name);
        Ok(node.cloned().unwrap_or_default())
    }

    pub fn node_id(&self, name: &str) -> Result<String> {
        Ok(self.node(name)?["ID"].as_str().context("no such node")?.to_owned())
    }

    pub fn until_ready(&self, name: &str) -> Result<()> {
        wait_for(&format!("{name} to be ready"), || {
            Ok((self.node(name)?["Status"] == "ready").then_some(()))
        })
    }

    pub fn is_eligible(&self, name: &str) -> Result<bool> {
        Ok(self.node(name)?["SchedulingEligibility"] == "eligible")
    }

    pub fn until_eligible(&self, name: &str) -> Result<()> {
        wait_for(&format!("{name} to be eligible"), || Ok(self.is_eligible(name)?.then_some(())))
    }

    pub fn set_eligible(&self, name: &str, eligible: bool) -> Result<()> {
        let flag = if eligible { "-enable" } else { "-disable" };
        self.sh(&format!("nomad node eligibility {flag} {}", self.node_id(name)?)).map(drop)
    }

    /// Runs tests/nomad/FILE.hcl as the job `name`, with `flags` for `nomad job run`.
    pub fn run(&self, file: &str, name: &str, flags: &str) -> Result<()> {
        let file = self.site.lab.checkout.join(format!("tests/nomad/{file}.hcl"));
        self.sh(&format!(
            "sed s/NAME/{name}/ '{}' | nomad job run -detach {flags} -",
            file.display()
        ))
        .map(drop)
    }

    /// A job's allocations that run on a node and are meant to.
    pub fn running(&self, job: &str, node: &str) -> Result<Vec<Value>> {
        let all = self.get("allocations?namespace=*")?;
        let runs = |it: &&Value| {
            it["JobID"] == job
                && it["NodeName"] == node
                && it["ClientStatus"] == "running"
                && it["DesiredStatus"] == "run"
        };
        Ok(all.as_array().into_iter().flatten().filter(runs).cloned().collect())
    }

    /// Waits until `count` run on a node, and those of a service are healthy. Returns the first.
    pub fn until_running(&self, job: &str, node: &str, count: usize) -> Result<Value> {
        let is_well =
            |it: &Value| it["JobType"] != "service" || it["DeploymentStatus"]["Healthy"] == true;
        wait_for(&format!("{job} to run on {node}"), || {
            let running = self.running(job, node)?;
            let done = running.len() == count && running.iter().all(is_well);
            Ok(done.then(|| running.first().cloned().unwrap_or_default()))
        })
    }

    /// Scales a job that has one allocation, on the first of `nodes`, to one on each.
    pub fn spread(&self, job: &str, nodes: &[&str]) -> Result<()> {
        for (count, node) in nodes.iter().enumerate() {
            if count > 0 {
                self.only_on(node, nodes)?;
                self.sh(&format!("nomad job scale -detach {job} {}", count + 1))?;
            }
            self.until_running(job, node, 1)?;
            wait_for("the deployment", || {
                Ok((self.get(&format!("job/{job}/deployment"))?["Status"] == "successful")
                    .then_some(()))
            })?;
        }
        nodes.iter().try_for_each(|node| self.set_eligible(node, true))
    }

    pub fn only_on(&self, chosen: &str, nodes: &[&str]) -> Result<()> {
        nodes.iter().try_for_each(|node| self.set_eligible(node, *node == chosen))
    }

    /// The addresses that a service is registered at.
    pub fn addresses(&self, service: &str) -> Result<Vec<String>> {
        Ok(addresses(&self.get(&format!("service/{service}"))?))
    }

    /// Starts the test CSI plugin, and registers the volume `db`.
    pub fn add_volume(&self, guests: usize) -> Result<Disk> {
        let (lab, disk) = (self.site.lab, self.site.disk("disk-7")?);
        self.set_eligible("spare", true)?;
        let (program, disks) = (lab.programs.join("lab-csi"), self.site.dir.display());
        self.run(
            "csi",
            "csi",
            &format!("-var 'program={}' -var 'disks={disks}'", program.display()),
        )?;
        self.until_plugins(guests)?;
        self.sh(&format!(
            "nomad volume register '{}'/tests/nomad/volume.hcl",
            lab.checkout.display()
        ))?;
        Ok(disk)
    }

    pub fn until_plugins(&self, guests: usize) -> Result<()> {
        wait_for("the plugin", || {
            let plugin = self.get("plugin/csi/lab").unwrap_or_default();
            Ok((plugin["ControllersHealthy"] == 1 && plugin["NodesHealthy"] == guests)
                .then_some(()))
        })
    }

    /// The facts in a node's Variable.
    pub fn facts(&self, node_id: &str) -> Result<Vec<Value>> {
        let variable = self.get(&format!("var/node-watcher/facts/{node_id}"))?;
        let lines = variable["Items"]["facts"].as_str().context("no facts")?;
        self.site.write("facts.json", lines)?;
        Ok(lines.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
    }
}

/// The addresses of a service, for a thread that has no [`Nomad`]. The cluster must be without TLS.
pub fn registered(service: &str) -> Result<Vec<String>> {
    let mut curl = Command::new("curl");
    curl.args([
        "-sS",
        "--fail",
        "-m",
        "20",
        "--noproxy",
        "*",
        &format!("-HX-Nomad-Token: {MANAGEMENT}"),
    ]);
    let answer = output(curl.arg(format!("http://{ADDRESS}:4646/v1/service/{service}")))?;
    Ok(addresses(&serde_json::from_str(&answer)?))
}

fn addresses(registrations: &Value) -> Vec<String> {
    let address = |it: &Value| Some(format!("{}:{}", it["Address"].as_str()?, it["Port"]));
    registrations.as_array().into_iter().flatten().filter_map(address).collect()
}

fn place(name: &str) -> String {
    let advertise = ["http", "rpc", "serf"].map(|it| format!("{it} = \"{ADDRESS}\"\n")).concat();
    format!("name = \"{name}\"\nadvertise {{\n{advertise}}}\n")
}
