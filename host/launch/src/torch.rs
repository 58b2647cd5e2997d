//! `torchrun`. Its agent usually keeps a key-value store on `MASTER_PORT`, and the ranks meet in
//! that. If it does not, the port is rank 0's.
//!
//! Anyone can read and write the store, and it keeps what earlier attempts of the job have left. No
//! variable tells attempts apart, as each agent counts its own restarts. So rank 0 posts a fresh
//! challenge, and counts only the requests that answer it.

use crate::{AddressTable, Key, Meeting, Patient, Place, Round, patience, required, variable};
use sinew_base::settings::Settings;
use sinew_base::{Error, Result, sys};
use sinew_core::wire::{Join, Nonce, Purpose};
use std::io::{self, Read};
use std::net::{IpAddr, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// The store's queries, since PyTorch 2.2. Numbers in them are in the machine's own byte order.
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3c85_f7ce;

/// The one entry whose name does not depend on the key. It shows a rank that its key is not rank 0's.
const KEY_CHECK: &str = "key-check";

pub(super) fn place(settings: &Settings) -> Result<Place> {
    let (mut host, port) = (required::<String>("MASTER_ADDR")?, required::<u16>("MASTER_PORT")?);
    let (rank, size) = (required("RANK")?, required("WORLD_SIZE")?);
    let has_store = variable("TORCHELASTIC_USE_AGENT_STORE")
        .is_some_and(|used| used.eq_ignore_ascii_case("true"));
    let is_name = host.trim_matches(['[', ']']).parse::<IpAddr>().is_err();
    if !has_store && is_name && required("LOCAL_WORLD_SIZE").is_ok_and(|local: u32| local == size) {
        host = "127.0.0.1".into();
    }
    let address = if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    };
    let job = variable("TORCHELASTIC_RUN_ID").unwrap_or_default();
    let meeting = match size {
        1 => Meeting::Alone,
        _ if has_store => Meeting::Store { address, key: Key::find(settings, &job)? },
        _ => Meeting::at_root(address, &job, settings)?,
    };
    Ok(Place { rank, size, meeting })
}

struct Store {
    socket: Patient,
    patience: Duration,
}

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

impl Store {
    fn connect(address: &str, patience: Duration) -> io::Result<Store> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        let store = Store { socket: Patient::new(socket.into(), patience), patience };
        let validate = [&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat();
        super::patient::say(&store.socket.socket, &validate).map(|()| store)
    }

    fn ask(&mut self, query: u8, before: &[u8], name: &str, after: &[u8]) -> io::Result<()> {
        let name = counted(format!("/sinew/{name}").as_bytes());
        self.socket.allow(self.patience);
        super::patient::say(&self.socket.socket, &[&[query], before, &name, after].concat())
    }

    fn answer<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.socket.read_exact(&mut bytes).map(|()| bytes)
    }

    fn set(&mut self, name: &str, value: &[u8]) -> io::Result<()> {
        self.ask(SET, &[], name, &counted(value))
    }

    /// The first `longest` bytes of the entry, if there is one.
    fn get(&mut self, name: &str, longest: u64) -> io::Result<Option<Vec<u8>>> {
        self.ask(CHECK, &1u64.to_ne_bytes(), name, &[])?;
        if self.answer()? != [0] {
            return Ok(None);
        }
        self.ask(GET, &[], name, &[])?;
        let (length, mut value) = (u64::from_ne_bytes(self.answer()?), Vec::new());
        let mut entry = (&mut self.socket).take(length);
        (&mut entry).take(longest).read_to_end(&mut value)?;
        io::copy(&mut entry, &mut io::sink())?;
        Ok(Some(value))
    }
}

struct Exchange<'a> {
    store: Store,
    round: &'a Round<'a>,
    /// How many exchanges this process has had before. A rank may join more than once.
    number: u32,
    start: Instant,
}

pub(super) fn exchange(address: &str, round: &Round<'_>) -> Result<AddressTable> {
    static EXCHANGES: AtomicU32 = AtomicU32::new(0);
    let (number, start) = (EXCHANGES.fetch_add(1, Ordering::Relaxed), Instant::now());
    let outcome = Store::connect(address, patience(round.settings)).and_then(|store| {
        let mut exchange = Exchange { store, round, number, start };
        if round.rank == 0 { exchange.lead() } else { exchange.follow() }
    });
    outcome.map_err(|error| {
        Error::Join(format!(
            "torchrun's store at {address} failed: {error}; it needs PyTorch 2.2 or later"
        ))
    })?
}

