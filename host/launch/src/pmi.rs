//! PMI-1, the text protocol of MPICH's and Intel's `mpiexec` and of `srun --mpi=pmi2`.

use crate::environment::{required, variable};
use crate::socket::TimedSocket;
use crate::store::{Client, KeyValueStore, launcher_failed};
use sinew_base::{Error, Result};
use sinew_core::wire::Address;
use socket2::Socket;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::TcpStream;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// Slurm reads a whole command in 1,024 bytes, so a long address goes in parts of this many.
const PART: usize = 300;

pub struct Pmi {
    socket: BufReader<TimedSocket>,
    /// The name of the job's key-value space.
    space: String,
}

/// The value of `name` in a line of `name=value` words.
fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

impl Pmi {
    pub fn connect(patience: Duration) -> Result<Client<Pmi>> {
        static USED: AtomicBool = AtomicBool::new(false);
        if USED.swap(true, Ordering::Relaxed) {
            let reason = "a PMI launcher lets a process join only once; keep the first Job";
            return Err(Error::Join(reason.into()));
        }
        let failed = |error| launcher_failed("PMI", error);
        if variable("PMI_FD").is_none() {
            let id = required("PMI_ID")?;
            let socket = TcpStream::connect(required::<String>("PMI_PORT")?).map_err(failed)?;
            return Pmi::new(socket.into(), patience).introduce(id).map_err(failed);
        }
        let place = (required("PMI_RANK")?, required("PMI_SIZE")?);
        // SAFETY: the launcher left this descriptor for us, and it is only duplicated.
        let inherited = unsafe { BorrowedFd::borrow_raw(required::<u16>("PMI_FD")?.into()) };
        let socket = inherited.try_clone_to_owned().map_err(failed)?;
        Ok((Pmi::new(socket.into(), patience).init().map_err(failed)?, place))
    }

    pub fn new(socket: Socket, patience: Duration) -> Pmi {
        Pmi { socket: BufReader::new(TimedSocket::new(socket, patience)), space: String::new() }
    }

    /// Asks the launcher for our rank and the job's size.
    pub fn introduce(mut self, id: u32) -> io::Result<Client<Pmi>> {
        self.ask(&format!("cmd=initack pmiid={id}"))?;
        let lines = [self.line()?, self.line()?, self.line()?].concat();
        let number = |name| field(&lines, name)?.parse().ok();
        let place = number("rank").zip(number("size")).ok_or(ErrorKind::InvalidData)?;
        Ok((self.init()?, place))
    }

    fn init(mut self) -> io::Result<Pmi> {
        self.ask("cmd=init pmi_version=1 pmi_subversion=1")?;
        self.space = field(&self.ask("cmd=get_my_kvsname")?, "kvsname").unwrap_or_default().into();
        Ok(self)
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match (&mut self.socket).take(8192).read_line(&mut line)? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            _ if field(&line, "rc").is_some_and(|code| code != "0") => {
                Err(io::Error::other(format!("it said {:?}", line.trim())))
            }
            _ => Ok(line),
        }
    }

    /// One write and then its answer: Slurm takes no more than that at a time.
    fn ask(&mut self, command: &str) -> io::Result<String> {
        self.socket.get_mut().ask(format!("{command}\n").as_bytes())?;
        self.line()
    }
}

impl KeyValueStore for Pmi {
    /// A `+` says that another part follows.
    fn put(&mut self, rank: u32, key: &str, value: &[u8]) -> io::Result<()> {
        let put = format!("cmd=put kvsname={} key={key}-{rank}", self.space);
        for (part, bytes) in value.chunks(PART).enumerate() {
            let more = if (part + 1) * PART < value.len() { "+" } else { "" };
            self.ask(&format!("{put}-{part} value={}{more}", hex::encode(bytes)))?;
        }
        Ok(())
    }

    fn fence(&mut self, _: bool) -> io::Result<()> {
        let outcome = self.ask("cmd=barrier_in").map(drop);
        outcome.inspect_err(|_| self.socket.get_mut().patience = Duration::from_secs(1))
    }

    fn get(&mut self, rank: u32, key: &str) -> io::Result<Vec<u8>> {
        let (get, mut text) = (format!("cmd=get kvsname={} key={key}", self.space), String::new());
        for part in 0..=Address::MAX / PART {
            text += field(&self.ask(&format!("{get}-{rank}-{part}"))?, "value").unwrap_or_default();
            if !text.ends_with('+') {
                break;
            }
            text.pop();
        }
        hex::decode(text).map_err(io::Error::other)
    }

    fn finalize(&mut self) -> io::Result<()> {
        self.ask("cmd=finalize").map(drop)
    }
}
