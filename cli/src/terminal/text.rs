//! Users' text, made safe to show and measured in terminal columns.

use textwrap::{Options, WordSplitter, core::Word};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Spells out every character that could move the cursor, start an escape sequence or reorder
/// the line.
pub(crate) fn escape(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\t' | '\n' | '\r' => safe.extend(c.escape_default()),
            _ if c.is_control() => safe.push_str(&format!("\\x{:02x}", u32::from(c))),
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                safe.extend(c.escape_unicode());
            }
            _ => safe.push(c),
        }
    }
    safe
}

/// One line of a task's output as escaped text, without its line ending.
pub(crate) fn output_line(bytes: &[u8]) -> String {
    escape(&String::from_utf8_lossy(bytes).trim_end_matches(['\r', '\n']).replace('\t', "    "))
}

/// Cuts the middle out of text that is too wide. The start still works as a prefix, and the end
/// tells the tasks of one group apart.
pub(crate) fn truncate(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let within = |mut room: usize| {
        move |c: &char| room.checked_sub(c.width().unwrap_or(0)).map(|left| room = left).is_some()
    };
    let end: Vec<_> = text.chars().rev().take_while(within(width / 3)).collect();
    let start = text.chars().take_while(within((width - width / 3).saturating_sub(1)));
    start.chain(['…']).chain(end.into_iter().rev()).collect()
}

/// Breaks text into rows of at most `width` columns, wherever a row is full.
pub(crate) fn fold(text: &str, width: usize) -> Vec<&str> {
    let rows: Vec<_> = Word::from(text).break_apart(width).map(|row| row.word).collect();
    if rows.is_empty() { vec![""] } else { rows }
}

/// Escapes prose, and breaks it into lines of at most `width` columns. A longer word stays whole.
pub(crate) fn wrap(text: &str, width: usize) -> String {
    let options = Options::new(width).break_words(false).word_splitter(WordSplitter::NoHyphenation);
    textwrap::fill(&text.split_whitespace().map(escape).collect::<Vec<_>>().join(" "), options)
}

/// Prose under a heading: escaped, indented and wrapped to the terminal.
pub(crate) fn paragraph(text: &str, width: Option<usize>) -> String {
    indent(&wrap(text, width.map_or(usize::MAX, |width| width.clamp(30, 110) - 2)))
}

pub(crate) fn indent(text: &str) -> String {
    text.lines().map(|line| format!("  {line}\n")).collect()
}

pub(crate) fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}

/// `1 run`, `2 runs`.
pub(crate) fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The name if there is one, otherwise the id.
pub(crate) fn name_or<'a>(name: &'a str, id: &'a str) -> &'a str {
    if name.is_empty() { id } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_and_reordering_are_spelt_out() {
        assert_eq!(escape("a\x1b[2J\r\n\u{9b}b\u{202e}ä日"), "a\\x1b[2J\\r\\n\\x9bb\\u{202e}ä日");
        assert_eq!(output_line(b"a\tb\xff\x07\r\n"), "a    b\u{fffd}\\x07");
    }

    #[test]
    fn truncation_counts_columns() {
        assert_eq!(truncate("日本語です", 6), "日…す");
        assert_eq!(truncate("日本語", 6), "日本語");
    }

    #[test]
    fn folding_counts_columns_and_keeps_an_empty_line() {
        assert_eq!(fold(" a 日本語", 4), [" a ", "日本", "語"]);
        assert_eq!(fold("", 4), [""]);
    }

    #[test]
    fn prose_wraps_between_words() {
        assert_eq!(wrap("one two three unbreakable", 7), "one two\nthree\nunbreakable");
        assert_eq!(wrap(" a\n --max-open-files 日本 語", 6), "a\n--max-open-files\n日本\n語");
        assert_eq!(wrap("a  b", usize::MAX), "a b");
    }
}
