//! The rendezvous at rank 0, where a launcher has no private store. This is the other ranks' side.

use crate::key::Key;
use crate::root;
use crate::round::{Round, patience};
use crate::socket::{OVERTIME, TimedSocket, receive, resolve, send};
use crate::torch::TorchStore;
use sinew_base::settings::Settings;
use sinew_base::sys::{accept, local};
use sinew_base::{AddressTable, Error, Result};
use sinew_core::wire::{Address, MAX_HANDSHAKE, NO_CHALLENGE, Purpose, unseal};
use sinew_core::{Peer, config};
use socket2::{SockAddr, Socket, Type};
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

pub struct Rendezvous {
    /// Where rank 0 listens: `host:port` or `@name`.
    root: String,
    pub key: Key,
    /// If there is one, rank 0 posts its address there, and so may take any port.
    store: Option<TorchStore>,
}

/// Rank 0's table or its refusal. `None` if whoever answered does not have our key.
type Answer = Option<Result<AddressTable>>;

impl Rendezvous {
    /// At `root`, unless `SINEW_ROOT` gives another. `job` tells this job from the user's others.
    pub fn new(
        root: &str,
        job: &str,
        store: Option<TorchStore>,
        settings: &Settings,
    ) -> Result<Self> {
        let root = settings.text(&config::ROOT).unwrap_or(root);
        // A host's name may come into being after we do, but a missing port will not.
        if root.rsplit_once(':').is_none_or(|parts| parts.1.parse::<u16>().is_err()) {
            let refuse = |error| format!("{error}; expected host:port or @name");
            resolve(root).map_err(|error| settings.entry(&config::ROOT).refuse(refuse(error)))?;
        }
        let key = Key::find(settings, job, root.starts_with('@'))?;
        Ok(Rendezvous { root: root.into(), key, store })
    }

    pub fn exchange(&mut self, round: &Round<'_>) -> Result<AddressTable> {
        if round.rank != 0 {
            return self.attend(round);
        }
        let mut root = self.root.clone();
        let listener = root::listen(&root)
            .map_err(|error| Error::system(format!("listen on SINEW_ROOT={root}"), error))?;
        if let (Some(host), Some(bound)) =
            (root.strip_suffix(":0"), accept::local_address(&listener))
        {
            root = format!("{host}:{}", bound.port());
        }
        if let Some(store) = &mut self.store {
            store.post_root(&self.key, &root)?;
        }
        root::host(listener, &root, &self.key, round)
    }

    /// Calls until rank 0 answers. Whoever has another key may be another process, which will go away.
    fn attend(&mut self, round: &Round<'_>) -> Result<AddressTable> {
        let (mut pause, mut patience) = (Duration::from_micros(200), Duration::from_secs(2));
        let (mut failure, mut other_key) = (io::Error::from(ErrorKind::TimedOut), None);
        while !round.time_left().is_zero() {
            let (root, mut has_other_key) = match &mut self.store {
                Some(store) => store.find_root(&self.key)?,
                None => (Some(self.root.clone()), false),
            };
            let addresses = root.as_deref().map(resolve).transpose();
            for address in addresses.map_err(|error| failure = error).iter().flatten().flatten() {
                match self.call(address, patience, round) {
                    Ok(Some(answer)) => return answer,
                    Ok(None) => has_other_key = true,
                    Err(error) if error.kind() == ErrorKind::TimedOut => {
                        (failure, patience) = (error, patience.saturating_mul(2));
                    }
                    Err(error) => failure = error,
                }
            }
            if has_other_key && other_key.is_none() {
                round.log.warn(other_key.insert(format!(
                    "the rank 0 at {} has another key than rank {}, or is of another job; {}",
                    root.as_deref().unwrap_or("torchrun's store"),
                    round.rank,
                    self.key.advice()
                )));
            }
            std::thread::sleep(pause);
            let longest = if other_key.is_some() || self.store.is_some() { 250 } else { 20 };
            pause = (pause * 2).min(Duration::from_millis(longest));
        }
        let what = match self.store {
            Some(_) => "reach torchrun's store, or answer at the address that it posted,".into(),
            None => format!("answer at {}", self.root),
        };
        let timeout = round.settings.entry(&config::TIMEOUT);
        Err(Error::Join(other_key.unwrap_or(format!(
            "rank 0 did not {what} within {timeout} ({failure}); check that it started, or raise the time-out"
        ))))
    }

    /// Whoever is at `root` has `patience` to prove that it is rank 0.
    fn call(&self, root: &SockAddr, patience: Duration, round: &Round<'_>) -> io::Result<Answer> {
        let (socket, left) = (Socket::new(root.domain(), Type::STREAM, None)?, round.time_left());
        socket
            .connect_timeout(root, left.clamp(Duration::from_millis(1), Duration::from_secs(3)))?;
        if root.is_unix() && local::same_user(&socket).is_none() {
            return Err(io::Error::other("another user listens there"));
        }
        self.join(TimedSocket::new(socket, patience.min(left + OVERTIME)), round)
    }

    pub fn join(&self, mut root: TimedSocket, round: &Round<'_>) -> io::Result<Answer> {
        let (purpose, nonce) = receive(&mut root, 16)?;
        let challenge = nonce.try_into().ok().filter(|_| purpose == Purpose::Challenge);
        let challenge = challenge.ok_or(ErrorKind::InvalidData)?;
        let (nonce, request) = self.key.seal(Purpose::Join, challenge, round.address)?;
        send(&root.socket, Purpose::Join, &request)?;
        let (rank, mut longest) = (Peer(round.rank), MAX_HANDSHAKE);
        loop {
            let (purpose, mut sealed) = receive(&mut root, longest)?;
            let challenge = if purpose == Purpose::AddressTable { NO_CHALLENGE } else { nonce };
            let Some((_, body)) = unseal(&self.key.secret, purpose, challenge, &mut sealed) else {
                return Ok(None);
            };
            match purpose {
                Purpose::Refusal => {
                    return Ok(Some(Err(Error::Join(String::from_utf8_lossy(body).into()))));
                }
                Purpose::AddressTable => {
                    let table = AddressTable::parse(body).map_err(io::Error::other)?;
                    // Our address is random, so a table that has it is no replay.
                    if table.len() != round.size as usize || table.bytes_of(rank) != round.address {
                        return Err(ErrorKind::InvalidData.into());
                    }
                    return Ok(Some(Ok(table)));
                }
                // Rank 0 may have only just started, and its time-out with it.
                _ => root.deadline = Instant::now() + patience(round.settings) + OVERTIME,
            }
            longest = (round.size as usize + 8) * 2 * Address::MAX;
        }
    }
}
