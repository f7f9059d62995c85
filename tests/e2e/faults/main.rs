//! Faults, suffered by the real binary as real processes. `docs/guarantees.md` says what must hold.

mod audit;
mod bounds;
mod client;
mod daemon;
mod disk;
mod loss;
mod nginx;
mod plan;
mod proxy;
mod relay;
mod rig;
mod seeded;
mod several;
mod stopping;
mod witness;
mod workload;
