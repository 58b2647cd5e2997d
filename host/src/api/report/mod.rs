//! Explains what was found and chosen.

mod collectives;
mod devices;
mod protocols;
mod topology;

use crate::Result;
use crate::coll::Group;
use crate::logging::Log;
use crate::runtime::Driver;
use crate::settings::Settings;
use crate::transport::Transports;
use crate::transport::devices::Device;
pub use sinew_base::Report;
use sinew_core::config;
use std::collections::BTreeSet;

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
    /// What this rank's pairs, and the team of all ranks, have timed and chosen so far.
    Measured,
    /// The socket, NUMA domain, last-level cache and processors of this rank.
    Topology,
}

pub(crate) fn make(topic: Topic, driver: &Driver, world: Option<&Group>) -> Report {
    let lanes = driver.engine.fabric();
    match topic {
        Topic::Devices => devices::report(lanes),
        Topic::Config => lanes.context.settings.report(),
        Topic::Protocols => protocols::report(lanes),
        Topic::Collectives => match world {
            Some(world) => collectives::map(&lanes.context, world),
            None => Report::new(&[], Vec::new()),
        },
        Topic::Counters => driver.report_counters(),
        Topic::Profile => lanes.context.settings.profile.report(),
        Topic::Measured => driver.report_measured(world),
        Topic::Topology => topology::report(&lanes.context),
        Topic::Algorithms => collectives::algorithms(),
    }
}

/// Says which of the lanes and devices that the user named are not here.
pub(crate) fn note_skipped(settings: &Settings, devices: &[Device], log: &Log) {
    let skip = |setting, why: String| log.warn(format!("{}: {why}", settings.entry(setting)));
    for name in settings.skipped_lanes() {
        skip(&config::TLS, format!("Sinew has no lane {name}, so it is skipped"));
    }
    for name in settings.tuning().providers.skipped() {
        skip(&config::COLL_PROVIDERS, format!("Sinew has no provider {name}, so it is skipped"));
    }
    for name in devices::unknown(settings, devices) {
        let why =
            format!("no interface {name} has an address here, and no RDMA port has that name");
        skip(&config::NET_DEVICES, why + ", so it is skipped; `sinew info devices` lists them");
    }
}

/// Prints and writes what the settings ask for when a job is joined.
pub(crate) fn at_start(lanes: &Transports, is_stand_in: bool) -> Result<()> {
    let (context, settings) = (&lanes.context, &lanes.context.settings);
    if !is_stand_in {
        let (version, size) = (env!("CARGO_PKG_VERSION"), context.address_table().len());
        let names =
            BTreeSet::from_iter(context.address_table().peers().map(|peer| lanes.name(peer)));
        let names = Vec::from_iter(names).join(", ");
        let waits = match context.is_oversubscribed() {
            true => "ranks outnumber processors, so waits do not spin",
            false => "waits spin, then sleep",
        };
        context.log.info(format!("Sinew {version} joined a job of {size}; lanes {names}; {waits}"));
    }
    let rank = crate::launch::foreign_rank().filter(|_| is_stand_in).unwrap_or(context.me.0);
    if settings.is_on(&config::PROTO_INFO) && rank == 0 {
        context.log.print(protocols::report(lanes));
    }
    let entry = settings.entry(&config::PROTO_INFO_DIR);
    // UCX reads `n` in place of a folder as none.
    if entry.text.is_empty() || config::switch(&entry.text) == Some(false) {
        return Ok(());
    }
    let path = std::path::Path::new(&entry.text).join(format!("sinew-protocols-rank{rank}.dot"));
    std::fs::create_dir_all(&entry.text)
        .and_then(|()| std::fs::write(&path, protocols::graph(lanes)))
        .map_err(|error| entry.refuse(format!("cannot write {}: {error}", path.display())))
}
