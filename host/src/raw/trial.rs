//! Tries protocols and algorithms in a running job, and saves what was found.

pub use crate::settings::decode;
pub use crate::settings::profile::Measured;

use crate::api::job::Origin;
use crate::settings::Settings;
use crate::settings::profile::{self, Profile};
use crate::transport::{Reach, card, net, shm};
use crate::{Builder, Collective, Error, Op, Result, Team};
use sinew_core::coll::Shape;
use sinew_core::config::{self, Lanes};
use sinew_core::wire::Address;
use std::path::PathBuf;

/// Has these entries of `SINEW_PROTO_TUNE` override all others.
pub fn force_protocols(team: &Team, entries: &str) {
    let engine = &mut team.driver().engine;
    let context = engine.fabric().context.clone();
    if std::mem::replace(&mut *context.trial.lock(), entries.into()) != entries {
        let lanes = engine.fabric_mut();
        lanes.shm.tables = shm::Tables::new(&context, lanes.shm.tables.geometry);
        lanes.net_tables = net::Tables::new(&context);
        context.address_table.peers().for_each(|peer| engine.forget_table(peer));
    }
}

/// Has these entries stand in for `SINEW_COLL_TUNE`, unless there are none. Every rank must do the same.
pub fn force_algorithms(team: &Team, entries: &str) {
    team.group().set_trial(entries);
}

/// The size that entries go by, when each rank's vector or block has `bytes` bytes.
pub fn message_size(team: &Team, collective: Collective, bytes: usize) -> u64 {
    Shape::new(collective, 0, team.size() as u32, bytes, 1).message_size()
}

/// A section of the profile for this team, with nothing found yet.
pub fn describe(team: &Team) -> Measured {
    let layout = team.group().layout();
    let (ranks, nodes, oversubscribed) = (layout.ranks, layout.nodes, layout.oversubscribed);
    Measured { hardware: profile::hardware(), ranks, nodes, oversubscribed, ..Measured::default() }
}

/// Whether the profile has measured a job like this team, wholly unless a `part` will do.
pub fn is_tuned(team: &Team, part: bool) -> bool {
    let (driver, layout) = (team.driver(), team.group().layout());
    driver.context().settings.profile.alike(&layout).is_some_and(|alike| part || !alike.partial)
}

/// Whether this is the first of the team's ranks on its machine.
pub fn is_first_here(world: &Team) -> bool {
    let driver = world.driver();
    let (context, machine) = (driver.context(), driver.context().own().header.machine);
    context
        .address_table
        .peers()
        .find(|&peer| context.address_table.get(peer).header.machine == machine)
        == Some(context.me)
}

/// Each group of lanes that has one table, and a team whose ranks 0 and 1 it joins, for the ranks that
/// are in it. The network lanes are in new jobs, made from `builder`. Unless `all` are wanted, they
/// are left out on one node. Every rank must call it.
pub fn lanes(
    world: &Team,
    builder: &Builder,
    all: bool,
) -> Result<Vec<(&'static str, Option<Team>)>> {
    let nodes = world.group().nodes();
    let (near, far): (Vec<_>, Vec<_>) =
        (0..world.size()).partition(|&rank| nodes.of(rank as u32) == nodes.of(0));
    let mut found = Vec::new();
    if near.len() > 1 {
        found.push(("shm", world.subset(&near)?));
    }
    if far.is_empty() && !all {
        return Ok(found);
    }
    let order = [&near[..1], &far, &near[1..]].concat();
    let (allowed, has_card) =
        (world.driver().context().settings.lanes(), !card::survey::cards().is_empty());
    for (names, lanes) in [
        ("tcp", Lanes::TCP),
        ("udp", Lanes::UDP),
        ("ud", Lanes::UD),
        ("rc,dc", Lanes::RC | Lanes::DC),
    ] {
        if !on_all(
            world,
            allowed.intersects(lanes) && (has_card || !lanes.intersects(Lanes::CARD)),
        )? {
            continue;
        }
        let within = if far.is_empty() { "" } else { ",shm" };
        let team = again(world, builder.clone().set("TLS", format!("{names}{within}")))?;
        let is_joined = team.driver().engine.fabric().routes.iter().all(Option::is_some);
        if on_all(world, is_joined)? {
            found.push((names, team.subset(&order)?));
        }
    }
    Ok(found)
}

fn on_all(world: &Team, holds: bool) -> Result<bool> {
    let mut least = [0];
    world.allreduce(&[u8::from(holds)], &mut least, Op::Min).map(|()| least == [1])
}

/// The same ranks, with other settings.
fn again(world: &Team, builder: Builder) -> Result<Team> {
    let context = world.driver().engine.fabric().context.clone();
    let is_here =
        |peer| context.address_table.get(peer).header.network == context.own().header.network;
    let reach =
        if context.address_table.peers().all(is_here) { Reach::Loopback } else { Reach::Anywhere };
    let mut exchange = |ours: &[u8]| {
        let (mut lengths, mut padded) = (vec![0; world.size()], [0; Address::MAX]);
        let mut all = vec![padded; world.size()];
        padded[..ours.len()].copy_from_slice(ours);
        world.allgather(&[ours.len()], &mut lengths)?;
        world.allgather(&[padded], &mut all)?;
        Ok(all
            .iter()
            .zip(lengths)
            .map(|(bytes, length)| bytes.iter().take(length).copied().collect())
            .collect())
    };
    Team::world(builder.driver(Origin::Again(
        world.rank() as u32,
        world.size() as u32,
        reach,
        &mut exchange,
    ))?)
}

/// Adds to the profile, and returns its path. With nothing to add it only makes sure that it could.
pub fn save(measured: Option<Measured>) -> Result<PathBuf> {
    let (path, mut profile) = Profile::to_update(Settings::load(&[])?.entry(&config::PROFILE))?;
    let is_changed = measured.map(|measured| profile.add(measured)).is_some();
    let write = || {
        let target = path.canonicalize().unwrap_or(path.clone());
        if target.exists() && !target.is_file() {
            return Err(std::io::Error::other("it is not an ordinary file"));
        }
        // Jobs that start meanwhile, and other nodes that save too, meet a whole file.
        let draft = target.with_extension(format!("{:x}", crate::sys::random()?));
        target.parent().map(std::fs::create_dir_all).transpose()?;
        let written = std::fs::write(&draft, profile.to_string());
        let moved = written
            .and_then(|()| if is_changed { std::fs::rename(&draft, &target) } else { Ok(()) });
        let _ = std::fs::remove_file(&draft);
        moved
    };
    let action =
        format!("save the profile as {} (SINEW_PROFILE names another file)", path.display());
    write().map_err(|error| Error::system(action, error)).map(|()| path)
}
