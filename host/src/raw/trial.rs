//! What `sinew tune` and the audit need of a running job: forcing a choice, and a team on each lane.

use crate::api::builder::Origin;
use crate::transport::{Reach, shm::ShmTables};
use crate::{Builder, Op, Plan, Result, Team};
use sinew_base::AddressTable;
use sinew_core::coll::{Collective, Shape};
use sinew_core::config::Lanes;
use sinew_core::engine::Fabric;
use sinew_core::route::Lane;
use sinew_core::select::{Layout, Query};
use sinew_core::wire::Address;

/// Has these entries of `SINEW_PROTO_TUNE` override all others.
pub fn force_protocols(team: &Team, entries: &str) {
    let engine = &mut team.driver().engine;
    let context = engine.fabric().context.clone();
    if std::mem::replace(&mut *context.trial.lock(), entries.into()) != entries {
        let lanes = engine.fabric_mut();
        lanes.shm.tables = ShmTables::new(&context, lanes.shm.tables.geometry);
        lanes.make_tables();
        for peer in context.address_table().peers() {
            engine.forget_table(peer);
        }
    }
}

/// Has these entries stand in for `SINEW_COLL_TUNE`, unless there are none. Every rank must do the same.
pub fn force_algorithms(team: &Team, entries: &str) {
    team.group().set_trial(entries);
}

/// Whether the protocol of `data` to the next rank follows its pair's measurements.
pub fn measures_protocol(team: &Team, data: &[u8]) -> bool {
    let next = team.group().members[(team.rank() + 1) % team.size()];
    // SAFETY: the cursor is dropped before the borrow ends.
    team.driver()
        .lanes()
        .table(next, &unsafe { crate::memory::source(data) })
        .is_measured(data.len())
}

/// Whether the algorithm of a collective with blocks of `bytes` follows the team's measurements.
pub fn measures_algorithm(team: &Team, collective: Collective, bytes: usize) -> bool {
    let shape = Shape::new(collective, team.rank() as u32, team.size() as u32, bytes, 1);
    team.group().is_measured(&team.driver().context, &Query::of(&shape))
}

/// The team's ranks and nodes, by which a section of the profile is chosen.
pub fn layout(team: &Team) -> Layout {
    team.group().layout()
}

/// Whether this is the first of the team's ranks on its machine.
pub fn is_first_here(world: &Team) -> bool {
    world.driver().context.is_first_here()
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
    let mut allowed = world.driver().context.settings.lanes();
    if crate::sys::cards::cards().is_empty() {
        allowed.remove(Lanes::CARD);
    }
    let alone = Lane::ALL.into_iter().filter(|&lane| lane != Lane::Shm && !lane.is_card());
    let cards = [("ud", Lanes::UD), ("rc,dc", Lanes::RC | Lanes::DC)];
    for (names, lanes) in alone.map(|lane| (lane.name(), lane.flags())).chain(cards) {
        if !on_all(world, allowed.intersects(lanes))? {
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
    let context = world.driver().context.clone();
    let (table, network) = (context.address_table(), context.own().header.network);
    let is_spread = table.peers().any(|peer| table.get(peer).header.network != network);
    let reach = if is_spread { Reach::Anywhere } else { Reach::Loopback };
    let mut exchange = |ours: &[u8]| {
        let mut all = vec![[0; Address::MAX]; world.size()];
        all[world.rank()][..ours.len()].copy_from_slice(ours);
        world.collective_in_place(&Plan::allgather(), &mut all)?;
        AddressTable::of(all.iter().filter_map(|padded| Address::split(padded).next()))
    };
    let origin = Origin::Again(world.rank() as u32, world.size() as u32, reach, &mut exchange);
    Team::world(builder.driver(origin)?)
}
