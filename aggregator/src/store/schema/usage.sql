-- Agents, runs and recent usage. Times are milliseconds since the Unix epoch, and a run's key is
-- the XXH3-64 of its container id.

CREATE TABLE store (id TEXT NOT NULL) STRICT;
INSERT INTO store VALUES ('');

-- One row for each agent that has reported. It keeps its row when Mesos gives it a new id.
CREATE TABLE agents (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    agent_id TEXT NOT NULL UNIQUE,
    hostname TEXT NOT NULL,
    usage_epoch INTEGER NOT NULL DEFAULT 0,
    output_epoch INTEGER NOT NULL DEFAULT 0,
    -- Runs' lifetime totals include this agent's usage batches up to this one. Later ones must stay.
    tallied_batch INTEGER NOT NULL DEFAULT 0,
    -- Its usage batches up to this one are sealed, and only wait to be deleted.
    sealed_batch INTEGER NOT NULL DEFAULT 0,
    -- A `Progress` message.
    progress BLOB NOT NULL DEFAULT x'',
    -- An `AgentStatus` message.
    status BLOB NOT NULL DEFAULT x''
) STRICT;

-- The last committed batch of each state directory that has reported for an agent.
CREATE TABLE positions (
    agent INTEGER NOT NULL,
    state_id TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    PRIMARY KEY (agent, state_id)
) STRICT, WITHOUT ROWID;

CREATE TABLE frameworks (
    framework_id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    principal TEXT NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX frameworks_by_name ON frameworks (name);
CREATE INDEX frameworks_by_principal ON frameworks (principal);

CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    key INTEGER NOT NULL,
    parent_key INTEGER,
    agent INTEGER NOT NULL,
    -- Whether it is live, or else about how long it was: see `run_sums/class.rs`.
    class INTEGER NOT NULL DEFAULT 0,
    -- The columns from here to `failed` repeat parts of `record` and `tally` for searches.
    container_id TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    framework_id TEXT NOT NULL,
    role TEXT NOT NULL,
    executor_id TEXT NOT NULL,
    started_at INTEGER NOT NULL,
    ended_at INTEGER,
    cpu_nanos INTEGER,
    cpu_exact INTEGER NOT NULL,
    peak_rss_bytes INTEGER,
    peak_total_bytes INTEGER,
    oom_killed INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    -- A `RunRecord` message without its tasks.
    record BLOB NOT NULL,
    -- A `LifetimeUsage` message.
    tally BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX runs_by_key ON runs (key);
CREATE INDEX runs_by_container ON runs (container_id);
CREATE INDEX runs_by_start ON runs (class, started_at, id);
CREATE INDEX runs_by_framework ON runs (framework_id, class, started_at, id);
CREATE INDEX runs_by_agent_id ON runs (agent_id, class, started_at, id);
CREATE INDEX runs_by_executor ON runs (executor_id, started_at, id);
CREATE INDEX runs_by_agent ON runs (agent, ended_at);
CREATE INDEX runs_by_parent ON runs (parent_key) WHERE parent_key IS NOT NULL;
CREATE INDEX runs_by_failure ON runs (ended_at) WHERE failed = 1;

CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL,
    run_class INTEGER NOT NULL,
    run_started_at INTEGER NOT NULL,
    task_id TEXT NOT NULL,
    app TEXT NOT NULL,
    state TEXT NOT NULL,
    ended INTEGER NOT NULL,
    -- For each label, `KEY` and `KEY=VALUE`, each as a newline and a JSON string.
    labels TEXT NOT NULL,
    -- A `TaskRecord` message.
    record BLOB NOT NULL
) STRICT;
CREATE UNIQUE INDEX tasks_by_id ON tasks (task_id, run);
CREATE INDEX tasks_by_run ON tasks (run, ended);
CREATE INDEX tasks_by_app ON tasks (app, run_class, run_started_at, run);

-- The agent ids that each agent's runs have had.
CREATE TABLE agent_ids (
    agent_id TEXT NOT NULL,
    agent INTEGER NOT NULL,
    PRIMARY KEY (agent_id, agent)
) STRICT, WITHOUT ROWID;
CREATE INDEX agent_ids_by_agent ON agent_ids (agent);
CREATE INDEX agents_by_hostname ON agents (hostname);

-- Sums over the ended runs that started within a bucket of time: see `run_sums/`.
CREATE TABLE run_sums (
    kind INTEGER NOT NULL,
    name TEXT NOT NULL,
    width_ms INTEGER NOT NULL,
    start_ms INTEGER NOT NULL,
    framework_id TEXT NOT NULL,
    role TEXT NOT NULL,
    runs INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    oom_killed INTEGER NOT NULL,
    counted INTEGER NOT NULL,
    measured INTEGER NOT NULL,
    exact INTEGER NOT NULL,
    cpu_seconds INTEGER NOT NULL,
    cpu_nanos INTEGER NOT NULL,
    peak_rss_bytes INTEGER,
    peak_total_bytes INTEGER,
    PRIMARY KEY (kind, name, width_ms, start_ms, framework_id, role)
) STRICT, WITHOUT ROWID;

-- Recent usage: one row for each commit of each agent.
CREATE TABLE usage_batches (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    agent INTEGER NOT NULL,
    -- The span of its intervals.
    start_ms INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    -- An interval log.
    intervals BLOB NOT NULL
) STRICT;
CREATE INDEX usage_batches_by_agent ON usage_batches (agent, id);
CREATE INDEX usage_batches_by_start ON usage_batches (start_ms);

-- The lifetime totals of a reporting agent's live runs, which stand in for those in `runs`.
CREATE TABLE live_tallies (
    agent INTEGER PRIMARY KEY,
    -- A `SavedLifetimes` message.
    tallies BLOB NOT NULL
) STRICT;

-- The last minute or two of what the aggregators of a shared store have committed. It is never empty.
CREATE TABLE usage_changes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    -- A random number of the aggregator that wrote it.
    origin INTEGER NOT NULL,
    -- A packed `Changes` message.
    changes BLOB NOT NULL
) STRICT;
INSERT INTO usage_changes (origin, changes) VALUES (0, x'');
