//! Collectives by levels: shared memory through the caches and sockets of each node, and messages among one leader for each.
//!
//! The data is cut into *stripes*. Each goes up to the node's leader in rounds of the team segment, crosses the
//! network, and comes down again in rounds. The next stripe goes up before this one comes down, so while the leader is on
//! the network the rest of its node works on the stripes before and after.
//!
//! So each algorithm has two schedules. All ranks of a node follow that of the rounds. The leader also follows that of
//! the network, which says how far the rounds may go before each of its exchanges.

mod blocks;
mod listed;
mod node;
mod vector;

pub(super) use blocks::Blocks;
pub(super) use listed::Listed;
pub(super) use vector::Vector;

use crate::coll::Shape;
use crate::coll::schedule::{Actions, Algorithm, Network, Provider, Steps, Uses};
use node::Node;

/// How many stripes there are, and how many rounds each takes on its way up and on its way down.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    stripes: u32,
    ups: u32,
    downs: u32,
}

/// Names an implementation of [`Stripes`], whatever call it borrows.
pub(super) trait Stages {
    type Of<'a>: Stripes<'a>;
}

/// What a rank does at each stage of a stripe's way.
pub(super) trait Stripes<'a> {
    fn new(node: Node<'a>) -> Self;
    fn pace(&self) -> Pace;
    fn up(&self, stripe: u32, round: u32, step: &mut dyn Actions);
    /// It has as many steps for each stripe.
    fn across(&self, stripe: u32, steps: &mut Steps<'_>);
    fn down(&self, stripe: u32, round: u32, step: &mut dyn Actions);
    /// The bytes of a slot.
    fn slot_room(&self) -> usize;
    /// The bytes of the leader's scratch.
    fn leader_room(&self) -> usize;
    /// The name of the algorithm among the leaders.
    fn network(&self) -> &'static str;
}

pub(super) const fn algorithm<S: Stages>(name: &'static str, uses: Uses) -> Algorithm {
    let network = const {
        &Network {
            messages: Algorithm {
                provider: Provider::P2p,
                name: "leaders",
                uses: Uses::empty(),
                schedule: network::<S>,
                room: |shape| {
                    let leader = Node::of(shape).filter(Node::leads);
                    leader.map_or(0, |node| S::Of::new(node).leader_room())
                },
                network: None,
            },
            name: |shape| Node::of(shape).map_or("", |node| S::Of::new(node).network()),
        }
    };
    Algorithm {
        provider: Provider::Shm,
        name,
        uses,
        schedule: rounds::<S>,
        room: |shape| Node::of(shape).map_or(0, |node| S::Of::new(node).slot_room()),
        network: Some(network),
    }
}

fn rounds<S: Stages>(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let Some(stages) = Node::of(shape).map(S::Of::new) else { return };
    let Pace { stripes, ups, downs } = stages.pace();
    steps.phase(ups, |round, step| stages.up(0, round, step));
    steps.phase((stripes - 1) * (ups + downs), |number, step| {
        match (number / (ups + downs), number % (ups + downs)) {
            (stripe, round) if round < ups => stages.up(stripe + 1, round, step),
            (stripe, round) => stages.down(stripe, round - ups, step),
        }
    });
    steps.phase(downs, |round, step| stages.down(stripes - 1, round, step));
}

fn network<S: Stages>(shape: &Shape<'_>, steps: &mut Steps<'_>) {
    let Some(stages) = Node::of(shape).map(S::Of::new) else { return };
    let Pace { stripes, ups, downs } = stages.pace();
    steps.once_if(ups > 0, |step| step.rounds(ups));
    steps.repeat(stripes, |stripe, steps| {
        stages.across(stripe, steps);
        steps.once(|step| step.rounds(ups + (stripe + 1) * (ups + downs)));
    });
}
