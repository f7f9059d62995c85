//! What Sidelight knows of Mesos: replies, HTTP clients and directory layout.

pub mod address;
pub mod agent;
pub mod app;
pub mod checkpoint;
pub mod credentials;
mod error;
pub mod http;
pub mod json;
pub mod layout;
pub mod master;
pub mod resources;
pub mod task;
mod tls;
