//! Prometheus's text format.

use std::fmt::Write;

use super::Family;

pub(crate) fn render(families: &[Family]) -> String {
    let mut text = String::new();
    for Family { scope, name, help, series } in families.iter().filter(|family| !family.series.is_empty()) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name =
            if scope.is_empty() { format!("sidelight_{name}") } else { format!("sidelight_{scope}_{name}") };
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (labels, value) in series {
            text += &name;
            for (index, (label, content)) in labels.iter().enumerate() {
                let _ = write!(text, "{}{label}=\"", if index == 0 { '{' } else { ',' });
                push_escaped(&mut text, content);
                text.push('"');
            }
            let _ = writeln!(text, "{} {value}", if labels.is_empty() { "" } else { "}" });
        }
    }
    text
}

fn push_escaped(text: &mut String, content: &str) {
    for character in content.chars() {
        match character {
            '\\' => text.push_str("\\\\"),
            '"' => text.push_str("\\\""),
            '\n' => text.push_str("\\n"),
            other => text.push(other),
        }
    }
}
