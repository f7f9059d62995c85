//! The fault run: faults in a seeded order, alone and in pairs, while tasks come and go.

use std::time::{Duration, SystemTime};

use fastrand::Rng;
use sidelight_demo::{Cluster, Restart};
use sidelight_tests::until;
use tokio::time::{Instant, sleep};

use crate::faults::audit::{assert_all_in_history, audit, measured_service, settle_service};
use crate::faults::cgroups::Hierarchy;
use crate::faults::daemon::{Daemon, faketime};
use crate::faults::damage::{Original, damage_a_file, lose_unsynced_end};
use crate::faults::events::EventWitness;
use crate::faults::plan;
use crate::faults::rig::{Host, PLAIN, ROTATING, Rig, cluster_config};
use crate::faults::witness::Witness;
use sidelight_test_support::relay::{Network, Relay};

/// A fault is worth more on an open connection, so a round waits this long for the sidecars' streams.
const CONNECT_WAIT: Duration = Duration::from_millis(1500);
/// The time that a daemon takes to notice its new clock.
const CLOCK_DELAY: Duration = Duration::from_millis(1200);
const HOUR_SECONDS: i64 = 3600;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    KillSidecar,
    KillAggregator,
    Cut,
    Stall,
    LoseAcknowledgements,
    LimitSidecarFiles,
    LimitAggregatorFiles,
    FillSidecarDisk,
    FillAggregatorDisk,
    DamageStateDirectory,
    DamageBlock,
    HostDies,
    RestartAgent,
    NewAgentId,
    LoseStateDirectory,
    SecondSidecar,
    HourOutage,
    StepClock,
    CorrectClocks,
}

const FAULTS: [Fault; 14] = [
    Fault::KillSidecar,
    Fault::KillAggregator,
    Fault::Cut,
    Fault::Stall,
    Fault::LoseAcknowledgements,
    Fault::LimitSidecarFiles,
    Fault::LimitAggregatorFiles,
    Fault::DamageStateDirectory,
    Fault::DamageBlock,
    Fault::HostDies,
    Fault::RestartAgent,
    Fault::NewAgentId,
    Fault::LoseStateDirectory,
    Fault::SecondSidecar,
];
const CLOCK_FAULTS: [Fault; 3] = [Fault::HourOutage, Fault::StepClock, Fault::CorrectClocks];
const DISK_FAULTS: [Fault; 2] = [Fault::FillSidecarDisk, Fault::FillAggregatorDisk];

impl Fault {
    /// The service must outlive the run, so its agent keeps its id and its power.
    fn agent(self, chosen: usize) -> usize {
        if matches!(self, Self::NewAgentId | Self::HostDies) { ROTATING } else { chosen }
    }

