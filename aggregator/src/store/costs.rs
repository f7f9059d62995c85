//! Usage by account, in hours and in days.

use std::collections::BTreeMap;

use prost::Message;
use sidelight_proto::ingest::v1::{AgentStatus, Allocation};

use super::columns::message;
use super::sql::{Connection, List, Value};
use super::{Snapshot, Store};
use crate::codec::BlockMeta;
use crate::model::costs::Account;
use crate::model::{Charges, CostSums, DAY_MS, HOUR_MS, HashMap, Result, Run, Span, round_down, round_up};

const IS_UNCOSTED: &str = "(costed = -1 OR costed = 0 AND tier = 0)";
/// Accounts that one statement loads.
const LOADED_AT_ONCE: usize = 5000;

/// Adds the sums of a block, unless they have been added.
pub(super) fn add(db: &Connection, block: &str, sums: &CostSums) -> Result<()> {
    if db
        .execute(&format!("UPDATE history_blocks SET costed = 1 WHERE name = ? AND {IS_UNCOSTED}"), [block])?
        == 0
    {
        return Ok(());
    }
    let (mut rows, mut ends) = (BTreeMap::<[i64; 3], Charges>::new(), BTreeMap::<i64, i64>::new());
    for (&(hour_ms, account), charges) in &sums.hours {
        for width_ms in [HOUR_MS, DAY_MS] {
            *rows.entry([width_ms, round_down(hour_ms, width_ms), account]).or_default() += *charges;
        }
        let end_ms = ends.entry(account).or_default();
        *end_ms = round_up(hour_ms + 1, DAY_MS).max(*end_ms);
    }
    db.execute_set(
        "INSERT INTO cost_accounts (account_id, framework_id, end_ms, account) VALUES (?, ?, ?, ?)
         ON CONFLICT (account_id) DO UPDATE SET end_ms = excluded.end_ms WHERE cost_accounts.end_ms < excluded.end_ms",
        ends.iter().map(|(id, end_ms)| (id, &sums.accounts[id].framework_id, end_ms, sums.accounts[id].encode_to_vec())),
    )?;
    let sql = format!(
        "INSERT INTO cost_sums VALUES (?, ?, ?{}) ON CONFLICT (width_ms, start_ms, account_id) DO UPDATE SET {}",
        ", ?".repeat(Charges::COLUMNS.len()),
        Charges::COLUMNS.map(|name| format!("{name} = cost_sums.{name} + excluded.{name}")).join(", ")
    );
    let values = |(key, charges): ([i64; 3], Charges)| -> [Value; 3 + Charges::COLUMNS.len()] {
        std::array::from_fn(|at| {
            key.get(at).map_or_else(|| Value::Real(charges.0[at - 3]), |it| Value::Integer(*it))
        })
    };
    db.execute_set(&sql, rows.into_iter().map(values)).map(drop)
}

impl Store {
    pub(crate) async fn add_costs(&self, block: String, sums: CostSums) -> Result<()> {
        self.write(move |db| add(db, &block, &sums)).await
    }
}

impl Snapshot<'_> {
    /// The blocks that touch a span and whose usage is in no account yet, the finest first.
    pub(crate) fn uncosted_blocks(self, during: &Span) -> Result<Vec<BlockMeta>> {
        self.blocks_where(
            &format!("{IS_UNCOSTED} AND end_ms > ? AND start_ms < ?"),
            [during.start, during.end],
        )
    }

    /// Adds each account's usage in the hours that begin within a span. False if there are more than `most` accounts.
    pub(crate) fn add_charges(
        self,
        span: &Span,
        most: usize,
        charges: &mut HashMap<i64, Charges>,
    ) -> Result<bool> {
        let days = round_up(span.start, DAY_MS)..round_down(span.end, DAY_MS);
        let parts = match days.is_empty() {
            true => vec![[HOUR_MS, span.start, span.end]],
            false => vec![
                [HOUR_MS, span.start, days.start],
                [DAY_MS, days.start, days.end],
                [HOUR_MS, days.end, span.end],
            ],
        };
        let sql = format!(
            "SELECT {}, account_id FROM cost_sums WHERE width_ms = ? AND start_ms >= ? AND start_ms < ?
             GROUP BY account_id LIMIT {}",
            Charges::COLUMNS.map(|name| format!("sum({name})")).join(", "),
            most + 1
        );
        self.0.query_each(&sql, parts, |_, row| {
            let sum = charges.entry(row.get(Charges::COLUMNS.len())?).or_default();
            sum.0
                .iter_mut()
                .enumerate()
                .try_for_each(|(column, sum)| row.get(column).map(|more: f64| *sum += more))
        })?;
        Ok(charges.len() <= most)
    }

    /// Gives `take` each stored account's id, and a run that stands for it.
    pub(crate) fn accounts(self, ids: &[i64], mut take: impl FnMut(i64, Run)) -> Result<()> {
        let sql = "SELECT account_id, account, coalesce(f.name, '') FROM cost_accounts
             LEFT JOIN frameworks f USING (framework_id) WHERE account_id IN (SELECT value FROM json_each(?))";
        self.0.query_each(sql, ids.chunks(LOADED_AT_ONCE).map(|ids| [List(ids.to_vec())]), |_, row| {
            take(row.get(0)?, message::<Account>(row, 1)?.placeholder(row.get(2)?));
            Ok(())
        })
    }

    /// Each agent's row and host name, with what it last said that it offers.
    pub(crate) fn capacities(self) -> Result<Vec<(i64, String, Option<Allocation>)>> {
        self.0.query_all("SELECT id, hostname, status FROM agents ORDER BY id", [], |row| {
            Ok((row.get(0)?, row.get(1)?, message::<AgentStatus>(row, 2)?.capacity))
        })
    }
}
