//! Executes the entries of a send queue.

use crate::adaptive;
use crate::card::{Attributes, Kind, Model, Pair, State, append, syndrome};
use crate::entry::{self, Control, Data, Entry};
use crate::fabric::{End, Frame, Operation, Reply, Request, SLOT_SHIFT, Stop};
use crate::groups::EVERYONE;
use crate::options::OPTIONS;
use crate::queues::{Completion, counter, fetch, number};
use std::time::{Duration, Instant};

/// A request takes entries until it has this many bytes.
const BATCH: usize = 256 << 10;
/// Far shorter than a card's, as here silence is never just slowness.
const RETRY: Duration = Duration::from_millis(10);

/// The entries of a reliable queue pair that await their reply.
#[derive(Default)]
pub struct Flight {
    entries: Vec<Entry>,
    serial: u32,
    slot: u32,
    tries: u8,
    resume: Option<Instant>,
}

/// How many blocks past the oldest entry the doorbell record is.
fn recorded(pair: &Pair) -> u16 {
    (counter(pair.record + 4) as u16).wrapping_sub(pair.consumed)
}

/// How many blocks from the oldest on begin an entry that the card has been told of.
pub fn announced(pair: &Pair) -> u16 {
    let recorded = recorded(pair);
    let is_sane = (1..=pair.blocks).contains(&recorded.into());
    let (Some((_, register)), true) = (pair.register, is_sane) else { return recorded };
    // The record alone starts nothing: either half of the register must name the entry, or a later one.
    let rings = [0, 256].map(|half| fetch::<256>(register + half)).into_iter().filter(|ring| {
        number(ring, 4, 3) == pair.number.into()
            && (!OPTIONS.blueflame || entry::is_copied(pair, ring))
    });
    let rung = rings.map(|ring| (number(&ring, 1, 2) as u16).wrapping_sub(pair.consumed));
    rung.filter(|&at| at < recorded).max().map_or(0, |at| at + 1)
}

impl Model {
    /// Returns whether the queue pair had anything to do.
    pub fn work(&mut self, qp: u32) -> bool {
        let pair = &self.pairs[&qp];
        if pair.state == State::Error {
            return self.flush(qp);
        }
        let waits = !pair.flight.entries.is_empty()
            || pair.flight.resume.is_some_and(|resume| Instant::now() < resume);
        if pair.blocks == 0 || pair.state == State::Reset || waits || announced(pair) == 0 {
            return false;
        }
        let is_misused = pair.state != State::Sending || usize::from(announced(pair)) > pair.blocks;
        let outcome = match pair.kind {
            _ if is_misused => Err(syndrome::LOCAL_OPERATION),
            Kind::Ud => self.send_datagrams(qp),
            _ => self.work_alone(qp).and_then(|()| self.send_request(qp)),
        };
        outcome.unwrap_or_else(|syndrome| self.fail(qp, syndrome));
        true
    }

    fn end(&mut self, qp: u32, control: Control, length: usize, syndrome: Option<u8>) {
        let Control { mark, blocks, opcode, signalled } = control;
        self.pair(qp).consumed = mark.wrapping_add(blocks);
        if signalled || syndrome.is_some() {
            self.complete(qp, Completion { mark, opcode, length, syndrome, ..Default::default() });
        }
    }

    /// Ends the oldest entry with an error, and the queue pair with it.
    fn fail(&mut self, qp: u32, syndrome: u8) {
        self.count(format_args!("syndrome-{syndrome:#04x}"), 1);
        let pair = self.pair(qp);
        (pair.state, pair.flight) = (State::Error, Flight::default());
        let control = entry::control(pair, pair.consumed);
        self.end(qp, control, 0, Some(syndrome));
    }

