//! The name that outlives a task's id.

use std::collections::BTreeMap;

/// Marathon's app id, Chronos's job, otherwise the task's name, which for Aurora is its job.
/// A task whose name is unknown goes by its id.
pub fn app_name(task_id: &str, task_name: &str, labels: &BTreeMap<String, String>) -> String {
    marathon_label(task_name, labels)
        .or_else(|| marathon_app(task_id))
        .or_else(|| chronos_job(task_id))
        .unwrap_or_else(|| if task_name.is_empty() { task_id } else { task_name }.to_owned())
}

fn marathon_label(task_name: &str, labels: &BTreeMap<String, String>) -> Option<String> {
    // Other frameworks set `DCOS_SPACE` too, but only Marathon names a task for it, backwards.
    let names_task = |space: &&String| {
        space.trim_start_matches('/').rsplit('/').collect::<Vec<_>>().join(".") == task_name
    };
    let app = labels.get("MARATHON_APP_ID").or_else(|| labels.get("DCOS_SPACE").filter(names_task));
    app.filter(|app| !app.is_empty()).cloned()
}

/// Reads `shop_web.UUID`, with `instance-` or `marathon-` before the UUID and anything after a dot.
fn marathon_app(task_id: &str) -> Option<String> {
    let (end, _) = task_id.match_indices('.').find(|(dot, _)| {
        let rest = &task_id[dot + 1..];
        let rest = ["instance-", "marathon-"].iter().find_map(|word| rest.strip_prefix(word)).unwrap_or(rest);
        rest.split('.').next().is_some_and(|id| id.parse::<uuid::fmt::Hyphenated>().is_ok())
    })?;
    let path = &task_id[..end];
    let is_legal = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
    let is_app = path.split('_').all(|part| !part.is_empty() && part.bytes().all(is_legal));
    is_app.then(|| format!("/{}", path.replace('_', "/")))
}

/// Reads `ct:DUE:ATTEMPT:JOB:ARGUMENTS`.
fn chronos_job(task_id: &str) -> Option<String> {
    let mut parts = task_id.strip_prefix("ct:")?.split(':');
    let has_numbers = parts.by_ref().take(2).all(|part| part.parse::<u64>().is_ok());
    parts.next().filter(|job| has_numbers && !job.is_empty()).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn apps_outlive_task_ids() {
        for (id, name, app) in [
            ("shop_web.UUID", "web.shop", "/shop/web"),
            ("shop_web.instance-UUID._app.1", "", "/shop/web"),
            ("v1.2_db.marathon-UUID.3", "", "/v1.2/db"),
            ("ct:1474181880000:0:JOB NAME:", "ChronosTask:JOB NAME", "JOB NAME"),
            ("ct:soon:0:job:", "other", "other"),
            ("1442505224463-www-prod-hello-0-UUID", "www/prod/hello", "www/prod/hello"),
            ("Not Marathon.UUID", "plain", "plain"),
            ("pod.a", "", "pod.a"),
        ] {
            let id = id.replace("UUID", "3f2b1c9e-8af9-11e8-8d69-5ab0267d490f");
            assert_eq!(app_name(&id, name, &BTreeMap::new()), app, "{id}");
        }
    }

    #[test]
    fn only_marathons_labels_name_the_app() {
        let label = |key: &str| BTreeMap::from([(key.to_owned(), "/shop/web".to_owned())]);
        assert_eq!(app_name("7", "x", &label("MARATHON_APP_ID")), "/shop/web");
        assert_eq!(app_name("7", "web.shop", &label("DCOS_SPACE")), "/shop/web");
        assert_eq!(app_name("7", "driver", &label("DCOS_SPACE")), "driver");
    }
}
