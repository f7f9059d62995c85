//! Plain data and its rules: runs, intervals, selections, findings, settings and errors. It reads no file but those of settings.

pub(crate) mod allocation;
pub(crate) mod amounts;
pub(crate) mod apps;
pub(crate) mod caller;
pub(crate) mod checks;
pub(crate) mod config;
pub(crate) mod costs;
pub(crate) mod details;
pub(crate) mod disk_space;
pub(crate) mod display;
pub(crate) mod distribution;
pub(crate) mod error;
pub(crate) mod event;
pub(crate) mod family;
pub(crate) mod finding;
pub(crate) mod grouping;
pub(crate) mod hash;
pub(crate) mod interval;
pub(crate) mod lifetime_usage;
pub(crate) mod outcome;
pub(crate) mod paging;
pub(crate) mod prices;
pub(crate) mod run;
pub(crate) mod run_api;
pub(crate) mod sandbox_path;
pub(crate) mod selection;
pub(crate) mod settings_file;
pub(crate) mod status;
pub(crate) mod time;

pub(crate) use self::allocation::{take_off, thousandths};
pub(crate) use self::amounts::{Amounts, RunUse, StepSums};
pub(crate) use self::apps::AppRules;
pub(crate) use self::caller::{Caller, Right, TokenScope};
pub(crate) use self::config::Config;
pub(crate) use self::config::access::AccessConfig;
pub(crate) use self::config::advice::AdviceConfig;
pub(crate) use self::config::graphite::GraphiteConfig;
pub(crate) use self::config::history::HistoryConfig;
pub(crate) use self::config::output::{OutputConfig, OutputPolicy};
pub(crate) use self::config::shared_store::SharedStore;
pub(crate) use self::costs::{Charges, CostSums};
pub(crate) use self::details::{Detail, DetailRow, Details, LatestDetails};
pub(crate) use self::disk_space::{DiskUsage, MAX_BUFFER_BYTES, MIB};
pub(crate) use self::distribution::{Distribution, Levels};
pub(crate) use self::error::{CallError, Error, ErrorKind, Result, StoreError, bounded};
pub(crate) use self::event::{Event, EventDetail, EventFilter};
pub(crate) use self::family::{Family, Routes};
pub(crate) use self::finding::{MAX_SKEW_MS, limit_reached};
pub(crate) use self::grouping::{Dimension, GroupId, Grouping, Placement};
pub(crate) use self::hash::{HashMap, HashSet};
pub(crate) use self::interval::{ByRun, Interval, is_time};
pub(crate) use self::lifetime_usage::LifetimeUsage;
pub(crate) use self::prices::Prices;
pub(crate) use self::run::{Run, TASKS_PER_RUN, merge_task};
pub(crate) use self::run_api::{percent, task_to_api};
pub(crate) use self::sandbox_path::{STANDARD_FILES, check_path};
pub(crate) use self::selection::Selection;
pub(crate) use self::status::reported_task;
pub(crate) use self::time::{
    DAY_MS, DEFAULT_WINDOW_MS, HOUR_MS, MAX_TIME_MS, MAX_WINDOW_MS, MINUTE_MS, SECOND_MS, SLOT_MS, Span,
    Steps, Tier, hull, length_ms, overlap, round_down, round_up, show, show_length, union,
};
