//! PMI-1, the text protocol of MPICH's and Intel's `mpiexec` and of `srun --mpi=pmi2`.

use crate::{Meeting, Patient, Place, absent, patience, required, variable};
use sinew_base::settings::Settings;
use sinew_base::{Error, Result};
use socket2::Socket;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// Slurm reads a whole command in 1,024 bytes, so a long address goes in parts of this many.
const PART: usize = 300;

pub(super) struct Client {
    socket: BufReader<Patient>,
    /// How long each answer is waited for.
    patience: Duration,
    /// How many exchanges there have been. A key can be put only once.
    round: u32,
}

fn failed(error: io::Error) -> Error {
    Error::Join(format!("talking PMI to the launcher failed: {error}"))
}

/// The value of `name` in a line of `name=value` words.
fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

pub(super) fn place(settings: &Settings) -> Result<Place> {
    static USED: AtomicBool = AtomicBool::new(false);
    if USED.swap(true, Ordering::Relaxed) {
        return Err(Error::Join(
            "a PMI launcher lets a process join only once; keep the first Job".into(),
        ));
    }
    let inherited = variable("PMI_FD").is_some();
    let socket = if inherited {
        let file = required::<u16>("PMI_FD")?;
        // SAFETY: the launcher left this descriptor for us, and it is only duplicated.
        unsafe { BorrowedFd::borrow_raw(file.into()) }.try_clone_to_owned().map(Socket::from)
    } else {
        std::net::TcpStream::connect(required::<String>("PMI_PORT")?).map(Socket::from)
    };
    let mut client = Client::new(socket.map_err(failed)?, patience(settings));
    let (rank, size) = if inherited {
        (required("PMI_RANK")?, required("PMI_SIZE")?)
    } else {
        client.introduce(required("PMI_ID")?).map_err(failed)?
    };
    client.ask("cmd=init pmi_version=1 pmi_subversion=1").map_err(failed)?;
    Ok(Place { rank, size, meeting: Meeting::Pmi(client) })
}

impl Client {
    fn new(socket: Socket, patience: Duration) -> Client {
        Client { socket: BufReader::new(Patient::new(socket, patience)), patience, round: 0 }
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.socket.get_mut().allow(self.patience);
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
        super::patient::say(&self.socket.get_ref().socket, format!("{command}\n").as_bytes())?;
        self.line()
    }

    fn introduce(&mut self, id: u32) -> io::Result<(u32, u32)> {
        self.ask(&format!("cmd=initack pmiid={id}"))?;
        let lines = [self.line()?, self.line()?, self.line()?].concat();
        let number = |name| field(&lines, name)?.parse().ok();
        number("rank").zip(number("size")).ok_or(ErrorKind::InvalidData.into())
    }

    pub fn exchange(
        &mut self,
        rank: u32,
        size: u32,
        own: &[u8],
        settings: &Settings,
    ) -> Result<Vec<Vec<u8>>> {
        self.round += 1;
        let round = self.round;
        let answer = self.ask("cmd=get_my_kvsname").map_err(failed)?;
        let space = field(&answer, "kvsname").unwrap_or_default();
        // A `+` says that another part follows.
        for (part, bytes) in own.chunks(PART).enumerate() {
            let (text, more): (String, _) = (super::hex(bytes), (part + 1) * PART < own.len());
            self.ask(&format!(
                "cmd=put kvsname={space} key=sinew-{round}-{rank}-{part} value={text}{}",
                if more { "+" } else { "" }
            ))
            .map_err(failed)?;
        }
        self.ask("cmd=barrier_in").map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => {
                absent(&self.missing(space, rank, size), "this host's PMI server", settings)
            }
            _ => failed(error),
        })?;
        (0..size).map(|rank| self.fetch(space, rank)).collect::<io::Result<_>>().map_err(failed)
    }

    /// From here on the launcher does not take our exit for a crash.
    pub fn finalize(mut self) -> Result<()> {
        self.ask("cmd=finalize").map(drop).map_err(failed)
    }

    /// The ranks whose addresses the launcher lacks, if it will say before the barrier has ended.
    fn missing(&mut self, space: &str, me: u32, size: u32) -> Vec<usize> {
        self.patience = Duration::from_secs(1);
        let mut missing = Vec::new();
        for rank in 0..size {
            match self.fetch(space, rank) {
                Ok(_) => {}
                Err(error) if rank == me || error.kind() != ErrorKind::Other => return Vec::new(),
                Err(_) => missing.push(rank as usize),
            }
        }
        missing
    }

    fn fetch(&mut self, space: &str, rank: u32) -> io::Result<Vec<u8>> {
        let (mut address, round) = (Vec::new(), self.round);
        for part in 0..=sinew_core::wire::Address::MAX / PART {
            let answer =
                self.ask(&format!("cmd=get kvsname={space} key=sinew-{round}-{rank}-{part}"))?;
            let text = field(&answer, "value").unwrap_or_default();
            address.extend(
                (0..text.len() / 2)
                    .filter_map(|at| u8::from_str_radix(text.get(2 * at..2 * at + 2)?, 16).ok()),
            );
            if !text.ends_with('+') {
                break;
            }
        }
        Ok(address)
    }
}

#[cfg(feature = "fuzzing")]
pub(super) fn fuzz(socket: Socket, settings: &Settings) -> Option<super::AddressTable> {
    let mut client = Client::new(socket, patience(settings));
    let (rank, size) = client.introduce(0).unwrap_or((0, 2));
    super::AddressTable::of(
        client.exchange(rank, size.min(9), &[0; 40], settings).ok()?.iter().map(Vec::as_slice),
    )
    .ok()
}
