//! How the API server and the webhook come to trust each other, with no Secret and no issuer.
//!
//! Each replica makes a key that never leaves its memory, and adds its certificate to the webhook
//! configuration's `caBundle`. The API server proves itself by a random path, which is kept there too.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::api::PostParams;
use kube::{Api, Client};
use ring::rand::{SystemRandom, generate};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use tokio_rustls::TlsAcceptor;

use crate::client::{MANAGER, ask, code_of};

const NAME: &str = "node-watcher";
const END: &str = "-----END CERTIFICATE-----\n";
/// The oldest make way. A replica that is still running adds its own again.
const MOST_CERTIFICATES: usize = 8;
const SECRET_BYTES: usize = 16;

#[derive(Clone)]
pub struct Registration {
    pub acceptor: TlsAcceptor,
    pub path: String,
    host: String,
    certificate: String,
}

impl Registration {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds without CMake")]
    fn new(host: String) -> Result<Self> {
        let made = rcgen::generate_simple_self_signed([host.clone()])?;
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        let config =
            ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(vec![made.cert.der().clone()], key)?;
        let secret = generate::<[u8; SECRET_BYTES]>(&SystemRandom::new())
            .map_err(|_| anyhow!("no random numbers"))?;
        let path = format!("/{}", hex::encode(secret.expose()));
        Ok(Self { acceptor: Arc::new(config).into(), path, host, certificate: made.cert.pem() })
    }
}

/// Writes whatever the configuration lacks of `own`. Returns false if it is not installed.
pub async fn renew(client: &Client, own: &mut Option<Registration>) -> Result<bool> {
    let api = Api::<ValidatingWebhookConfiguration>::all(client.clone());
    let before = match ask(api.get(NAME)).await {
        Err(error) if matches!(code_of(&error), Some(403 | 404)) => return Ok(false),
        found => found?,
    };
    let first = before.webhooks.iter().flatten().find_map(|it| it.client_config.service.as_ref());
    let service = first.context("the webhooks name no Service")?;
    let host = format!("{}.{}.svc", service.name, service.namespace);
    let own = match own {
        Some(own) if own.host == host => own,
        _ => own.insert(Registration::new(host)?),
    };
    if let Some(path) = service.path.as_ref().filter(|it| it.len() > 2 * SECRET_BYTES) {
        own.path.clone_from(path);
    }
    let mut after = before.clone();
    for target in after.webhooks.iter_mut().flatten().map(|it| &mut it.client_config) {
        let bundle = String::from_utf8_lossy(target.ca_bundle.as_ref().map_or(&[], |it| &it.0));
        target.ca_bundle = Some(ByteString(with_certificate(&bundle, &own.certificate).into()));
        target.service.iter_mut().for_each(|it| it.path = Some(own.path.clone()));
    }
    if after != before {
        let params = PostParams { dry_run: false, field_manager: Some(MANAGER.to_owned()) };
        ask(api.replace(NAME, &params, &after)).await?;
    }
    Ok(true)
}

pub fn with_certificate(bundle: &str, own: &str) -> String {
    if bundle.contains(own) {
        return bundle.to_owned();
    }
    let others = bundle.split_inclusive(END).filter(|it| it.ends_with(END));
    [own].into_iter().chain(others).take(MOST_CERTIFICATES).collect()
}
