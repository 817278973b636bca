//! The few fields of CSI's messages that this plugin reads or writes.

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct NodeInfo {
    #[prost(string, tag = "1")]
    pub node: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Registration {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub versions: Vec<String>,
}

/// An enum, a flag, or a message whose content does not matter.
#[derive(Clone, PartialEq, Message)]
pub struct Number {
    #[prost(int32, tag = "1")]
    pub value: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Flag {
    #[prost(message, optional, tag = "1")]
    pub inner: Option<Number>,
}

/// The plugin's, the controller's and the node's all have this shape.
#[derive(Clone, PartialEq, Message)]
pub struct Capabilities {
    #[prost(message, repeated, tag = "1")]
    pub list: Vec<Flag>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Attach {
    #[prost(string, tag = "1")]
    pub volume: String,
    #[prost(string, tag = "2")]
    pub node: String,
}

/// A volume, and the path to take it from.
#[derive(Clone, PartialEq, Message)]
pub struct Name {
    #[prost(string, tag = "1")]
    pub volume: String,
    #[prost(string, tag = "2")]
    pub path: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Access {
    #[prost(message, optional, tag = "1")]
    pub block: Option<Number>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Stage {
    #[prost(string, tag = "1")]
    pub volume: String,
    #[prost(string, tag = "3")]
    pub path: String,
    #[prost(message, optional, tag = "4")]
    pub access: Option<Access>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Publish {
    #[prost(string, tag = "1")]
    pub volume: String,
    #[prost(string, tag = "3")]
    pub staged: String,
    #[prost(string, tag = "4")]
    pub path: String,
    #[prost(message, optional, tag = "5")]
    pub access: Option<Access>,
}

impl Flag {
    pub fn ready() -> Self {
        Self { inner: Some(Number { value: 1 }) }
    }
}

impl Capabilities {
    pub fn of(value: i32) -> Self {
        Self { list: vec![Flag { inner: Some(Number { value }) }] }
    }
}
