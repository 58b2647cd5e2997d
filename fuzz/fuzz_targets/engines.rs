//! Two engines send, receive, cancel, lend, flush, fence and give up in any order, beside a model that is two lists.
#![no_main]

#[path = "../../core-nostd/tests/common/mod.rs"]
mod common;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use sinew_core::access::{Atomic, Denial, Grant, Rights};
use sinew_core::engine::{Ask, End, Engine, Flush, Mode};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::{Context, Nanos, Peer};

#[derive(Arbitrary, Debug)]
enum Step {
    Send {
        tag: u8,
        length: u16,
        is_synchronous: bool,
    },
    Receive {
        tag: u8,
        mask: u8,
        length: u16,
        is_from_any: bool,
        /// It first tries to take a message straight from the lane.
        is_direct: bool,
    },
    /// One engine runs alone for a moment, which changes nothing in the model.
    Turn(bool),
    CancelReceive(u8),
    CancelSend(u8),
    /// The receiver has waited for a second, which changes nothing in the model.
    Lend,
    /// The youngest matched receive is given up and started again, if no other waits.
    Restart,
    /// Adds 1 to the receiver's word, or to one beyond its region.
    Add {
        is_refused: bool,
    },
    Flush(u8),
    /// It only delays, which changes nothing in the model.
    Fence,
}

/// An operation, its tag and mask, and its buffer.
struct Operation(Handle, u64, u64, Vec<u8>);

/// What goes one way.
#[derive(Default)]
struct Model {
    sends: Vec<Operation>,
    receives: Vec<Operation>,
    pairs: Vec<(Operation, Operation)>,
    /// The additions that the receiver is to do, and whether it is to refuse any.
    added: u64,
    has_refusal: bool,
    /// Each with the additions that came before it.
    flushes: Vec<(Handle, u64)>,
    was_told: bool,
}

