//! What a simulated rank keeps for multicast. Each is a node of its own.

use crate::memory::Metered;
use crate::nic::SimulatedNic;
use crate::node::{MTU, Node};
use crate::options::{Multicast, Options};
use crate::world::Outcome;
use sinew_core::access::{Grant, Key, Rights};
use sinew_core::coll::{Call, Leaders, MAX_RADIX, Run};
use sinew_core::mcast::{self, Channel, Counts, Exchange};
use sinew_core::wire::Label;
use sinew_core::{Nanos, Peer};

#[derive(Default)]
pub(crate) struct MulticastEndpoint {
    peers: Vec<Peer>,
    regions: Vec<Key>,
    exchange: Option<Box<Exchange<Metered>>>,
}

impl MulticastEndpoint {
    pub fn deadline(&self) -> Nanos {
        self.exchange.as_ref().and_then(|exchange| exchange.deadline()).unwrap_or(Nanos::NEVER)
    }

    /// Works on a call that has been handed over, and returns whether it has been given back.
    pub fn advance(
        &mut self,
        options: &Options,
        node: &mut Node,
        run: &mut Run,
        call: &Call<'_>,
        counts: &mut Counts,
    ) -> Outcome {
        let Multicast { concurrency, bucket, depth, zero_copy_from } = options.multicast;
        let (mut settings, key) = (mcast::Options::default(), options.seed);
        (settings.concurrency, settings.bucket) = (concurrency, bucket);
        (settings.depth, settings.zero_copy_from) = (depth, zero_copy_from);
        let limits = settings.limits(MTU - Label::SIZE, u32::MAX);
        if self.peers.is_empty() {
            let nothing = Grant { length: 0, rights: Rights::READ };
            // SAFETY: it has no bytes.
            let region = unsafe { node.engine.register(std::ptr::dangling_mut(), nothing, key) }?;
            // It is each engine's first, so all have the same key.
            self.regions = vec![region; options.ranks as usize];
            self.peers = (0..options.ranks).map(Peer).collect();
            node.nic = SimulatedNic::new(limits);
            node.advance(node.now());
        }
        let patience = Nanos(options.network.latency.0.saturating_mul(10));
        let new = || Box::new(Exchange::new(settings, limits, key, patience));
        let exchange = self.exchange.get_or_insert_with(new);
        exchange.schedule(&call.shape)?;
        let leaders = Leaders { peers: &self.peers, node: call.shape.rank, breadth: MAX_RADIX };
        let (engine, nic, regions) = (&mut node.engine, &mut node.nic, &self.regions);
        let channel = &mut Channel { engine, call, medium: Some(nic), leaders, regions, counts };
        // SAFETY: it is boxed, and its program outlives the node.
        let Some(outcome) = (unsafe { exchange.advance(channel, None) }) else { return Ok(false) };
        run.take_back(outcome);
        Ok(true)
    }
}
