//! How long a figure spent at each level, in a form that can be merged.

/// Bins split each doubling in 32, so the middle of a bin is within 1.6% of all that it holds.
const DROPPED_BITS: u32 = f32::MANTISSA_DIGITS - 1 - 5;

/// A histogram of values of 0 or more, weighted by time. Its bins are the leading bits of a float.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Distribution {
    /// In rising order.
    #[prost(uint32, repeated, tag = "1")]
    bins: Vec<u32>,
    #[prost(uint64, repeated, tag = "2")]
    weights_ms: Vec<u64>,
    #[prost(double, optional, tag = "3")]
    lowest: Option<f64>,
    #[prost(double, optional, tag = "4")]
    highest: Option<f64>,
}

impl Distribution {
    pub(crate) fn add(&mut self, value: f64, weight_ms: u64) {
        if weight_ms > 0 {
            self.add_to_bin((value as f32).to_bits() >> DROPPED_BITS, weight_ms);
            self.include(value);
        }
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        for (bin, weight_ms) in other.bins.iter().zip(&other.weights_ms) {
            self.add_to_bin(*bin, *weight_ms);
        }
        other.lowest.into_iter().chain(other.highest).for_each(|value| self.include(value));
    }

    /// Exact.
    pub(crate) fn max(&self) -> Option<f64> {
        self.highest
    }

    /// The level that was not passed for this share of the time.
    pub(crate) fn quantile(&self, share: f64) -> Option<f64> {
        let wanted_ms = share * self.weights_ms.iter().sum::<u64>() as f64;
        let mut passed_ms = 0;
        let position = self.weights_ms.iter().position(|weight_ms| {
            passed_ms += weight_ms;
            passed_ms as f64 >= wanted_ms
        })?;
        let middle: f64 = match *self.bins.get(position)? {
            0 => 0.0,
            bin => f32::from_bits(bin << DROPPED_BITS | 1 << (DROPPED_BITS - 1)).into(),
        };
        Some(middle.max(self.lowest?).min(self.highest?))
    }

    /// The share of the time that was spent above a level.
    pub(crate) fn share_above(&self, level: f64) -> Option<f64> {
        let bin = (level as f32).to_bits() >> DROPPED_BITS;
        let above =
            self.weights_ms.iter().zip(&self.bins).filter(|(_, other)| **other > bin).map(|(ms, _)| ms);
        self.highest.map(|_| above.sum::<u64>() as f64 / self.weights_ms.iter().sum::<u64>() as f64)
    }

    fn add_to_bin(&mut self, bin: u32, weight_ms: u64) {
        match self.bins.binary_search(&bin) {
            Ok(position) => self.weights_ms[position] += weight_ms,
            Err(position) => {
                self.bins.insert(position, bin);
                self.weights_ms.insert(position, weight_ms);
            }
        }
    }

    fn include(&mut self, value: f64) {
        self.lowest = Some(self.lowest.map_or(value, |min| min.min(value)));
        self.highest = Some(self.highest.map_or(value, |max| max.max(value)));
    }
}

/// The distributions of CPU, in cores, and of RSS, in bytes.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Levels {
    #[prost(message, required, tag = "1")]
    pub(crate) cpu: Distribution,
    #[prost(message, required, tag = "2")]
    pub(crate) memory: Distribution,
}

impl Levels {
    pub(crate) fn merge(&mut self, other: &Self) {
        self.cpu.merge(&other.cpu);
        self.memory.merge(&other.memory);
    }
}
