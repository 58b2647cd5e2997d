//! The whole protocol decision as a Graphviz graph: each lane, every candidate with its cost or
//! the reason that it is out, and the ranges that it won.

use super::protocols::{Case, cases, formula, reason};
use crate::transport::Lanes;
use sinew_core::Bytes;
use sinew_core::proto::{Protocol, Unavailable};

fn node(name: &str, lines: &[String], style: &str) -> String {
    let escaped: Vec<_> =
        lines.iter().map(|line| line.replace('\\', "\\\\").replace('"', "\\\"")).collect();
    format!("  {name} [label=\"{}\"{style}];\n", escaped.join("\\n"))
}

pub(super) fn draw(lanes: &Lanes) -> String {
    let mut graph = String::from("digraph protocols {\n  rankdir=LR;\n  node [shape=box];\n");
    for (number, Case { lane, memory, table }) in cases(lanes).into_iter().enumerate() {
        graph += &node(
            &format!("lane{number}"),
            &[format!("lane {lane}"), format!("{memory} memory")],
            ", style=bold",
        );
        for &protocol in Protocol::ALL {
            let name = format!("lane{number}_{}", protocol as u8);
            let won: Vec<_> =
                table.ranges().iter().filter(|range| range.protocol == protocol).collect();
            let mut lines = vec![protocol.name().to_owned()];
            match (table.profile().cost(protocol), &lanes.shm.tables.attach) {
                (Ok(cost), _) => {
                    lines.push(format!("{}, up to {}", formula(cost), Bytes(cost.longest)));
                    lines.extend(
                        won.is_empty()
                            .then(|| "never chosen: dearer, or ruled out by a threshold".into()),
                    );
                }
                (Err(Unavailable::NoZeroCopy), Err(why)) if lane == "shm" => {
                    lines.push(format!("unavailable: {why}"))
                }
                (Err(why), _) => lines.push(format!("unavailable: {why}")),
            }
            graph += &node(&name, &lines, if won.is_empty() { ", style=dashed" } else { "" });
            graph += &format!("  lane{number} -> {name};\n");
            for range in won {
                let sizes = format!("{} to {} bytes", Bytes(range.first), Bytes(range.last));
                graph += &node(
                    &format!("{name}_{}", range.first),
                    &[sizes, reason(lanes, range)],
                    ", style=filled",
                );
                graph += &format!("  {name} -> {name}_{};\n", range.first);
            }
        }
    }
    graph + "}\n"
}
