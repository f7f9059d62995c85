// The parts of proto/sidelight/v1 that the page reads, as JSON. An unknown measurement is absent.
declare namespace Api {
  type Selector = Partial<Record<"framework" | "app" | "executor" | "task" | "run" | "agent", string>>;
  type Resource = "cpu" | "memory";

  type Key = Record<"framework_id" | "app" | "executor_id" | "task_id" | "agent_id", string> & { labels: Record<string, string> };

  interface Coverage {
    agents_expected: number;
    agents_reporting: number;
    containers_running: number;
    containers_measured: number;
    containers_starting: number;
    oldest_sample_age_seconds?: number;
    outage?: "DATABASE_AWAY" | "BLOCKS_AWAY";
  }
  interface Amounts {
    used?: number;
    allocated?: number;
    capacity?: number;
    limit?: number;
    peak?: number;
    percent_of_allocated?: number;
    waste?: number;
    unmeasured_allocated?: number;
  }
  interface Resources {
    cpu?: Amounts;
    memory?: Amounts;
    disk?: Amounts;
    gpus?: Amounts;
  }
  interface UsageRow extends Resources {
    key: Key;
    name: string;
    framework_name: string;
    containers: number;
    shared: boolean;
    cpu_throttled_percent?: number;
  }
  interface Usage {
    rows: UsageRow[];
    total?: UsageRow;
    coverage: Coverage;
    row_count: number;
    next_page_token: string;
  }
  interface Agent extends Resources {
    agent_id: string;
    hostname: string;
    attributes: Record<string, string>;
    reporting: boolean;
    active?: boolean;
    containers: number;
  }
  interface Cluster extends Resources {
    agents: Agent[];
    coverage: Coverage;
    master?: { leader: string; connected: boolean; last_heard_at?: string; cluster_name: string };
    next_page_token: string;
  }
  interface Outcome {
    cause: string;
    failed: boolean;
    summary: string;
  }
  interface Life {
    started_at?: string;
    ended_at?: string;
  }
  interface Task extends Life {
    task_id: string;
    name: string;
    app: string;
    outcome?: Outcome;
    labels: Record<string, string>;
  }
  interface Run {
    container_id: string;
    parent_container_id: string;
    framework_id: string;
    framework_name: string;
    executor_id: string;
    agent_id: string;
    hostname: string;
    role: string;
    started_at?: string;
    ended_at?: string;
    outcome?: Outcome;
    tasks: Task[];
    cpu_seconds?: number;
    cpu_accuracy: string;
    cpu_percent_of_allocated?: number;
    allocated_cpus?: number;
    peak_rss_bytes?: number;
    allocated_memory_bytes?: number;
    oom_killed: boolean;
    peak_working_set_bytes?: number;
    peak_is_lower_bound: boolean;
    crash_looping: boolean;
    agent_silent: boolean;
  }
  interface Runs {
    runs: Run[];
    totals: { runs: number; failed_runs: number; cpu_seconds?: number; cpu_accuracy: string; peak_rss_bytes?: number; partial: boolean };
    crash_loops: { executor_id: string; app: string; failures: number }[];
    causes: { cause: string; runs: number }[];
    groups: RunGroup[];
    groups_left_out: number;
    next_page_token: string;
  }
  interface RunGroup {
    key: Key;
    cause: string;
    runs: number;
    last_ended_at?: string;
    framework_name: string;
  }
  interface Bottlenecks {
    since?: string;
    until?: string;
    summary: string;
    missing: string[];
    bottlenecks: {
      kind: string;
      percent_of_time: number;
      summary: string;
      remedy: string;
      neighbours: { container_id: string; name: string; cores: number }[];
    }[];
  }
  type Charge = Partial<Record<"core_hours" | "memory_gib_hours" | "money", number>>;
  interface CostRow extends Partial<Record<"allocated" | "used" | "idle" | "unmeasured" | "unallocated", Charge>> {
    key: Key;
    name: string;
    framework_name: string;
  }
  interface Costs {
    rows: CostRow[];
    total?: CostRow;
    since: string;
    until: string;
    currency: string;
    warnings: string[];
    row_count: number;
  }
  interface Point extends Resources {
    time: string;
    coverage?: Coverage;
  }
  interface History {
    series: { points: Point[]; shared: boolean }[];
    step_seconds: number;
    warnings: string[];
  }
  interface Forecast {
    points: { time: string; value?: number; lower?: number; upper?: number }[];
    step_seconds: number;
    backtest?: { mean_absolute_error?: number; percent_within_band?: number };
    note: string;
  }
  interface Change {
    current?: number;
    recommended?: number;
    freed?: number;
    reason: string;
  }
  interface OfApp {
    framework_id: string;
    app: string;
  }
  interface Advice {
    sizes: (OfApp & { cpu?: Change; memory?: Change })[];
    instances: (OfApp & Change)[];
    agents?: Change;
    declined: (OfApp & { reason: string })[];
  }
  interface Finding {
    severity: string;
    code: string;
    agent_id: string;
    hostname: string;
    problem: string;
    remedy: string;
  }
  interface Diagnosis {
    findings: Finding[];
    findings_left_out: number;
  }
  interface Gap {
    offset: string;
    reason: string;
    length?: string;
  }
  interface End {
    offset: string;
    reason: string;
  }
  type Source = Record<"container_id" | "executor_id" | "task_id" | "file", string> & { shared: boolean };
  interface Match {
    source: Source;
    offset: string;
    time: string;
    line: string;
    highlights: { start: number; end: number }[];
  }
  interface Search {
    matches: Match[];
    counts: { source: Source; count: number; first_time: string }[];
    counts_by_time: { time: string; count: number }[];
    count_left_out: number;
    not_searched: { summary: string }[];
    searched_back_to?: string;
    next_page_token: string;
  }
  interface OutputEvent {
    start?: { offset: string; size: string; source: Source };
    data?: { offset: string; data: string };
    gap?: Gap;
    end?: End;
  }
}
