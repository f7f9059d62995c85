//! Makes offers to schedulers that came over HTTP.

use std::time::Instant;

use serde_json::json;
use uuid::Uuid;

use crate::messages::v1;
use crate::model::{Offer, Subscription};
use crate::state::State;
use crate::task::Resources;

/// The least that Mesos offers.
const SMALLEST_OFFER: Resources = Resources { cpus: 0.01, mem: 32.0 };

impl Subscription {
    fn wants(&self, agent: usize) -> bool {
        !self.suppressed && self.declined_until.get(&agent).is_none_or(|until| *until <= Instant::now())
    }
}

/// Removes the schedulers that have gone, and offers each agent to the one that has waited longest.
pub(crate) fn allocate(state: &mut State) {
    let is_gone =
        |subscription: &Subscription| subscription.events.is_closed() || subscription.events.capacity() == 0;
    while let Some(gone) =
        state.frameworks.iter().find(|framework| framework.subscription.as_ref().is_some_and(is_gone))
    {
        state.remove_framework(&gone.identity.id.clone());
    }
    for (index, agent) in state.agents.iter().enumerate() {
        let resources = agent.capacity().without(agent.charged());
        let on_offer = state.offers_on(index).next().is_some();
        if on_offer || !agent.is_up() || !resources.covers(SMALLEST_OFFER) {
            continue;
        }
        let subscribed = state
            .frameworks
            .iter_mut()
            .filter_map(|each| Some((&each.identity, each.subscription.as_mut()?)));
        let chosen = subscribed
            .filter(|(_, subscription)| subscription.wants(index))
            .min_by_key(|(_, subscription)| subscription.last_offered);
        let Some((framework, subscription)) = chosen else { continue };
        let offer = Offer {
            id: format!("{}-O{}", state.master_id, Uuid::new_v4().as_fields().0),
            framework_id: framework.id.clone(),
            role: framework.info.role.clone(),
            agent: index,
            resources,
        };
        subscription.last_offered = Instant::now();
        subscription.send("OFFERS", json!({ "offers": [v1::offer(&offer, agent)] }));
        state.offers.push(offer);
    }
}
