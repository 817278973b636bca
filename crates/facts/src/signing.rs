//! Ed25519, with keys and signatures in hex.

use std::io;

use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

pub struct Key {
    pub seed: String,
    pair: Ed25519KeyPair,
}

impl Key {
    pub fn generate() -> io::Result<Self> {
        let mut seed = [0; 32];
        SystemRandom::new().fill(&mut seed).map_err(|_| io::Error::other("no random numbers"))?;
        Self::from_seed(&hex::encode(seed)).ok_or_else(|| io::Error::other("a bad seed"))
    }

    pub fn from_seed(seed: &str) -> Option<Self> {
        let pair = Ed25519KeyPair::from_seed_unchecked(&hex::decode(seed).ok()?).ok()?;
        Some(Self { seed: seed.to_owned(), pair })
    }

    pub fn public(&self) -> String {
        hex::encode(self.pair.public_key())
    }

    pub fn sign(&self, message: &[u8]) -> String {
        hex::encode(self.pair.sign(message))
    }
}

pub fn verifies(key: &str, message: &[u8], signature: &str) -> bool {
    let (Ok(key), Ok(signature)) = (hex::decode(key), hex::decode(signature)) else { return false };
    UnparsedPublicKey::new(&ED25519, key).verify(message, &signature).is_ok()
}
