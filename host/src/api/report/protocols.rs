//! The protocol tables, in words.

use super::Report;
use crate::transport::Lanes;
use crate::transport::card;
use sinew_base::transport::Transport;
use sinew_core::memory::Kind;
use sinew_core::proto::{Cost, Range, Reason, Table};
use sinew_core::route::Lane;
use sinew_core::{Bytes, config};

/// One table, and what it is for.
pub(super) struct Case {
    pub lane: &'static str,
    pub memory: &'static str,
    pub table: Table,
}

pub(super) fn cases(lanes: &Lanes) -> Vec<Case> {
    let mut cases = vec![Case { lane: "self", memory: "any", table: lanes.shm.tables.own.clone() }];
    let cards = super::devices::survey(lanes);
    for lane in Lane::ALL
        .into_iter()
        .filter(|&lane| !lane.is_card() || cards.lanes.contains(&(lane, Ok(()))))
    {
        let table = |kind: Kind| match &lanes.tables[lane as usize] {
            Some(tables) => tables[kind as usize].clone(),
            None if lane.is_card() => card::table(&cards, &lanes.context, lane, kind),
            None => lanes.shm.table(lane, kind),
        };
        let kinds: &[_] = match lane == Lane::Shm || lane.is_connected() {
            true => &[("ordinary", Kind::Ordinary), ("Buffer", Kind::Shared)],
            false => &[("any", Kind::Ordinary)],
        };
        cases.extend(kinds.iter().map(|&(memory, kind)| Case {
            lane: lane.name(),
            memory,
            table: table(kind),
        }));
    }
    cases
}

pub(super) fn formula(cost: Cost) -> String {
    format!("{} ns + n / {:.1} GB/s", cost.overhead, cost.bandwidth as f64 / 1000.0)
}

pub(super) fn reason(lanes: &Lanes, range: &Range) -> String {
    let setting = match range.reason {
        Reason::CopyThreshold => &config::BCOPY_THRESH,
        Reason::ZeroCopyThreshold => &config::ZCOPY_THRESH,
        Reason::RendezvousThreshold => &config::RNDV_THRESH,
        Reason::Measured => &config::PROFILE,
        Reason::Named => &config::PROTO_TUNE,
        _ => return "cheapest".into(),
    };
    lanes.context.settings.entry(setting).to_string()
}

pub(super) fn report(lanes: &Lanes) -> Report {
    let mut rows = Vec::new();
    for Case { lane, memory, table } in cases(lanes) {
        for range in table.ranges() {
            let cost = table.profile().cost(range.protocol).map(formula).unwrap_or_default();
            let (from, to) = (Bytes(range.first).to_string(), Bytes(range.last).to_string());
            rows.push(vec![
                lane.into(),
                memory.into(),
                from,
                to,
                range.protocol.name().into(),
                cost,
                reason(lanes, range),
            ]);
        }
    }
    Report { columns: vec!["lane", "memory", "from", "to", "protocol", "cost", "why"], rows }
}
