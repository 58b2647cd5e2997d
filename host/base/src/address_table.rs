//! Every rank's address, kept as the bytes that it came in.

use crate::{Error, Result};
use sinew_core::Peer;
use sinew_core::wire::Address;
use std::collections::HashMap;

pub struct AddressTable {
    bytes: Vec<u8>,
    ranges: Vec<std::ops::Range<usize>>,
}

impl AddressTable {
    pub fn of<'a>(addresses: impl IntoIterator<Item = &'a [u8]>) -> Result<AddressTable> {
        let (mut bytes, mut ranges) = (Vec::new(), Vec::new());
        for (rank, address) in addresses.into_iter().enumerate() {
            let advice = "run the same version of Sinew on every rank";
            Address::parse(address).map_err(|_| {
                Error::Join(format!("the address of rank {rank} cannot be read; {advice}"))
            })?;
            ranges.push(bytes.len()..bytes.len() + address.len());
            bytes.extend(address);
        }
        Ok(AddressTable { bytes, ranges })
    }

    pub fn parse(bytes: &[u8]) -> Result<AddressTable> {
        AddressTable::of(Address::split(bytes))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    #[allow(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.ranges.len()
    }

    pub fn peers(&self) -> impl Iterator<Item = Peer> + use<> {
        (0..self.len() as u32).map(Peer)
    }

    pub fn bytes_of(&self, peer: Peer) -> &[u8] {
        &self.bytes[self.ranges[peer.index()].clone()]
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