    /// Whether a sidecar can miss CPU time through it, or lose what it has not delivered.
    fn blinds(self) -> bool {
        use Fault::*;
        matches!(
            self,
            KillSidecar
                | FillSidecarDisk
                | DamageStateDirectory
                | HostDies
                | NewAgentId
                | LoseStateDirectory
                | SecondSidecar
        )
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes a minute, and needs libfaketime and user namespaces"]
async fn nothing_is_lost_unmarked_or_counted_twice_under_faults() {
    assert!(faketime().is_some(), "this test needs Debian's libfaketime");
    let seed = plan::seed();
    let mut rng = Rng::with_seed(seed);
    let (hierarchy, mut config) = (Hierarchy::create(), cluster_config(2));
    let with_cgroups = (seed % 2) as usize;
    config.agents[with_cgroups].cgroups_hierarchy = hierarchy.as_ref().map(|it| it.path().to_owned());
    let mut rig =
        Rig::beside(Cluster::start(config).await.unwrap().into(), Daemon::aggregator().flushing()).await;
    rig.workload.agent_with_cgroups = hierarchy.as_ref().map(|_| with_cgroups);
    let mut events = EventWitness::start().await;
    rig.aggregator.command.extend(events.aggregator_flags());
    rig.aggregator.use_small_disk(128).await;
    for host in &mut rig.hosts {
        host.sidecar.use_small_disk(16).await;
    }
    let (plan, mut rig) =
        (plan::shuffled([&FAULTS[..], &DISK_FAULTS, &CLOCK_FAULTS].concat(), &mut rng), rig.connect().await);
    let mut witness = Witness::start(&rig);
    events.subscribe(vec![rig.front.url.clone()]);
    let service = measured_service(&rig, PLAIN).await;

    let (mut rest, mut while_connected) = (&plan[..], 0);
    while !rest.is_empty() {
        let (faults, agent) = (rest.split_off(..rng.usize(1..=2).min(rest.len())).unwrap(), rng.usize(..2));
        match rng.u8(..4) {
            0 => rig.workload.group(agent, rng.usize(1..24)),
            _ => drop(rig.workload.job(agent, rng.usize(1..24))),
        }
        let is_connected = connects(&rig.hosts[agent].relay).await;
        while_connected += faults.len() * usize::from(is_connected);
        println!("{faults:?} on agent {agent}");
        let began = SystemTime::now();
        round(&mut rig, &mut witness, faults, agent, rng.fork()).await;
        let blind_spots = rig.blind_spots.get_or_insert_default();
        for (agent, _) in rig.hosts.iter().enumerate().filter(|(_, host)| host.sidecar.is_clock_off()) {
            blind_spots.skewed.note(agent, began);
        }
        faults
            .iter()
            .filter(|fault| fault.blinds())
            .for_each(|fault| blind_spots.outages.note(fault.agent(agent), began));
    }

    let used = settle_service(&rig, &service).await;
    let totals = audit(&rig, [&mut witness]).await;
    assert_all_in_history(&rig, &service).await;
    events.audit(&rig.client).await;
    rig.daemons().for_each(Daemon::assert_alive);
    assert!(used > 0.0 && totals.stored_bytes > 0, "the workload did nothing");
    let (faults, damaged) = (plan.len(), rig.blind_spots.as_ref().unwrap().damaged_blocks.len());
    println!(
        "seed {seed}: {faults} faults, {while_connected} with both streams open, {damaged} damaged blocks; {totals:.2?}"
    );

    // One damaged block excuses a shortfall in the history of nearly every run, and so could hide another loss.
    if damaged > 0 {
        restore_blocks(&mut rig).await;
        let totals = audit(&rig, [&mut witness]).await;
        assert_all_in_history(&rig, &service).await;
        println!("seed {seed}, with its blocks restored: {totals:.2?}");
    }
}

async fn restore_blocks(rig: &mut Rig) {
    rig.kill_aggregator();
    let originals = std::mem::take(&mut rig.blind_spots.get_or_insert_default().damaged_blocks);
    // A block can have been damaged twice.
    originals.into_iter().rev().for_each(Original::restore);
    rig.start_aggregator().await;
}

async fn connects(relay: &Relay) -> bool {
    let deadline = Instant::now() + CONNECT_WAIT;
    while relay.connections() < 2 && Instant::now() < deadline {
        sleep(Duration::from_millis(20)).await;
    }
    relay.connections() >= 2
}

/// What a round must undo besides what [`Rig::mend`] does.
#[derive(Default)]
struct Undo<'a> {
    /// With whether the agent comes back under a new id.
    restarts: [Option<(Restart<'a>, bool)>; 2],
    rival: Option<(Daemon, Relay)>,
}

async fn round(rig: &mut Rig, witness: &mut Witness, faults: &[Fault], agent: usize, mut rng: Rng) {
    let (cluster, mut undo) = (rig.cluster.clone(), Undo::default());
    sleep(Duration::from_millis(rng.u64(100..400))).await;
    rig.workload.crash(rng.usize(..2), rng.usize(..4));
    for &fault in faults {
        rig.daemons().for_each(Daemon::assert_alive);
        let agent = fault.agent(agent);
        match fault {
            Fault::RestartAgent | Fault::NewAgentId => {
                let restart = || (cluster.agents()[agent].restart(), false);
                undo.restarts[agent].get_or_insert_with(restart).1 |= fault == Fault::NewAgentId;
            }
            Fault::HostDies => {
                rig.hosts[agent].sidecar.kill();
                undo.restarts[agent] = Some((cluster.agents()[agent].lose_power(), rng.bool()));
                lose_unsynced_end(&rig.hosts[agent].sidecar.files().join("spool"), &mut rng);
            }
            Fault::SecondSidecar => undo.rival = Some(rival(rig, agent).await),
            _ => inject(rig, fault, agent, &mut rng).await,
        }
        sleep(Duration::from_millis(rng.u64(50..500))).await;
    }
    undo.restarts.iter().flatten().for_each(|(restart, _)| restart.begin_recovery());
    if undo.restarts[agent].is_none() {
        rig.workload.job(agent, rng.usize(1..3));
    }
    sleep(Duration::from_millis(rng.u64(100..500))).await;

    for (restart, has_new_id) in undo.restarts.into_iter().flatten() {
        if has_new_id { restart.finish_with_new_id().unwrap() } else { restart.finish() }
    }
    if undo.rival.take().is_some() {
        // A fenced sidecar would wait for up to a minute.
        rig.hosts[agent].sidecar.kill();
    }
    if !rig.aggregator.is_running() || rig.hosts[agent].relay.state() == Network::OneWay {
        // Acknowledgements on their way are lost, and no sidecar can make up for what a store forgot.
        rig.set_network(Network::Cut);
    }
    if !rig.aggregator.is_running() {
        rig.start_aggregator().await;
    }
    witness.look(&rig.client).await;
    rig.mend().await;
}

async fn inject(rig: &mut Rig, fault: Fault, agent: usize, rng: &mut Rng) {
    let host = &mut rig.hosts[agent];
    match fault {
        Fault::KillSidecar => host.sidecar.kill(),
        Fault::KillAggregator => rig.kill_aggregator(),
        Fault::Cut => host.relay.set(Network::Cut),
        Fault::Stall => host.relay.set(Network::Stalled),
        Fault::LoseAcknowledgements => host.relay.set(Network::OneWay),
        Fault::LoseStateDirectory => host.sidecar.lose_directory(),
        Fault::LimitSidecarFiles => {
            until_started(host).await;
            host.sidecar.limit_files(Some(rng.u64(..2000)));
        }
        Fault::LimitAggregatorFiles => rig.aggregator.limit_files(Some(rng.u64(..20_000))),
        Fault::FillSidecarDisk => {
            until_started(host).await;
            host.sidecar.fill_disk();
            if host.sidecar.is_running() && has_identity(&host.sidecar) && rng.bool() {
                host.sidecar.kill();
                host.sidecar.start();
            }
        }
        Fault::FillAggregatorDisk => {
            rig.aggregator.fill_disk();
            if rng.bool() {
                rig.kill_aggregator();
                rig.start_aggregator().await;
            }
        }
        Fault::DamageStateDirectory => {
            // So that there is something undelivered to damage.
            host.relay.set(Network::Cut);
            sleep(Duration::from_millis(rng.u64(..600))).await;
            if rng.bool() {
                host.sidecar.kill();
            }
            damage_a_file(host.sidecar.files(), rng);
        }
        Fault::DamageBlock => {
            let original = damage_a_file(&rig.aggregator.files().join("blocks"), rng);
            rig.blind_spots.get_or_insert_default().damaged_blocks.extend(original);
        }
        Fault::HourOutage => {
            rig.set_network(Network::Cut);
            rig.daemons().for_each(|daemon| daemon.set_clock(|ahead| ahead + HOUR_SECONDS));
        }
        Fault::StepClock => {
            let step = rng.choice([-600, -30, -2, 2, 30, HOUR_SECONDS]).unwrap();
            let daemon = if rng.u8(..3) == 0 { &mut rig.aggregator } else { &mut host.sidecar };
            daemon.set_clock(|ahead| ahead + step);
        }
        Fault::CorrectClocks => rig.daemons().for_each(|daemon| daemon.set_clock(|_| 0)),
        Fault::RestartAgent | Fault::NewAgentId | Fault::HostDies | Fault::SecondSidecar => unreachable!(),
    }
    if fault == Fault::HourOutage {
        sleep(CLOCK_DELAY).await;
    }
}

/// A sidecar that cannot write down a new id refuses to start. It connects or logs only after that.
async fn until_started(host: &Host) {
    let has_started = async || host.relay.connections() > 0 || !host.sidecar.log().is_empty();
    until(async || !host.sidecar.is_running() || has_started().await, |is_ready| *is_ready).await;
}

fn has_identity(sidecar: &Daemon) -> bool {
    let line = std::fs::read_to_string(sidecar.files().join("identity")).unwrap_or_default();
    matches!(line.split_whitespace().collect::<Vec<_>>()[..], ["1", _, sequence] if sequence.parse::<u64>().is_ok())
}

async fn rival(rig: &Rig, agent: usize) -> (Daemon, Relay) {
    let relay = Relay::start(rig.target.subscribe()).await;
    let mut sidecar = Daemon::sidecar(rig.cluster.agents()[agent].url(), &relay.url);
    sidecar.start();
    connects(&relay).await;
    (sidecar, relay)
}
