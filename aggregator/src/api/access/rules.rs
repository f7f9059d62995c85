//! What each RPC and route asks of its caller. A path that is not listed is served to no one.

/// What a path asks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rule {
    /// Holds nothing of the cluster: probes, and the page's own files.
    Open,
    /// Any valid token.
    Known,
    Push,
    /// A limited caller's answer is narrowed to its runs.
    Usage,
    /// Cannot be narrowed, so a limited caller is refused.
    ClusterUsage,
    /// The right to output or to files. The handler asks for the one that the file needs.
    Output,
    Files,
}

pub(super) fn rule(path: &str) -> Option<Rule> {
    Some(match path {
        "/healthz" | "/readyz" | "/grpc.health.v1.Health/Check" => Rule::Open,
        "/grpc.health.v1.Health/Watch"
        | "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
        | "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" => Rule::Known,
        "/sidelight.ingest.v1.IngestService/PushUsage"
        | "/sidelight.ingest.v1.IngestService/PushOutput"
        | "/sidelight.ingest.v1.IngestService/ReportTrouble" => Rule::Push,
        "/sidelight.v1.UsageService/GetUsage"
        | "/sidelight.v1.UsageService/WatchUsage"
        | "/sidelight.v1.UsageService/ListRuns"
        | "/sidelight.v1.UsageService/GetHistory"
        | "/sidelight.v1.PlanningService/Forecast"
        | "/sidelight.v1.PlanningService/Advise"
        | "/sidelight.v1.TaskService/WatchRuns"
        | "/sidelight.v1.UsageService/GetCosts"
        | "/sidelight.v1.TaskService/GetBottlenecks"
        | "/v1/costs"
        | "/v1/bottlenecks"
        | "/v1/usage"
        | "/v1/usage/events"
        | "/v1/runs"
        | "/v1/runs/events"
        | "/v1/history"
        | "/v1/forecast"
        | "/v1/advice" => Rule::Usage,
        "/sidelight.v1.UsageService/GetCluster"
        | "/sidelight.v1.UsageService/Diagnose"
        | "/v1/cluster"
        | "/v1/diagnosis"
        | "/metrics" => Rule::ClusterUsage,
        "/sidelight.v1.OutputService/ReadOutput"
        | "/sidelight.v1.OutputService/SubscribeOutput"
        | "/sidelight.v1.TaskService/GetResult"
        | "/v1/result"
        | "/v1/output"
        | "/sidelight.v1.OutputService/SearchOutput"
        | "/v1/output/search"
        | "/v1/output/read"
        | "/v1/output/events" => Rule::Output,
        "/sidelight.v1.OutputService/ListFiles" | "/v1/files" => Rule::Files,
        page if page == "/" || page.starts_with("/ui/") => Rule::Open,
        _ => return None,
    })
}
