//! Explains what was found and chosen.

mod collectives;
mod devices;
mod graph;
mod protocols;

use crate::coll::Group;
use crate::logging::Log;
use crate::runtime::Driver;
use crate::settings::Settings;
use crate::transport::Lanes;
use crate::transport::devices::Device;
use crate::{Error, Result};
use sinew_core::config;
use std::fmt;

/// What a [`Report`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Topic {
    /// The lanes, and what each can do here.
    Devices,
    /// Every setting, its value and where that came from.
    Config,
    /// The protocol of each lane for each range of sizes.
    Protocols,
    /// The algorithm of each collective for each range of sizes, on the team of all ranks.
    Collectives,
    /// Every algorithm, and what it needs.
    Algorithms,
    /// What each lane and each peer has sent, received and dropped so far.
    Counters,
    /// What the profile has for this hardware.
    Profile,
}

/// A table of text. It displays with its columns aligned.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The name of each column.
    pub columns: Vec<&'static str>,
    /// One cell for each column.
    pub rows: Vec<Vec<String>>,
}

impl Report {
    /// A table of one's own.
    pub fn new(columns: &[&'static str], rows: Vec<Vec<String>>) -> Report {
        Report { columns: columns.into(), rows }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header: Vec<String> = self.columns.iter().map(|name| name.to_uppercase()).collect();
        let lines = || [&header].into_iter().chain(&self.rows);
        let width = |column: usize| {
            lines().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
        };
        let widths: Vec<_> = (0..header.len()).filter_map(width).collect();
        for row in lines() {
            let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
            writeln!(f, "{}", cells.collect::<String>().trim_end())?;
        }
        Ok(())
    }
}

pub(crate) fn make(topic: Topic, driver: &Driver, world: Option<&Group>) -> Report {
    let lanes = driver.engine.fabric();
    match topic {
        Topic::Devices => devices::report(lanes),
        Topic::Config => settings(lanes),
        Topic::Protocols => protocols::report(lanes),
        Topic::Collectives => world.map_or_else(
            || Report { columns: Vec::new(), rows: Vec::new() },
            |world| collectives::map(&lanes.context, world),
        ),
        Topic::Counters => driver.report_counters(),
        Topic::Profile => profile(&lanes.context.settings),
        Topic::Algorithms => collectives::algorithms(),
    }
}

/// Says which of the lanes and devices that the user named are not here.
pub(crate) fn note_skipped(settings: &Settings, devices: &[Device], log: &Log) {
    for name in settings.skipped_lanes() {
        log.warn(format_args!(
            "{}: Sinew has no lane {name}, so it is skipped",
            settings.entry(&config::TLS)
        ));
    }
    for name in settings.tuning().providers.skipped() {
        log.warn(format_args!(
            "{}: Sinew has no provider {name}, so it is skipped",
            settings.entry(&config::COLL_PROVIDERS)
        ));
    }
    let entry = settings.entry(&config::NET_DEVICES);
    for name in devices::unknown(settings, devices) {
        log.warn(format_args!("{entry}: no interface {name} has an address here, and no RDMA port has that name, so it is skipped; `sinew info devices` lists them"));
    }
}

/// UCX reads `n` in place of a folder as none.
fn is_no(text: &str) -> bool {
    config::Kind::Switch.parse(text) == Ok(config::Value::Switch(false))
}

/// Prints and writes what the settings ask for when a job is joined.
pub(crate) fn at_start(lanes: &Lanes, is_stand_in: bool) -> Result<()> {
    let context = &lanes.context;
    let (version, size) = (env!("CARGO_PKG_VERSION"), context.address_table().len());
    let names: std::collections::BTreeSet<_> =
        context.address_table().peers().map(|peer| lanes.name(peer)).collect();
    let names = Vec::from_iter(names).join(", ");
    let waiting = if context.is_oversubscribed() {
        "ranks outnumber processors, so waits do not spin"
    } else {
        "waits spin, then sleep"
    };
    if !is_stand_in {
        context
            .log
            .info(format_args!("Sinew {version} joined a job of {size}; lanes {names}; {waiting}"));
    }
    let rank = is_stand_in.then(crate::launch::foreign_rank).flatten().unwrap_or(context.me.0);
    if context.settings.is_on(&config::PROTO_INFO) && rank == 0 {
        context.log.print(protocols::report(lanes));
    }
    if let Some(folder) =
        context.settings.text(&config::PROTO_INFO_DIR).filter(|&folder| !is_no(folder))
    {
        let path = std::path::Path::new(folder).join(format!("sinew-protocols-rank{rank}.dot"));
        let written = std::fs::create_dir_all(folder)
            .and_then(|()| std::fs::write(&path, graph::draw(lanes)));
        let refuse = |error| -> Error {
            context
                .settings
                .entry(&config::PROTO_INFO_DIR)
                .refuse(format!("cannot write {}: {error}", path.display()))
        };
        written.map_err(refuse)?;
    }
    Ok(())
}

fn settings(lanes: &Lanes) -> Report {
    let rows = lanes.context.settings.entries.iter().map(|entry| {
        let setting = entry.setting;
        let secret = setting == &config::JOB_KEY && !entry.text.is_empty();
        let value = if secret { "(hidden)" } else { &entry.text };
        [
            setting.name,
            value,
            entry.origin(),
            setting.default,
            &setting.aliases.join(", "),
            setting.help,
        ]
        .map(String::from)
        .to_vec()
    });
    Report {
        columns: vec!["name", "value", "from", "default", "alias", "help"],
        rows: rows.collect(),
    }
}

fn profile(settings: &Settings) -> Report {
    let mut rows = Vec::new();
    for measured in &settings.profile.0 {
        let job = [
            measured.ranks.to_string(),
            measured.nodes.to_string(),
            measured.oversubscribed.to_string(),
        ];
        let entries = [&measured.protocols, &measured.collectives]
            .into_iter()
            .flat_map(|text| text.split_terminator('#'));
        let none = (measured.protocols.is_empty() && measured.collectives.is_empty())
            .then_some("the defaults");
        rows.extend(entries.chain(none).map(|entry| [&job[..], &[entry.into()]].concat()));
    }
    Report::new(&["ranks", "nodes", "crowded", "fastest"], rows)
}
