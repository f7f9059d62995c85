//! A Bloom filter that rules out most passages for a search. It is stored, so its keys and hashes never change.
//!
//! Grep finds parts of words, so the keys come from n-grams, without letter case. Any four letters in a row are a key.
//! So is the minimizer of any twelve letters, digits and hyphens that have a digit: the least hash of their five
//! 8-grams, which neighbours mostly share. A key depends on its n-gram alone, so a text has every key of each of its parts.

use memchr::memmem;

const VERSION: u8 = 1;
const BITS_PER_KEY: usize = 5;
const PROBES: u32 = 3;
const ID_BYTES: usize = 12;
/// A filter takes at most this fraction of its text. Random text then fills it, and is always read.
const SHARE_DIVISOR: usize = 24;
/// Ignoring case, these match `k` and `s`. A text that has one gets no filter.
pub(crate) const FOLDING_TO_ASCII: [&str; 2] = ["\u{212a}", "\u{17f}"];

/// The keys that a text must have in order to match.
#[derive(Clone, Debug)]
pub(crate) enum Need {
    Key(u64),
    All(Vec<Need>),
    Any(Vec<Need>),
}

impl Need {
    pub(crate) const NOTHING: Self = Self::All(Vec::new());

    pub(crate) fn of_literal(text: &[u8]) -> Self {
        let mut keys = Vec::new();
        each_key(text, |_| true, &mut keys);
        Self::All(keys.into_iter().map(Self::Key).collect())
    }

    /// A filter that is empty, or of another version, rules nothing out.
    pub(crate) fn may_be_met(&self, filter: &[u8]) -> bool {
        match (self, filter) {
            (Self::All(needs), _) => needs.iter().all(|need| need.may_be_met(filter)),
            (Self::Any(needs), _) => needs.iter().any(|need| need.may_be_met(filter)),
            (Self::Key(key), [VERSION, bits @ ..]) if !bits.is_empty() => {
                places(*key, bits.len()).all(|(byte, bit)| bits[byte] & bit != 0)
            }
            _ => true,
        }
    }
}

pub(crate) fn build(text: &[u8]) -> Vec<u8> {
    if FOLDING_TO_ASCII.iter().any(|letter| memmem::find(text, letter.as_bytes()).is_some()) {
        return Vec::new();
    }
    let (mut keys, mut seen) = (Vec::new(), vec![0u64; 1 << 14]);
    let is_new = |letters: usize| {
        let (word, bit) = (&mut seen[letters / 64], 1 << (letters % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    };
    each_key(text, is_new, &mut keys);
    keys.sort_unstable();
    keys.dedup();
    let bytes = (keys.len() * BITS_PER_KEY / 8).min(text.len() / SHARE_DIVISOR).max(8);
    let mut filter = vec![0; 1 + bytes];
    filter[0] = VERSION;
    keys.into_iter().flat_map(|key| places(key, bytes)).for_each(|(byte, bit)| filter[1 + byte] |= bit);
    filter
}

/// `is_new` is given four letters in 20 bits, and may say that their key is known already.
fn each_key(text: &[u8], mut is_new: impl FnMut(usize) -> bool, keys: &mut Vec<u64>) {
    let (mut window, mut letters) = (0u64, 0usize);
    let (mut letters_in_row, mut in_row) = (0usize, 0usize);
    // One bit for each of the last bytes, set for a digit.
    let mut digits = 0u16;
    let (mut hashes, mut last_key) = ([0; ID_BYTES - 7], None);
    for &byte in text {
        let (is_letter, is_digit) = (byte.is_ascii_alphabetic(), byte.is_ascii_digit());
        window = window << 8 | u64::from(byte | 0x20);
        letters = (letters << 5 | usize::from(byte & 0x1f)) & 0xf_ffff;
        digits = digits << 1 | u16::from(is_digit);
        letters_in_row = if is_letter { letters_in_row + 1 } else { 0 };
        in_row = if is_letter | is_digit | (byte == b'-') { in_row + 1 } else { 0 };
        if letters_in_row >= 4 && is_new(letters) {
            keys.push(mix(letters as u64));
        }
        if in_row >= 8 {
            hashes[in_row % hashes.len()] = mix(window);
            let key = hashes
                .into_iter()
                .min()
                .filter(|_| in_row >= ID_BYTES && !digits.is_multiple_of(1 << ID_BYTES));
            keys.extend(key.filter(|key| last_key.replace(*key) != Some(*key)).map(mix));
        }
    }
}

/// The last step of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

fn places(key: u64, bytes: usize) -> impl Iterator<Item = (usize, u8)> {
    (0..PROBES).map(move |probe| {
        let place = ((u128::from(key.rotate_left(21 * probe)) * (8 * bytes) as u128) >> 64) as usize;
        (place / 8, 1 << (place % 8))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_passes_every_part_of_its_text_and_keeps_its_stored_form() {
        let text = b"OutOfMemoryError in request 3f2b1c9e-8af9-11e8-8d69-5ab0267d490f\n".repeat(20);
        let filter = build(&text);
        for part in (1..40).flat_map(|length| text[..70].windows(length)) {
            assert!(Need::of_literal(&part.to_ascii_uppercase()).may_be_met(&filter));
        }
        for other in ["segmentation", "9fceb02d-0c4a-47e1-b7aa-3c6f1b7e9a10"] {
            assert!(!Need::of_literal(other.as_bytes()).may_be_met(&filter), "{other}");
        }
        assert_eq!(crc32fast::hash(&filter), 516_607_643);
    }
}
