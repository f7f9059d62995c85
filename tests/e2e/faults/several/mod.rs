//! The fault run with three aggregators on PostgreSQL and S3.

mod checks;
mod rig;

use std::time::{Duration, Instant};

use fastrand::Rng;
use sidelight_proto::v1::Outage;
use sidelight_tests::soon;
use tokio::time::sleep;

use self::checks::{Duty, time_until_whole, until_outage_is_told, until_ready};
use self::rig::{AGENTS, AGGREGATORS, Rig};
use crate::faults::audit::{assert_all_in_history, audit, measured_service, settle_service};
use crate::faults::plan;
use crate::faults::rig::PLAIN;
use crate::faults::witness::Witness;
use sidelight_test_support::relay::Network;

/// After the loss of an aggregator, the others' answers must be whole again within this time.
const RECOVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
enum Loss {
    Kill,
    Pause,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// Of the aggregator that a sidecar is connected to.
    Lose(Loss),
    /// Of the one that holds a duty, until another has done that work.
    LoseHolder(Duty),
    RestartPostgres,
    /// The primary crashes for good, and its synchronous standby takes its place.
    PromoteStandby,
    RestartS3,
}

const FAULTS: [Fault; 7] = [
    Fault::Lose(Loss::Kill),
    Fault::Lose(Loss::Pause),
    Fault::LoseHolder(Duty::History),
    Fault::LoseHolder(Duty::Output),
    Fault::RestartPostgres,
    Fault::PromoteStandby,
    Fault::RestartS3,
];

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs PostgreSQL, MinIO and libfaketime"]
async fn three_aggregators_lose_nothing_and_are_soon_whole_again() {
    let rig = Rig::start().await;
    let (seed, urls) = (plan::seed(), rig.clients.iter().map(|client| client.url.clone()));
    let from = |first| Witness::among(urls.clone().cycle().skip(first).take(AGGREGATORS).collect());
    let witnesses = (0..AGGREGATORS).map(from).collect();
    let mut run = Run { rig, witnesses, rng: Rng::with_seed(seed), slowest: Duration::ZERO };
    let service = measured_service(&run.rig, PLAIN).await;
    let plan = plan::shuffled(FAULTS.to_vec(), &mut run.rng);
    for fault in &plan {
        run.round(*fault).await;
    }

    let Run { mut rig, mut witnesses, slowest, .. } = run;
    for duty in [Duty::History, Duty::Output] {
        duty.until_written(&rig, 1).await;
    }
    let used = settle_service(&rig, &service).await;
    let totals = audit(&rig, &mut witnesses).await;
    rig.events.audit(&rig.clients[0]).await;
    assert_all_in_history(&rig, &service).await;
    rig.assert_alive();
    assert!(used > 0.0 && totals.stored_bytes > 0, "the workload did nothing");
    let moves: usize = witnesses.iter().map(|witness| witness.heard.lock().unwrap().moves).sum();
    let [history, output] = [Duty::History, Duty::Output].map(|duty| duty.blocks(&rig));
    println!(
        "seed {seed}: {} faults, {moves} moves of subscribers, {history} rollups, {output} blocks of output; {totals:.2?}",
        plan.len()
    );
    assert!(slowest <= RECOVERY, "after the loss of an aggregator, answers were not whole for {slowest:.1?}");
}

struct Run {
    rig: Rig,
    /// One that begins at each aggregator.
    witnesses: Vec<Witness>,
    rng: Rng,
    /// The longest that answers took to be whole after the loss of an aggregator.
    slowest: Duration,
}

