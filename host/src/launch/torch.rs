//! `torchrun`. Its agent usually keeps a key-value store on `MASTER_PORT`, and the ranks meet in
//! that. If it does not, the port is rank 0's.

use super::{Meeting, Patient, Place, absent, patience, required, variable};
use crate::settings::Settings;
use crate::{Error, Result};
use sinew_core::wire::Address;
use std::io::{self, Read};
use std::net::TcpStream;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// The store's queries, since PyTorch 2.2. Numbers in them are in the machine's own byte order.
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3c85_f7ce;

pub(super) fn place() -> Result<Place> {
    let (host, port) = (required::<String>("MASTER_ADDR")?, required::<u16>("MASTER_PORT")?);
    let address = if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    };
    let meeting = match variable("TORCHELASTIC_USE_AGENT_STORE") {
        Some(used) if used.eq_ignore_ascii_case("true") => Meeting::Store(address),
        _ => Meeting::Root { address, job: variable("TORCHELASTIC_RUN_ID").unwrap_or_default() },
    };
    Ok(Place { rank: required("RANK")?, size: required("WORLD_SIZE")?, meeting })
}

struct Store(Patient);

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

impl Store {
    fn ask(&mut self, query: u8, arguments: &[&[u8]]) -> io::Result<()> {
        super::patient::say(&self.0.0, &[&[query], &arguments.concat()[..]].concat())
    }

    fn answer<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn has(&mut self, key: &[u8]) -> io::Result<bool> {
        self.ask(CHECK, &[&1u64.to_ne_bytes(), key])?;
        Ok(self.answer()? == [0])
    }

    fn get(&mut self, key: &[u8]) -> io::Result<Vec<u8>> {
        self.ask(GET, &[key])?;
        let mut value =
            vec![0; u64::from_ne_bytes(self.answer()?).min(Address::MAX as u64) as usize];
        self.0.read_exact(&mut value).map(|()| value)
    }
}

pub(super) fn exchange(
    address: &str,
    rank: u32,
    size: u32,
    own: &[u8],
    settings: &Settings,
) -> Result<Vec<Vec<u8>>> {
    // The store outlives a restart of the ranks, and a rank may join more than once.
    static JOINS: AtomicU32 = AtomicU32::new(0);
    let (life, join) = (
        variable("TORCHELASTIC_RESTART_COUNT").unwrap_or_default(),
        JOINS.fetch_add(1, Ordering::Relaxed),
    );
    let key = |rank: usize| counted(format!("/sinew/{life}/{join}/{rank}").as_bytes());
    let (start, mut missing): (_, Vec<_>) = (Instant::now(), (0..size as usize).collect());
    let mut talk = || -> io::Result<Option<Vec<Vec<u8>>>> {
        let mut store = Store(Patient(TcpStream::connect(address)?.into(), patience(settings)));
        store.0.0.set_tcp_nodelay(true)?;
        store.ask(VALIDATE, &[&MAGIC.to_ne_bytes()])?;
        store.ask(SET, &[&key(rank as usize), &counted(own)])?;
        loop {
            let present = missing
                .iter()
                .map(|&rank| store.has(&key(rank)))
                .collect::<io::Result<Vec<_>>>()?;
            missing =
                missing.iter().zip(present).filter(|rank| !rank.1).map(|rank| *rank.0).collect();
            if missing.is_empty() {
                return (0..size as usize)
                    .map(|rank| store.get(&key(rank)))
                    .collect::<io::Result<_>>()
                    .map(Some);
            }
            if start.elapsed() >= patience(settings) {
                return Ok(None);
            }
            std::thread::sleep(
                (start.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(250)),
            );
        }
    };
    let met = talk().map_err(|error| {
        Error::Join(format!(
            "torchrun's store at {address} failed: {error}; it needs PyTorch 2.2 or later"
        ))
    })?;
    met.ok_or_else(|| absent(&missing, "torchrun's store", settings))
}

#[cfg(feature = "fuzzing")]
pub(super) fn fuzz(socket: socket2::Socket) -> Option<super::Roster> {
    let mut store = Store(Patient(socket, Duration::from_secs(1)));
    super::Roster::of([&store.has(b"key").and_then(|_| store.get(b"key")).ok()?[..]]).ok()
}
