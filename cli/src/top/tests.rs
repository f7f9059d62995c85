use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use sidelight_proto::v1::read_output_response::Event;
use sidelight_proto::v1::*;

use super::app::{App, Effect};
use super::draw::draw;
use super::feed::{Query, Update};
use crate::commands::usage::Sort;
use crate::error::Error;

fn usage(rows: &[(&str, f64)]) -> Update {
    let row = |&(name, cores): &(&str, f64)| UsageRow {
        key: Some(Key { framework_id: name.into(), task_id: name.into(), ..Default::default() }),
        containers: 1,
        cpu: Some(ResourceUsage {
            used: Some(cores),
            percent_of_allocated: Some(cores * 50.0),
            ..Default::default()
        }),
        ..Default::default()
    };
    Update::Usage(Box::new(GetUsageResponse { rows: rows.iter().map(row).collect(), ..Default::default() }))
}

fn printed(text: &str) -> Update {
    Update::Output(Box::new(Event::Data(Data { offset: 0, data: text.to_owned().into() })))
}

fn showing(rows: &[(&str, f64)]) -> App {
    let mut app = App::new(Selector::default(), Sort::Cpu);
    app.update(usage(rows));
    app
}

fn showing_output() -> App {
    let mut app = showing(&[("fw", 1.0)]);
    press(&mut app, "\n");
    app.update(usage(&[("task", 1.0)]));
    press(&mut app, "\n");
    app
}

fn press(app: &mut App, keys: &str) {
    for key in keys.chars() {
        app.on_key(if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) }.into());
    }
}

fn screen(app: &mut App, width: u16, height: u16) -> Vec<String> {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    let frame = terminal.draw(|frame| draw(frame, app, "server", true)).unwrap();
    let rows = frame.buffer.content.chunks(usize::from(width.max(1)));
    rows.map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>().trim_end().to_owned()).collect()
}

#[test]
fn the_cursor_stays_on_its_row_when_the_order_changes() {
    let mut app = showing(&[("a", 3.0), ("b", 2.0), ("c", 1.0)]);
    press(&mut app, "j");
    app.update(usage(&[("a", 3.0), ("b", 9.0), ("c", 4.0)]));
    press(&mut app, "\n");
    let Query::Usage(request, _) = app.query() else { panic!("it asks for output") };
    assert_eq!(
        (request.selector.unwrap().framework, request.group_by),
        (vec!["b".into()], vec!["task".into()])
    );
}

#[test]
fn a_filter_takes_letters_that_are_otherwise_keys() {
    let mut app = showing(&[("web", 3.0), ("Queue", 2.0)]);
    press(&mut app, "/");
    assert_eq!(app.on_key(KeyCode::Char('q').into()), Effect::Draw);
    let shown = screen(&mut app, 80, 10).join("\n");
    assert!(shown.contains("Queue") && !shown.contains("web"), "{shown}");
}

#[test]
fn a_lost_server_leaves_the_figures_up_and_says_that_they_are_stale() {
    let mut app = showing(&[("web", 3.0)]);
    app.update(Update::Error(Error::failure("nothing is listening")));
    let shown = screen(&mut app, 80, 10).join("\n");
    assert!(shown.contains("3.000") && shown.contains("Stale"), "{shown}");
    app.update(usage(&[("web", 3.0)]));
    assert!(!screen(&mut app, 80, 10).join("\n").contains("Stale"));
}

#[test]
fn output_is_escaped_and_no_filter_hides_a_gap() {
    let mut app = showing_output();
    app.update(printed("one\x1b[2J\ntwo"));
    app.update(Update::Output(Box::new(Event::Gap(Gap { length: Some(5), ..Default::default() }))));
    press(&mut app, "/one\n");
    let shown = screen(&mut app, 80, 10);
    assert_eq!(shown[2], "one\\x1b[2J");
    assert!(shown[3].contains("5 bytes missing"), "{shown:?}");
}

#[test]
fn scrolled_output_holds_still_until_it_is_told_to_follow() {
    let mut app = showing_output();
    app.update(printed("1\n2\n3\n4\n"));
    press(&mut app, "k");
    app.update(printed("5\n6789abcdefgh"));
    assert_eq!(screen(&mut app, 8, 6)[2..4], ["2", "3"]);
    press(&mut app, "G");
    assert_eq!(screen(&mut app, 8, 6)[2..4], ["6789abcd", "efgh"]);
}

#[test]
fn every_size_of_screen_can_be_drawn() {
    let mut apps = [showing(&[("日本語", 3.0), ("b", 0.0)]), showing_output()];
    apps[1].update(printed("日本語\n"));
    for app in &mut apps {
        for (width, height) in [(1, 1), (1, 5), (2, 6), (20, 3), (60, 7), (200, 50)] {
            press(app, "G");
            assert_eq!(screen(app, width, height).len(), usize::from(height));
        }
    }
}
