//! Sends UD entries, and loses, doubles and reorders their packets.

use crate::card::{Model, syndrome};
use crate::entry::{self, Vector};
use crate::fabric::{Datagram, End, Frame, SLOT_SHIFT};
use crate::groups::{self, EVERYONE};
use crate::options::OPTIONS;
use crate::requester::announced;
use std::time::Instant;

impl Model {
    pub fn send_datagrams(&mut self, qp: u32) -> Result<(), u8> {
        while let pair = &self.pairs[&qp]
            && announced(pair) > 0
        {
            let entry = entry::decode(pair, pair.consumed)?;
            if entry.length() > OPTIONS.mtu {
                return Err(syndrome::LOCAL_LENGTH);
            }
            let (from, pkey) = (End { card: pair.card, qp }, pair.attributes.pkey);
            let (to, bytes) = (self.aim(pair, &entry), self.gather(pair, &entry)?);
            self.datagrams += 1;
            if self.datagrams == OPTIONS.spoil {
                return Err(syndrome::LOCAL_OPERATION);
            }
            if let Some(Vector { qp, key, gid, .. }) = entry.vector
                && self.up[usize::from(from.card)]
            {
                let (qkey, immediate) = ((key >> 32) as u32, entry.immediate);
                for to in if qp == EVERYONE { self.hearers(gid) } else { Vec::from_iter(to) } {
                    let bytes = bytes.clone();
                    self.transmit(Datagram { from, to, pkey, qkey, immediate, bytes });
                }
            }
            self.succeed(qp, &entry, 0);
        }
        Ok(())
    }

    /// The members that the next packet to a group reaches.
    fn hearers(&mut self, gid: u128) -> Vec<End> {
        let mut members = groups::members(gid);
        let all = members.len();
        self.groups.sent += 1;
        if self.groups.sent > OPTIONS.spare {
            members.retain(|_| fastrand::f64() >= OPTIONS.multicast_drop);
        }
        self.count("multicast-dropped", all - members.len());
        self.count("multicast-delivered", members.len());
        members
    }

    fn transmit(&mut self, datagram: Datagram) {
        let (slot, frame) = (datagram.to.qp >> SLOT_SHIFT, Frame::Datagram(datagram));
        if fastrand::f64() < OPTIONS.drop {
            return self.count("dropped", 1);
        }
        if fastrand::f64() < OPTIONS.duplicate {
            self.count("doubled", 1);
            self.fabric.send(slot, &frame);
        }
        if fastrand::f64() < OPTIONS.reorder && self.delayed.is_none() {
            self.delayed = Some((Instant::now(), slot, frame));
            return self.count("reordered", 1);
        }
        self.fabric.send(slot, &frame);
        if let Some((_, _, overtaken)) = self.delayed.take_if(|delayed| delayed.1 == slot) {
            self.fabric.send(slot, &overtaken);
        }
    }
}
