//! Lists what a binary offers to programs, one line for each thing: fields, RPCs, routes, flags and metrics.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use prost::Message;
use prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorProto};
use regex::Regex;
use sidelight_tests::{http_get, soon};
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use super::{metrics, releases};
use crate::faults::client::channel;
use crate::faults::daemon::{BINARY, Daemon};

const SERVICES: [&str; 5] = [
    "sidelight.v1.TaskService",
    "sidelight.v1.UsageService",
    "sidelight.v1.OutputService",
    "sidelight.v1.PlanningService",
    "sidelight.ingest.v1.IngestService",
];

pub(super) type Surface = BTreeSet<String>;

#[tokio::test]
async fn nothing_that_a_release_offered_has_gone() {
    let today = of(BINARY).await;
    for release in releases() {
        let offered = fs::read_to_string(release.join("surface.txt")).unwrap();
        for kind in ["field ", "value ", "rpc ", "route ", "flag ", "variable ", "metric "] {
            assert!(offered.lines().any(|line| line.starts_with(kind)), "no {kind}is listed");
        }
        let gone: Vec<_> = offered.lines().filter(|line| !today.contains(*line)).collect();
        assert!(gone.is_empty(), "{} offered {gone:#?}", release.display());
    }
}

pub(super) async fn of(binary: &str) -> Surface {
    let mut aggregator = Daemon::aggregator();
    aggregator.use_binary(binary);
    let url = format!("http://{}", aggregator.serve().await);
    let parts = [protocol(&url).await, routes(&url).await, metrics::all(&url).await, commands(binary)];
    parts.into_iter().flatten().collect()
}

async fn protocol(url: &str) -> Surface {
    let mut pending = Vec::from(SERVICES.map(|name| MessageRequest::FileContainingSymbol(name.into())));
    let mut surface = Surface::new();
    while let Some(request) = pending.pop() {
        let file = reflect(url, request).await;
        let ours = file.dependency.iter().filter(|name| name.starts_with("sidelight/"));
        pending.extend(ours.cloned().map(MessageRequest::FileByFilename));
        add_types(file.package(), &file.message_type, &file.enum_type, &mut surface);
        for service in &file.service {
            for rpc in &service.method {
                let [takes, gives] = [rpc.client_streaming(), rpc.server_streaming()]
                    .map(|is| if is { "stream " } else { "" });
                let name = format!("{}.{}/{}", file.package(), service.name(), rpc.name());
                surface.insert(format!(
                    "rpc {name}({takes}{}) {gives}{}",
                    rpc.input_type(),
                    rpc.output_type()
                ));
            }
        }
    }
    surface
}

async fn reflect(url: &str, request: MessageRequest) -> FileDescriptorProto {
    let request = ServerReflectionRequest { message_request: Some(request), ..Default::default() };
    let mut client = ServerReflectionClient::new(channel(url));
    let mut replies =
        soon(client.server_reflection_info(tokio_stream::once(request))).await.unwrap().into_inner();
    match soon(replies.message()).await.unwrap().unwrap().message_response {
        Some(MessageResponse::FileDescriptorResponse(files)) => {
            FileDescriptorProto::decode(&*files.file_descriptor_proto[0]).unwrap()
        }
        other => panic!("{other:?}"),
    }
}

fn add_types(
    scope: &str,
    messages: &[DescriptorProto],
    enums: &[EnumDescriptorProto],
    surface: &mut Surface,
) {
    for message in messages {
        let name = format!("{scope}.{}", message.name());
        for field in &message.field {
            let kind = field.type_name.as_deref().unwrap_or(field.r#type().as_str_name());
            let oneof =
                field.oneof_index.map(|index| format!(" in {}", message.oneof_decl[index as usize].name()));
            let (label, oneof) = (field.label().as_str_name(), oneof.unwrap_or_default());
            surface.insert(format!(
                "field {name}.{} = {} {label} {kind}{oneof}",
                field.name(),
                field.number()
            ));
        }
        add_types(&name, &message.nested_type, &message.enum_type, surface);
    }
    for values in enums {
        let name = values.name();
        surface.extend(
            values.value.iter().map(|it| format!("value {scope}.{name}.{} = {}", it.name(), it.number())),
        );
    }
}

/// The refusal of an unknown route lists the router's own table.
async fn routes(url: &str) -> Surface {
    let (_, refusal) = http_get(&format!("{url}/no-such-route")).await.unwrap();
    let list = refusal.split_once("the routes are ").unwrap().1.split('"').next().unwrap();
    list.split(", ").map(|route| format!("route {route}")).collect()
}

fn commands(binary: &str) -> Surface {
    let help = |words: &[&str]| {
        let output = Command::new(binary).args(words).arg("--help").env_clear().output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let command = Regex::new(r"(?m)^  ([a-z-]+)  ").unwrap();
    let flag = Regex::new(r"(?m)^ {2,6}(?:(-\w), )?(--[a-z0-9-]+)( <)?").unwrap();
    let variable = Regex::new(r"\[env:\s+(\w+)").unwrap();
    let mut surface = Surface::new();
    for found in command.captures_iter(&help(&[])).filter(|found| &found[1] != "help") {
        let (name, text) = (&found[1], help(&[&found[1]]));
        for found in flag.captures_iter(&text) {
            let value = if found.get(3).is_some() { " VALUE" } else { "" };
            let spellings = found.get(1).into_iter().chain(found.get(2));
            surface.extend(spellings.map(|flag| format!("flag {name} {}{value}", flag.as_str())));
        }
        surface.extend(variable.captures_iter(&text).map(|found| format!("variable {name} {}", &found[1])));
    }
    surface
}
