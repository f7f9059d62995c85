//! End-to-end tests, with one module for each topic.

mod accounting;
mod bad_input;
mod commands;
mod conformance;
mod faults;
mod layers;
mod no_harm;
mod public_replies;
mod recording;
mod recovery;
mod scheduler_output;
