//! What a PostgreSQL on this host says of itself, and what the kernel says that it uses.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub(crate) struct Postgres {
    url: String,
    pub(crate) schema: String,
}

impl Postgres {
    pub(crate) fn new(store: &str) -> Result<Self> {
        let (url, schema) = store.rsplit_once("schema=").context("the store has no schema")?;
        Ok(Self { url: url.trim_end_matches(['&', '?']).into(), schema: schema.into() })
    }

    pub(crate) fn ask(&self, sql: &str) -> Result<String> {
        let psql = Path::new(&env::var("SIDELIGHT_POSTGRES_BIN").unwrap_or_default()).join("psql");
        let output =
            Command::new(psql).args(["-XAt", "-c", sql, &self.url]).output().context("cannot run psql")?;
        ensure!(output.status.success(), "psql failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().into())
    }

    pub(crate) fn number(&self, expression: &str) -> Result<f64> {
        Ok(self.ask(&format!("SELECT {expression}"))?.parse()?)
    }

    /// Of the server's first process and all its children, past and present.
    pub(crate) fn cpu_seconds(&self) -> Result<f64> {
        let session = self.ask(
            "SELECT min(pid) FROM pg_stat_activity WHERE usename = current_user AND pid <> pg_backend_pid()",
        )?;
        let status = fs::read_to_string(format!("/proc/{session}/status"))
            .context("PostgreSQL must be on this host")?;
        let first =
            status.lines().find_map(|line| line.strip_prefix("PPid:")).context("no PPid")?.trim().to_owned();
        let mut ticks = 0;
        for entry in fs::read_dir("/proc")?.flatten() {
            let stat = fs::read_to_string(entry.path().join("stat")).unwrap_or_default();
            let fields: Vec<_> = stat.rsplit_once(") ").map_or("", |(_, rest)| rest).split(' ').collect();
            if entry.file_name() == *first || fields.get(1) == Some(&&*first) {
                ticks += fields[11..15].iter().map(|field| field.parse::<u64>()).sum::<Result<u64, _>>()?;
            }
        }
        Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
    }
}
