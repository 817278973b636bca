//! AWS's Signature Version 4, for the one kind of request that is made: a form, posted to "/".

use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use ring::hmac;
use serde::Deserialize;

pub const FORM: &str = "application/x-www-form-urlencoded";

/// As the metadata service gives those of a role.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Credentials {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub token: Option<String>,
}

pub struct Scope<'a> {
    pub host: &'a str,
    pub region: &'a str,
    pub service: &'a str,
}

impl Scope<'_> {
    /// The headers to send, beside the host and the content type. The last is the signature.
    pub fn sign(
        &self,
        body: &str,
        credentials: &Credentials,
        now: Timestamp,
    ) -> Vec<(&'static str, String)> {
        let hash = |text: &str| hex::encode(digest(&SHA256, text.as_bytes()));
        let (time, day) =
            (now.strftime("%Y%m%dT%H%M%SZ").to_string(), now.strftime("%Y%m%d").to_string());
        let mut added = vec![("x-amz-date", time.clone())];
        added.extend(credentials.token.clone().map(|it| ("x-amz-security-token", it)));
        let all = [
            vec![("content-type", FORM.to_owned()), ("host", self.host.to_owned())],
            added.clone(),
        ]
        .concat();
        let names = all.iter().map(|(name, _)| *name).collect::<Vec<&str>>().join(";");
        let lines: String = all.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
        let request = format!("POST\n/\n\n{lines}\n{names}\n{}", hash(body));
        let scope = [day.as_str(), self.region, self.service, "aws4_request"];
        let text = format!("AWS4-HMAC-SHA256\n{time}\n{}\n{}", scope.join("/"), hash(&request));
        let step = |key: Vec<u8>, part: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
        };
        let secret = format!("AWS4{}", credentials.secret_access_key).into_bytes();
        let signature = hex::encode(scope.into_iter().chain([text.as_str()]).fold(secret, step));
        let credential = format!("{}/{}", credentials.access_key_id, scope.join("/"));
        added.push(("authorization", format!("AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders={names}, Signature={signature}")));
        added
    }
}
