//! The queues of an mlx5 card, used with no library in between.
//!
//! Each is made from the addresses that `mlx5dv_init_obj` gives, and keeps its own counters. None reads
//! back anything that the card can write, but for completion entries. None allocates.

mod bus;
mod completions;
mod doorbell;
mod jobs;
mod receives;
mod sends;

pub use bus::{Record, Register};
pub use completions::{CompletionRing, decode};
pub use doorbell::Doorbell;
pub use jobs::Job;
pub use receives::{ReceiveEntry, ReceiveRing};
pub use sends::{SHORT, SendRing};

/// Whether this processor's barriers are known.
pub const SUPPORTED: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
