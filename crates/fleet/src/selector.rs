//! Label selectors, as `kubectl --selector` takes them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use facts::text::Text;
use kube::core::{Expression, SelectorExt};

#[derive(Clone, Debug, PartialEq)]
pub struct Selector(kube::core::Selector);

impl Selector {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.matches(labels)
    }
}

fn term(term: &str) -> Option<Expression> {
    let value = |text: &str| {
        let allowed = |it: char| it.is_ascii_alphanumeric() || "-_./".contains(it);
        text.trim().chars().all(allowed).then(|| text.trim().to_owned())
    };
    let key = |text: &str| value(text).filter(|it| !it.is_empty());
    if let Some((head, values)) = term.strip_suffix(')').and_then(|it| it.split_once('(')) {
        let values: BTreeSet<String> = values.split(',').map(value).collect::<Option<_>>()?;
        return match head.split_whitespace().collect::<Vec<&str>>()[..] {
            [name, "in"] => Some(Expression::In(key(name)?, values)),
            [name, "notin"] => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    Some(match (term.split_once("!="), term.split_once("==").or(term.split_once('='))) {
        (Some((name, other)), _) => Expression::NotEqual(key(name)?, value(other)?),
        (None, Some((name, same))) => Expression::Equal(key(name)?, value(same)?),
        (None, None) => match term.strip_prefix('!') {
            Some(name) => Expression::DoesNotExist(key(name)?),
            None => Expression::Exists(key(term)?),
        },
    })
}

support::serialize_as_text!(Selector);

impl std::str::FromStr for Selector {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, Self::Err> {
        let mut depth = 0;
        let terms = given.split(|character| {
            depth += i32::from(character == '(') - i32::from(character == ')');
            character == ',' && depth == 0
        });
        let terms: Option<kube::core::Selector> = terms.map(|it| term(it.trim())).collect();
        terms.map(Self).ok_or_else(|| {
            format!(
                "{:?} is not a label selector such as \"app=web,tier in (a, b)\"",
                Text::from(given)
            )
        })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}
