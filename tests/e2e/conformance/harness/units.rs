//! The daemons as the package installs them, run by systemd.

use std::fs;
use std::path::PathBuf;

use super::sidelight::DISK_BUDGET;
use super::{Daemon, tool};

/// One daemon's unit. It gets its shipped settings back, and loses its data, when this is dropped.
pub(super) struct Unit {
    name: String,
    config: PathBuf,
    shipped: String,
    data: &'static str,
}

impl Unit {
    /// `address` replaces the shipped address of the aggregator, and `agent` that of the agent.
    pub(super) fn start(daemon: &str, address: &str, agent: &str) -> Self {
        let config = PathBuf::from(format!("/etc/sidelight/{daemon}.toml"));
        let shipped = fs::read_to_string(&config).expect("the package is installed");
        let data = if daemon == "sidecar" { "/var/lib/sidelight-sidecar" } else { "/var/lib/sidelight" };
        let is_empty = fs::read_dir(data).map_or(true, |mut entries| entries.next().is_none());
        assert!(is_empty, "{data} holds data, which this check would delete");
        let settings = shipped.replace("127.0.0.1:7450", address).replace("http://127.0.0.1:5051", agent);
        let budget = (daemon == "aggregator").then(|| format!("disk-budget = \"{DISK_BUDGET}\"\n"));
        fs::write(&config, budget.unwrap_or_default() + &settings).unwrap();
        let unit = Self { name: format!("sidelight-{daemon}"), config, shipped, data };
        unit.restart();
        unit
    }

    pub(super) fn restart(&self) {
        tool("systemctl", &["restart", &self.name]);
    }
}

impl Drop for Unit {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = Daemon::command("journalctl").args(["--no-pager", "-n", "30", "-u", &self.name]).status();
        }
        let _ = Daemon::command("systemctl").args(["stop", &self.name]).status();
        let _ = Daemon::command("find").args([self.data, "-mindepth", "1", "-delete"]).status();
        let _ = fs::write(&self.config, &self.shipped);
    }
}
