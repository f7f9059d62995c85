//! Output against a scripted sidecar, over real gRPC and HTTP.

mod choosing;
mod damaged_input;
mod http;
mod ingest;
mod model;
mod notification;
mod reading;
mod results;
mod sandbox;
pub(crate) mod script;
mod storage;
mod subscribing;
