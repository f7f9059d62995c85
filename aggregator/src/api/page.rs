//! The web page: the files of `web/src`, built into the binary.

use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use include_dir::{Dir, include_dir};
use serde_json::json;
use tonic::Status;

use super::reply::HttpResult;
use super::services::App;

/// The page may load and call only its own server. With no trusted type allowed, the browser itself
/// refuses to make markup of a string.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// What is served under `/ui/`.
static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/web/src");

pub(super) async fn index() -> Response {
    reply("text/html; charset=utf-8", include_str!("../../web/src/index.html"))
}

pub(super) async fn file(State(service): App, Path(path): Path<String>) -> HttpResult {
    if path == "settings.json" {
        let settings = json!({"made_up_until_ms": service.config.made_up_until_ms});
        return Ok(reply("application/json", settings.to_string()));
    }
    let missing = || Status::not_found("the page has no such file; load it again from /");
    let kind = match path.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => Err(missing())?,
    };
    Ok(reply(kind, FILES.get_file(&path).ok_or_else(missing)?.contents()))
}

fn reply(kind: &'static str, body: impl IntoResponse) -> Response {
    ([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY)], body).into_response()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::{Path, PathBuf};

    use crate::testing::TestServer;

    fn files_under(path: PathBuf) -> Vec<PathBuf> {
        match fs::read_dir(&path) {
            Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
            Err(_) => vec![path],
        }
    }

    #[tokio::test]
    async fn every_file_of_the_page_is_served_under_its_policy() {
        let server = TestServer::start().await;
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("web/src");
        for file in files_under(folder.clone()) {
            let name = file.strip_prefix(&folder).unwrap().to_str().unwrap();
            let response = server.get(&format!("/ui/{name}").replace("/ui/index.html", "/")).await;
            assert_eq!(response.status(), 200, "{name} is missing from FILES");
            assert_eq!(response.headers()["content-security-policy"], super::POLICY);
            assert_eq!(response.text().await.unwrap(), fs::read_to_string(file).unwrap());
        }
        assert_eq!(server.get("/ui/..%2Fpackage.json").await.status(), 404);
    }
}
