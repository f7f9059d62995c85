//! Faults, suffered by the real binary as real processes. `docs/guarantees.md` says what must hold.

mod audit;
mod blind_spots;
mod bounds;
mod cgroups;
mod client;
mod daemon;
mod damage;
mod disk;
mod loss;
mod nginx;
mod plan;
mod proxy;
mod relay;
mod rig;
mod seeded;
mod several;
mod small_disk;
mod stopping;
mod witness;
mod workload;
