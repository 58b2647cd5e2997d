//! What a card's lanes have sent and dropped.

use super::Card;
use super::connected::{Connected, Counts};
use crate::transport::net::reliable;
use sinew_core::route::Lane;

impl Card {
    /// The lane that UD's traffic is counted under.
    fn datagram_lane(&self) -> Lane {
        let mut open =
            self.context.cards.lanes.iter().filter(|lane| lane.1.is_ok()).map(|lane| lane.0);
        open.clone().find(|lane| !lane.is_connected()).or(open.next()).unwrap_or(Lane::UdVerbs)
    }

    pub fn drops(&self) -> impl Iterator<Item = (Lane, &'static str, u64)> {
        let datagrams = reliable::drops(self.reliable.counters())
            .map(|(reason, count)| (self.datagram_lane(), reason, count));
        datagrams.into_iter().chain(
            self.connected
                .iter()
                .map(|connected| (connected.lane, "stray", connected.counts.strays)),
        )
    }

    pub fn counts(&self) -> impl Iterator<Item = (Lane, String)> {
        let connected = self.connected.iter().map(|Connected { lane, counts: Counts { packets, transfers, redone, strays }, .. }| {
            (*lane, format!("sent {packets} packets; started {transfers} transfers, {redone} of them done again in packets; dropped {strays} strays"))
        });
        connected.chain([(self.datagram_lane(), reliable::counts(self.reliable.counters()))])
    }
}
