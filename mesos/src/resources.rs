//! Amounts of CPU, memory, disk and GPUs, and agents' attributes.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};

use crate::json::{Json, Object};

/// Bytes in what Mesos calls a megabyte.
pub const MEGABYTE: f64 = 1_048_576.0;

/// What the agent adds to a command task's container for its executor. The master does not charge it.
pub const COMMAND_ALLOWANCE: Resources =
    Resources { cpus: Some(0.1), memory_bytes: Some(32.0 * MEGABYTE), disk_bytes: None, gpus: None };

/// Scalar resources, reserved and revocable ones included. One that was not named is `None`.
/// As a task's limits, an amount can be infinite.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Resources {
    pub cpus: Option<f64>,
    pub memory_bytes: Option<f64>,
    pub disk_bytes: Option<f64>,
    pub gpus: Option<f64>,
}

impl Resources {
    /// Reads the summary form (`{"cpus": 1}`), the full form (a list), or a task's `limits`.
    pub fn from_json(json: Json<'_>) -> Self {
        let mut total = Self::default();
        for item in json.list().map(Json::object) {
            // A protobuf map is written as a list of pairs by some versions.
            total.add_named(&item.any(&["name", "key"]).text(), scalar(item.any(&["scalar", "value"])));
        }
        for (name, amount) in json.object().fields() {
            total.add_named(name.trim_end_matches("_revocable"), scalar(amount));
        }
        total
    }

    /// Adds an amount given in Mesos's name and unit. Other names and negative amounts are ignored.
    pub(crate) fn add_named(&mut self, name: &str, amount: Option<f64>) {
        let (total, unit) = match name {
            "cpus" => (&mut self.cpus, 1.0),
            "mem" => (&mut self.memory_bytes, MEGABYTE),
            "disk" => (&mut self.disk_bytes, MEGABYTE),
            "gpus" => (&mut self.gpus, 1.0),
            _ => return,
        };
        *total = sum(*total, amount.filter(|amount| *amount >= 0.0).map(|amount| amount * unit));
    }

    fn combine(self, other: Self, operation: fn(Option<f64>, Option<f64>) -> Option<f64>) -> Self {
        Self {
            cpus: operation(self.cpus, other.cpus),
            memory_bytes: operation(self.memory_bytes, other.memory_bytes),
            disk_bytes: operation(self.disk_bytes, other.disk_bytes),
            gpus: operation(self.gpus, other.gpus),
        }
    }
}

/// The role that is charged for resources in the full form; empty before Mesos 1.2.
pub fn allocation_role(resources: Json<'_>) -> String {
    let mut roles = resources.list().map(|item| item.object().object("allocation_info").text("role"));
    roles.find(|role| !role.is_empty()).unwrap_or_default()
}

fn scalar(json: Json<'_>) -> Option<f64> {
    json.number().or_else(|| json.object().number("value"))
}

/// Mesos keeps three decimals, so that 0.1 + 0.2 is 0.3.
fn round(amount: f64) -> f64 {
    (amount * 1000.0).round() / 1000.0
}

fn sum(left: Option<f64>, right: Option<f64>) -> Option<f64> {
    left.or(right).map(|_| round(left.unwrap_or(0.0) + right.unwrap_or(0.0)))
}

impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, sum)
    }
}

/// No amount falls below zero.
impl Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, |left, right| left.map(|left| round(left - right.unwrap_or(0.0)).max(0.0)))
    }
}

impl std::iter::Sum for Resources {
    fn sum<I: Iterator<Item = Self>>(items: I) -> Self {
        items.fold(Self::default(), Add::add)
    }
}

/// Gives attributes in either form the text that the agent's `--attributes` would have.
pub(crate) fn attributes(json: Json<'_>) -> BTreeMap<String, String> {
    // A scalar attribute given as `106` is written `106.0`.
    let plain = |value: Json<'_>| match value.number() {
        Some(number) if !value.is_text() => number.to_string(),
        _ => value.text(),
    };
    let typed = |attribute: &Object<'_>| match attribute.text("type").as_str() {
        "RANGES" => {
            let ranges = attribute.object("ranges").objects("range");
            let ranges = ranges.map(|range| format!("{}-{}", range.text("begin"), range.text("end")));
            format!("[{}]", ranges.collect::<Vec<_>>().join(", "))
        }
        "SET" => {
            let items = attribute.object("set").get("item").list().map(Json::text);
            format!("{{{}}}", items.collect::<Vec<_>>().join(", "))
        }
        _ => plain(attribute.any(&["scalar", "text"]).object().get("value")),
    };
    let summary = json.object();
    let full = json.list().map(Json::object).map(|attribute| (attribute.text("name"), typed(&attribute)));
    summary.fields().map(|(name, value)| (name.to_owned(), plain(value))).chain(full).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::Document;

    fn read(text: &str) -> Resources {
        Resources::from_json(Document::parse(text).unwrap().root())
    }

    #[test]
    fn every_form_gives_the_same_amounts() {
        let expected =
            Resources { cpus: Some(0.3), memory_bytes: Some(2.0 * MEGABYTE), ..Default::default() };
        assert_eq!(read(r#"{"cpus":0.1,"cpus_revocable":0.2,"mem":2,"disk":-1,"ports":"[1-2]"}"#), expected);
        assert_eq!(read(r#"{"cpus":{"value":0.3},"mem":{"value":2}}"#), expected);
        let full = r#"[{"name":"cpus","scalar":{"value":0.1}},{"name":"cpus","scalar":{"value":0.2}},7,
                       {"name":"mem","scalar":{"value":2},"allocation_info":{"role":"a/b"}},{"name":"gpus"}]"#;
        assert_eq!(read(full), expected);
        assert_eq!(allocation_role(Document::parse(full).unwrap().root()), "a/b");
    }
}
