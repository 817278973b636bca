//! Keeps HAProxy's servers in step with a cluster, twice a second, as an ingress controller or a
//! template would.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde_json::Value;

use crate::haproxy::{self, Haproxy};
use crate::site::Site;
use crate::{kubernetes, load, nomad};

const MOST_TURNS: usize = 6000;

pub enum Source {
    /// The ready endpoints of a Service. Any other is put into maintenance.
    Service(&'static str),
    /// The addresses that a Nomad service has ever had. Only a health check takes one out again, as
    /// with a template that lags.
    Nomad(&'static str),
}

struct Ingress {
    source: Source,
    dir: PathBuf,
    /// Each address's slot, and whether it is listed.
    slots: BTreeMap<String, (usize, bool)>,
}

#[derive(Debug)]
pub struct Outcome<T> {
    pub value: T,
    pub failed: usize,
    /// The fewest servers that a proxy would send a request to.
    pub fewest: usize,
}

/// Runs `event` under load.
pub fn during<T>(
    site: &Site,
    source: Source,
    title: &str,
    event: impl FnOnce() -> Result<T>,
) -> Result<Outcome<T>> {
    let check = if matches!(source, Source::Nomad(_)) { "check" } else { "" };
    let _proxy =
        Haproxy::start(site, &format!(" server-template pod 64 10.88.0.1:8080 disabled {check}"))?;
    let mut ingress = Ingress { source, dir: site.dir.clone(), slots: BTreeMap::new() };
    let is_over = &AtomicBool::new(false);
    let mut fewest = ingress.follow()?;
    std::thread::scope(|scope| {
        let follower = scope.spawn(move || {
            for _ in (0..MOST_TURNS).take_while(|_| !is_over.load(Relaxed)) {
                fewest = fewest.min(ingress.follow()?);
                std::thread::sleep(Duration::from_millis(500));
            }
            anyhow::Ok(fewest)
        });
        let result = load::during(title, event);
        is_over.store(true, Relaxed);
        let fewest = follower.join().map_err(|_| anyhow!("the ingress panicked"))??;
        println!("{title}: at least {fewest} serving");
        result.map(|(value, failed)| Outcome { value, failed, fewest })
    })
}

impl<T> Outcome<T> {
    pub fn lost_nothing(self) -> Result<T> {
        anyhow::ensure!(
            self.failed == 0 && self.fewest > 0,
            "{} requests failed, and the fewest serving were {}",
            self.failed,
            self.fewest
        );
        Ok(self.value)
    }
}

impl Ingress {
    fn follow(&mut self) -> Result<usize> {
        let listed = match self.source {
            Source::Service(name) => ready_endpoints(&self.dir, name)?,
            Source::Nomad(name) => {
                let is_served =
                    |it: &String| self.slots.contains_key(it) || TcpStream::connect(it).is_ok();
                let registered = nomad::registered(name)?.into_iter().filter(is_served);
                registered.chain(self.slots.keys().cloned()).collect()
            }
        };
        for address in &listed {
            let next = self.slots.len() + 1;
            let (slot, was_listed) = self.slots.entry(address.clone()).or_insert((next, false));
            if !std::mem::replace(was_listed, true) {
                let place = address.replace(':', " port ");
                haproxy::tell(&format!(
                    "set server web/pod{slot} addr {place}; set server web/pod{slot} state ready"
                ))?;
            }
        }
        for (_, (slot, was_listed)) in self.slots.iter_mut().filter(|(it, _)| !listed.contains(it))
        {
            if std::mem::take(was_listed) {
                haproxy::tell(&format!("set server web/pod{slot} state maint"))?;
            }
        }
        haproxy::serving()
    }
}

fn ready_endpoints(dir: &Path, service: &str) -> Result<Vec<String>> {
    let path = format!(
        "apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name={service}"
    );
    let slices = kubernetes::request(dir, &path, None)?;
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let endpoints = items(&slices["items"]).into_iter().flat_map(|it| items(&it["endpoints"]));
    let ready = endpoints.filter(|it| it["conditions"]["ready"] == true);
    Ok(ready.filter_map(|it| Some(format!("{}:8080", it["addresses"][0].as_str()?))).collect())
}
