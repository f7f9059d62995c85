//! Prometheus's text format.

use std::fmt::Write;
use std::sync::Arc;

use super::family::{Labels, MetricFamily};
use crate::model::HashMap;

pub(crate) fn render(families: &[MetricFamily]) -> String {
    // Most sets of labels are shared by a dozen metrics.
    let (mut text, mut written) = (String::new(), HashMap::default());
    for MetricFamily { scope, name, help, series } in
        families.iter().filter(|family| !family.series.is_empty())
    {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name =
            if scope.is_empty() { format!("sidelight_{name}") } else { format!("sidelight_{scope}_{name}") };
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (labels, value) in series {
            let labels = written.entry(Arc::as_ptr(labels)).or_insert_with(|| in_braces(labels));
            text.extend([&name[..], labels]);
            let _ = writeln!(text, " {value}");
        }
    }
    text
}

fn in_braces(labels: &Labels) -> String {
    let pair = |(label, content): &(&str, String)| {
        format!("{label}=\"{}\"", content.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
    };
    if labels.is_empty() {
        String::new()
    } else {
        format!("{{{}}}", labels.iter().map(pair).collect::<Vec<_>>().join(","))
    }
}
