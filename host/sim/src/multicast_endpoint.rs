//! What a simulated rank keeps for multicast. Each is a node of its own.

use crate::node::MTU;
use crate::{Node, Options, SimulatedNic};
use sinew_core::access::{Grant, Key, Rights};
use sinew_core::coll::{Call, Leaders, MAX_RADIX, Run};
use sinew_core::mcast::{self, Channel, Counts, Exchange, Limits, Receiver};
use sinew_core::wire::Label;
use sinew_core::{Nanos, Peer};

pub(crate) struct MulticastEndpoint {
    options: mcast::Options,
    limits: Limits,
    key: u64,
    patience: Nanos,
    peers: Vec<Peer>,
    regions: Vec<Key>,
    room: Vec<u64>,
    exchange: Option<Box<Exchange>>,
    pub counts: Counts,
}

impl MulticastEndpoint {
    pub fn new(options: &Options) -> MulticastEndpoint {
        MulticastEndpoint {
            options: options.multicast,
            limits: options.multicast.limits(MTU - Label::SIZE, u32::MAX),
            key: options.seed,
            patience: Nanos(options.network.latency.0.saturating_mul(10)),
            peers: (0..options.ranks).map(Peer).collect(),
            regions: Vec::new(),
            room: Vec::new(),
            exchange: None,
            counts: Counts::default(),
        }
    }

    pub fn deadline(&self) -> Nanos {
        self.exchange
            .as_ref()
            .and_then(|exchange| exchange.deadline(self.patience))
            .unwrap_or(Nanos::NEVER)
    }

    /// Works on what `run` has handed over, and returns whether it has been given back.
    pub fn advance(
        &mut self,
        node: &mut Node,
        run: &mut Run,
        call: &Call<'_>,
    ) -> Result<bool, String> {
        if self.regions.is_empty() {
            let nothing = Grant { length: 0, rights: Rights::READ };
            // SAFETY: it has no bytes.
            let region =
                unsafe { node.engine.register(std::ptr::dangling_mut(), nothing, self.key) };
            // It is each engine's first, so all have the same key.
            self.regions = vec![region.map_err(|full| full.to_string())?; self.peers.len()];
            node.nic = SimulatedNic::new(self.limits);
            node.advance(node.now());
        }
        let exchange = match &mut self.exchange {
            Some(exchange) => exchange,
            idle => {
                let schedule = self
                    .options
                    .schedule(&call.shape, self.limits)
                    .map_err(|why| why.to_string())?;
                self.room.resize(Receiver::room(&schedule), 0);
                idle.insert(Box::new(Exchange::new(schedule)))
            }
        };
        let channel = &mut Channel {
            medium: Some(&mut node.nic),
            leaders: Leaders { peers: &self.peers, node: call.shape.rank, breadth: MAX_RADIX },
            regions: &self.regions,
            key: self.key,
            patience: self.patience,
            room: &mut self.room,
        };
        // SAFETY: it is boxed until it has ended, and its program outlives the node.
        let Some(outcome) = (unsafe { exchange.advance(&mut node.engine, call, channel) }) else {
            return Ok(false);
        };
        self.counts += exchange.counts();
        self.exchange = None;
        run.take_back(outcome);
        Ok(true)
    }
}
