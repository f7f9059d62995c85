//! A real nginx on loopback, in front of one aggregator.

use std::fs;
use std::net::{SocketAddr, TcpListener};

use sidelight_tests::until;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

const MANUAL: &str = include_str!("../../../docs/operations.md");

pub(crate) struct Nginx {
    /// With `proxy_pass` alone, with `proxy_http_version 1.1` too, and as the manual has it.
    pub(crate) http: [String; 3],
    /// As the manual has it.
    pub(crate) grpc: String,
    _process: Child,
    _prefix: TempDir,
}

impl Nginx {
    pub(crate) async fn before(aggregator: SocketAddr) -> Self {
        let listeners = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [plain, chunked, http, grpc] = listeners.map(|listener| listener.local_addr().unwrap());
        let documented = (MANUAL.split_once("```nginx").unwrap().1.split_once("```").unwrap().0)
            .replace("127.0.0.1:7450", &aggregator.to_string())
            .replace("listen 8080", &format!("listen {http}"))
            .replace("listen 8081", &format!("listen {grpc}"));
        let config = format!(
            "daemon off; master_process off; pid pid; error_log stderr crit; events {{}}
            http {{
                access_log off; client_body_temp_path temp; proxy_temp_path temp;
                fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
                server {{ listen {plain}; location / {{ proxy_pass http://{aggregator}; }} }}
                server {{ listen {chunked}; location / {{ proxy_pass http://{aggregator}; proxy_http_version 1.1; }} }}
                {documented}
            }}"
        );
        let prefix = tempfile::tempdir().unwrap();
        fs::write(prefix.path().join("nginx.conf"), config).unwrap();
        let mut command = Command::new("/usr/sbin/nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(prefix.path()).kill_on_drop(true);
        let _process = command.spawn().expect("nginx is not installed");
        until(async || TcpStream::connect(grpc).await, Result::is_ok).await.unwrap();
        let url = |address| format!("http://{address}");
        Self { http: [plain, chunked, http].map(url), grpc: url(grpc), _process, _prefix: prefix }
    }
}
