//! What the token may do. Nomad leaves out of a list, silently, what a token may not read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use facts::text::Text;
use serde_json::Value;

use crate::api::{Api, Rejection, Route};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    /// Why a node's allocations may not all be listed.
    pub incomplete_list: Option<String>,
    /// What else a drain would lack.
    pub lacks: Vec<String>,
}

pub async fn check(api: &Api) -> Result<Access> {
    Ok(policies(api).await?.map(|it| judge(&it)).unwrap_or_default())
}

/// Whether some namespace rule allows it. The attempt itself has the last word.
pub async fn may_scale(api: &Api) -> Result<bool> {
    let Some(policies) = policies(api).await? else { return Ok(true) };
    let rules = policies.iter().filter_map(|policy| policy["Namespaces"].as_array()).flatten();
    let mut capabilities = rules.filter_map(|rule| rule["Capabilities"].as_array()).flatten();
    Ok(capabilities.any(|it| *it == "scale-job" || *it == "submit-job"))
}

/// The rules of the token's policies. None if it may do anything.
async fn policies(api: &Api) -> Result<Option<Vec<Value>>> {
    let disabled = |error: &anyhow::Error| {
        error.downcast_ref::<Rejection>().is_some_and(|it| it.text.contains("ACL support disabled"))
    };
    let stubs = match api.get::<Option<Vec<Value>>>(Route::to(&["acl", "policies"])).await {
        Err(error) if disabled(&error) => return Ok(None),
        stubs => stubs?.unwrap_or_default(),
    };
    // An anonymous caller and a workload identity have no token to be read, only policies.
    let token = api.get::<Value>(Route::to(&["acl", "token", "self"])).await;
    match token {
        Ok(token) if token["Type"] == "management" => return Ok(None),
        Err(error) if !error.is::<Rejection>() => return Err(error),
        _ => {}
    }
    let mut policies = Vec::new();
    for name in stubs.iter().filter_map(|stub| stub["Name"].as_str()) {
        policies
            .push(api.get::<Value>(Route::to(&["acl", "policy", name])).await?["RulesJSON"].take());
    }
    Ok(Some(policies))
}

/// Nomad merges rules that have the same pattern, and applies only the closest pattern. So every
/// pattern has to grant a capability, and one of them has to match any name.
pub(crate) fn judge(policies: &[Value]) -> Access {
    let mut rules: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::from([("*", BTreeSet::new())]);
    for rule in policies.iter().filter_map(|policy| policy["Namespaces"].as_array()).flatten() {
        let capabilities =
            rule["Capabilities"].as_array().into_iter().flatten().filter_map(Value::as_str);
        rules.entry(rule["Name"].as_str().unwrap_or_default()).or_default().extend(capabilities);
    }
    let lacking = |capability: &str| {
        let (name, _) =
            rules.iter().find(|(_, has)| has.contains("deny") || !has.contains(capability))?;
        Some(format!("lacks {capability} in namespace {:?}", Text::from(*name)))
    };
    let node: Vec<&Value> = policies.iter().map(|policy| &policy["Node"]["Policy"]).collect();
    let writes = node.iter().any(|it| *it == "write") && node.iter().all(|it| *it != "deny");
    let lacks = lacking("alloc-lifecycle")
        .into_iter()
        .chain((!writes).then(|| "may not write nodes".into()));
    Access {
        incomplete_list: lacking("read-job")
            .map(|it| format!("the Nomad token cannot see every namespace: it {it}")),
        lacks: lacks.map(|it| format!("the Nomad token {it}")).collect(),
    }
}
