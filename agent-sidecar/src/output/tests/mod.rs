//! Tests of the whole output half on real files.

mod connection;
mod flushing;
mod following;
mod logger;
mod model;
mod requests;
mod rig;
mod safety;
mod sharing;
mod store;
