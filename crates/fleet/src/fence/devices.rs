//! The devices file, which has the fence agent's options for each node. It holds secrets, so no
//! message quotes a value from it.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use facts::text::Text;
use toml::{Table, Value};

use super::config::AgentKind;
use super::record::Machine;

const LARGEST_FILE: u64 = 4 << 20;

/// These make an agent do something else, or say "off" of a machine that runs. The agents look only
/// at whether they are present, so even "0" turns them on.
const FORBIDDEN: [&str; 6] =
    ["action", "missing_as_off", "network_fencing", "plug_separator", "help", "version"];
/// A BMC's agent ignores these, or takes them for its address in the place of `ip`.
const NOT_FOR_A_BMC: [&str; 3] = ["plug", "uuid", "port_as_ip"];
/// The IPMI agents would give these secrets to ipmitool as arguments.
const NOT_FOR_IPMI: [&str; 2] = ["password_script", "hexadecimal_kg"];
/// The agents' older names for some options.
const ALIASES: [(&str, &str); 5] = [
    ("ipaddr", "ip"),
    ("login", "username"),
    ("passwd", "password"),
    ("passwd_script", "password_script"),
    ("port", "plug"),
];
/// These say which machine is meant.
const ADDRESS: [&str; 11] = [
    "ip",
    "ipport",
    "plug",
    "uuid",
    "target",
    "systems_uri",
    "region",
    "zone",
    "project",
    "namespace",
    "resourceGroup",
];
const PLACEHOLDERS: [&str; 3] = ["{node}", "{instance}", "{uuid}"];

type Options = BTreeMap<String, String>;

pub struct Devices {
    all: Options,
    nodes: BTreeMap<String, Options>,
}

/// The options for one node.
#[derive(Clone)]
pub struct Device {
    options: Options,
    /// Its `plug` is the node's instance id or UUID.
    pub is_addressed_by_identity: bool,
}

impl Devices {
    pub fn read(file: &Path, kind: AgentKind) -> Result<Self> {
        let read = || {
            let mut text = String::new();
            std::fs::File::open(file)?.take(LARGEST_FILE + 1).read_to_string(&mut text)?;
            ensure!(text.len() as u64 <= LARGEST_FILE, "it is larger than 4 MiB");
            Self::parse(&text, kind)
        };
        read().with_context(|| Text::from(file).to_string())
    }

    pub fn parse(text: &str, kind: AgentKind) -> Result<Self> {
        let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |it| it.start).min(text.len())];
            let line = 1 + before.iter().filter(|it| **it == b'\n').count();
            anyhow!("line {line} is not valid TOML; are its text values in straight quotes?")
        })?;
        let all = table.remove("all").map(|it| options(it, kind).context("[all]")).transpose()?;
        let mut nodes = BTreeMap::new();
        for (name, own) in section(table.remove("nodes").unwrap_or(Table::new().into()))? {
            let own =
                options(own, kind).with_context(|| format!("[nodes.{:?}]", Text::new(&name)))?;
            nodes.insert(name, own);
        }
        if let Some(other) = table.keys().next() {
            bail!("{:?} is neither [all] nor [nodes.NAME]", Text::new(other));
        }
        let devices = Self { all: all.unwrap_or_default(), nodes };
        ensure!(
            !devices.nodes.is_empty() || has_placeholder(&devices.all),
            "it names no node: add [nodes.NAME], or use {{node}}, {{instance}} or {{uuid}} in [all]"
        );
        devices.ensure_distinct().map(|()| devices)
    }

    /// A copied entry would have one node's silence switch another off.
    fn ensure_distinct(&self) -> Result<()> {
        let mut seen: BTreeMap<Options, &String> = BTreeMap::new();
        for name in self.nodes.keys() {
            let mut address = self.merged(name);
            // An agent that is not known here may have other names for its address.
            if address.keys().any(|key| ADDRESS.contains(&key.as_str())) {
                address.retain(|key, _| ADDRESS.contains(&key.as_str()));
            }
            if !has_placeholder(&address)
                && let Some(first) = seen.insert(address, name)
            {
                bail!("{} and {} have the same device", Text::new(first), Text::new(name));
            }
        }
        Ok(())
    }

    fn merged(&self, node: &str) -> Options {
        let own = self.nodes.get(node).into_iter().flatten();
        self.all.iter().chain(own).map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    pub fn of(&self, machine: &Machine) -> Result<Device> {
        let mut options = self.merged(&machine.name);
        ensure!(
            self.nodes.contains_key(&machine.name) || has_placeholder(&options),
            "the devices file has no entry for it"
        );
        // Some agents prefer `uuid` to `plug`, and others ignore it.
        let is_identity = |it: &String| it.contains("{instance}") || it.contains("{uuid}");
        let is_addressed_by_identity = options.get("plug").is_some_and(is_identity)
            && options.get("uuid").is_none_or(is_identity);
        let instance = machine.instance.rsplit('/').next().unwrap_or_default();
        for (placeholder, word) in PLACEHOLDERS.iter().zip([&machine.name, instance, &machine.uuid])
        {
            for (_, value) in options.iter_mut().filter(|(key, _)| ADDRESS.contains(&key.as_str()))
            {
                // It is the node's own word, and some agents hand it to a shell.
                ensure!(
                    !value.contains(placeholder) || is_plain(word),
                    "its {placeholder} is {:?}, which is not safe to give to an agent",
                    Text::new(word)
                );
                *value = value.replace(placeholder, word);
            }
        }
        Ok(Device { options, is_addressed_by_identity })
    }
}