impl Exchange<'_> {
    /// A stranger can neither guess the name of an entry nor write it ahead of us.
    fn name(&self, entry: impl std::fmt::Display) -> String {
        self.round.key.name(&format!("{} {entry}", self.number))
    }

    fn address_table_name(&self, challenge: Nonce) -> String {
        self.name(format_args!("address table {challenge:?}"))
    }

    /// Sleeps for longer the longer it has waited `since`. Returns whether there was time left.
    fn pause(&self, since: Instant) -> bool {
        if self.start.elapsed() >= self.store.patience {
            return false;
        }
        let (least, most) = (Duration::from_millis(1), Duration::from_millis(250));
        std::thread::sleep((since.elapsed() / 4).clamp(least, most));
        true
    }

    /// The address with which `rank` has answered `challenge`, if it has.
    fn address_of(&mut self, rank: usize, challenge: Nonce) -> io::Result<Option<Vec<u8>>> {
        let mut entry = self.store.get(&self.name(rank), Join::MAX as u64)?.unwrap_or_default();
        let body = self.round.key.unseal(Purpose::Join, challenge, &mut entry);
        let join = body.and_then(|(_, body)| Join::parse(body).ok());
        let is_right = |join: &Join<'_>| (join.rank.index(), join.size) == (rank, self.round.size);
        Ok(join.filter(is_right).map(|join| join.address.into()))
    }

    fn lead(&mut self) -> io::Result<Result<AddressTable>> {
        let Round { key, size, address, .. } = *self.round;
        self.store.set(KEY_CHECK, &key.seal(Purpose::Welcome, [0; 16], &[])?.1)?;
        let (mut addresses, mut challenge) = (vec![address.to_vec(); size as usize], [0; 16]);
        // A rank may be restarted while we wait for another, so once all have come, all are asked again.
        for _ in 0..2 {
            challenge = sys::nonce()?;
            let (since, mut missing) = (Instant::now(), Vec::from_iter(1..size as usize));
            loop {
                self.store.set(&self.name("challenge"), &challenge)?;
                for rank in std::mem::take(&mut missing) {
                    match self.address_of(rank, challenge)? {
                        Some(address) => addresses[rank] = address,
                        None => missing.push(rank),
                    }
                }
                if missing.is_empty() {
                    break;
                }
                if !self.pause(since) {
                    return Ok(Err(self.round.absent(&missing, "torchrun's store", true)));
                }
            }
        }
        let address_table =
            AddressTable::of(addresses.iter().map(Vec::as_slice)).map_err(io::Error::other)?;
        let sealed = self.round.seal_address_table(&address_table).map_err(io::Error::other)?;
        self.store.set(&self.address_table_name(challenge), &sealed)?;
        Ok(Ok(address_table))
    }

    fn follow(&mut self) -> io::Result<Result<AddressTable>> {
        let (mut since, mut latest, mut outdated) = (Instant::now(), None, None);
        let mut has_other_key = false;
        loop {
            let posted = self.store.get(&self.name("challenge"), 16)?;
            let posted = posted.and_then(|bytes| Nonce::try_from(bytes).ok());
            if posted.is_some() && posted != latest {
                (latest, since) = (posted, Instant::now());
            }
            if let Some(challenge) = latest.filter(|_| latest != outdated) {
                let (name, longest) =
                    (self.address_table_name(challenge), self.round.longest_address_table());
                let own = self.name(self.round.rank);
                match self.store.get(&name, longest)? {
                    None => self.store.set(&own, &self.round.seal_join(challenge)?.1)?,
                    Some(mut sealed) => match self.round.unseal_address_table(&mut sealed) {
                        Some(address_table) => return Ok(Ok(address_table)),
                        None => outdated = latest,
                    },
                }
            } else if latest.is_none() && !has_other_key && self.is_other_key_posted()? {
                has_other_key = true;
                self.round.log.warn(self.round.other_key("torchrun's store"));
            }
            if !self.pause(since) {
                break;
            }
        }
        if latest.is_none() && has_other_key {
            return Ok(Err(Error::Join(self.round.other_key("torchrun's store"))));
        }
        let mut missing = Vec::new();
        if let Some(challenge) = latest.filter(|_| latest != outdated) {
            for rank in (1..self.round.size).filter(|&rank| rank != self.round.rank) {
                if self.address_of(rank as usize, challenge)?.is_none() {
                    missing.push(rank as usize);
                }
            }
        }
        let missing = if missing.is_empty() { &[0][..] } else { &missing };
        Ok(Err(self.round.absent(missing, "torchrun's store", missing != [0])))
    }

    fn is_other_key_posted(&mut self) -> io::Result<bool> {
        let Some(mut check) = self.store.get(KEY_CHECK, Join::MAX as u64)? else {
            return Ok(false);
        };
        Ok(self.round.key.unseal(Purpose::Welcome, [0; 16], &mut check).is_none())
    }
}

/// Nothing that was written without the key may be believed.
#[cfg(feature = "fuzzing")]
pub(super) fn fuzz(socket: socket2::Socket, round: &Round<'_>) {
    let store = Store { socket: Patient::new(socket, Duration::ZERO), patience: Duration::ZERO };
    let mut exchange = Exchange { store, round, number: 0, start: Instant::now() };
    assert!(!matches!(exchange.follow(), Ok(Ok(_))));
    assert!(!matches!(exchange.lead(), Ok(Ok(_))));
}
