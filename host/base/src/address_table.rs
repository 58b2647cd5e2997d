//! Every rank's address, kept as the bytes that it came in.

use crate::{Error, Result};
use sinew_core::Peer;
use sinew_core::wire::{self, Address};
use std::collections::HashMap;

pub struct AddressTable {
    bytes: Vec<u8>,
    starts: Vec<usize>,
}

impl AddressTable {
    pub fn of<'a>(addresses: impl IntoIterator<Item = &'a [u8]>) -> Result<AddressTable> {
        let mut bytes = Vec::new();
        for address in addresses {
            wire::write_entry(address, &mut bytes);
        }
        AddressTable::parse(bytes)
    }

    pub fn parse(bytes: Vec<u8>) -> Result<AddressTable> {
        let (mut starts, mut rest) = (Vec::new(), bytes.as_slice());
        while !rest.is_empty() {
            let entry = wire::split_entry(rest).ok();
            let Some((_, after)) = entry.filter(|entry| Address::parse(entry.0).is_ok()) else {
                let (rank, advice) = (starts.len(), "run the same version of Sinew on every rank");
                return Err(Error::Join(format!(
                    "the address of rank {rank} cannot be read; {advice}"
                )));
            };
            starts.push(bytes.len() - rest.len());
            rest = after;
        }
        Ok(AddressTable { bytes, starts })
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    #[allow(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn peers(&self) -> impl Iterator<Item = Peer> + use<> {
        (0..self.len() as u32).map(Peer)
    }

    pub fn bytes_of(&self, peer: Peer) -> &[u8] {
        let entry = wire::split_entry(&self.bytes[self.starts[peer.index()]..]);
        entry.expect("every entry was checked").0
    }

    pub fn get(&self, peer: Peer) -> Address<'_> {
        Address::parse(self.bytes_of(peer)).expect("every address was checked")
    }

    /// Whether a rank listens only within its network namespace, while another is outside it.
    pub fn needs_wider_reach(&self) -> bool {
        let headers = || self.peers().map(|peer| self.get(peer).header);
        headers().zip(headers().skip(1)).any(|(a, b)| a.network != b.network)
            && headers().any(|header| header.is_local != 0)
    }

    /// For each rank, whether its processors are shared by more ranks than there are of them.
    pub fn oversubscribed(&self) -> Vec<bool> {
        let place = |peer| {
            let header = self.get(peer).header;
            ((header.machine.get(), header.first_cpu.get()), u32::from(header.cpus.get()))
        };
        let mut ranks = HashMap::new();
        for (group, _) in self.peers().map(place) {
            *ranks.entry(group).or_insert(0) += 1;
        }
        self.peers().map(place).map(|(group, processors)| ranks[&group] > processors).collect()
    }
}
