//! One exchange of addresses where strangers can read and write, and the sealed messages of it.

use crate::{AddressTable, Key};
use sinew_base::logging::Log;
use sinew_base::settings::Settings;
use sinew_base::{Error, Result};
use sinew_core::Peer;
use sinew_core::wire::{Address, Join, Nonce, Purpose};
use std::io;

/// One address table serves all ranks, so it answers no rank's challenge. Each finds its own random address
/// in it, and so knows that it is no replay.
const NO_CHALLENGE: Nonce = [0; 16];

pub(super) struct Round<'a> {
    pub rank: u32,
    pub size: u32,
    pub address: &'a [u8],
    pub key: &'a Key,
    pub settings: &'a Settings,
    pub log: &'a Log,
}

impl Round<'_> {
    pub fn seal_join(&self, challenge: Nonce) -> io::Result<(Nonce, Vec<u8>)> {
        let mut body = Vec::new();
        Join { rank: Peer(self.rank), size: self.size, address: self.address }.write(&mut body);
        self.key.seal(Purpose::Join, challenge, &body)
    }

    pub fn seal_address_table(&self, address_table: &AddressTable) -> Result<Vec<u8>> {
        let sealed = self.key.seal(Purpose::AddressTable, NO_CHALLENGE, address_table.as_bytes());
        sealed.map(|(_, sealed)| sealed).map_err(|error| Error::system("draw a nonce", error))
    }

    /// `None` unless rank 0 made it for this very round.
    pub fn unseal_address_table(&self, sealed: &mut [u8]) -> Option<AddressTable> {
        let (_, body) = self.key.unseal(Purpose::AddressTable, NO_CHALLENGE, sealed)?;
        let address_table = AddressTable::parse(body.into()).ok()?;
        let is_ours = address_table.len() == self.size as usize
            && address_table.bytes_of(Peer(self.rank)) == self.address;
        is_ours.then_some(address_table)
    }

    /// No sealed address table or refusal is longer.
    pub fn longest_address_table(&self) -> u64 {
        (u64::from(self.size) + 8) * 2 * Address::MAX as u64
    }

    /// The error for ranks that never came, or came with another key.
    pub fn absent(&self, missing: &[usize], from: &str, may_differ_in_key: bool) -> Error {
        match super::absent(missing, from, self.settings) {
            Error::Join(reason) if may_differ_in_key => {
                Error::Join(format!("{reason}. If a rank has another key, {}", self.key.advice()))
            }
            error => error,
        }
    }

    pub fn other_key(&self, place: &str) -> String {
        format!(
            "the rank 0 at {place} has another key than rank {}, or is of another job; {}",
            self.rank,
            self.key.advice()
        )
    }
}
