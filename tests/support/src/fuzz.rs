//! Seeded damage to valid input. `SIDELIGHT_FUZZ_CASES` sets the number of cases, and `SIDELIGHT_FUZZ_SEED` the seed.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use fastrand::Rng;

const USUAL_CASES: u64 = 1000;

/// Numbers at the edges of their types.
const NUMBERS: &str = "0 -1 -0 2147483648 4294967295 9223372036854775807 -9223372036854775808 \
                       18446744073709551615 99999999999999999999999 1e308 1e999 1e-999 NaN inf -Infinity";
/// What means something to one parser or another.
const PIECES: [&str; 22] = [
    "\"", "\\", "\\u", "\\ud800", "{", "}", "[", "]", "null", ",", ":", ".", "/", "%", "&", "=", "@", " ",
    "\n", "\0", "é", "\u{feff}",
];

/// Calls `check` with each sample as it is, and then with many damaged copies. With `SIDELIGHT_FUZZ_CORPUS`
/// set, the samples are also saved there for a target of `fuzz/`.
pub fn fuzz(target: &str, samples: &[impl AsRef<[u8]>], mut check: impl FnMut(&[u8])) {
    if let Some(corpus) = std::env::var_os("SIDELIGHT_FUZZ_CORPUS") {
        let folder = Path::new(&corpus).join(target);
        fs::create_dir_all(&folder).unwrap();
        for sample in samples.iter().map(AsRef::as_ref) {
            let name = BuildHasherDefault::<DefaultHasher>::default().hash_one(sample);
            fs::write(folder.join(format!("sample-{name:x}")), sample).unwrap();
        }
    }
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let mut rng = Rng::with_seed(setting("SIDELIGHT_FUZZ_SEED").unwrap_or(1));
    samples.iter().for_each(|sample| check(sample.as_ref()));
    for case in 0..setting("SIDELIGHT_FUZZ_CASES").unwrap_or(USUAL_CASES) {
        let mut input = samples[rng.usize(..samples.len())].as_ref().to_vec();
        (0..rng.usize(1..=4)).for_each(|_| damage(&mut input, &mut rng));
        let outcome = catch_unwind(AssertUnwindSafe(|| check(&input)));
        assert!(outcome.is_ok(), "case {case}: {}", input.escape_ascii());
    }
}

fn damage(input: &mut Vec<u8>, rng: &mut Rng) {
    let start = rng.usize(..=input.len());
    let end = (start + rng.usize(..12)).min(input.len());
    let (place, new) = match rng.u8(..10) {
        0 => (start..input.len(), Vec::new()),
        1 => (start..end, Vec::new()),
        2 => (start..start, input[start..end].repeat(rng.usize(1..200))),
        3 => (start..end, vec![0xff; end - start]),
        4 | 5 => (start..(start + 1).min(input.len()), vec![rng.u8(..)]),
        6 | 7 => (start..start, PIECES[rng.usize(..PIECES.len())].into()),
        _ => {
            let first = start + input[start..].iter().take_while(|byte| !byte.is_ascii_digit()).count();
            let length =
                input[first..].iter().take_while(|byte| byte.is_ascii_digit() || **byte == b'.').count();
            let numbers: Vec<_> = NUMBERS.split_whitespace().collect();
            (first..first + length, numbers[rng.usize(..numbers.len())].into())
        }
    };
    input.splice(place, new);
}
