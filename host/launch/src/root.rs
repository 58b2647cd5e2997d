//! Rank 0's part in the rendezvous: it gives out the ranks, and makes the table.

use crate::callers::Callers;
use crate::key::Key;
use crate::round::Round;
use sinew_base::sys::now;
use sinew_base::{AddressTable, Error, Result};
use sinew_core::join::{Members, Refusal};
use sinew_core::wire::{Address, AddressHeader, Claim};
use sinew_core::{Nanos, Peer};
use socket2::Socket;
use std::collections::HashMap;

struct Root<'a> {
    callers: Callers<'a>,
    members: Members<'a>,
    /// The address of each claim, by its ticket.
    addresses: HashMap<u64, Box<[u8]>>,
    /// The claims that hold no rank, with when each is refused.
    waiting: Vec<(u64, Refusal, Nanos)>,
}

/// Serves `listeners`, which others know as `root`, until every rank has joined or the time is up.
pub fn host(
    listeners: Vec<Socket>,
    root: &str,
    key: &Key,
    round: &Round<'_>,
) -> Result<AddressTable> {
    let mut table = vec![None; round.size as usize];
    let callers = Callers::new(listeners, key, round);
    let callers = callers.map_err(|error| Error::system("wait for ranks", error))?;
    let (members, (addresses, waiting)) = (Members::new(&mut table), Default::default());
    let mut server = Root { callers, members, addresses, waiting };
    let table = server.collect(root, key, round);
    drop(server.addresses);
    server.callers.finish(table.map(|table| (table, None)))
}

impl Root<'_> {
    fn collect(&mut self, root: &str, key: &Key, round: &Round<'_>) -> Result<AddressTable> {
        loop {
            let (claims, time) = (std::mem::take(&mut self.callers.claims), now());
            let mut rest = &claims[..];
            while let Ok((claim, after)) = Claim::split(rest) {
                self.take(claim);
                rest = after;
            }
            for (ticket, why, _) in self.waiting.extract_if(.., |waiting| waiting.2 <= time) {
                self.callers.refuse(ticket, &why.to_string());
            }
            let next = self.waiting.iter().map(|waiting| waiting.2).min().unwrap_or(Nanos::NEVER);
            let left = Nanos(round.time_left().as_nanos() as u64);
            // A rank that is in dispute may yet go to a successor.
            if self.members.is_complete() && (next == Nanos::NEVER || left.0 == 0) {
                let tickets = (1..round.size).filter_map(|rank| self.members.ticket(Peer(rank)));
                let others = tickets.map(|ticket| &self.addresses[&ticket][..]);
                return AddressTable::of([round.address].into_iter().chain(others));
            } else if left.0 == 0 {
                let mut reason =
                    round.describe_missing(&Vec::from_iter(self.members.missing()), root);
                if self.callers.has_seen_another_key {
                    reason += &format!(". If a rank has another key, {}", key.advice());
                }
                return Err(Error::Join(reason));
            }
            let served = self.callers.serve_until(next.min(time + left));
            served.map_err(|error| Error::system("accept another rank", error))?;
        }
    }

    fn header(&self, ticket: u64) -> Option<AddressHeader> {
        Some(Address::parse(self.addresses.get(&ticket)?).ok()?.header)
    }

    fn take(&mut self, Claim { ticket, address }: Claim<'_>) {
        if !address.is_empty() {
            self.addresses.insert(ticket, address.into());
            return self.admit(ticket);
        }
        let Some(rank) = self.header(ticket).map(|header| Peer(header.rank.get())) else { return };
        self.addresses.remove(&ticket);
        self.waiting.retain(|waiting| waiting.0 != ticket);
        self.members.withdraw(rank, ticket);
        let is_successor =
            |it: &(_, Refusal, _)| [Refusal::Taken(rank), Refusal::Repeated(rank)].contains(&it.1);
        if let (None, Some(place)) =
            (self.members.ticket(rank), self.waiting.iter().position(is_successor))
        {
            let (successor, ..) = self.waiting.remove(place);
            self.admit(successor);
        }
    }

    fn admit(&mut self, ticket: u64) {
        if let Some(Err(why)) = self.header(ticket).map(|claim| self.members.admit(&claim, ticket))
        {
            self.waiting.push((ticket, why, now() + why.delay()));
        }
    }
}
