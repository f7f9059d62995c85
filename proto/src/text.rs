//! Text that has to fit a limit.

use std::borrow::Cow;

/// The most that is kept of a name, a label's value or a message.
pub const MAX_TEXT_BYTES: usize = 4096;

/// The most labels that are kept of one task.
pub const MAX_LABELS: usize = 256;

const ELLIPSIS: &str = "…";

/// The text in at most `bytes`. One that had to be cut ends in an ellipsis.
pub fn shorten(text: &str, bytes: usize) -> Cow<'_, str> {
    if text.len() <= bytes {
        return Cow::Borrowed(text);
    }
    let kept = &text[..text.floor_char_boundary(bytes.saturating_sub(ELLIPSIS.len()))];
    Cow::Owned(format!("{kept}{ELLIPSIS}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_is_marked_and_splits_no_character() {
        assert_eq!(shorten("abcdef", 6), "abcdef");
        assert_eq!(shorten("abcdefg", 6), "abc…");
        assert_eq!(shorten("éééé", 6), "é…");
    }
}
