//! A real Kubernetes control plane at a site, with Node and RBAC authorisation and NodeRestriction.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use crate::attacher::{Attacher, Move};
use crate::guest::Guest;
use crate::release::Version;
use crate::shell::{Process, output};
use crate::site::{ADDRESS, Site};
use crate::tools::Tool;
use crate::wait_for;

pub const fn part(program: &'static str, package: &'static str) -> Tool {
    Tool { program, package, version: "1.34", ask: &["--version"] }
}

const ETCD: Tool = Tool { version: "3.4", ..part("etcd", "etcd") };
const KUBECTL: Tool =
    Tool { ask: &["version", "--client"], ..part("kubectl", "kubernetes-client") };
pub const KUBELET: Tool = part("kubelet", "kubernetes-node");
pub const KUBEADM: Tool = Tool { ask: &["version"], ..part("kubeadm", "kubernetes-node") };
pub const TOOLS: [Tool; 4] = [ETCD, KUBECTL, KUBELET, part("kube-apiserver", "kubernetes-server")];
pub const HELM: Tool =
    Tool { program: "helm", package: "kubernetes-helm", version: "4.2", ask: &["version"] };
pub const TOOLS_WITH_HELM: [Tool; 5] =
    [ETCD, KUBECTL, KUBELET, part("kube-apiserver", "kubernetes-server"), HELM];

/// The node `one` may use this in place of its certificate.
pub const NODE_TOKEN: &str = "token-of-one";

pub struct Kubernetes<'a> {
    pub site: &'a Site<'a>,
    pub attacher: Attacher,
    /// The version of the controllers that are started from now on.
    pub operator: Version,
    pub kubectl: PathBuf,
    _plane: Vec<Process>,
}

/// A GET as the administrator, or a merge patch.
pub fn request(dir: &Path, path: &str, patch: Option<Value>) -> Result<Value> {
    let mut curl = Command::new("curl");
    curl.current_dir(dir).args(["-sS", "--fail-with-body", "-m", "20", "--noproxy", "*"]);
    curl.args([
        "--cacert",
        "ca.crt",
        "--cert",
        "admin.pem",
        &format!("https://{ADDRESS}:6443/{path}"),
    ]);
    if let Some(patch) = patch {
        curl.args([
            "-XPATCH",
            "-HContent-Type: application/merge-patch+json",
            "-d",
            &patch.to_string(),
        ]);
    }
    Ok(serde_json::from_str(&output(&mut curl)?)?)
}

impl<'a> Kubernetes<'a> {
    /// With only etcd running.
    pub fn begin(site: &'a Site<'a>) -> Result<Self> {
        let attacher = Attacher::start(site.dir.clone());
        let mut cluster = Self {
            site,
            attacher,
            operator: Version::Current,
            kubectl: KUBECTL.find(&site.lab.cache)?,
            _plane: Vec::new(),
        };
        cluster.serve(ETCD, "--data-dir=/mnt")?;
        Ok(cluster)
    }

    /// A silent node is called unready sooner than by default, to keep the scenarios short.
    pub fn start(site: &'a Site<'a>) -> Result<Self> {
        Self::start_with(site, "--node-monitor-grace-period=30s")
    }

    pub fn start_with_default_timeouts(site: &'a Site<'a>) -> Result<Self> {
        Self::start_with(site, "")
    }

    fn start_with(site: &'a Site<'a>, manager_flags: &str) -> Result<Self> {
        let mut cluster = Self::begin(site)?;
        cluster.certify("admin", "/O=system:masters/CN=admin")?;
        site.write("tokens.csv", &format!("{NODE_TOKEN},system:node:one,one,system:nodes"))?;
        cluster.start_api_server()?;
        let common = "--kubeconfig=admin.conf --leader-elect=false --secure-port=0";
        cluster.serve(part("kube-scheduler", "kubernetes-server"), common)?;
        cluster.certify("manager", "/O=system:masters/CN=system:kube-controller-manager")?;
        let manager =
            format!("{common} --kubeconfig=manager.conf --root-ca-file=ca.crt {manager_flags}");
        cluster.serve(part("kube-controller-manager", "kubernetes-server"), &manager)?;
        cluster.apply("tests/kubernetes/csi.yaml")?;
        Ok(cluster)
    }

