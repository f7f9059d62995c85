//! A search's pattern: the lines that it picks, and what a filter must hold for it.

use std::ops::Range;

use memchr::{memchr, memrchr};
use regex_automata::Input;
use regex_automata::meta::Regex;
use regex_syntax::hir::{
    Capture, Class, ClassBytes, ClassBytesRange, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look,
    Repetition,
};
use sidelight_proto::v1::SearchOutputRequest;

use crate::codec::output_filter::{FOLDING_TO_ASCII, Need};
use crate::model::CallError;
use crate::query::output::lines::{MAX_COMPILED_BYTES, MAX_FILTER_BYTES};

pub(super) struct Pattern {
    /// It cannot match a newline, so it is run over many lines at once.
    regex: Regex,
    invert: bool,
    pub(super) need: Need,
}

impl Pattern {
    /// It blocks.
    pub(super) fn new(request: &SearchOutputRequest) -> Result<Self, CallError> {
        let SearchOutputRequest { pattern, ignore_case, whole_words, fixed_string, invert, .. } = request;
        if pattern.is_empty() || pattern.len() > MAX_FILTER_BYTES || pattern.contains('\n') {
            return Err(CallError::invalid_argument(format!(
                "give a pattern of one line and up to {MAX_FILTER_BYTES} bytes; ^ matches every line"
            )));
        }
        let text = if *fixed_string { regex_syntax::escape(pattern) } else { pattern.clone() };
        let mut parser =
            regex_syntax::ParserBuilder::new().utf8(false).crlf(true).case_insensitive(*ignore_case).build();
        let mut hir = within_a_line(parser.parse(&text).map_err(|error| mistake(&error))?);
        if *whole_words {
            hir = Hir::concat(vec![
                Hir::look(Look::WordStartHalfUnicode),
                hir,
                Hir::look(Look::WordEndHalfUnicode),
            ]);
        }
        let limits = Regex::config()
            .utf8_empty(false)
            .nfa_size_limit(Some(MAX_COMPILED_BYTES))
            .hybrid_cache_capacity(MAX_COMPILED_BYTES);
        let regex = Regex::builder().configure(limits).build_from_hir(&hir).map_err(|_| {
            CallError::invalid_argument(
                "the pattern is too large once compiled; repeat less, or write [0-9a-z] in the place of \\w",
            )
        })?;
        Ok(Self { regex, invert: *invert, need: if *invert { Need::NOTHING } else { need(&hir) } })
    }

    /// The lines of a text that it picks, without their newlines.
    pub(super) fn lines(&self, text: &[u8]) -> Vec<Range<usize>> {
        let line_end = |from: usize| memchr(b'\n', &text[from..]).map_or(text.len(), |at| from + at);
        let (mut lines, mut next) = (Vec::new(), 0);
        while next < text.len() {
            let found =
                self.regex.search_half(&Input::new(text).range(next..).earliest(true)).map(|it| it.offset());
            let start = found
                .map_or(text.len(), |end| memrchr(b'\n', &text[next..end]).map_or(next, |at| next + at + 1));
            while self.invert && next < start {
                lines.push(next..line_end(next));
                next = line_end(next) + 1;
            }
            if !self.invert && start < text.len() {
                lines.push(start..line_end(start));
            }
            next = line_end(start) + 1;
        }
        lines
    }

    /// Where it matches in one line.
    pub(super) fn places<'a>(&'a self, line: &'a [u8]) -> impl Iterator<Item = Range<usize>> + 'a {
        self.regex.find_iter(line).map(|found| found.range()).filter(|place| !place.is_empty())
    }
}

fn mistake(error: &regex_syntax::Error) -> CallError {
    let (column, reason) = match error {
        regex_syntax::Error::Parse(error) => (error.span().start.column, error.kind().to_string()),
        regex_syntax::Error::Translate(error) => (error.span().start.column, error.kind().to_string()),
        other => (1, other.to_string()),
    };
    CallError::invalid_argument(format!(
        "the pattern has a mistake at character {column}: {reason}; mend it, or search for it as a fixed string (-F)"
    ))
}

/// The same expression, in which nothing matches a newline and the anchors are those of a line.
fn within_a_line(hir: Hir) -> Hir {
    let inner = |sub: Box<Hir>| Box::new(within_a_line(*sub));
    match hir.into_kind() {
        HirKind::Empty => Hir::empty(),
        HirKind::Literal(literal) if literal.0.contains(&b'\n') => Hir::fail(),
        HirKind::Literal(literal) => Hir::literal(literal.0),
        HirKind::Class(mut class) => {
            match &mut class {
                Class::Unicode(it) => it.difference(&ClassUnicode::new([ClassUnicodeRange::new('\n', '\n')])),
                Class::Bytes(it) => it.difference(&ClassBytes::new([ClassBytesRange::new(b'\n', b'\n')])),
            }
            Hir::class(class)
        }
        HirKind::Look(Look::Start | Look::StartLF) => Hir::look(Look::StartCRLF),
        HirKind::Look(Look::End | Look::EndLF) => Hir::look(Look::EndCRLF),
        HirKind::Look(look) => Hir::look(look),
        HirKind::Repetition(it) => Hir::repetition(Repetition { sub: inner(it.sub), ..it }),
        HirKind::Capture(Capture { sub, .. }) => *inner(sub),
        HirKind::Concat(parts) => Hir::concat(parts.into_iter().map(within_a_line).collect()),
        HirKind::Alternation(parts) => Hir::alternation(parts.into_iter().map(within_a_line).collect()),
    }
}

fn need(hir: &Hir) -> Need {
    match hir.kind() {
        HirKind::Literal(literal) => Need::of_literal(&literal.0),
        HirKind::Repetition(it) if it.min > 0 => need(&it.sub),
        HirKind::Alternation(choices) => Need::Any(choices.iter().map(need).collect()),
        HirKind::Concat(parts) => {
            // A newline parts the literals, as no key reaches over one.
            let literals: Vec<u8> =
                parts.iter().flat_map(|part| literal(part).unwrap_or(vec![b'\n'])).collect();
            let others = parts.iter().filter(|part| literal(part).is_none()).map(need);
            Need::All(others.chain([Need::of_literal(&literals)]).collect())
        }
        _ => Need::NOTHING,
    }
}

/// The one text that it matches, but for letter case.
fn literal(hir: &Hir) -> Option<Vec<u8>> {
    match hir.kind() {
        HirKind::Literal(literal) => Some(literal.0.to_vec()),
        HirKind::Class(Class::Unicode(class)) => {
            let members = class.iter().flat_map(|range| range.start()..=range.end());
            let mut members =
                members.filter(|it| !FOLDING_TO_ASCII.iter().any(|letter| letter.starts_with(*it)));
            let first = members.next().filter(char::is_ascii)?;
            members.all(|other| other.eq_ignore_ascii_case(&first)).then(|| vec![first as u8])
        }
        _ => None,
    }
}
