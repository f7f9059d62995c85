use sidelight_proto::ingest::v1::Label;

use super::*;

const UUID: &str = "3f2b1c9e-8af9-11e8-8d69-5ab0267d490f";

/// The app of a task as a sidecar describes it.
fn app(rules: &AppRules, framework: &str, executor_id: &str, id: &str, name: &str) -> String {
    let (task_id, name) = (id.replace("UUID", UUID), name.replace("UUID", UUID));
    let app = sidelight_mesos::app::app_name(&task_id, &name, &BTreeMap::new());
    let tasks = vec![TaskRecord {
        task_id,
        name,
        app,
        labels: vec![Label::new("service", "mail")],
        ..Default::default()
    }];
    let mut record = RunRecord {
        framework_name: framework.into(),
        executor_id: executor_id.into(),
        tasks,
        ..Default::default()
    };
    rules.apply(&mut record);
    record.tasks.remove(0).app
}

#[test]
fn an_app_outlives_the_parts_of_a_name_that_change() {
    for (framework, executor_id, id, name, expected) in [
        ("Nightly Report", "2", "2", "Nightly Report 2", "Nightly Report"),
        ("Region 1", "0", "0", "Region 1 0", "Region 1"),
        ("Invoices 2024-01-02", "0", "0", "Task 0", "Invoices"),
        ("metronome", "", "backup_20240102030001Kq7Zp.UUID", "20240102030001Kq7Zp.backup", "backup"),
        (
            "metronome",
            "",
            "prod_backup_20240102030001kq7zp.UUID",
            "20240102030001kq7zp.backup.prod",
            "prod.backup",
        ),
        (
            "Storm",
            "word-count-7-1440000000",
            "a.example.org-31000",
            "worker a.example.org:31000",
            "word-count",
        ),
        ("Storm", "x", "x", "worker 10.0.0.7:31001", "Storm"),
        ("Airflow", "17", "17", "AirflowTask 17", "AirflowTask"),
        ("Airflow", "a", "a", "etl_load_scheduled__2024-01-02T03:00:00+00:00", "etl_load_scheduled"),
        ("mc", "", "shop_web.UUID.0", "mc:shop:web", "/shop/web"),
        ("own", "", "a", "render-UUID", "render"),
        ("own", "", "a", "build #412", "build"),
        ("own", "", "412", "build-412", "build"),
        ("own", "", "a", "sync-1704164401-eu", "sync-eu"),
        ("own", "", "a", "backup20240102 (9fceb02d)", "backup"),
        ("own", "", "a", "redis-6379", "redis-6379"),
        ("own", "", "a", "nginx:80", "nginx:80"),
        ("own", "", "a", "worker", "worker"),
        ("own", "", "a", "Tägliche Läufe 100% ", "Tägliche Läufe 100% "),
        ("marathon", "", "app-20240102.UUID", "app-20240102", "/app-20240102"),
    ] {
        assert_eq!(app(&AppRules::default(), framework, executor_id, id, name), expected, "{name}");
    }
}

#[test]
fn the_first_of_the_operators_rules_that_fits_names_the_app() {
    let text = "[[app]]\npattern = '^(.+)-v\\d+$'\nname = 'jobs/$1'\n\n[[app]]\nID_PATTERN = '^ci'\n\n[[app]]\nframework = 'own'\nlabel = 'service'";
    let rules = AppRules::parse(text).unwrap();
    let found = [("own", "a", "etl-v2"), ("own", "ci.7", "x"), ("own", "a", "x"), ("other", "a", "x 1")];
    assert_eq!(
        found.map(|(framework, id, name)| app(&rules, framework, "", id, name)),
        ["jobs/etl", "ci", "mail", "x"]
    );
}

#[test]
fn a_faulty_rule_is_named_by_its_line_and_key() {
    for (line, words) in [
        ("pattern = '(a'", "pattern: it is not a regular expression: unclosed group"),
        ("pattern = \"\\d\"", "pattern: "),
        ("patern = 'a'", "\"patern\" is not a key"),
        ("label = 7", "label: give a text"),
        ("name = '$1x'\npattern = '(a)'", "name: the pattern has no group \"1x\""),
    ] {
        let text = format!("[[app]]\n{line}");
        let (span, problem) = AppRules::parse(&text).err().unwrap();
        assert!(
            problem.starts_with(words) && text[..span.start].matches('\n').count() == 1,
            "{problem} at {span:?}"
        );
    }
}
