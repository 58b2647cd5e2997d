//! The protocol tables, in words and as a graph.

use super::Report;
use crate::transport::Transports;
use sinew_core::measure::UNMEASURED;
use sinew_core::proto::{Cost, Protocol, Range, Reason, Table, Unavailable};
use sinew_core::{Bytes, config};

fn formula(cost: Cost) -> String {
    format!("{} ns + n / {:.1} GB/s", cost.overhead, cost.bandwidth as f64 / 1000.0)
}

fn reason(lanes: &Transports, table: &Table, range: &Range) -> String {
    let setting = match range.reason {
        Reason::CopyThreshold => &config::BCOPY_THRESH,
        Reason::ZeroCopyThreshold => &config::ZCOPY_THRESH,
        Reason::RendezvousThreshold => &config::RNDV_THRESH,
        Reason::Measured => &config::PROFILE,
        Reason::Named => &config::PROTO_TUNE,
        Reason::Cheapest if table.measures(range) => {
            return format!(
                "cheapest, until each pair has measured its sizes over {}",
                Bytes(UNMEASURED)
            );
        }
        Reason::Cheapest => return "cheapest".into(),
    };
    lanes.context.settings.entry(setting).to_string()
}

pub(super) fn report(lanes: &Transports) -> Report {
    let columns = ["lane", "memory", "from", "to", "protocol", "cost", "why"];
    let mut report = Report::new(&columns, Vec::new());
    for (lane, memory, table) in lanes.describe().tables {
        for range in table.ranges() {
            let cost = table.profile().cost(range.protocol).map(formula).unwrap_or_default();
            let (from, to, why) =
                (Bytes(range.first), Bytes(range.last), reason(lanes, &table, range));
            report.add(&[&lane, &memory, &from, &to, &range.protocol.name(), &cost, &why]);
        }
    }
    report
}

/// The whole decision in Graphviz's language: each lane, every candidate with its cost or the reason
/// that it is out, and the ranges that it won.
pub(super) fn graph(lanes: &Transports) -> String {
    let node = |name: &str, label: String, style: &str| {
        let label = label.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        format!("  {name} [label=\"{label}\", style={style}];\n")
    };
    let mut graph = String::from("digraph protocols {\n  rankdir=LR;\n  node [shape=box];\n");
    for (number, (lane, memory, table)) in lanes.describe().tables.into_iter().enumerate() {
        graph += &node(&format!("lane{number}"), format!("lane {lane}\n{memory} memory"), "bold");
        for &protocol in Protocol::ALL {
            let name = format!("lane{number}_{}", protocol as u8);
            let won = Vec::from_iter(table.ranges().iter().filter(|won| won.protocol == protocol));
            let (style, verdict) = match won[..] {
                [] => ("dashed", "\nnever chosen: dearer, or ruled out by a threshold"),
                _ => ("solid", ""),
            };
            let cost = match (table.profile().cost(protocol), &lanes.shm.tables.attach) {
                (Ok(cost), _) => {
                    format!("{}, up to {}{verdict}", formula(cost), Bytes(cost.longest))
                }
                (Err(Unavailable::NoZeroCopy), Err(why)) if lane == "shm" => {
                    format!("unavailable: {why}")
                }
                (Err(why), _) => format!("unavailable: {why}"),
            };
            graph += &node(&name, format!("{}\n{cost}", protocol.name()), style);
            graph += &format!("  lane{number} -> {name};\n");
            for range in won {
                let (from, to, why) =
                    (Bytes(range.first), Bytes(range.last), reason(lanes, &table, range));
                let leaf = format!("{name}_{}", range.first);
                graph += &node(&leaf, format!("{from} to {to} bytes\n{why}"), "filled");
                graph += &format!("  {name} -> {leaf};\n");
            }
        }
    }
    graph + "}\n"
}
