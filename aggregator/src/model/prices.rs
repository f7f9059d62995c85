//! What an hour of each resource costs.

use std::path::Path;

use sidelight_proto::v1::Charge;
use toml::{Spanned, Value};

use super::error::Error;
use super::settings_file::{self, Mistake};

const KEYS: [&str; 5] = ["cpu", "memory", "disk", "gpu", "currency"];

/// Core-hours, GiB-hours of memory and of disk, and GPU-hours.
pub(crate) type Hours = [Option<f64>; 4];

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Prices {
    each: Hours,
    pub(crate) currency: String,
}

impl Prices {
    pub(crate) fn load(path: &Path) -> Result<Self, Error> {
        settings_file::load(path, Self::parse)
    }

    fn parse(text: &str) -> Result<Self, Mistake> {
        let table = settings_file::from_toml(text, "cpu = 0.03, with a decimal point and no currency sign")?;
        let [amounts @ .., currency] = settings_file::values(table, KEYS)?;
        let mut each = Hours::default();
        for (index, amount) in amounts.iter().enumerate() {
            each[index] = amount.as_ref().map(|amount| price(KEYS[index], amount)).transpose()?;
        }
        if each == Hours::default() {
            return Err((
                0..0,
                "it has no price; give any of cpu, memory, disk and gpu, as in cpu = 0.03".into(),
            ));
        }
        let currency = currency.map(|it| settings_file::text("currency", &it)).transpose()?;
        Ok(Self { each, currency: currency.unwrap_or_default().trim().to_owned() })
    }

    /// The money is for the hours that are known and have a price.
    pub(crate) fn charge(&self, hours: Hours) -> Charge {
        let priced = hours.into_iter().zip(self.each).filter_map(|(hours, price)| Some(hours? * price?));
        let [core_hours, memory_gib_hours, disk_gib_hours, gpu_hours] = hours;
        Charge { core_hours, memory_gib_hours, disk_gib_hours, gpu_hours, money: priced.reduce(|a, b| a + b) }
    }
}

fn price(key: &str, value: &Spanned<Value>) -> Result<f64, Mistake> {
    let number = match value.get_ref() {
        Value::Integer(number) => Some(*number as f64),
        Value::Float(number) => Some(*number),
        other => other.as_str().and_then(|text| text.trim().parse().ok()),
    };
    number.filter(|number| number.is_finite() && *number >= 0.0).ok_or_else(|| {
        (
            value.span(),
            format!(
                "{key}: give a price of 0 or more, such as 0.03, with a decimal point and no currency sign"
            ),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_resources_with_a_price_cost_money() {
        let prices = Prices::parse("CPU = '0.5'\n\ngpu = 2\ncurrency = 'EUR'").unwrap();
        assert_eq!(prices.charge([Some(4.0), Some(100.0), None, Some(1.0)]).money, Some(4.0));
        assert_eq!(Prices::default().charge([Some(4.0); 4]).money, None);
    }

    #[test]
    fn a_faulty_price_is_named_by_its_line_and_key() {
        for line in
            ["memory = 0,004", "memory = '$1'", "memory = -1", "memory = nan", "memory = $1", "memory = true"]
        {
            let text = format!("cpu = 1\n{line}");
            let (span, problem) = Prices::parse(&text).unwrap_err();
            assert!(problem.starts_with("memory: ") && span.start >= "cpu = 1\n".len(), "{problem}");
        }
    }
}
