//! How the ranks of a job meet: who calls whom, and who gets a rank.
//!
//! They form a tree under rank 0. A node's ranks call its leader, and the leaders call each other. Each passes its
//! subtree's claims up in [batches](Batch), rank 0 gives out the ranks ([`Members`]), and the address table comes back
//! down. Where the listeners' names are known in advance, a caller starts at its [parent](ancestors). Elsewhere it
//! starts at the top, and is [sent further down](Children).
//!
//! Only what was sealed with the job's key comes this far.

mod members;
mod tree;

pub use members::{Member, Members, Refusal};
pub use tree::{Batch, Children, FANOUT, ancestors, ancestors_due, has_children, needs_relays};
