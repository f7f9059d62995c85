//! Packs the samples of a flush. As protobuf fields they take several times the bytes, and the time to read.
//!
//! For each batch comes the number of its samples. Each sample is the position of its run among those seen so
//! far, the run's key if that is new, a bit for each column that differs from the run's sample before, and those
//! differences in zigzag form. All but the keys are varints.

use std::collections::HashMap;

use prost::encoding::{decode_varint, encode_varint};

use super::v1::{Sample, UsageBatch, UsageFlush};

/// The most samples in one flush, which bounds what a small message can unpack to.
pub const MAX_FLUSH_SAMPLES: usize = 100_000;

const FIGURES: usize = 11;

/// A sample's time, its figures, and a bit for each figure that it has.
type Columns = [u64; FIGURES + 2];

impl UsageFlush {
    /// The batches may have [`MAX_FLUSH_SAMPLES`] in all.
    pub fn pack(mut batches: Vec<UsageBatch>) -> Self {
        let count: usize = batches.iter().map(|batch| batch.samples.len()).sum();
        let (mut bytes, mut positions) = (Vec::with_capacity(16 * count), HashMap::new());
        let (mut runs, mut position) = (Vec::<(u64, Columns)>::new(), 0);
        for samples in batches.iter_mut().map(|batch| std::mem::take(&mut batch.samples)) {
            encode_varint(samples.len() as u64, &mut bytes);
            for sample in &samples {
                // Batches mostly have their runs in the same order.
                position += 1;
                if runs.get(position).is_none_or(|(key, _)| *key != sample.run_key) {
                    position = *positions.entry(sample.run_key).or_insert(runs.len());
                }
                encode_varint(position as u64, &mut bytes);
                if position == runs.len() {
                    bytes.extend(sample.run_key.to_le_bytes());
                    runs.push((sample.run_key, Columns::default()));
                }
                let after = to_columns(sample);
                let before = std::mem::replace(&mut runs[position].1, after);
                let changes: [i64; FIGURES + 2] =
                    std::array::from_fn(|at| after[at].wrapping_sub(before[at]) as i64);
                encode_varint(
                    changes.iter().rev().fold(0, |bits, change| bits << 1 | u64::from(*change != 0)),
                    &mut bytes,
                );
                for change in changes.into_iter().filter(|change| *change != 0) {
                    encode_varint((change << 1 ^ change >> 63) as u64, &mut bytes);
                }
            }
        }
        Self { batches, samples: bytes.into() }
    }

    /// The batches with their samples. Nothing if those are malformed or too many.
    pub fn unpack(self) -> Option<Vec<UsageBatch>> {
        let (mut batches, mut bytes) = (self.batches, &self.samples[..]);
        let (mut runs, mut room) = (Vec::<(u64, Columns)>::new(), MAX_FLUSH_SAMPLES);
        for batch in &mut batches {
            let count = usize::try_from(take(&mut bytes)?).ok()?;
            room = room.checked_sub(count)?;
            batch.samples.reserve_exact(count.min(bytes.len()));
            for _ in 0..count {
                let position = usize::try_from(take(&mut bytes)?).ok()?;
                if position == runs.len() {
                    let key;
                    (key, bytes) = bytes.split_first_chunk()?;
                    runs.push((u64::from_le_bytes(*key), Columns::default()));
                }
                let ((key, columns), mut differing) = (runs.get_mut(position)?, take(&mut bytes)?);
                while differing != 0 {
                    let (column, zigzag) =
                        (columns.get_mut(differing.trailing_zeros() as usize)?, take(&mut bytes)?);
                    *column = column.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg());
                    differing &= differing - 1;
                }
                batch.samples.push(from_columns(*key, columns));
            }
        }
        bytes.is_empty().then_some(batches)
    }
}

#[inline]
fn take(bytes: &mut &[u8]) -> Option<u64> {
    decode_varint(bytes).ok()
}

/// Those that change most often come first, so that the bits of most samples fit one byte.
macro_rules! columns {
    ($($figure:ident $at:literal)*) => {
        fn to_columns(sample: &Sample) -> Columns {
            // It names every field, so a new one cannot be forgotten here.
            let Sample { run_key: _, time_offset_ms, $($figure),* } = *sample;
            let present = 0 $(| u64::from($figure.is_some()) << $at)*;
            [time_offset_ms as u64, $($figure.unwrap_or(0),)* present]
        }

        fn from_columns(run_key: u64, &[time, $($figure,)* present]: &Columns) -> Sample {
            Sample { run_key, time_offset_ms: time as i64, $($figure: (present & 1 << $at != 0).then_some($figure)),* }
        }
    };
}

columns! {
    cpu_nanos 0 cpu_periods 1 rss_bytes 2 total_bytes 3 cache_bytes 4 io_write_bytes 5
    cpu_throttled_periods 6 io_read_bytes 7 network_rx_bytes 8 network_tx_bytes 9 disk_bytes 10
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn any_batches(random: &mut Rng) -> Vec<UsageBatch> {
        let sample = |random: &mut Rng| {
            let mut columns = Columns::default().map(|_| random.u64(..) >> random.u32(..64));
            columns[FIGURES + 1] = random.u64(..);
            from_columns(random.u64(..4).wrapping_mul(0x9e37_79b9_7f4a_7c15), &columns)
        };
        let count = random.u64(1..5);
        let batch = |sequence| {
            let samples = (0..random.usize(..7)).map(|_| sample(random)).collect();
            UsageBatch { sequence, samples, ..UsageBatch::default() }
        };
        (0..count).map(batch).collect()
    }

    #[test]
    fn any_batches_come_back_exactly() {
        for seed in 0..300 {
            let batches = any_batches(&mut Rng::with_seed(seed));
            assert_eq!(UsageFlush::pack(batches.clone()).unpack(), Some(batches), "seed {seed}");
        }
    }

    #[test]
    fn a_flush_with_too_many_samples_is_refused() {
        let of = |count| {
            UsageFlush::pack(vec![UsageBatch {
                samples: vec![Sample::default(); count],
                ..UsageBatch::default()
            }])
        };
        assert!(of(MAX_FLUSH_SAMPLES).unpack().is_some() && of(MAX_FLUSH_SAMPLES + 1).unpack().is_none());
    }

    #[test]
    fn damaged_samples_are_refused_or_read_back_as_themselves() {
        let sound = [1, 2].map(|seed| {
            let flush = UsageFlush::pack(any_batches(&mut Rng::with_seed(seed)));
            [&[flush.batches.len() as u8], &flush.samples[..]].concat()
        });
        sidelight_test_support::fuzz("flush", &[&sound[0], &sound[1]], crate::fuzz_checks::flush);
    }
}
