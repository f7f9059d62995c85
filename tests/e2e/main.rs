//! End-to-end tests, with one module for each topic.

mod accounting;
mod bad_input;
mod conformance;
mod layers;
mod no_harm;
mod public_replies;
mod recording;
mod recovery;
mod scheduler_output;
