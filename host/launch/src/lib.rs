//! Finds this process's place in its job, and every rank's address.
//!
//! It speaks PMI, PMIx, Slurm and torchrun, and has a meeting of its own at rank 0. It opens no lane, and
//! is not part of the released interface.

#![allow(missing_docs, reason = "only Sinew's own crates use it")]

mod key;
mod patient;
mod pmi;
mod pmix;
mod rendezvous;
mod round;
mod slurm;
mod torch;

use sinew_base::AddressTable;

use key::Key;
use patient::Patient;
use round::Round;
use sinew_base::logging::Log;
use sinew_base::settings::Settings;
use sinew_base::{Error, Result};
use sinew_core::config;
use std::time::Duration;

const MAX_RANKS: u32 = 1 << 24;

/// What started this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    Plain,
    Torch,
    Pmix,
    Pmi,
    Slurm,
}

/// Where a process stands, and how it meets the others.
pub struct Place {
    pub rank: u32,
    pub size: u32,
    meeting: Meeting,
}

enum Meeting {
    Alone,
    /// At rank 0.
    Root {
        address: String,
        key: Key,
    },
    /// In torchrun's store.
    Store {
        address: String,
        key: Key,
    },
    Pmi(pmi::Client),
    Pmix(pmix::Client),
}

