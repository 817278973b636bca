//! TLS to the agent, with a client certificate if it wants one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use facts::text::Text;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use rustls_platform_verifier::BuilderVerifierExt;

#[derive(Clone)]
pub struct Tls {
    pub ca_file: Option<PathBuf>,
    pub ca_dir: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub server_name: Option<String>,
    pub skip_verify: bool,
}

impl Tls {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds without CMake")]
    pub fn load(&self) -> Result<ClientConfig> {
        let provider = Arc::new(crypto::ring::default_provider());
        let anyone = Arc::new(Anyone(provider.signature_verification_algorithms));
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let builder = match self.authorities()? {
            _ if self.skip_verify => builder.dangerous().with_custom_certificate_verifier(anyone),
            Some(roots) => builder.with_root_certificates(roots),
            None => builder.with_platform_verifier()?,
        };
        match (&self.cert_file, &self.key_file) {
            (None, None) => Ok(builder.with_no_client_auth()),
            (Some(cert), Some(key)) => {
                let name = Text::from(key.as_path());
                let key =
                    PrivateKeyDer::from_pem_file(key).with_context(|| format!("reading {name}"))?;
                let config = builder.with_client_auth_cert(certificates(cert)?, key);
                config.with_context(|| format!("using {name} with the client certificate"))
            }
            _ => bail!("a client certificate and its key have to be set together"),
        }
    }

    fn authorities(&self) -> Result<Option<RootCertStore>> {
        let found = match (&self.ca_file, &self.ca_dir) {
            (Some(file), _) => certificates(file)?,
            (None, Some(dir)) => {
                let files = std::fs::read_dir(dir).context("reading NOMAD_CAPATH")?.flatten();
                files.flat_map(|file| certificates(&file.path()).unwrap_or_default()).collect()
            }
            (None, None) => return Ok(None),
        };
        let mut roots = RootCertStore::empty();
        ensure!(
            roots.add_parsable_certificates(found).0 > 0,
            "no authority's certificate is usable"
        );
        Ok(Some(roots))
    }
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let name = Text::from(file);
    let all = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.with_context(|| format!("reading {name}"))?;
    ensure!(!all.is_empty(), "{name} has no PEM certificate");
    Ok(all)
}

/// What NOMAD_SKIP_VERIFY asks for.
#[derive(Debug)]
struct Anyone(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, cert, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, cert, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
