//! EC2's instance metadata service, version 2, and Auto Scaling's lifecycle hooks.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use facts::text::Text;
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::{Method, StatusCode};

use crate::config::CloudConfig;
use crate::http::{Answer, Server, TIMEOUT};
use crate::sigv4::{Credentials, FORM, Scope};
use crate::{Notice, Provider, Timing, is_near, mail_time};

pub struct Aws {
    metadata: Server,
    config: CloudConfig,
    booted: SystemTime,
    token: Option<String>,
}

#[derive(Deserialize)]
struct InstanceAction {
    time: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ScheduledEvent {
    code: String,
    state: String,
    not_before: String,
}

impl Aws {
    pub fn new(metadata: Server, config: &CloudConfig, booted: SystemTime) -> Self {
        Self { metadata, config: config.clone(), booted, token: None }
    }

    /// A token that has expired is renewed, once.
    fn get(&mut self, path: &str) -> Result<Answer> {
        let path = format!("/latest/meta-data/{path}");
        let ask = |metadata: &Server, token: &str| {
            metadata.send(Method::GET, &path, &[("x-aws-ec2-metadata-token", token)], "", TIMEOUT)
        };
        if let Some(token) = &self.token {
            let answer = ask(&self.metadata, token)?;
            if answer.status != StatusCode::UNAUTHORIZED {
                return Ok(answer);
            }
        }
        let lifetime = [("x-aws-ec2-metadata-token-ttl-seconds", "21600")];
        let token = self.metadata.send(Method::PUT, "/latest/api/token", &lifetime, "", TIMEOUT)?;
        ask(&self.metadata, self.token.insert(token.text()?.to_owned()))
    }

    /// An acknowledgement takes nine requests, and one that is throttled is not to undo the others.
    fn text(&mut self, path: &str) -> Result<String> {
        let mut read = || Ok(self.get(path)?.text()?.to_owned());
        read().or_else(|_| {
            std::thread::sleep(Duration::from_millis(500));
            read()
        })
    }

    fn spot(&mut self) -> Result<Vec<Notice>> {
        let Some(answer) = self.get("spot/instance-action")?.unless_not_found() else {
            return Ok(Vec::new());
        };
        let at: Timestamp = answer.json::<InstanceAction>()?.time.parse()?;
        Ok(vec![Notice {
            what: "a spot interruption".to_owned(),
            timing: Timing::At(at.into()),
            receipt: None,
        }])
    }

    fn scale_in(&mut self) -> Result<Vec<Notice>> {
        let Some(answer) = self.get("autoscaling/target-lifecycle-state")?.unless_not_found()
        else {
            return Ok(Vec::new());
        };
        let (what, receipt) =
            ("a termination by Auto Scaling".to_owned(), self.config.lifecycle_hook.clone());
        let is_ending = matches!(answer.text()?, "Terminated" | "Warmed:Terminated");
        Ok(Vec::from_iter(is_ending.then_some(Notice { what, timing: Timing::Unstated, receipt })))
    }

    fn maintenance(&mut self) -> Result<Vec<Notice>> {
        let Some(answer) = self.get("events/maintenance/scheduled")?.unless_not_found() else {
            return Ok(Vec::new());
        };
        // `system-maintenance` leaves the instance running.
        let stops = |it: &ScheduledEvent| {
            it.state == "active"
                && matches!(
                    it.code.as_str(),
                    "instance-reboot" | "system-reboot" | "instance-stop" | "instance-retirement"
                )
        };
        let mut notices = Vec::new();
        for event in answer.json::<Vec<ScheduledEvent>>()?.into_iter().filter(stops) {
            let at = mail_time(&event.not_before)?;
            // An event stays active for a while after the reboot that it has announced.
            if is_near(at) && at > self.booted {
                notices.push(Notice {
                    what: format!("a scheduled {}", event.code),
                    timing: Timing::At(at),
                    receipt: None,
                });
            }
        }
        Ok(notices)
    }

    fn autoscaling(&mut self, parameters: &[(&str, &str)]) -> Result<Answer> {
        let region = self.text("placement/region")?;
        ensure!(
            region.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-'),
            "{:?} is no region",
            Text::new(&region)
        );
        let role =
            self.text("iam/security-credentials/").context("the instance needs an IAM role")?;
        let credentials: Credentials =
            serde_json::from_str(&self.text(&format!("iam/security-credentials/{role}"))?)
                .ok()
                .context("the role's credentials cannot be read")?;
        let api = Server::new(match &self.config.autoscaling_endpoint {
            Some(endpoint) => endpoint.0.clone(),
            None => format!(
                "https://autoscaling.{region}.amazonaws.com{}",
                if region.starts_with("cn-") { ".cn" } else { "" }
            ),
        });
        let pair = |(name, value): &(&str, &str)| {
            format!("&{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC))
        };
        let body = format!("Version=2011-01-01{}", parameters.iter().map(pair).collect::<String>());
        let signed = Scope { host: api.authority(), region: &region, service: "autoscaling" }.sign(
            &body,
            &credentials,
            Timestamp::now(),
        );
        let headers: Vec<(&str, &str)> = signed
            .iter()
            .map(|(name, value)| (*name, value.as_str()))
            .chain([("content-type", FORM)])
            .collect();
        api.send(Method::POST, "/", &headers, &body, TIMEOUT * 2)
    }
}

impl Provider for Aws {
    /// A notice in one place counts, even if another cannot be read.
    fn notices(&mut self) -> Result<Vec<Notice>> {
        let spot = self.spot();
        // Its two minutes are not to be spent on the others.
        if spot.as_ref().is_ok_and(|it| !it.is_empty()) {
            return spot;
        }
        let (mut notices, mut failure) = (Vec::new(), None);
        for read in [spot, self.scale_in(), self.maintenance()] {
            match read {
                Ok(found) => notices.extend(found),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        failure.filter(|_| notices.is_empty()).map_or(Ok(notices), Err)
    }

    fn acknowledge(&mut self, hook: &str) -> Result<()> {
        let instance = self.text("instance-id")?;
        let found = self.autoscaling(&[
            ("Action", "DescribeAutoScalingInstances"),
            ("InstanceIds.member.1", &instance),
        ])?;
        let found = roxmltree::Document::parse(found.text()?)?;
        let group = found
            .descendants()
            .find(|it| it.has_tag_name("AutoScalingGroupName"))
            .and_then(|it| it.text());
        let completion = [
            ("Action", "CompleteLifecycleAction"),
            ("AutoScalingGroupName", group.context("the instance is in no Auto Scaling group")?),
            ("LifecycleHookName", hook),
            ("InstanceId", &instance),
            ("LifecycleActionResult", "CONTINUE"),
        ];
        self.autoscaling(&completion)?.text().map(drop)
    }
}
