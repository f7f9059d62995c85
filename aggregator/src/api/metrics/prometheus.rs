//! Prometheus's text format.

use std::fmt::Write;

use super::family::MetricFamily;

pub(crate) fn render(families: &[MetricFamily]) -> String {
    let mut text = String::new();
    for MetricFamily { scope, name, help, series } in
        families.iter().filter(|family| !family.series.is_empty())
    {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name =
            if scope.is_empty() { format!("sidelight_{name}") } else { format!("sidelight_{scope}_{name}") };
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (labels, value) in series {
            text += &name;
            for (index, (label, content)) in labels.iter().enumerate() {
                let escaped = content.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
                let _ = write!(text, "{}{label}=\"{escaped}\"", if index == 0 { '{' } else { ',' });
            }
            let _ = writeln!(text, "{} {value}", if labels.is_empty() { "" } else { "}" });
        }
    }
    text
}
