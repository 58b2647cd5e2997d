//! The protocol tables, in words.

use super::Report;
use crate::transport::Lanes;
use crate::transport::card::Tables;
use sinew_core::memory::Kind;
use sinew_core::proto::{Cost, Range, Reason, Table};
use sinew_core::{Bytes, config};

/// One table, and what it is for.
pub(super) struct Case {
    pub lane: &'static str,
    pub memory: &'static str,
    pub table: Table,
}

pub(super) fn cases(lanes: &Lanes) -> Vec<Case> {
    let tables = &lanes.shm.tables;
    let mut cases = vec![
        Case { lane: "self", memory: "any", table: tables.own.clone() },
        Case { lane: "shm", memory: "ordinary", table: tables.neighbour[Kind::Ordinary].clone() },
        Case { lane: "shm", memory: "Buffer", table: tables.neighbour[Kind::Shared].clone() },
        Case { lane: "tcp", memory: "any", table: lanes.net_tables.tcp.clone() },
        Case { lane: "udp", memory: "any", table: lanes.net_tables.udp.clone() },
    ];
    let cards = super::devices::survey(&lanes.context);
    let Tables { datagrams, connected, .. } = Tables::new(&cards, &lanes.context);
    for (lane, _) in cards.lanes.iter().filter(|lane| lane.1.is_ok()) {
        let tables = if lane.is_connected() {
            vec![("ordinary", &connected[Kind::Ordinary]), ("Buffer", &connected[Kind::Shared])]
        } else {
            vec![("any", &datagrams)]
        };
        cases.extend(tables.into_iter().map(|(memory, table)| Case {
            lane: lane.name(),
            memory,
            table: table.clone(),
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