impl Device {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.options.get(key).map(String::as_str)
    }

    /// None removes the option. Returns what it was.
    pub fn replace(&mut self, key: &str, value: Option<String>) -> Option<String> {
        match value {
            Some(value) => self.options.insert(key.to_owned(), value),
            None => self.options.remove(key),
        }
    }

    /// The agent's standard input. An agent trims each value, and then takes off one pair of quotes.
    pub fn input(&self, action: &str) -> String {
        let lines = self.options.iter().map(|(key, value)| format!("{key}=\"{value}\"\n"));
        format!("action={action}\n{}", lines.collect::<String>())
    }

    /// An agent repeats an option that it does not know, value and all.
    pub fn redact(&self, text: &str) -> String {
        let is_secret =
            |(key, value): &(&String, &String)| !ADDRESS.contains(&key.as_str()) && value.len() > 2;
        let mut secrets: Vec<&String> =
            self.options.iter().filter(is_secret).map(|(_, value)| value).collect();
        secrets.sort_by_key(|it| std::cmp::Reverse(it.len()));
        secrets.into_iter().fold(text.to_owned(), |text, secret| text.replace(secret, "***"))
    }
}

fn section(value: Value) -> Result<Table> {
    match value {
        Value::Table(table) => Ok(table),
        _ => bail!("it has to be a section, with its options below it"),
    }
}

fn options(value: Value, kind: AgentKind) -> Result<Options> {
    let mut options = Options::new();
    for (key, value) in section(value)? {
        let (shown, key) = (Text::new(&key), key.replace('-', "_"));
        let key = ALIASES.iter().find(|(old, _)| *old == key).map_or(key.as_str(), |it| it.1);
        ensure!(is_plain(key), "{shown:?} is not the name of an option");
        ensure!(!FORBIDDEN.contains(&key), "{shown} is not allowed: \"off\" might not mean off");
        ensure!(
            !kind.is_bmc() || !NOT_FOR_A_BMC.contains(&key),
            "{shown} is not allowed with this agent: give the BMC's address as ip"
        );
        ensure!(
            kind != AgentKind::Ipmi || !NOT_FOR_IPMI.contains(&key),
            "{shown} is not allowed with this agent, which would put the secret on ipmitool's command line"
        );
        let value = match value {
            Value::String(text) => text,
            Value::Integer(number) => number.to_string(),
            Value::Boolean(flag) => u8::from(flag).to_string(),
            Value::Table(_) => bail!("{shown} is a section; put a name that has dots in quotes"),
            _ => bail!("{shown} has to be text in quotes, a whole number, true or false"),
        };
        ensure!(!value.contains(char::is_control), "{shown} has a line break or a tab in it");
        ensure!(options.insert(key.to_owned(), value).is_none(), "{key} is set twice");
    }
    Ok(options)
}

fn has_placeholder(options: &Options) -> bool {
    let mut address = ADDRESS.iter().filter_map(|key| options.get(*key));
    address.any(|value| PLACEHOLDERS.iter().any(|it| value.contains(it)))
}

fn is_plain(word: &str) -> bool {
    word.starts_with(|it: char| it.is_ascii_alphanumeric())
        && word.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
}