impl Model {
    /// A flush ends only after the additions before it, and fails only if one was refused.
    fn take_flushes(&mut self, engine: &mut Engine<common::Queues, common::Heap>, word: u64) {
        self.flushes.retain(|&(flush, added)| {
            let Some(ended) = engine.take(flush) else { return true };
            let is_told = self.has_refusal && ended.end == End::Denied(Denial::Bounds);
            assert!(word >= added && (ended.end == End::Done || is_told));
            self.was_told |= is_told;
            false
        });
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<(bool, Step)>)| {
    let mut models = [Model::default(), Model::default()];
    let mut given_up = Vec::new();
    let mut cluster = <common::Cluster>::new(2, 1 + usize::from(input.0 % 8), 1024);
    let mut words = [0u64; 2];
    let words = words.as_mut_ptr();
    let grant = Grant { length: 8, rights: Rights::all() };
    // SAFETY: here and below, the words are used only through this pointer, and outlive the engines' last turn.
    let keys = [0, 1].map(|at| unsafe { cluster.0[at].register(words.add(at).cast(), grant, 7) });
    // SAFETY: as above.
    let word = |at: usize| unsafe { *words.add(at) };
    for (number, (side, step)) in input.1.into_iter().enumerate() {
        let (from, to) = (usize::from(side), usize::from(!side));
        let (Model { sends, receives, pairs, added, has_refusal, flushes, .. }, fits) =
            (&mut models[from], |send: &Operation, receive: &Operation| {
                (send.1 ^ receive.1) & receive.2 == 0
            });
        match step {
            Step::Send { tag, length, is_synchronous } => {
                let (data, mode) = (
                    common::bytes(number as u64, usize::from(length % 700)),
                    if is_synchronous { Mode::Synchronous } else { Mode::Standard },
                );
                // SAFETY: here and below, the model keeps the vector for longer than the engines live.
                let buffer = unsafe { SendBuffer::new(data.as_ptr(), data.len()) };
                let send = Operation(
                    cluster.0[from]
                        .send(Peer(to as u32), Context(0), tag.into(), buffer, mode)
                        .unwrap(),
                    tag.into(),
                    0,
                    data,
                );
                match receives.iter().position(|receive| fits(&send, receive)) {
                    Some(place) => pairs.push((send, receives.remove(place))),
                    None => sends.push(send),
                }
            }
            Step::Receive { tag, mask, length, is_from_any, is_direct } => {
                let (mut room, pattern) = (
                    vec![0; usize::from(length % 700)],
                    Pattern::new(
                        Context(0),
                        (!is_from_any).then_some(Peer(from as u32)),
                        tag.into(),
                        mask.into(),
                    ),
                );
                // SAFETY: as above.
                let buffer = unsafe { ReceiveBuffer::new(room.as_mut_ptr(), room.len()) };
                if is_direct && let Some(got) = cluster.0[to].try_receive(&pattern, buffer) {
                    let place =
                        sends.iter().position(|it| (it.1 ^ u64::from(tag)) & u64::from(mask) == 0);
                    let Operation(send, tag, _, data) = sends.remove(place.unwrap());
                    assert!(got.tag == tag && room[..got.length as usize] == data);
                    assert!(!cluster.0[from].is_pending(send));
                    continue;
                }
                let receive = Operation(
                    cluster.0[to].receive(pattern, buffer).unwrap(),
                    tag.into(),
                    mask.into(),
                    room,
                );
                match sends.iter().position(|send| fits(send, &receive)) {
                    Some(place) => pairs.push((sends.remove(place), receive)),
                    None => receives.push(receive),
                }
            }
            Step::Turn(which) => _ = cluster.0[usize::from(which)].progress(),
            Step::Add { is_refused } => {
                let (offset, add) = (8 * u64::from(is_refused), Atomic::Add(1u64).into());
                let ask = Ask::Update(keys[to].unwrap(), offset, add);
                cluster.0[from].ask(Peer(to as u32), ask).unwrap();
                (*added, *has_refusal) =
                    (*added + u64::from(!is_refused), *has_refusal || is_refused);
            }
            Step::Flush(kind) => {
                let kind = [Flush::Accesses, Flush::Sends, Flush::Departure][usize::from(kind % 3)];
                flushes.push((cluster.0[from].flush(Peer(to as u32), kind).unwrap(), *added));
            }
            Step::Fence => cluster.0[from].fence(Peer(to as u32)).unwrap(),
            Step::Lend => {
                for now in [Nanos(0), Nanos::millis(1000)] {
                    cluster.0[to].lend(now, true);
                }
            }
            Step::Restart => {
                // A receive that is still posted would rightly take the message that is given back.
                let is_posted = |receive: &Operation| cluster.0[to].waits_for(receive.0).is_some();
                let is_alone = receives.is_empty() && !pairs.iter().any(|pair| is_posted(&pair.1));
                let last = pairs.last_mut().filter(|_| is_alone);
                let Some((_, Operation(handle, tag, mask, room))) = last else { continue };
                let mut other = vec![0; room.len()];
                // SAFETY: as above.
                let [old, new] = [&mut *room, &mut other]
                    .map(|room| unsafe { ReceiveBuffer::new(room.as_mut_ptr(), room.len()) });
                cluster.0[to].give_up(*handle, Context(0), old).unwrap();
                *handle = cluster.0[to]
                    .receive(Pattern::new(Context(0), None, *tag, *mask), new)
                    .unwrap();
                given_up.push(std::mem::replace(room, other));
            }
            Step::CancelReceive(place) | Step::CancelSend(place) => {
                let is_send = matches!(step, Step::CancelSend(_));
                let (list, at) = if is_send { (sends, from) } else { (receives, to) };
                let Some(&Operation(handle, ..)) = list.get(usize::from(place)) else { continue };
                cluster.settle();
                // A send that has left whole is past cancelling. Nothing else that is unmatched may have ended.
                if cluster.0[at].is_pending(handle) || !is_send {
                    cluster.0[at].cancel(handle);
                    cluster.settle();
                    assert_eq!(
                        cluster.0[at].take(handle).map(|ended| ended.end),
                        Some(End::Cancelled)
                    );
                    list.remove(place.into());
                }
            }
        }
        for (from, model) in models.iter_mut().enumerate() {
            model.take_flushes(&mut cluster.0[from], word(1 - from));
        }
    }
    cluster.settle();
    for (from, model) in models.iter().enumerate() {
        for (Operation(send, tag, _, data), Operation(receive, .., room)) in &model.pairs {
            let (got, kept) = (
                cluster.0[1 - from].take(*receive).expect("a matched receive ends"),
                data.len().min(room.len()),
            );
            assert_eq!(
                (got.end, got.tag, got.length),
                (
                    if kept < data.len() { End::Truncated } else { End::Done },
                    *tag,
                    data.len() as u64
                )
            );
            assert!(room[..kept] == data[..kept] && room[kept..].iter().all(|&byte| byte == 0));
            assert_eq!(cluster.0[from].take(*send).map(|ended| ended.end), Some(End::Done));
        }
        assert!(model.receives.iter().all(|receive| cluster.0[1 - from].is_pending(receive.0)));
    }
    // Once every message has been received, nothing is left for a flush to wait for.
    for (from, model) in models.iter_mut().enumerate() {
        for send in &model.sends {
            let pattern = Pattern::new(Context(0), None, send.1, u64::MAX);
            cluster.0[1 - from].receive(pattern, ReceiveBuffer::EMPTY).unwrap();
        }
        let to = Peer(1 - from as u32);
        model.flushes.push((cluster.0[from].flush(to, Flush::Departure).unwrap(), model.added));
        cluster.settle();
        model.take_flushes(&mut cluster.0[from], word(1 - from));
        assert!(model.flushes.is_empty() && cluster.0[from].is_flushed(to, Flush::Departure));
        assert_eq!((word(1 - from), model.was_told), (model.added, model.has_refusal));
    }
});
