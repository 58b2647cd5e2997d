//! `torchrun`. Its agent usually keeps a key-value store on `MASTER_PORT`, in which rank 0 posts where
//! it listens. If it does not, the port is rank 0's.
//!
//! Anyone can read and write the store, so the address is sealed, under a name that takes the key to
//! work out. An earlier attempt of the job may have left one: calls to it fail until it is replaced.

use crate::environment::{required, variable};
use crate::key::Key;
use crate::socket::TimedSocket;
use sinew_base::sys::accept;
use sinew_base::{Error, Result};
use sinew_core::wire::{NO_CHALLENGE, Purpose, unseal};
use socket2::Socket;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

/// The store's queries, since PyTorch 2.2. Numbers in them are in the machine's own byte order.
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3c85_f7ce;

/// Rank 0 sets this entry last. Its name does not depend on the key.
const POSTED: &str = "posted";
/// How much of an entry is kept.
const LONGEST: u64 = 1024;

/// Only rank 0 and the nodes' leaders connect to it.
pub struct TorchStore {
    /// As `host:port`.
    pub address: String,
    patience: Duration,
    socket: Option<TimedSocket>,
}

/// Where rank 0 is to listen, and the store if there is one.
pub fn root(rank: u32, size: u32, patience: Duration) -> Result<(String, Option<TorchStore>)> {
    let (host, port) = (required::<String>("MASTER_ADDR")?, required::<u16>("MASTER_PORT")?);
    let host = host.trim_matches(['[', ']']);
    let is_one_node = required("LOCAL_WORLD_SIZE").is_ok_and(|local: u32| local == size);
    let on_master = |port: u16| match host.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, port).to_string(),
        Err(_) if is_one_node => format!("127.0.0.1:{port}"),
        Err(_) => format!("{host}:{port}"),
    };
    if !variable("TORCHELASTIC_USE_AGENT_STORE").unwrap_or_default().eq_ignore_ascii_case("true") {
        return Ok((on_master(port), None));
    }
    let address =
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let mut store = TorchStore::new(address, patience);
    if rank != 0 {
        return Ok((on_master(0), Some(store)));
    }
    // Rank 0 may be on another host than the store. All hosts are on the network that leads there.
    let root = match accept::local_address(&store.connect()?.socket).map(|own| own.ip()) {
        _ if is_one_node => "127.0.0.1:0".into(),
        Some(own) if !own.is_loopback() => SocketAddr::new(own, 0).to_string(),
        _ => on_master(0),
    };
    Ok((root, Some(store)))
}

fn failed(error: io::Error) -> Error {
    Error::Join(format!("torchrun's store failed: {error}; it needs PyTorch 2.2 or later"))
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

impl TorchStore {
    pub fn new(address: String, patience: Duration) -> TorchStore {
        TorchStore { address, patience, socket: None }
    }

    fn connect(&mut self) -> Result<&mut TimedSocket> {
        if self.socket.is_none() {
            let unreachable = |error| {
                Error::Join(format!("torchrun's store at {} failed: {error}", self.address))
            };
            let socket = TcpStream::connect(&self.address).map_err(unreachable)?;
            self.open(socket.into())?;
        }
        self.socket().map_err(failed)
    }

    pub fn open(&mut self, socket: Socket) -> Result<()> {
        let _ = socket.set_tcp_nodelay(true);
        let socket = self.socket.insert(TimedSocket::new(socket, self.patience));
        socket.ask(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat()).map_err(failed)
    }

    fn socket(&mut self) -> io::Result<&mut TimedSocket> {
        self.socket.as_mut().ok_or(io::ErrorKind::NotConnected.into())
    }

    pub fn post_root(&mut self, key: &Key, root: &str) -> Result<()> {
        let (_, sealed) =
            key.seal(Purpose::Welcome, NO_CHALLENGE, root.as_bytes()).map_err(failed)?;
        self.ask(&[SET], &key.name("root"), &with_length(&sealed)).map_err(failed)?;
        self.ask(&[SET], POSTED, &with_length(b"1")).map_err(failed)
    }

    /// The address that is posted, and whether there is only one of a rank 0 with another key.
    pub fn find_root(&mut self, key: &Key) -> Result<(Option<String>, bool)> {
        self.connect()?;
        let is_posted = self.has(POSTED).map_err(failed)?;
        let Some(mut sealed) = self.get(&key.name("root")).map_err(failed)? else {
            return Ok((None, is_posted));
        };
        let root = unseal(&key.secret, Purpose::Welcome, NO_CHALLENGE, &mut sealed);
        Ok((root.map(|(_, root)| String::from_utf8_lossy(root).into()), false))
    }

    fn ask(&mut self, query: &[u8], name: &str, value: &[u8]) -> io::Result<()> {
        let name = with_length(format!("/sinew/{name}").as_bytes());
        self.socket()?.ask(&[query, &name, value].concat())
    }

    fn answer<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.socket()?.read_exact(&mut bytes).map(|()| bytes)
    }

    fn has(&mut self, name: &str) -> io::Result<bool> {
        self.ask(&[&[CHECK][..], &1u64.to_ne_bytes()].concat(), name, &[])?;
        Ok(self.answer()? == [0])
    }

    fn get(&mut self, name: &str) -> io::Result<Option<Vec<u8>>> {
        if !self.has(name)? {
            return Ok(None);
        }
        self.ask(&[GET], name, &[])?;
        let (length, mut value) = (u64::from_ne_bytes(self.answer()?), Vec::new());
        let mut entry = self.socket()?.take(length);
        (&mut entry).take(LONGEST).read_to_end(&mut value)?;
        io::copy(&mut entry, &mut io::sink())?;
        Ok(Some(value))
    }
}
