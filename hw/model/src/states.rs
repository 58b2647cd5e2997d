//! The changes of state that the kernel allows a queue pair, and the attributes that each must and may set.

use crate::card::{Attributes, Kind, Model, State};
use crate::commands::{Outcome, require};
use crate::fabric::End;
use crate::options::OPTIONS;
use crate::uverbs::Modify;
use libc::EINVAL;

const STATE: u32 = 1;
const RIGHTS: u32 = 1 << 3;
const PKEY: u32 = 1 << 4;
const PORT: u32 = 1 << 5;
const QKEY: u32 = 1 << 6;
const PATH: u32 = 1 << 7;
const MTU: u32 = 1 << 8;
/// The time-out, and both counts of retries.
const RETRIES: u32 = 7 << 9;
const RECEIVE_PSN: u32 = 1 << 12;
const READS: u32 = 1 << 13;
const TIMER: u32 = 1 << 15;
const SEND_PSN: u32 = 1 << 16;
const PEER_READS: u32 = 1 << 17;
const PEER: u32 = 1 << 20;

fn masks(kind: Kind, from: State, to: State) -> Option<(u32, u32)> {
    use {Kind::*, State::*};
    Some(match (kind, from, to) {
        (Target(_), Reset, Init) => (RIGHTS | PKEY | PORT, 0),
        (Target(_), Init, Receiving) => (TIMER | PATH | MTU, 0),
        (Target(_), ..) | (_, Reset, Error) => return None,
        (_, _, Reset | Error) => (0, 0),
        (Ud, Reset, Init) => (PKEY | PORT | QKEY, 0),
        (Ud, Init, Receiving) => (0, PKEY | QKEY),
        (Ud, Receiving, Sending) => (SEND_PSN, QKEY),
        (Rc, Reset, Init) => (PKEY | PORT | RIGHTS, 0),
        (Rc, Init, Receiving) => {
            (PATH | MTU | PEER | RECEIVE_PSN | PEER_READS | TIMER, RIGHTS | PKEY)
        }
        (Rc | Initiator, Receiving, Sending) => (RETRIES | SEND_PSN | READS, TIMER),
        (Initiator, Reset, Init) => (PKEY | PORT, 0),
        (Initiator, Init, Receiving) => (MTU, PKEY | PATH),
        _ => return None,
    })
}

impl Model {
    pub fn modify(&mut self, wanted: Modify) -> Outcome<()> {
        let (qp, mask, path) = (wanted.qp, wanted.mask, wanted.path);
        let has = |bit: u32| mask & bit != 0;
        let state = match wanted.state {
            0 => State::Reset,
            1 => State::Init,
            2 => State::Receiving,
            3 => State::Sending,
            6 => State::Error,
            _ => return Err(EINVAL),
        };
        let peer_card = OPTIONS.route(path.lid, path.source.into(), u128::from_be_bytes(path.gid));
        let pkey = OPTIONS.pkeys().get(usize::from(wanted.pkey_index)).copied();
        let pair = self.pairs.get_mut(&qp).ok_or(EINVAL)?;
        let (required, optional) = masks(pair.kind, pair.state, state).ok_or(EINVAL)?;
        require(mask & !optional == required | STATE, EINVAL)?;
        require(!has(PORT) || wanted.port == 1, EINVAL)?;
        require(!has(PATH) || path.port == 1 && (path.is_global != 0 || !OPTIONS.roce), EINVAL)?;
        require(!has(PKEY) || pkey.is_some(), EINVAL)?;
        require(!has(MTU) || (256..=OPTIONS.mtu).contains(&(128 << wanted.mtu.min(6))), EINVAL)?;
        require(!has(READS) || wanted.reads <= 16, EINVAL)?;
        require(!has(PEER_READS) || wanted.peer_reads <= 16, EINVAL)?;
        macro_rules! set {
            ($($bit:ident: $field:ident = $value:expr;)*) => { $(if has($bit) { pair.attributes.$field = $value; })* };
        }
        set! {
            QKEY: qkey = wanted.qkey;
            PKEY: pkey = pkey.unwrap_or(0);
            RIGHTS: rights = wanted.rights;
            PEER: peer = wanted.peer;
            PATH: peer_card = peer_card;
            SEND_PSN: send_psn = wanted.send_psn & 0xff_ffff;
            RECEIVE_PSN: receive_psn = wanted.receive_psn & 0xff_ffff;
            MTU: mtu = wanted.mtu;
            PEER_READS: peer_reads = wanted.peer_reads;
            READS: reads = wanted.reads;
            RETRIES: retries = wanted.retries;
            RETRIES: not_ready_retries = wanted.not_ready_retries;
        }
        pair.state = state;
        if let Attributes { peer, peer_card: Some(card), .. } = pair.attributes
            && (pair.kind, state, OPTIONS.guess) == (Kind::Rc, State::Sending, true)
        {
            self.guesser.known.insert(pair.credentials(End { card, qp: peer }, None));
        }
        if state == State::Reset {
            (pair.consumed, pair.flight, pair.attributes) = Default::default();
            if let Some(own) = &mut pair.own {
                own.consumed = 0;
            }
            if let Some((_, register)) = pair.register {
                // SAFETY: the register is mapped for as long as its context is open.
                unsafe { (register as *mut u8).write_bytes(0, 512) };
            }
        }
        Ok(())
    }
}
