use super::*;

fn values(input: impl AsRef<[u8]>) -> Vec<f64> {
    parse(input.as_ref(), None).unwrap().values
}

fn error_of(input: &str) -> String {
    parse(input.as_bytes(), None).unwrap_err()
}

#[test]
fn a_list_is_read_however_it_was_saved() {
    for input in [
        "1.5\n2\n-3\n",
        "\u{feff}load\r\n1.5\r\n2\r\n-3\r\n\r\n",
        "1.5, 2, -3",
        "1.5 2 -3",
        "[1.5, 2, -3e0]",
        "Load in 2026\n# by hand\n\nload\n\"1,5\"\n 2% \n−3",
        "host;load\na;1,5\nb;2\nc;-3\n;\n",
    ] {
        assert_eq!(values(input), [1.5, 2.0, -3.0], "{input:?}");
    }
    let utf16: Vec<u8> = "\u{feff}1\r\n2\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(values(utf16), [1.0, 2.0]);
}

#[test]
fn times_give_the_order_the_step_and_the_holes() {
    for input in [
        "time,load\n2026-03-01 00:20:00,9\n2026-03-01 00:10:00,3\n2026-03-01 00:05:00,2\n2026-03-01 00:00:00,1\n",
        "1798000000 1\n1798000300 2\n1798000600 3\n1798000900 NA\n1798001200 9\n",
    ] {
        let series = parse(input.as_bytes(), None).unwrap();
        assert_eq!((series.values, series.step_seconds), (vec![1.0, 2.0, 3.0, 6.0, 9.0], Some(300.0)));
        assert!(series.warnings.concat().contains("1 missing value of 5"), "{:?}", series.warnings);
    }
}

#[test]
fn a_column_is_picked_by_name_or_number() {
    let table = "cpu,memory\n1,1798000000\n2,1798000300\n";
    assert!(error_of(table).contains("--column: 1 cpu, 2 memory"));
    for column in ["Memory", "2"] {
        assert_eq!(parse(table.as_bytes(), Some(column)).unwrap().values, [1_798_000_000.0, 1_798_000_300.0]);
    }
}

#[test]
fn what_could_be_misread_is_refused_with_its_line() {
    for (input, expected) in [
        ("load\n\"1,234\"\n\"2,345\"\n", "line 2: \"1,234\""),
        ("load\n1,5\n2,5\n", "line 2 has 2 fields"),
        ("1\n2\nthree\n", "line 3: \"three\""),
        ("2026-03-01,1\n2026-03-02,2\nTotal,3\n", "line 3: \"Total\""),
        ("1\ninf\n", "line 2"),
        ("2026-03-01,1\n2026-03-02,2\n2026-03-02,3\n2026-03-03,4\n", "lines 2 and 3"),
        ("2026-03-01,1\n2026-03-02,2\n2026-03-03,3\n2126-03-01,4\n", "lines 3 and 4"),
        ("{\"values\": [1]}", "one array"),
        ("1\0\n\x002\0", "not text"),
        ("", "no numbers"),
    ] {
        assert!(error_of(input).contains(expected), "{input:?}: {}", error_of(input));
    }
}

#[test]
fn a_quoted_newline_stays_within_its_cell() {
    let table = "note,\"cpu\nin 2026\"\n\"up\n\n# 7\",1\n\"down,\n9\",2\nflat,3\n";
    for table in [table.to_owned(), table.replace('\n', "\r\n"), table.replace('\n', "\r")] {
        let series = parse(table.as_bytes(), None).unwrap();
        assert_eq!((series.name.as_str(), series.values), ("cpu\nin 2026", vec![1.0, 2.0, 3.0]));
        let error = error_of(&format!("{table}\r\n# a comment\n\"last\none\",four"));
        assert!(error.contains("line 11:"), "{error}");
    }
    assert_eq!(values("\"cores in\n2026\"\n1\n2\n"), [1.0, 2.0]);
}

#[test]
fn stray_quotes_and_marks_cost_no_rows() {
    for input in [
        "\"Load\nhost,load\na,1\nb,2\nc,3\n",
        "# hosts,\"all\nhost,load\n\"a\",1\n5\" b,2\nc,\"3",
        "a,\"x;y\",1\nb,\"x;y\",2\nc,\"x;y\",3\n",
        "1\n#N/A\n\u{feff}3\n\u{1a}",
        "load,note\n1,\"cut off\n2,\n3,\"cut off\n",
        "load,note\n1,\"cut off\n2,x\n3,\"a, b\"\n",
        "load,note\n1,\"\n2,\"\n3,\"\n",
        "1\n2\n\u{feff}# joined\n3\n",
        "\"a, b\",1\n\u{feff}\"a, b\",2\n\"a, b\",3\n",
        "\u{feff}\u{feff}[1, 2, 3]\n\u{1a}",
    ] {
        assert_eq!(values(input), [1.0, 2.0, 3.0], "{input:?}");
    }
    assert_eq!(values(b"\xff\xfe1\0\n\x002\0\n\x003\0\x1a"), [1.0, 2.0, 3.0]);
}

#[test]
fn a_bad_first_value_does_not_silently_become_the_heading() {
    for first in ["１．５", "about 1.5", "inf", "n/a"] {
        let warnings = parse(format!("load\n{first}\n2\n3\n").as_bytes(), None).unwrap().warnings;
        assert!(warnings.concat().contains(&format!("{first:?} is taken as the heading")), "{warnings:?}");
    }
    assert_eq!(parse(b"Load in 2026\np95\n2\n3\n", None).unwrap().warnings, [""; 0]);
    assert_eq!(parse(b"time,5xx errors\n2026-01-01,2\n2026-01-02,3\n", None).unwrap().warnings, [""; 0]);
}

#[test]
fn a_hole_between_huge_values_stays_finite() {
    assert_eq!(values("1e308\nNA\n-1e308\n"), [1e308, 0.0, -1e308]);
}

#[test]
fn a_damaged_file_is_refused_or_gives_finite_values() {
    let samples = [
        "Load\n\ntime;cores\n2026-03-01 12:00;1,5\n2026-03-01 12:05;n/a\n2026-03-01 12:15;2\n",
        "t,\"a b\"\r\n1798187527,\"1,000.5\"\r\n1798187587,3\r\n",
        "[1, null, 2.5]",
        "1 2 3\n",
    ];
    sidelight_test_support::fuzz("series_file", &samples, crate::fuzz_checks::series_file);
}