impl Run {
    async fn round(&mut self, fault: Fault) {
        let (agent, any_loss) =
            (self.rng.usize(..AGENTS), self.rng.choice([Loss::Kill, Loss::Pause]).unwrap());
        self.rig.workload.job(agent, self.rng.usize(1..24));
        self.rig.workload.crash(self.rng.usize(..AGENTS), self.rng.usize(..4));
        for witness in &self.witnesses {
            soon(witness.recall()).await;
        }
        sleep(Duration::from_millis(self.rng.u64(100..600))).await;
        if !matches!(fault, Fault::RestartS3) && self.rng.bool() {
            // So that the fault may find a block half written.
            Duty::Output.make_due(&self.rig);
        }
        print!("{fault:?}: ");
        match fault {
            Fault::Lose(loss) => {
                let node = self.rig.node_of(agent).await;
                if self.rng.bool() {
                    // So the next aggregator is sent again what this one has committed.
                    self.rig.hosts[agent].relays[node].set(Network::OneWay);
                    sleep(Duration::from_millis(500)).await;
                }
                self.lose(node, loss).await;
            }
            Fault::LoseHolder(duty) => self.lose_holder(duty, any_loss).await,
            Fault::RestartPostgres => {
                if self.rng.bool() {
                    print!("by a crash, ");
                    self.rig.postgres.crash();
                } else {
                    self.rig.postgres.shut_down();
                }
                self.bear_outage(Outage::DatabaseAway, agent, any_loss).await;
            }
            Fault::PromoteStandby => {
                self.rig.postgres.lose_primary().await;
                self.bear_outage(Outage::DatabaseAway, agent, any_loss).await;
            }
            Fault::RestartS3 => {
                self.rig.s3.crash();
                self.bear_outage(Outage::BlocksAway, agent, any_loss).await;
            }
        }
        println!();
        self.rig.mend().await;
        until_ready(&self.rig).await;
        // No aggregator may take back what another has shown.
        for (index, witness) in self.witnesses.iter_mut().enumerate() {
            witness.look(&self.rig.clients[(index + agent) % AGGREGATORS]).await;
        }
    }

    async fn lose(&mut self, node: usize, loss: Loss) {
        let moves = |witnesses: &[Witness]| witnesses[node].heard.lock().unwrap().moves;
        let (moves_before, lost_at) = (moves(&self.witnesses), self.strike(node, loss));
        let time = time_until_whole(&mut self.rig, &self.witnesses, lost_at).await;
        print!("whole {time:.1?} after the {loss:?}");
        self.slowest = self.slowest.max(time);
        assert!(moves(&self.witnesses) > moves_before, "no subscriber had to go on at another aggregator");
    }

    fn strike(&mut self, node: usize, loss: Loss) -> Instant {
        let now = Instant::now();
        match loss {
            Loss::Kill => self.rig.nodes[node].kill(),
            Loss::Pause => self.rig.nodes[node].pause(),
        }
        now
    }

    async fn lose_holder(&mut self, duty: Duty, loss: Loss) {
        let (holder, began) = (self.rig.holder_of(duty.name()).await, Instant::now());
        self.lose(holder, loss).await;
        let written = duty.blocks(&self.rig);
        duty.until_written(&self.rig, written + 1).await;
        assert_ne!(self.rig.holder_of(duty.name()).await, holder);
        print!(", and another's block after {:.1?}", began.elapsed());
    }

    /// Lets work go on through an outage that has just begun, sometimes with another fault, and ends it.
    async fn bear_outage(&mut self, outage: Outage, agent: usize, loss: Loss) {
        let began = Instant::now();
        if outage == Outage::BlocksAway {
            Duty::Output.make_due(&self.rig);
        }
        self.rig.workload.job(agent, self.rng.usize(1..12));
        until_outage_is_told(&self.rig, outage).await;
        print!("told after {:.1?}, ", began.elapsed());
        let node = self.rng.usize(..AGGREGATORS);
        match self.rng.u8(..3) {
            0 => {
                print!("with a {loss:?}, ");
                self.strike(node, loss);
            }
            1 => {
                print!("with a sidecar's death, ");
                self.rig.hosts[agent].sidecar.kill();
            }
            _ => {}
        }
        sleep(Duration::from_millis(self.rng.u64(100..1000))).await;
        self.rig.mend_sidecars();
        self.rig.mend_stores().await;
        let time = time_until_whole(&mut self.rig, &self.witnesses, Instant::now()).await;
        print!("whole {time:.1?} after its return");
    }
}
