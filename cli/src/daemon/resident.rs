//! Lets go of the pages of the program that were needed only to start it.
//!
//! The kernel maps 64 KiB around each page that is touched, so reading the flags and relocating the
//! program leave megabytes resident that a sidecar never uses again.

#![allow(unsafe_code)]

use std::ops::Range;

/// Those that are used again come back from the page cache.
pub(super) fn release_program_pages() {
    let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap_or_default();
    for pages in copies_of_files(&smaps) {
        // SAFETY: nothing can write to these pages and nothing has, so they read the same afterwards.
        unsafe { libc::madvise(pages.start as *mut libc::c_void, pages.len(), libc::MADV_DONTNEED) };
    }
}

/// The mappings of files that cannot be written and have no changed page, as relocated data has.
fn copies_of_files(smaps: &str) -> Vec<Range<usize>> {
    let (mut found, mut candidate) = (Vec::new(), None);
    let mut is_unchanged = false;
    for line in smaps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [addresses, "r--p" | "r-xp", _, _, _, path, ..] if path.starts_with('/') => {
                candidate = address_range(addresses);
            }
            ["Anonymous:", kib, _] => is_unchanged = kib == "0",
            // It comes after the line above, and a changed page may be in either.
            ["Swap:", kib, _] => found.extend(candidate.take().filter(|_| is_unchanged && kib == "0")),
            _ => {}
        }
    }
    found
}

fn address_range(text: &str) -> Option<Range<usize>> {
    let (start, end) = text.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_that_can_be_read_back_from_their_file_are_released() {
        let smaps = [
            ("1000-2000 r-xp 0 fe:00 7 /usr/bin/sidelight", 0, 0),
            ("2000-3000 r--p 0 fe:00 7 /usr/bin/sidelight", 4, 0),
            ("3000-4000 r--p 0 fe:00 7 /usr/bin/sidelight", 0, 4),
            ("4000-5000 rw-p 0 fe:00 7 /usr/bin/sidelight", 0, 0),
            ("5000-6000 r--p 0 00:00 0", 0, 0),
            ("6000-7000 r-xp 0 00:00 0 [vdso]", 0, 0),
            ("7000-8000 r--p 0 fe:00 8 /a folder/libc.so.6", 0, 0),
        ]
        .map(|(head, changed, swapped)| {
            format!("{head}\nRss: 4 kB\nAnonymous: {changed} kB\nSwap: {swapped} kB\n")
        });
        assert_eq!(copies_of_files(&smaps.concat()), [0x1000..0x2000, 0x7000..0x8000]);
    }
}
