//! Every ordering, loss and duplication of a connection between two peers, up to a bound.
//!
//! Each peer may start by sending the other two messages, so the search covers one side connecting
//! and both at once. A state is reached by replaying its moves on real engines. In every state no
//! message may have come twice or out of order, and from every state a network that behaves must
//! finish the exchange and close the connection.

use crate::node::Node;
use sinew_core::engine::Fault;
use sinew_core::ud::{self, Phase};
use sinew_core::wire::ClosePacket;
use sinew_core::{Nanos, Peer};
use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

/// How much may go wrong on one path.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Bounds {
    /// Datagrams that vanish.
    pub losses: u8,
    /// Datagrams that arrive and stay in flight as well.
    pub duplicates: u8,
    /// Timers that expire while datagrams are still in flight.
    pub timeouts: u8,
    /// Times that peer 0 starts afresh.
    pub restarts: u8,
}

impl std::str::FromStr for Bounds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Bounds, Self::Err> {
        let counts = Vec::from_iter(text.split(',').map(|count| count.trim().parse()));
        let [Ok(losses), Ok(duplicates), Ok(timeouts), Ok(restarts)] = counts[..] else {
            return Err("expected four small numbers, such as 1,1,1,0");
        };
        Ok(Bounds { losses, duplicates, timeouts, restarts })
    }
}

/// The size of a search that found nothing wrong.
#[derive(Clone, Copy, Debug)]
pub struct Explored {
    /// Distinct states.
    pub states: usize,
    /// Moves in the longest path.
    pub depth: usize,
}

#[derive(Clone, Copy, Debug)]
enum Move {
    Start(usize),
    Deliver(usize),
    Duplicate(usize),
    Lose(usize),
    Timeout(usize),
    Restart,
}

struct State {
    nodes: [Node; 2],
    /// Sorted, so that the order in which they were sent does not tell two states apart.
    flight: Vec<(Peer, Box<[u8]>)>,
    started: [bool; 2],
    /// How many messages each has sent, and the tags that each has received, over all its lives.
    sent: [u64; 2],
    received: [Vec<u64>; 2],
    lives: u64,
    left: Bounds,
}

fn node(rank: usize, life: u64, now: Nanos) -> Node {
    Node::new(ud::Options::new(Peer(rank as u32), 2, 7, (life + 1) * 100 + rank as u64), now, None)
}

fn other(rank: usize) -> Peer {
    Peer(1 - rank as u32)
}

impl State {
    fn after(left: Bounds, moves: &[Move]) -> State {
        let nodes = [0, 1].map(|rank| node(rank, 0, Nanos(0)));
        let (flight, started, sent, received) = Default::default();
        let mut state = State { nodes, flight, started, sent, received, lives: 0, left };
        for &step in moves {
            state.play(step);
        }
        state
    }

    /// Each move that is possible now.
    fn moves(&mut self) -> Vec<Move> {
        let (left, flight) = (self.left, &self.flight);
        let distinct = (0..flight.len()).filter(|&at| at == 0 || flight[at] != flight[at - 1]);
        let mut moves = Vec::from_iter((0..2).filter(|&rank| !self.started[rank]).map(Move::Start));
        moves.extend(distinct.clone().map(Move::Deliver));
        moves.extend(distinct.clone().filter(|_| left.duplicates > 0).map(Move::Duplicate));
        moves.extend(distinct.filter(|_| left.losses > 0).map(Move::Lose));
        let timed = (0..2).filter(|&rank| self.nodes[rank].transport().deadline() != Nanos::NEVER);
        moves.extend(timed.filter(|_| left.timeouts > 0).map(Move::Timeout));
        moves.extend((left.restarts > 0 && self.started[0]).then_some(Move::Restart));
        moves
    }

    fn play(&mut self, step: Move) {
        match step {
            Move::Start(rank) => self.start(rank),
            Move::Deliver(at) => self.deliver(at),
            Move::Duplicate(at) => {
                self.left.duplicates -= 1;
                self.flight.insert(at, self.flight[at].clone());
                self.deliver(at);
            }
            Move::Lose(at) => {
                self.left.losses -= 1;
                self.flight.remove(at);
            }
            Move::Timeout(rank) => {
                self.left.timeouts -= 1;
                self.expire(rank);
            }
            Move::Restart => {
                (self.left.restarts, self.lives, self.started[0]) =
                    (self.left.restarts - 1, self.lives + 1, false);
                self.nodes[0] = node(0, self.lives, self.nodes[0].now());
            }
        }
        self.flight.sort();
    }