impl Meeting {
    /// At `address`, unless `SINEW_ROOT` gives another. `job` tells this job from the user's others.
    fn at_root(address: String, job: &str, settings: &Settings) -> Result<Meeting> {
        let address = settings.text(&config::ROOT).map_or(address, String::from);
        let key = match address.starts_with('@') {
            true => Key::among_own_processes(settings, job)?,
            false => Key::find(settings, job)?,
        };
        Ok(Meeting::Root { address, key })
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// A variable that the launcher must have set.
fn required<T: std::str::FromStr>(name: &str) -> Result<T> {
    let value =
        variable(name).ok_or_else(|| Error::Join(format!("the launcher did not set {name}")))?;
    value.parse().map_err(|_| Error::setting(name.into(), value, "expected a whole number".into()))
}

fn first_of<T: std::str::FromStr>(names: &[&str]) -> Option<T> {
    names.iter().find_map(|name| variable(name)?.parse().ok())
}

/// This process's rank in a job that another library has joined, if its launcher says.
pub fn foreign_rank() -> Option<u32> {
    first_of(&["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"])
}

/// How many ranks that job has.
pub fn foreign_size() -> Option<usize> {
    first_of(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
        .filter(|ranks| (1..=MAX_RANKS as usize).contains(ranks))
}

/// How many ranks of that job are on this node.
pub fn ranks_on_node() -> Option<usize> {
    first_of(&["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"])
        .filter(|ranks| (1..=MAX_RANKS as usize).contains(ranks))
}

/// Whether all ranks of the job are on one node, if an MPI's launcher or Slurm says.
fn is_on_one_node() -> Option<bool> {
    // `mpirun` may start its daemons as a step of Slurm's, whose variables then describe those.
    match ranks_on_node() {
        Some(local) => Some(local == first_of::<usize>(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])?),
        None => slurm::is_on_one_node(),
    }
}

/// Whether the job is known to span nodes. What such a launcher says is not about a job inside its own.
pub fn is_spread(settings: &Settings) -> bool {
    let is_nested = matches!(Launcher::find(settings), Some(Launcher::Plain | Launcher::Torch));
    !is_nested && is_on_one_node() == Some(false)
}

static MPI_SIZE: std::sync::OnceLock<usize> = std::sync::OnceLock::new();

/// The MPI in this process says how many ranks its job has. It knows that even with no launcher.
pub fn set_mpi_size(ranks: usize) {
    MPI_SIZE.get_or_init(|| ranks);
}

/// Whether this process is a rank of a job that another library has joined.
pub fn is_foreign_rank() -> bool {
    MPI_SIZE.get().is_some() || foreign_rank().is_some()
}

/// Whether this is a rank of an MPI job on one node. A lone task of Slurm's may be any server.
pub fn is_mpi_on_one_node() -> bool {
    if MPI_SIZE.get() == Some(&ranks_on_node().unwrap_or(1)) {
        return true;
    }
    let has_pmi = ["PMI_RANK", "PMIX_RANK"].into_iter().any(|name| variable(name).is_some());
    let has_tasks = first_of::<u32>(&["SLURM_STEP_NUM_TASKS"]).is_some_and(|tasks| tasks > 1);
    is_on_one_node() == Some(true) && (ranks_on_node().is_some() || has_pmi && has_tasks)
}

/// The time-out, cut to what a socket takes.
fn patience(settings: &Settings) -> Duration {
    Duration::from_nanos(settings.timeout().0)
        .clamp(Duration::from_millis(1), Duration::from_secs(i32::MAX as u64))
}

/// The error for ranks that never came.
fn absent(missing: &[usize], from: &str, settings: &Settings) -> Error {
    let runs = missing.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let mut runs: Vec<_> = runs.take(33).collect();
    if let Some(last) = runs.get_mut(32) {
        *last = format!("and more, {} in all,", missing.len());
    }
    let who = match missing.len() {
        0 => "some rank (the launcher does not say which)".into(),
        1 => format!("rank {}", runs[0]),
        _ => format!("ranks {}", runs.join(", ")),
    };
    let timeout = settings.entry(&config::TIMEOUT);
    Error::Join(format!(
        "{who} did not reach {from} within {timeout}; check that every rank started, or raise the time-out"
    ))
}

impl Launcher {
    /// Launchers nest, and each passes its variables on, so the innermost is looked for first.
    pub fn find(settings: &Settings) -> Option<Launcher> {
        let set = |names: &[&str]| names.iter().all(|name| variable(name).is_some());
        let torch = set(&["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]);
        let signs = [
            (
                Launcher::Plain,
                settings.count(&config::RANK).or(settings.count(&config::SIZE)).is_some(),
            ),
            (Launcher::Torch, torch && set(&["TORCHELASTIC_RUN_ID"])),
            (Launcher::Pmix, set(&["PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK"])),
            (Launcher::Pmi, set(&["PMI_FD"]) || set(&["PMI_PORT", "PMI_ID"])),
            (Launcher::Pmix, set(&["PMIX_NAMESPACE", "PMIX_RANK"])),
            (Launcher::Torch, torch),
            (Launcher::Slurm, slurm::is_task()),
        ];
        signs.into_iter().find(|sign| sign.1).map(|sign| sign.0)
    }

    pub fn place(self, settings: &Settings) -> Result<Place> {
        let place = match self {
            Launcher::Plain => plain(settings)?,
            Launcher::Torch => torch::place(settings)?,
            Launcher::Pmix => pmix::place()?,
            Launcher::Pmi => pmi::place(settings)?,
            Launcher::Slurm => slurm::place(settings)?,
        };
        Place::given(place.rank, place.size).map(|_| place)
    }
}

fn plain(settings: &Settings) -> Result<Place> {
    let incomplete = |missing: &config::Setting| {
        Error::Join(format!(
            "{} is not set; set SINEW_RANK, SINEW_SIZE and SINEW_ROOT together, or none of them",
            missing.name
        ))
    };
    let rank = settings.count(&config::RANK).ok_or_else(|| incomplete(&config::RANK))?;
    let size = settings.count(&config::SIZE).ok_or_else(|| incomplete(&config::SIZE))?;
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(settings.entry(&config::SIZE).refuse(format!("expected 1 to {MAX_RANKS}")));
    }
    if rank >= size {
        return Err(settings
            .entry(&config::RANK)
            .refuse(format!("a job of {size} has ranks 0 to {}", size - 1)));
    }
    match settings.text(&config::ROOT) {
        _ if size == 1 => Ok(Place::ALONE),
        Some(root) => {
            Ok(Place { rank, size, meeting: Meeting::at_root(root.into(), "", settings)? })
        }
        None => Err(incomplete(&config::ROOT)),
    }
}

impl Place {
    pub const ALONE: Place = Place { rank: 0, size: 1, meeting: Meeting::Alone };

    /// For a caller that exchanges the addresses itself.
    pub fn given(rank: u32, size: u32) -> Result<Place> {
        match rank < size && size <= MAX_RANKS {
            true => Ok(Place { rank, size, meeting: Meeting::Alone }),
            false => {
                Err(Error::Join(format!("the launcher says that this is rank {rank} of {size}")))
            }
        }
    }

    /// Gives everyone our address, and returns everyone's. All ranks may do so again.
    pub fn exchange(
        &mut self,
        address: &[u8],
        settings: &Settings,
        log: &Log,
    ) -> Result<AddressTable> {
        let (rank, size) = (self.rank, self.size);
        let round = |key| Round { rank, size, address, key, settings, log };
        let addresses = match &mut self.meeting {
            Meeting::Pmi(client) => client.exchange(rank, size, address, settings)?,
            Meeting::Pmix(client) => client.exchange(size, address, settings)?,
            Meeting::Root { address, key } => return rendezvous::meet(address, &round(key)),
            Meeting::Store { address, key } => return torch::exchange(address, &round(key)),
            Meeting::Alone => vec![address.to_vec()],
        };
        AddressTable::of(addresses.iter().map(Vec::as_slice))
    }

    /// Tells the launcher that there are no more exchanges.
    pub fn finish(self) -> Result<()> {
        if let Meeting::Pmi(client) = self.meeting { client.finalize() } else { Ok(()) }
    }
}

/// Has one of the clients listen to `socket`, which has said `said`.
#[cfg(feature = "fuzzing")]
pub fn fuzz(who: u8, socket: socket2::Socket, said: &[u8]) {
    static SETTINGS: std::sync::LazyLock<Settings> =
        std::sync::LazyLock::new(|| Settings::load(&[("LOG_LEVEL".into(), "off".into())]).unwrap());
    let (settings, key) = (&*SETTINGS, &Key::new("secret", "", None));
    let log = &Log::open(settings).unwrap();
    let round = Round { rank: 1, size: 3, address: &[0; 40], key, settings, log };
    let address_table = match who % 6 {
        0 => pmi::fuzz(socket, settings),
        1 => return torch::fuzz(socket, &round),
        2 | 3 => return rendezvous::fuzz(socket, who % 6 == 2, &round, said),
        4 => AddressTable::parse(said.into()).ok(),
        _ => return drop(slurm::first_host(&String::from_utf8_lossy(said))),
    };
    address_table.inspect(|address_table| {
        assert_eq!(address_table.oversubscribed().len(), address_table.len())
    });
}