    fn flush(&mut self, qp: u32) -> bool {
        let mut flushed = false;
        while let pair = &self.pairs[&qp]
            && pair.blocks > 0
            && (1..=pair.blocks).contains(&recorded(pair).into())
        {
            flushed = true;
            self.end(qp, entry::control(pair, pair.consumed), 0, Some(syndrome::FLUSHED));
        }
        // Like a card it takes its time, so flushes go on after the change of state has returned.
        for _ in 0..8 {
            let Some((mark, _)) = self.pair(qp).own.as_mut().and_then(|own| own.take()) else {
                break;
            };
            flushed = true;
            self.complete(qp, Completion::of_receive(mark, Some(syndrome::FLUSHED)));
        }
        flushed
    }

    pub fn gather(&self, pair: &Pair, entry: &Entry) -> Result<Vec<u8>, u8> {
        let mut bytes = Vec::new();
        for data in &entry.data {
            match data {
                Data::Inline(inline) => bytes.extend_from_slice(inline),
                Data::Pointer(segment) => bytes.append(&mut self.load(pair.domain, *segment)?),
            }
        }
        Ok(bytes)
    }

    /// Where an entry goes, unless that is nowhere.
    pub fn aim(&self, pair: &Pair, entry: &Entry) -> Option<End> {
        let (card, qp) = match entry.vector {
            Some(vector) => (OPTIONS.route(vector.lid, vector.source, vector.gid), vector.qp),
            None => (pair.attributes.peer_card, pair.attributes.peer),
        };
        card.filter(|_| self.up[usize::from(pair.card)]).map(|card| End { card, qp })
    }

    /// Counts and ends an entry that has been carried out, and has brought back `length` bytes.
    pub fn succeed(&mut self, qp: u32, entry: &Entry, length: usize) {
        let Pair { kind, card, .. } = self.pairs[&qp];
        let transport = match kind {
            Kind::Ud => "ud",
            Kind::Rc => "rc",
            _ => "dc",
        };
        let operation = match entry.control.opcode {
            entry::NOP => "nop",
            entry::UMR => "umr",
            entry::TRANSPOSE => "transpose",
            _ if entry.vector.is_some_and(|vector| vector.qp == EVERYONE) => "multicast",
            entry::READ => "read",
            entry::WRITE => "write",
            entry::ADD | entry::COMPARE_SWAP => "atomic",
            _ => "send",
        };
        self.count(format_args!("{transport}-{operation}"), 1);
        self.count(format_args!("{operation}-bytes-{card}"), entry.length());
        self.count("fenced", (entry.bytes[11] >> 7).into());
        self.count("signalled", entry.control.signalled.into());
        self.count("inline", matches!(entry.data[..], [Data::Inline(_)]).into());
        if OPTIONS.trace {
            let digits = String::from_iter(entry.bytes.iter().map(|byte| format!("{byte:02x}")));
            append("trace", &format!("{transport} {digits}\n"));
        }
        self.end(qp, entry.control, length, None);
    }

    /// Executes the entries at the front of a queue that need no peer.
    fn work_alone(&mut self, qp: u32) -> Result<(), u8> {
        while let pair = &self.pairs[&qp]
            && announced(pair) > 0
        {
            let entry = entry::decode(pair, pair.consumed)?;
            match entry.control.opcode {
                entry::UMR => self.interleave(pair.domain, &entry.bytes)?,
                entry::TRANSPOSE => self.transpose(pair.domain, &entry.bytes)?,
                _ => break,
            }
            self.succeed(qp, &entry, 0);
        }
        Ok(())
    }

    fn operation(&self, pair: &Pair, entry: &Entry) -> Result<Operation, u8> {
        let (place, (operand, compared)) = (entry.place, entry.operands);
        Ok(match entry.control.opcode {
            entry::NOP => Operation::Write(place, Vec::new()),
            entry::WRITE => Operation::Write(place, self.gather(pair, entry)?),
            entry::SEND | entry::SEND_IMMEDIATE => {
                Operation::Send(self.gather(pair, entry)?, entry.immediate)
            }
            _ if pair.attributes.reads == 0 => return Err(syndrome::LOCAL_OPERATION),
            entry::READ => Operation::Read(place, entry.length() as u32),
            entry::ADD => Operation::Add(place, operand),
            _ => Operation::CompareSwap(place, compared, operand),
        })
    }

