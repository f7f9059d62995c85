//! The listings that are timed, and what their answers must be.

use anyhow::{Result, ensure};
use fastrand::Rng;
use sidelight_proto::time::from_ms;
use sidelight_proto::v1::{ListRunsRequest, ListRunsResponse, Selector};

use super::seed::{DAY_MS, Seed, SeedRun, hostname};
use crate::workload::framework_name;

pub(super) const PAGE: usize = 100;
/// The one framework that the limited token may see.
pub(super) const TOKENS_FRAMEWORK: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Listing {
    All,
    TenthPage,
    Live,
    Ended,
    Framework,
    LimitedToken,
    App,
    Agent,
    OneDay,
    FailuresOfANight,
    FrameworksHalfOfAllTime,
    TaskId,
    ContainerId,
    ContainerIdPrefix,
}

impl Listing {
    pub(super) const ALL: [(Self, &str); 14] = [
        (Self::All, "all"),
        (Self::TenthPage, "the tenth page"),
        (Self::Live, "live"),
        (Self::Ended, "ended"),
        (Self::Framework, "a framework"),
        (Self::LimitedToken, "a limited token"),
        (Self::App, "an app"),
        (Self::Agent, "a host"),
        (Self::OneDay, "any 24 hours"),
        (Self::FailuresOfANight, "the failures of any 12 hours, by app and cause"),
        (Self::FrameworksHalfOfAllTime, "a framework in half of all time"),
        (Self::TaskId, "a task id"),
        (Self::ContainerId, "a container id"),
        (Self::ContainerIdPrefix, "a container id's prefix"),
    ];
}

/// A listing with its values drawn, for a store that holds the seed on so many days.
pub(super) struct Question<'a> {
    listing: Listing,
    seed: &'a Seed,
    days: i64,
    /// The ended run whose framework, app, host or ids are asked for.
    like: &'a SeedRun,
    days_back: i64,
    span: Option<(i64, i64)>,
}

impl<'a> Question<'a> {
    pub(super) fn draw(listing: Listing, seed: &'a Seed, days: i64, random: &mut Rng) -> Self {
        let like = loop {
            let run = &seed.runs[random.usize(..seed.runs.len())];
            if run.ended_ms.is_some() {
                break run;
            }
        };
        let length_ms = match listing {
            Listing::OneDay => Some(DAY_MS),
            Listing::FailuresOfANight => Some(DAY_MS / 2),
            Listing::FrameworksHalfOfAllTime => Some(days * DAY_MS / 2),
            _ => None,
        };
        let span = length_ms.map(|length_ms| {
            let until_ms = seed.until_ms - random.i64(..).rem_euclid(days * DAY_MS - length_ms);
            (until_ms - length_ms, until_ms)
        });
        Self { listing, seed, days, like, days_back: random.i64(0..days), span }
    }

    pub(super) fn request(&self) -> ListRunsRequest {
        let (mut selector, like) = (Selector::default(), self.like);
        match self.listing {
            Listing::Framework | Listing::FrameworksHalfOfAllTime => {
                selector.framework.push(framework_name(like.framework()));
            }
            Listing::App => selector.app.push(like.app_name()),
            Listing::Agent => selector.agent.push(hostname(like.agent)),
            Listing::TaskId => selector.task.push(like.task_id(self.days_back)),
            Listing::ContainerId => selector.run.push(like.container_id(self.days_back)),
            Listing::ContainerIdPrefix => selector.run.push(like.container_id(self.days_back)[..18].into()),
            _ => {}
        }
        let is_for_failures = self.listing == Listing::FailuresOfANight;
        ListRunsRequest {
            failed: is_for_failures.then_some(true),
            group_by: if is_for_failures { vec!["app".into(), "cause".into()] } else { Vec::new() },
            selector: Some(selector),
            since: self.span.map(|(since_ms, _)| from_ms(since_ms)),
            until: self.span.map(|(_, until_ms)| from_ms(until_ms)),
            live: [(Listing::Live, true), (Listing::Ended, false)]
                .into_iter()
                .find_map(|(listing, live)| (listing == self.listing).then_some(live)),
            match_prefixes: self.listing == Listing::ContainerIdPrefix,
            page_size: PAGE as u32,
            ..Default::default()
        }
    }

    pub(super) fn pages_before(&self) -> usize {
        if self.listing == Listing::TenthPage { 9 } else { 0 }
    }

    /// Every match, newest first, with how many days back it is.
    fn matches(&self) -> impl Iterator<Item = (&SeedRun, i64)> {
        let like = self.like;
        let is_one =
            matches!(self.listing, Listing::TaskId | Listing::ContainerId | Listing::ContainerIdPrefix);
        let is_selected = |run: &&SeedRun| match self.listing {
            Listing::Live => run.ended_ms.is_none(),
            Listing::Ended => run.ended_ms.is_some(),
            Listing::Framework | Listing::FrameworksHalfOfAllTime => run.framework() == like.framework(),
            Listing::LimitedToken => run.framework() == TOKENS_FRAMEWORK,
            Listing::FailuresOfANight => run.failed,
            Listing::App => run.app == like.app,
            Listing::Agent => run.agent == like.agent,
            _ => !is_one || run.started_ms == like.started_ms,
        };
        let selected: std::rc::Rc<[_]> = self.seed.runs.iter().filter(is_selected).collect();
        let days = if is_one { self.days_back..self.days_back + 1 } else { 0..self.days };
        let copies = days.flat_map(move |back| {
            let selected = selected.clone();
            (0..selected.len()).map(move |index| (selected[index], back))
        });
        copies.filter(|(run, back)| {
            let is_during = |(since_ms, until_ms)| {
                run.started_ms - back * DAY_MS < until_ms
                    && run.ended_ms.is_none_or(|ended_ms| ended_ms - back * DAY_MS >= since_ms)
            };
            (*back == 0 || run.ended_ms.is_some()) && self.span.is_none_or(is_during)
        })
    }

    /// Holds the page and the totals against a plain pass over every run.
    pub(super) fn check(&self, answer: &ListRunsResponse) -> Result<()> {
        let page = self.matches().skip(PAGE * self.pages_before()).take(PAGE);
        let found = answer.runs.iter().map(|run| {
            let task_ids: Vec<_> = run.tasks.iter().map(|task| task.task_id.clone()).collect();
            (run.container_id.clone(), task_ids, run.started_at)
        });
        let wanted = page.map(|(run, back)| {
            (run.container_id(back), vec![run.task_id(back)], Some(from_ms(run.started_ms - back * DAY_MS)))
        });
        ensure!(found.eq(wanted), "{:?} gave the wrong runs", self.request());

        let (mut counts, mut cpu_nanos, mut peak) = ([0; 3], 0, None);
        for (run, _) in self.matches() {
            counts[0] += 1;
            counts[1] += u32::from(run.ended_ms.is_none());
            counts[2] += u32::from(run.failed);
            cpu_nanos += u128::from(run.cpu_nanos);
            peak = peak.max(Some(run.rss_bytes));
        }
        let (totals, cpu_seconds) = (answer.totals.unwrap_or_default(), cpu_nanos as f64 / 1e9);
        ensure!(
            !totals.partial
                && [totals.runs, totals.live_runs, totals.failed_runs] == counts
                && (totals.cpu_seconds.unwrap_or(0.0) - cpu_seconds).abs() < 1e-4
                && totals.peak_rss_bytes == peak.map(|bytes| bytes as f64),
            "{:?} gave {totals:?}, and not {counts:?} runs with {cpu_seconds} s and {peak:?} bytes",
            self.request()
        );
        Ok(())
    }
}