    fn start(&mut self, rank: usize) {
        self.started[rank] = true;
        for _ in 0..2 {
            self.nodes[rank].send(other(rank), self.sent[rank], vec![1]);
            self.sent[rank] += 1;
        }
        self.run(rank);
    }

    fn deliver(&mut self, at: usize) {
        let (to, datagram) = self.flight.remove(at);
        self.nodes[to.index()].arrive(datagram);
        self.run(to.index());
    }

    fn expire(&mut self, rank: usize) {
        let deadline = self.nodes[rank].transport().deadline();
        self.nodes[rank].advance(deadline);
        self.run(rank);
    }

    fn run(&mut self, rank: usize) {
        self.nodes[rank].settle();
        self.received[rank]
            .extend(std::iter::from_fn(|| self.nodes[rank].receive()).map(|message| message.1));
        self.flight.extend(self.nodes[rank].departures());
    }

    fn fingerprint(&mut self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.flight, self.started, self.sent, &self.received, self.left).hash(&mut hasher);
        for (rank, node) in self.nodes.iter_mut().enumerate() {
            (node.now(), node.fault(other(rank)), node.transport().deadline()).hash(&mut hasher);
            node.transport().fingerprint(other(rank), &mut hasher);
        }
        hasher.finish()
    }

    /// A restart may leave a gap. Nothing may leave a repeat or a reversal.
    fn is_safe(&self) -> bool {
        self.received.iter().all(|tags| match self.lives {
            0 => tags.iter().copied().eq(0..tags.len() as u64),
            _ => tags.is_sorted_by(|a, b| a < b),
        })
    }

    /// Runs on a network that behaves until `done`, if that ever comes.
    fn reaches(&mut self, done: impl Fn(&mut State) -> bool) -> bool {
        for _ in 0..200 {
            match self.flight.is_empty() {
                false => self.deliver(0),
                true if done(self) => return self.is_safe(),
                true => {
                    let deadlines = self.nodes.each_mut().map(|node| node.transport().deadline());
                    self.expire(usize::from(deadlines[1] < deadlines[0]));
                }
            }
        }
        false
    }

    fn can_finish(mut self) -> bool {
        for rank in 0..2 {
            if !self.started[rank] {
                self.start(rank);
            }
        }
        let open = |state: &mut State| {
            (0..2).all(|rank| state.nodes[rank].transport().phase(other(rank)) == Phase::Open)
        };
        if self.lives > 0 {
            // What was sent across the restart may be gone, so it is what follows that must arrive.
            if !self.reaches(open) {
                return false;
            }
            self.start(0);
            self.start(1);
        }
        // Peer 0 closes with its data still in flight, as soon as it has had all of peer 1's.
        let has_all = |state: &State, rank: usize| {
            state.received[rank].last() == Some(&(state.sent[1 - rank] - 1))
        };
        if !self.reaches(|state| has_all(state, 0)) {
            return false;
        }
        self.start(0);
        self.nodes[0].transport().close(Peer(1), ClosePacket::default());
        self.run(0);
        let has_left = |state: &State, rank| {
            state.nodes[1 - rank as usize].fault(Peer(rank)) == Some(Fault::Left)
        };
        self.reaches(|state| has_all(state, 1) && has_left(state, 0) && has_left(state, 1))
    }
}

/// Searches every state within `bounds`. An error gives the moves that lead to the fault.
pub fn explore(bounds: Bounds) -> Result<Explored, String> {
    let (mut seen, mut paths, mut depth) = (HashSet::new(), vec![Vec::new()], 0);
    while let Some(path) = paths.pop() {
        let mut state = State::after(bounds, &path);
        if !seen.insert(state.fingerprint()) {
            continue;
        }
        depth = depth.max(path.len());
        paths.extend(state.moves().into_iter().map(|step| [&path[..], &[step]].concat()));
        if !state.is_safe() {
            let tags = state.received;
            return Err(format!(
                "messages came twice or out of order, as {tags:?}, after {path:?}"
            ));
        }
        if !state.can_finish() {
            return Err(format!("the exchange cannot finish after {path:?}"));
        }
    }
    Ok(Explored { states: seen.len(), depth })
}
