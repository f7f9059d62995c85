-- What format 2 adds: the causes of runs, and their events. Aggregators of format 1 go on writing beside it.

-- These come first, as PostgreSQL lets others read a table while it is indexed, but not once it is altered.
CREATE INDEX failed_runs_by_start ON runs (class, started_at, id) WHERE failed = 1;
CREATE INDEX failed_tasks_by_run ON tasks (run, id)
    WHERE ended = 1 AND state <> 'TASK_FINISHED' AND state <> 'TASK_KILLED';

-- The `Cause` of its outcome.
ALTER TABLE runs ADD COLUMN cause INTEGER NOT NULL DEFAULT 0;
-- What `failed` was when an ended run got its cause, or else -1. The two differ after a write of format 1.
ALTER TABLE runs ADD COLUMN judged_failed INTEGER NOT NULL DEFAULT -1;
CREATE INDEX runs_without_cause ON runs (id) WHERE judged_failed <> failed AND class > 0;

-- Events that wait for their run to be described well enough. `task_id` is empty for the whole run's.
CREATE TABLE pending_events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    run_key INTEGER NOT NULL,
    -- An `EventType`.
    kind INTEGER NOT NULL,
    task_id TEXT NOT NULL,
    noted_ms INTEGER NOT NULL
) STRICT;

-- Ids rise in the order of commits, and cursors hold them.
CREATE TABLE run_events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    stored_ms INTEGER NOT NULL,
    run_key INTEGER NOT NULL,
    kind INTEGER NOT NULL,
    task_id TEXT NOT NULL,
    cause INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    -- An `EventDetail` message.
    detail BLOB NOT NULL
) STRICT;
CREATE INDEX run_events_by_time ON run_events (stored_ms, id);
CREATE INDEX run_ends_by_run ON run_events (run_key) WHERE kind = 2;

-- One row: since when events are kept, and the newest that has been deleted.
CREATE TABLE event_log (began_ms INTEGER NOT NULL, expired_id INTEGER NOT NULL) STRICT;

-- The crash loops that have had their event, each with about the time of its last failure.
CREATE TABLE announced_loops (
    framework_id TEXT NOT NULL,
    executor_id TEXT NOT NULL,
    app TEXT NOT NULL,
    last_ms INTEGER NOT NULL
) STRICT;

-- The newest event that each webhook has been through.
CREATE TABLE webhook_positions (name TEXT PRIMARY KEY, event INTEGER NOT NULL) STRICT, WITHOUT ROWID;
