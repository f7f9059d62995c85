//! The daemons under faults, and beside the last release. `docs/guarantees.md` says what must hold.

mod audit;
mod blind_spots;
mod bounds;
mod cgroups;
pub(crate) mod client;
mod daemon;
mod damage;
mod disk;
mod events;
mod loss;
mod nginx;
mod plan;
mod proxy;
mod release;
mod rig;
mod seeded;
mod servers;
mod several;
mod small_disk;
mod stopping;
mod witness;
mod workload;
