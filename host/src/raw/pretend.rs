//! One rank of a job whose other ranks do not exist, to measure what a job's size costs it.

use crate::api::builder::{Builder, Origin};
use crate::runtime::DriverCell;
use crate::transport::Reach;
use crate::{Error, Result, Team};
use sinew_base::AddressTable;
use sinew_core::wire::Address;
use sinew_core::{Context, Peer};

/// The world of the last of `ranks`, which has talked to itself. Every address leads back to this process.
pub fn last_rank(ranks: u32, ranks_per_node: u32) -> Result<Team> {
    let me = ranks - 1;
    let mut exchange = |ours: &[u8]| {
        let own = Address::parse(ours).map_err(|error| Error::Join(error.to_string()))?;
        let mut bytes = Vec::new();
        for rank in 0..ranks {
            let (mut other, apart) = (own, u64::from(me / ranks_per_node - rank / ranks_per_node));
            other.header.rank = rank.into();
            other.header.node = own.header.node.get().wrapping_add(apart).into();
            other.write(&mut bytes);
        }
        let mut table = AddressTable::parse(&bytes)?;
        table.share();
        Ok(table)
    };
    let driver =
        Builder::default().driver(Origin::Again(me, ranks, Reach::Loopback, &mut exchange))?;
    drop(driver.context.connections(Peer(me)));
    let members = driver.context.address_table().peers().collect();
    let world = Team::bare(DriverCell::local(driver), me, members, Context(0), None);
    world.send(world.rank(), 0, &[0u8])?;
    world.recv(world.rank(), 0, &mut [0u8]).map(|_| world)
}
