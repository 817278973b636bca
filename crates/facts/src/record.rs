//! A fact's envelope, and its signature.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::signing::{Key, verifies};
use crate::statement::Statement;
use crate::text::Text;

/// Keeps a fact's signature from meaning anything anywhere else.
const SIGNED_AS: &str = "node-watcher-fact-1\n";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fact {
    /// Counts from 1, across boots.
    pub seq: u64,
    /// The wall clock, in RFC 3339. For people only: `seq` gives the order.
    pub time: String,
    pub node: Text,
    pub boot_id: String,
    /// The public key that signed it.
    pub key: String,
    #[serde(flatten)]
    pub statement: Statement,
}

/// A fact with the very JSON that was signed, which may have fields that are newer than we are.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    fact: Fact,
    pub(super) json: String,
}

/// Without the signature, with keys in order and no white space.
fn signed_bytes(fields: &Map<String, Value>) -> Vec<u8> {
    let mut fields = fields.clone();
    fields.remove("signature");
    let mut value = Value::Object(fields);
    value.sort_all_objects();
    format!("{SIGNED_AS}{value}").into_bytes()
}

impl Record {
    pub fn sign(fact: Fact, key: &Key) -> serde_json::Result<Self> {
        let mut fields: Map<String, Value> = serde_json::from_value(serde_json::to_value(&fact)?)?;
        fields.insert("signature".into(), key.sign(&signed_bytes(&fields)).into());
        serde_json::from_value(fields.into())
    }

    /// For simulations, which check the rule for a detach and not the signature.
    pub fn unsigned(seq: u64, statement: Statement) -> Self {
        let (time, node, boot_id, key, json) = Default::default();
        Self { fact: Fact { seq, time, node, boot_id, key, statement }, json }
    }

    pub fn is_signed(&self) -> bool {
        let fields: Map<String, Value> = serde_json::from_str(&self.json).unwrap_or_default();
        let signature = fields.get("signature").and_then(Value::as_str);
        signature.is_some_and(|signature| verifies(&self.key, &signed_bytes(&fields), signature))
    }

    /// The key that has to sign the next fact.
    pub fn next_key(&self) -> &str {
        match &self.statement {
            Statement::KeyRotated { new_key } => new_key,
            _ => &self.key,
        }
    }

    pub fn to_line(&self) -> String {
        format!("{}\n", self.json)
    }
}

impl std::ops::Deref for Record {
    type Target = Fact;

    fn deref(&self) -> &Fact {
        &self.fact
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<Value>(&self.json)
            .map_err(serde::ser::Error::custom)?
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        let fact = Fact::deserialize(&json).map_err(serde::de::Error::custom)?;
        Ok(Self { fact, json: json.to_string() })
    }
}

/// The latest changes of key, one a line: what leads from an enrolled key to the one in force.
pub fn rotations(facts: &[Record]) -> String {
    let all: Vec<&Record> = facts.iter().filter(|fact| fact.next_key() != fact.key).collect();
    all[all.len().saturating_sub(8)..].iter().map(|fact| fact.to_line()).collect()
}

/// The newest fact; or a final or `suspended` one, if all that has followed leaves it standing.
pub fn last_word(facts: &[Record]) -> Option<&Record> {
    let adds_nothing = |fact: &&Record| match &fact.statement {
        Statement::Volume { volume } => volume.verdict.is_gone(),
        other => matches!(other, Statement::Checkpoint { .. }),
    };
    let stands =
        |it: &&Record| matches!(it.statement, Statement::Final(_) | Statement::Suspended { .. });
    facts.iter().rfind(|fact| !adds_nothing(fact)).filter(stands).or(facts.last())
}
