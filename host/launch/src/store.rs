//! Meeting through a launcher's key-value store.
//!
//! Each rank puts its address there. In a small job each then gets all. In a larger one each gets only where rank 0
//! listens, and the addresses go through the tree. Wherever that fails, the store still has them.

use crate::key::Key;
use crate::rendezvous::Rendezvous;
use crate::root;
use crate::round::Round;
use crate::socket::{listen, local_name};
use sinew_base::sys::{self, accept};
use sinew_base::{AddressTable, Error, Result};
use sinew_core::connection::candidates;
use sinew_core::join::needs_relays;
use sinew_core::wire::{Address, Interface, Nonce};
use socket2::{Socket, Type};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// The tree has this long, and a millisecond for each rank. All have passed the fence, so only a firewall takes longer.
const PATIENCE: Duration = Duration::from_secs(10);

/// A launcher's key-value store, which only the job's ranks can reach.
pub trait KeyValueStore {
    fn put(&mut self, rank: u32, key: &str, value: &[u8]) -> io::Result<()>;
    /// Waits for all ranks, which are going to `get_all`, or else to get little. If that ends with
    /// [`ErrorKind::TimedOut`], later calls hardly wait.
    fn fence(&mut self, get_all: bool) -> io::Result<()>;
    /// What `rank` has put. The error is [`ErrorKind::Other`] if the launcher refuses.
    fn get(&mut self, rank: u32, key: &str) -> io::Result<Vec<u8>>;
    /// From here on the launcher does not take our exit for a crash.
    fn finalize(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A store that has been connected to, with our rank and the job's size.
pub type Client<Store> = (Store, (u32, u32));

pub fn launcher_failed(protocol: &str, error: io::Error) -> Error {
    Error::Join(format!("talking {protocol} to the launcher failed: {error}"))
}

/// What rank 0 posts: a new secret, and its port, or 0 if it listens only on its own machine.
struct Posting(Nonce, u16);

impl Posting {
    fn to_bytes(&self) -> Vec<u8> {
        [&self.0[..], &self.1.to_le_bytes()].concat()
    }

    fn parse(bytes: &[u8]) -> Option<Posting> {
        let (&secret, port) = bytes.split_first_chunk()?;
        Some(Posting(secret, u16::from_le_bytes(port.try_into().ok()?)))
    }

    /// As the rank of address `ours` reaches it.
    fn rendezvous(&self, ours: Address<'_>, root: Address<'_>) -> Rendezvous {
        let key = Key::for_one_job(&self.0);
        if self.1 == 0 {
            return Rendezvous::at(
                vec![local_name(sys::machine::digest(&[key.name("root").as_bytes()]))],
                key,
            );
        }
        let own = ours.interfaces.iter().map(|&interface| (interface, true));
        let found = candidates(own, root.interfaces, ours.header.network == root.header.network);
        let roots = found.iter().map(|it| SocketAddr::new(it.ip, self.1).to_string());
        Rendezvous::at(roots.collect(), key)
    }

    /// Rank 0 listens where its lanes do.
    fn open(round: &Round<'_>) -> io::Result<(Posting, Vec<Socket>)> {
        let own = Address::parse(round.address).map_err(io::Error::other)?;
        let mut listeners = Vec::new();
        if own.header.is_local == 0 {
            let ips = Vec::from_iter(own.interfaces.iter().map(Interface::address));
            listeners = accept::bind_each(&ips, Type::STREAM)?;
            listeners.iter().try_for_each(|listener| listener.listen(i32::MAX))?;
        }
        let posting = Posting(sys::nonce()?, accept::port(&listeners));
        let rendezvous = posting.rendezvous(own, own);
        match posting.1 {
            0 => listeners.push(listen(&rendezvous.roots[0])?),
            _ => listeners.extend(rendezvous.listen_on_node(round)),
        }
        Ok((posting, listeners))
    }
}

pub fn exchange(
    protocol: &str,
    store: &mut dyn KeyValueStore,
    round: &Round<'_>,
) -> Result<AddressTable> {
    // A key can be put only once.
    static EXCHANGES: AtomicU32 = AtomicU32::new(0);
    let key = format!("sinew-{}", EXCHANGES.fetch_add(1, Ordering::Relaxed));
    let (root_key, is_large) = (format!("{key}-root"), needs_relays(round.size));
    let failed = |error| launcher_failed(protocol, error);
    store.put(round.rank, &key, round.address).map_err(failed)?;
    let opened = (is_large && round.rank == 0).then(|| Posting::open(round));
    if let Some(opened) = &opened {
        let posting = opened.as_ref().map_or(vec![0], |opened| opened.0.to_bytes());
        store.put(0, &root_key, &posting).map_err(failed)?;
    }
    store.fence(!is_large).map_err(|error| match error.kind() {
        ErrorKind::TimedOut => {
            let server = format!("this host's {protocol} server");
            Error::Join(round.describe_missing(&missing(store, &key, round), &server))
        }
        _ => failed(error),
    })?;
    let patience = round.patience.min(PATIENCE + Duration::from_millis(round.size.into()));
    let in_tree = &Round { start: Instant::now(), patience, ..*round };
    let outcome = match opened {
        Some(Ok((posting, listeners))) => {
            Some(root::host(listeners, "rank 0", &Key::for_one_job(&posting.0), in_tree))
        }
        Some(Err(error)) => Some(Err(Error::system("listen for the other ranks", error))),
        None if is_large => {
            let [posting, root] = [&root_key, &key].map(|key| store.get(0, key).map_err(failed));
            let (posting, root) = (Posting::parse(&posting?), root?);
            let addresses = Address::parse(round.address).ok().zip(Address::parse(&root).ok());
            let both = posting.zip(addresses);
            both.map(|(posting, (ours, root))| posting.rendezvous(ours, root).exchange(in_tree))
        }
        None => None,
    };
    match outcome {
        Some(Ok(table)) => return Ok(table),
        Some(Err(error)) if round.rank == 0 => round.log.warn(format_args!(
            "the ranks could not meet among themselves, so each asks the launcher for every address, which is slow: {error}"
        )),
        _ => {}
    }
    let all = (0..round.size).map(|rank| store.get(rank, &key)).collect::<io::Result<Vec<_>>>();
    AddressTable::of(all.map_err(failed)?.iter().map(Vec::as_slice))
}

/// The ranks whose addresses the launcher lacks, if it will say before the fence has ended.
fn missing(store: &mut dyn KeyValueStore, key: &str, round: &Round<'_>) -> Vec<usize> {
    let mut missing = Vec::new();
    for rank in 0..round.size {
        match store.get(rank, key).map_err(|error| error.kind()) {
            Ok(_) => {}
            Err(ErrorKind::Other) if rank != round.rank => missing.push(rank as usize),
            Err(_) => return Vec::new(),
        }
    }
    missing
}
