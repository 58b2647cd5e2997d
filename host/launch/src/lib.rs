//! Finds this process's place in its job, and every rank's address.
//!
//! The ranks meet in a tree under rank 0, which PMI and PMIx tell them of through the launcher's key-value
//! store. The crate opens no lane, and is not part of the released interface.

#![allow(missing_docs, reason = "only Sinew's own crates use it")]

mod callers;
mod environment;
#[cfg(feature = "fuzzing")]
mod fuzz;
mod key;
mod local_rank;
pub mod notes;
mod parent;
mod pmi;
mod pmix;
mod rendezvous;
mod root;
mod round;
mod slurm;
mod socket;
mod store;
mod torch;

pub use environment::{
    foreign_rank, foreign_size, is_mpi_on_one_node, ranks_on_node, set_mpi_size,
};
#[cfg(feature = "fuzzing")]
pub use fuzz::fuzz;
pub use local_rank::local_rank;

use environment::{MAX_RANKS, is_on_one_node, is_slurm_task, required, variable};
use pmi::Pmi;
use pmix::Pmix;
use rendezvous::Rendezvous;
use round::{Round, patience};
use sinew_base::logging::Log;
use sinew_base::settings::Settings;
use sinew_base::{AddressTable, Error, Result};
use sinew_core::config;
use std::time::Instant;
use store::{Client, KeyValueStore, launcher_failed};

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
    AtRoot(Box<Rendezvous>),
    /// With the name of its protocol.
    InStore(&'static str, Box<dyn KeyValueStore>),
}

/// Whether the job is known to span nodes. What such a launcher says is not about a job inside its own.
pub fn is_spread(settings: &Settings) -> bool {
    let is_nested = matches!(Launcher::find(settings), Some(Launcher::Plain | Launcher::Torch));
    !is_nested && is_on_one_node() == Some(false)
}

impl Launcher {
    /// Launchers nest, and each passes its variables on, so the innermost is looked for first.
    pub fn find(settings: &Settings) -> Option<Launcher> {
        let set = |names: &[&str]| names.iter().all(|name| variable(name).is_some());
        let torch = set(&["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]);
        let plain = settings.count(&config::RANK).or(settings.count(&config::SIZE));
        let signs = [
            (Launcher::Plain, plain.is_some()),
            (Launcher::Torch, torch && set(&["TORCHELASTIC_RUN_ID"])),
            (Launcher::Pmix, set(&["PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK"])),
            (Launcher::Pmi, set(&["PMI_FD"]) || set(&["PMI_PORT", "PMI_ID"])),
            (Launcher::Pmix, set(&["PMIX_NAMESPACE", "PMIX_RANK"])),
            (Launcher::Torch, torch),
            (Launcher::Slurm, is_slurm_task()),
        ];
        signs.into_iter().find(|sign| sign.1).map(|sign| sign.0)
    }

    pub fn place(self, settings: &Settings) -> Result<Place> {
        let patience = patience(settings);
        let (rank, size) = match self {
            Launcher::Plain => plain_place(settings)?,
            Launcher::Torch => (required("RANK")?, required("WORLD_SIZE")?),
            Launcher::Slurm => (required("SLURM_PROCID")?, required("SLURM_STEP_NUM_TASKS")?),
            Launcher::Pmi => return Place::in_store("PMI", Pmi::connect(patience)?),
            Launcher::Pmix => return Place::in_store("PMIx", Pmix::connect(patience)?),
        };
        let place = Place::given(rank, size)?;
        let rendezvous = match self {
            _ if size == 1 => return Ok(place),
            Launcher::Torch => {
                let (root, store) = torch::root(rank, size, patience)?;
                let job = variable("TORCHELASTIC_RUN_ID").unwrap_or_default();
                Rendezvous::new(&root, &job, store, settings)?
            }
            Launcher::Slurm => slurm::rendezvous(settings)?,
            _ => {
                let root = settings.text(&config::ROOT).ok_or_else(|| not_set(&config::ROOT))?;
                Rendezvous::new(root, "", None, settings)?
            }
        };
        Ok(Place { meeting: Meeting::AtRoot(rendezvous.into()), ..place })
    }
}

fn not_set(missing: &config::Setting) -> Error {
    let advice = "set SINEW_RANK, SINEW_SIZE and SINEW_ROOT together, or none of them";
    Error::Join(format!("{} is not set; {advice}", missing.name))
}

fn plain_place(settings: &Settings) -> Result<(u32, u32)> {
    let rank = settings.count(&config::RANK).ok_or_else(|| not_set(&config::RANK))?;
    let size = settings.count(&config::SIZE).ok_or_else(|| not_set(&config::SIZE))?;
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(settings.entry(&config::SIZE).refuse(format!("expected 1 to {MAX_RANKS}")));
    }
    if rank >= size {
        let problem = format!("a job of {size} has ranks 0 to {}", size - 1);
        return Err(settings.entry(&config::RANK).refuse(problem));
    }
    Ok((rank, size))
}

impl Place {
    pub const ALONE: Place = Place { rank: 0, size: 1, meeting: Meeting::Alone };

    /// For a caller that exchanges the addresses itself.
    pub fn given(rank: u32, size: u32) -> Result<Place> {
        if rank >= size || size > MAX_RANKS {
            let problem = format!("the launcher says that this is rank {rank} of {size}");
            return Err(Error::Join(problem));
        }
        Ok(Place { rank, size, meeting: Meeting::Alone })
    }

    fn in_store(name: &'static str, client: Client<impl KeyValueStore + 'static>) -> Result<Place> {
        let (store, (rank, size)) = client;
        Ok(Place { meeting: Meeting::InStore(name, Box::new(store)), ..Place::given(rank, size)? })
    }

    /// Gives everyone our address, which has this rank and size in it, and returns everyone's.
    /// All ranks may do so again.
    pub fn exchange(
        &mut self,
        address: &[u8],
        settings: &Settings,
        log: &Log,
    ) -> Result<AddressTable> {
        let (rank, size, start) = (self.rank, self.size, Instant::now());
        let round =
            Round { rank, size, address, settings, log, start, patience: patience(settings) };
        match &mut self.meeting {
            Meeting::Alone => AddressTable::of([address]),
            Meeting::AtRoot(rendezvous) => rendezvous.exchange(&round),
            Meeting::InStore(protocol, store) => store::exchange(protocol, &mut **store, &round),
        }
    }

    /// Tells the launcher that there are no more exchanges.
    pub fn finish(self) -> Result<()> {
        let Meeting::InStore(protocol, mut store) = self.meeting else { return Ok(()) };
        store.finalize().map_err(|error| launcher_failed(protocol, error))
    }
}
