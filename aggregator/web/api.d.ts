// The parts of proto/sidelight/v1 that the page reads, as JSON. An unknown measurement is absent.
declare namespace Api {
  type Selector = Partial<Record<"framework" | "app" | "executor" | "task" | "run" | "agent", string>>;
  type Resource = "cpu" | "memory";

  interface Coverage {
    agents_expected: number;
    agents_reporting: number;
    containers_running: number;
    containers_measured: number;
    containers_starting: number;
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
    key: Record<"framework_id" | "app" | "executor_id" | "task_id" | "agent_id", string>;
    name: string;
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
  interface Task {
    task_id: string;
    name: string;
    app: string;
    state: string;
    reason: string;
    message: string;
    exit_code?: number;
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
    executor_exit_code?: number;
    tasks: Task[];
    cpu_seconds?: number;
    cpu_accuracy: string;
    cpu_percent_of_allocated?: number;
    allocated_cpus?: number;
    peak_rss_bytes?: number;
    allocated_memory_bytes?: number;
    oom_killed: boolean;
    oom_unknown: boolean;
    crash_looping: boolean;
    agent_silent: boolean;
  }
  interface Runs {
    runs: Run[];
    totals: { runs: number; failed_runs: number; cpu_seconds?: number; cpu_accuracy: string; peak_rss_bytes?: number; partial: boolean };
    crash_loops: { executor_id: string; app: string; failures: number }[];
    next_page_token: string;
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
  interface OutputEvent {
    source?: { container_id: string };
    start?: { offset: string; size: string; source: { shared: boolean } };
    data?: { offset: string; data: string };
    gap?: Gap;
    end?: End;
  }
}