    fn send_request(&mut self, qp: u32) -> Result<(), u8> {
        let pair = &self.pairs[&qp];
        let (mut entries, mut operations) = (Vec::<Entry>::new(), Vec::new());
        let (end, mut at, mut bytes) = (announced(pair), 0, 0);
        while at < end && bytes < BATCH {
            let next = match entry::decode(pair, pair.consumed.wrapping_add(at)) {
                Ok(entry) if entry.is_local() => break,
                decoded => decoded.and_then(|entry| Ok((self.operation(pair, &entry)?, entry))),
            };
            // A faulty entry fails only once those before it have ended.
            if next.is_err() && !entries.is_empty() {
                break;
            }
            let (operation, entry) = next?;
            let is_for_another = entries.first().is_some_and(|first| first.vector != entry.vector);
            if is_for_another || OPTIONS.adaptive && adaptive::waits_for(&entry, &entries) {
                break;
            }
            (at, bytes) = (at + entry.control.blocks, bytes + entry.length());
            entries.push(entry);
            operations.push(operation);
        }
        let Some(first) = entries.first() else { return Ok(()) };
        let (serial, key) = (fastrand::u32(..), first.vector.map(|vector| vector.key));
        let to = self.aim(pair, first);
        let slot = to.map_or(0, |to| to.qp >> SLOT_SHIFT);
        let sent = to.map(|to| pair.credentials(to, key)).and_then(|credentials| {
            if OPTIONS.guess {
                self.guesser.known.insert(credentials);
            }
            self.fabric.send(slot, &Frame::Request(Request { serial, credentials, operations }))
        });
        let flight = &mut self.pair(qp).flight;
        (flight.entries, flight.serial, flight.slot) = (entries, serial, slot);
        if sent.is_none() {
            self.take_reply(Reply::silence(serial, qp));
        }
        Ok(())
    }

    /// A process has ended, so nothing that was sent to it will be answered.
    pub fn lose_slot(&mut self, slot: u32) {
        let waiting = self.pairs.values().filter(|pair| pair.flight.slot == slot);
        for (serial, qp) in Vec::from_iter(waiting.map(|pair| (pair.flight.serial, pair.number))) {
            self.take_reply(Reply::silence(serial, qp));
        }
    }

    pub fn take_reply(&mut self, Reply { serial, qp, results, stop }: Reply) {
        let Some(pair @ Pair { state: State::Sending, .. }) = self.pairs.get_mut(&qp) else {
            return;
        };
        if pair.flight.serial != serial || pair.flight.entries.is_empty() {
            return;
        }
        let (flight, domain) = (std::mem::take(&mut pair.flight), pair.domain);
        let Attributes { retries, not_ready_retries, .. } = pair.attributes;
        let tries = if results.is_empty() { flight.tries } else { 0 };
        for (entry, result) in flight.entries.iter().zip(results) {
            if let Err(syndrome) = self.scatter(domain, &entry.pointers(), &result) {
                return self.fail(qp, syndrome);
            }
            self.succeed(qp, entry, result.len());
        }
        let is_impatient = OPTIONS.no_rnr || tries >= not_ready_retries && not_ready_retries != 7;
        match stop {
            None => {}
            Some(Stop::Syndrome(syndrome)) => self.fail(qp, syndrome),
            Some(Stop::Silence) if tries >= retries => self.fail(qp, syndrome::RETRY_EXCEEDED),
            Some(Stop::NotReady) if is_impatient => self.fail(qp, syndrome::NOT_READY),
            Some(_) => {
                let flight = &mut self.pair(qp).flight;
                flight.tries = tries.saturating_add(1);
                flight.resume = Some(Instant::now() + RETRY);
            }
        }
    }
}