    fn start_api_server(&mut self) -> Result<()> {
        self.serve(
            part("kube-apiserver", "kubernetes-server"),
            &format!(
                "--etcd-servers=http://127.0.0.1:2379 --advertise-address={ADDRESS} --client-ca-file=ca.crt \
                 --tls-cert-file=admin.crt --tls-private-key-file=admin.key --allow-privileged --token-auth-file=tokens.csv \
                 --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction \
                 --service-account-issuer=lab --service-account-key-file=ca.crt \
                 --service-account-signing-key-file=ca.key --service-cluster-ip-range=10.96.0.0/24 \
                 --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key \
                 --kubelet-preferred-address-types=InternalIP --enable-aggregator-routing"
            ),
        )?;
        wait_for("the API server", || Ok(self.get("api/v1/namespaces/default").ok())).map(drop)
    }

    /// Ends the API server, which was started after etcd, and starts it again after `outage`.
    pub fn without_api_server(&mut self, outage: impl FnOnce()) -> Result<()> {
        drop(self._plane.remove(1));
        outage();
        self.start_api_server()
    }

    pub fn serve(&mut self, tool: Tool, flags: &str) -> Result<()> {
        let program = tool.find(&self.site.lab.cache)?.display().to_string();
        let command: Vec<&str> =
            [program.as_str()].into_iter().chain(flags.split_whitespace()).collect();
        self._plane.push(self.site.serve(tool.program, &command)?);
        Ok(())
    }

    pub fn certify(&self, name: &str, subject: &str) -> Result<()> {
        self.site
            .sh(&format!(
                "'{}'/tests/kubernetes/pki {name} {subject}",
                self.site.lab.checkout.display()
            ))
            .map(drop)
    }

    /// Starts kubelet in the guest, and has node-watcher use its credential.
    pub fn join(&self, guest: &mut Guest, name: &str, kubelet_config: &str) -> Result<()> {
        self.start_kubelet(
            guest,
            name,
            &[include_str!("../kubernetes/kubelet.yaml"), kubelet_config].concat(),
        )?;
        self.configure(guest, "")
    }

    pub fn join_with_default_lease(&self, guest: &mut Guest, name: &str) -> Result<()> {
        let config = include_str!("../kubernetes/kubelet.yaml").replace("nodeLease", "#");
        self.start_kubelet(guest, name, &config)?;
        self.configure(guest, "")
    }

    /// Lets pods reach the API server at its Service's address, for which the lab has no kube-proxy.
    pub fn serve_pods(&self) -> Result<Process> {
        self.site.sh("ip address add 10.96.0.1/32 dev lab; echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start")?;
        let timeouts = "timeout connect 5s\n timeout client 1h\n timeout server 1h";
        self.site.write("service.cfg", &format!("global\n maxconn 200\nlisten api\n {timeouts}\n bind 10.96.0.1:443\n server api {ADDRESS}:6443\n"))?;
        self.site.serve("service", &["/usr/sbin/haproxy", "-db", "-f", "service.cfg"])
    }

    /// Starts kubelet with its own server, for logs and port-forwards, and routes its pods to the
    /// site and back. It leaves node-watcher alone.
    pub fn join_for_pods(&self, guest: &mut Guest, name: &str) -> Result<()> {
        let config = include_str!("../kubernetes/kubelet.yaml").replace(
            "enableServer: false",
            "authentication: {x509: {clientCAFile: /etc/kubernetes/ca.crt}}",
        );
        guest.sh(&format!(
            "echo 'ExecStart=ip route add 10.96.0.0/24 via {ADDRESS}' >>/etc/systemd/system/lab-network.service
             ip route add 10.96.0.0/24 via {ADDRESS}"
        ))?;
        self.route_to_pods(guest)?;
        self.start_kubelet(guest, name, &config)
    }

    pub fn route_to_pods(&self, guest: &Guest) -> Result<()> {
        let address = guest.address();
        self.site
            .sh(&format!("ip route add {}.0/24 via {address}", address.replace("77.0", "88")))
            .map(drop)
    }

    fn start_kubelet(&self, guest: &mut Guest, name: &str, config: &str) -> Result<()> {
        self.certify(name, &format!("/O=system:nodes/CN=system:node:{name}"))?;
        guest.sh("mkdir /etc/kubernetes")?;
        for (from, to) in [
            ("ca.crt", "ca.crt"),
            (&format!("{name}.pem"), &format!("{name}.pem")),
            (&format!("{name}.conf"), "kubelet.conf"),
        ] {
            guest.write(&format!("/etc/kubernetes/{to}"), &self.site.read(from)?)?;
        }
        guest.write("/etc/lab/kubelet.yaml", config)?;
        start_runtime(
            guest,
            "--kubeconfig /etc/kubernetes/kubelet.conf --config /etc/lab/kubelet.yaml --node-ip ${LAB_ADDRESS}",
        )?;
        guest.sh("systemctl enable --now kubelet").map(drop)
    }

