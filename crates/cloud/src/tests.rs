//! Each provider against scripted answers on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use serde_json::json;

use crate::config::{CloudConfig, Endpoint, ProviderKind};
use crate::sigv4::{Credentials, Scope};
use crate::{Notice, Provider, Timing, provider};

/// Gives the answers in turn, each to a request whose first line has its words.
fn scripted(kind: ProviderKind, script: Vec<(&'static str, u16, String)>) -> Box<dyn Provider> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}/", listener.local_addr().unwrap()).parse().ok();
    std::thread::spawn(move || {
        for ((words, status, body), stream) in script.into_iter().zip(listener.incoming().flatten())
        {
            let head: Vec<String> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|it| !it.is_empty())
                .collect();
            assert!(head[0].contains(words), "{head:?} is not {words}");
            let length = body.len();
            write!(&stream, "HTTP/1.1 {status} X\r\nMetadata-Flavor: Google\r\nETag: e1\r\nContent-Length: {length}\r\n\r\n{body}").unwrap();
        }
    });
    assert!(endpoint.is_some());
    let config = CloudConfig { provider: Some(kind), endpoint, ..CloudConfig::default() };
    provider(&config, SystemTime::now() - Duration::from_secs(600)).unwrap()
}

fn in_minutes(minutes: i64, format: &str) -> String {
    (Timestamp::now() + jiff::SignedDuration::from_mins(minutes)).strftime(format).to_string()
}

#[test]
fn with_no_provider_there_is_nothing_to_ask() {
    assert!(provider(&CloudConfig::default(), SystemTime::now()).is_none());
}

#[test]
fn an_endpoint_has_no_path_and_no_password() {
    assert!("http://[fd00:ec2::254]/".parse::<Endpoint>().is_ok());
    for bad in ["169.254.169.254", "http://host/latest", "http://a:b@host", "ftp://host", ""] {
        assert!(bad.parse::<Endpoint>().is_err(), "{bad}");
    }
}

/// The case `post-x-www-form-urlencoded` of AWS's published test suite.
#[test]
fn a_signature_is_the_one_that_aws_publishes() {
    let credentials = Credentials {
        access_key_id: "AKIDEXAMPLE".into(),
        secret_access_key: "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY".into(),
        token: None,
    };
    let scope = Scope { host: "example.amazonaws.com", region: "us-east-1", service: "service" };
    let headers =
        scope.sign("Param1=value1", &credentials, "2015-08-30T12:36:00Z".parse().unwrap());
    assert!(
        headers.last().unwrap().1.ends_with(
            "Signature=ff11897932ad3f4e8b18135d722051e5ac45fc38421b1da7b9d196a0fe09473a"
        )
    );
}

#[test]
fn on_aws_an_error_is_no_withdrawal_and_only_a_near_event_that_stops_the_machine_counts() {
    let event = |code: &str, state: &str, minutes: i64| json!({"Code": code, "State": state, "NotBefore": in_minutes(minutes, "%-d %b %Y %H:%M:%S GMT")});
    let events = json!([
        event("system-maintenance", "active", 5),
        event("instance-stop", "canceled", 5),
        event("instance-retirement", "active", 60 * 24),
        event("instance-reboot", "active", -20),
        event("system-reboot", "active", 5),
    ]);
    let mut aws = scripted(
        ProviderKind::Aws,
        vec![
            ("PUT /latest/api/token", 200, "one".into()),
            ("spot/instance-action", 429, String::new()),
            ("target-lifecycle-state", 200, "InService".into()),
            ("maintenance/scheduled", 200, "[]".into()),
            ("spot/instance-action", 401, String::new()),
            ("PUT /latest/api/token", 200, "two".into()),
            ("spot/instance-action", 404, String::new()),
            ("target-lifecycle-state", 500, String::new()),
            ("maintenance/scheduled", 200, events.to_string()),
        ],
    );
    assert!(aws.notices().unwrap_err().to_string().contains("429"));
    let whats: Vec<String> = aws.notices().unwrap().into_iter().map(|it| it.what).collect();
    assert_eq!(whats, ["a scheduled system-reboot"]);
}

#[test]
fn on_gce_a_live_migration_is_no_notice_and_an_error_page_is_an_error() {
    let mut gce = scripted(
        ProviderKind::Gce,
        vec![
            ("preempted HTTP", 200, "FALSE".into()),
            ("maintenance-event", 200, "MIGRATE_ON_HOST_MAINTENANCE".into()),
            ("last_etag=e1", 200, "<html>".into()),
            ("maintenance-event", 200, "NONE".into()),
            ("preempted HTTP", 200, "TRUE".into()),
        ],
    );
    assert_eq!(gce.notices().unwrap(), []);
    let before_outage = SystemTime::now();
    assert!(gce.notices().is_err());
    // Its 30 seconds count from the last "no", not from the end of the outage.
    let latest = before_outage + Duration::from_secs(30);
    assert!(matches!(gce.notices().unwrap()[0].timing, Timing::At(at) if at <= latest));
}

#[test]
fn on_azure_only_an_event_that_names_this_machine_alone_has_a_receipt() {
    let event = |id: &str, kind: &str, status: &str, names: &[&str]| {
        let at = if status == "Started" {
            String::new()
        } else {
            in_minutes(15, "%a, %d %b %Y %H:%M:%S GMT")
        };
        json!({"EventId": id, "EventType": kind, "EventStatus": status, "Resources": names, "NotBefore": at})
    };
    let events = json!({"Events": [
        event("freeze", "Freeze", "Scheduled", &["set_1"]),
        event("neighbour", "Reboot", "Scheduled", &["set_10"]),
        event("shared", "Reboot", "Scheduled", &["set_1", "set_2"]),
        event("begun", "Redeploy", "Started", &["set_1"]),
        event("own", "Terminate", "Scheduled", &["SET_1"]),
    ]});
    let script =
        vec![("compute/name", 200, "set_1".into()), ("scheduledevents", 200, events.to_string())];
    let notices: Vec<Notice> = scripted(ProviderKind::Azure, script).notices().unwrap();
    let receipts: Vec<Option<&str>> = notices.iter().map(|it| it.receipt.as_deref()).collect();
    assert_eq!((receipts, notices[1].timing), (vec![None, None, Some("own")], Timing::Begun));
}