    pub fn configure(&self, guest: &mut Guest, extra: &str) -> Result<()> {
        guest.configure(&format!("orchestrator.kind = 'kubernetes'\n{extra}"))
    }

    /// Runs a script in which `kubectl` is the administrator's.
    pub fn sh(&self, script: &str) -> Result<String> {
        let kubectl = self.kubectl.display();
        self.site.sh(&format!("kubectl() {{ '{kubectl}' --kubeconfig admin.conf --cache-dir cache \"$@\"; }}\n{script}"))
    }

    /// Has kubectl go on watching, into NAME.log.
    pub fn watch(&self, name: &str, arguments: &[&str]) -> Result<Process> {
        let kubectl = self.kubectl.display().to_string();
        self.site.serve(
            name,
            &[&[&kubectl, "--kubeconfig=admin.conf", "--cache-dir=cache", "get", "-w"], arguments]
                .concat(),
        )
    }

    pub fn apply(&self, file: &str) -> Result<()> {
        self.sh(&format!("kubectl apply -f '{}'", self.site.lab.checkout.join(file).display()))
            .map(drop)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        request(&self.site.dir, path, None)
    }

    /// The node, or null.
    pub fn node(&self, name: &str) -> Value {
        self.get(&format!("api/v1/nodes/{name}")).unwrap_or_default()
    }

    pub fn until_node(
        &self,
        name: &str,
        what: &str,
        holds: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        wait_for(&format!("{name}: {what}"), || Ok(Some(self.node(name)).filter(&holds)))
    }

    pub fn pods(&self, app: &str, node: &str) -> Result<Vec<Value>> {
        let list = self
            .get(&format!("api/v1/pods?labelSelector={app}&fieldSelector=spec.nodeName={node}"))?;
        Ok(list["items"].as_array().cloned().unwrap_or_default())
    }

    pub fn until_ready(&self, app: &str, node: &str, count: usize) -> Result<Vec<Value>> {
        let is_ready = |pod: &Value| {
            condition(pod, "Ready") == "True" && pod["metadata"]["deletionTimestamp"].is_null()
        };
        wait_for(&format!("{app} to be Ready on {node}"), || {
            Ok(Some(self.pods(&format!("app={app}"), node)?)
                .filter(|it| it.len() == count && it.iter().all(is_ready)))
        })
    }

    pub fn until_move(
        &self,
        what: &str,
        after: usize,
        is_it: impl Fn(&Move) -> bool,
    ) -> Result<Move> {
        wait_for(what, || Ok(self.attacher.moves().into_iter().skip(after).find(&is_it)))
    }

    /// Starts a controller with the rights that deploy/ gives it. Its log is NAME.log.
    pub fn controller(&self, name: &str, config: &str, flags: &[&str]) -> Result<Process> {
        self.apply("deploy/kubernetes/controller.yaml")?;
        self.sh(
            "kubectl -n node-watcher scale deployment controller --replicas=0
             token=$(kubectl -n node-watcher create token controller)
             sed \"s/client-certificate: .*pem/token: $token/; s/user: lab}/user: lab, namespace: node-watcher}/\" admin.conf >account.conf",
        )?;
        let kubeconfig = self.site.dir.join("account.conf");
        let config = format!(
            "orchestrator.kind = 'kubernetes'\nkubernetes.kubeconfig = '{}'\n{config}",
            kubeconfig.display()
        );
        self.operator.controller(self.site, name, &config, flags)
    }
}

/// The status of one of a node's or a pod's conditions.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a str {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions
        .find(|it| it["type"] == kind)
        .and_then(|it| it["status"].as_str())
        .unwrap_or_default()
}

/// Starts containerd in the guest, and gives it a unit for kubelet with these flags.
pub fn start_runtime(guest: &mut Guest, flags: &str) -> Result<()> {
    let unit = format!(
        "[Unit]\nWants=containerd.service\nAfter=containerd.service network.target\n\
         [Service]\nEnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\nExecStart=/usr/local/bin/kubelet {flags}\nRestart=always\n\
         [Install]\nWantedBy=multi-user.target"
    );
    guest.write("/etc/systemd/system/kubelet.service", &unit)?;
    guest.sh(include_str!("../kubernetes/runtime")).map(drop)
}
