//! What a card does with the packets that reach it.

use crate::card::{Model, append, right, syndrome::*};
use crate::commands::require;
use crate::entry;
use crate::fabric::{Credentials, End, Frame, Operation, Proof, Reply, Request};
use crate::guesser::GUESSER;
use crate::options::{self, OPTIONS};
use crate::pairs::{Kind, State, flag};
use crate::queues::{Completion, Segment};
use crate::uverbs::CreateQp;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

/// The room for a global header, in front of every datagram.
const GLOBAL_HEADER: usize = 40;

/// What precedes a datagram. On RoCE its end is the IPv4 header, in which UCX checks the destination.
fn global_header(from: End, to: End) -> [u8; GLOBAL_HEADER] {
    let mut header = [0; GLOBAL_HEADER];
    if let (true, Some(from), Some(to)) = (OPTIONS.roce, from.card, to.card) {
        header[20] = 0x45;
        header[32..].copy_from_slice(&[10, 0, 0, from + 1, 10, 0, 0, to + 1]);
    }
    header
}

/// What an atomic leaves in memory.
fn combine(opcode: u8, old: u64, [operand, other, swapped, compared]: [u64; 4]) -> u64 {
    match opcode {
        // No carry leaves a bit that bounds a field.
        entry::ADD => (old & !other).wrapping_add(operand & !other) ^ ((old ^ operand) & other),
        _ if (old ^ other) & compared == 0 => old & !swapped | operand & swapped,
        _ => old,
    }
}

impl Model {
    pub fn complete(&mut self, qp: u32, completion: Completion<'_>) {
        let CreateQp { receive_cq, send_cq, index, .. } = self.pairs[&qp].created;
        let cq = if completion.is_receive { receive_cq } else { send_cq };
        let queue = self.completions.get_mut(&cq).expect("it is in use");
        if !queue.push(&Completion { qp, index, ..completion }) {
            let (context, name) = (queue.context, queue.created.name);
            self.raise(context, name, 0);
            self.count("overrun", 1);
        }
        self.count("completions", 1);
    }

    pub fn scatter(&self, domain: u32, segments: &[Segment], mut bytes: &[u8]) -> Result<(), u8> {
        for &segment in segments {
            let length = segment.length.min(bytes.len());
            if length == 0 {
                break;
            }
            let base = self.reach(domain, Segment { length, ..segment }, right::LOCAL_WRITE);
            // SAFETY: it is registered.
            unsafe { base.ok_or(LOCAL_PROTECTION)?.copy_from(bytes.as_ptr(), length) };
            bytes = &bytes[length..];
        }
        require(bytes.is_empty(), LOCAL_LENGTH)
    }

    /// Whether a packet is heard. Two limited members of a partition cannot talk. An RC packet names the port
    /// that it comes from, but not the queue pair.
    fn hears(&self, Credentials { from, to, pkey, mtu, proof }: Credentials) -> bool {
        let Some(pair) = self.pairs.get(&to.qp) else { return false };
        let is_expected = match (pair.kind, proof) {
            (Kind::Ud, Proof::Qkey(key)) => key == pair.attributes.qkey,
            (Kind::Rc, Proof::Psn(psn)) => {
                psn == pair.attributes.receive_psn & 0xff_ffff
                    && from.card == pair.connection().to.card
            }
            (Kind::Target, Proof::DcKey(key)) => key == pair.created.key,
            _ => false,
        };
        let same_partition =
            (pair.pkey() ^ pkey) & 0x7fff == 0 && (pair.pkey() | pkey) & 0x8000 != 0;
        let is_reached = to.card == Some(pair.card) && !self.down.contains(&pair.card);
        is_reached
            && pair.is_listening()
            && same_partition
            && pair.attributes.mtu == mtu
            && is_expected
    }

    /// The next receive of a queue pair: its mark, its buffers and their domain.
    fn take_receive(&mut self, qp: u32) -> Result<(u16, Vec<Segment>, u32), u8> {
        let pair = self.pairs.get_mut(&qp).expect("it has heard");
        let CreateQp { srq, has_srq, .. } = pair.created;
        let shared = self.shared.get_mut(&srq).filter(|_| has_srq != 0);
        let queue = pair.own.as_mut().or(shared).ok_or(NOT_READY)?;
        let (mark, segments) = queue.take().ok_or(NOT_READY)?;
        if OPTIONS.trace {
            append("receives", &format!("{:02x?}\n", Vec::from_iter(queue.entry(mark))));
        }
        Ok((mark, segments, queue.domain))
    }

    /// Puts a message in the next receive. Fails with the syndrome that its sender earns.
    fn deliver(
        &mut self,
        from: End,
        qp: u32,
        immediate: Option<u32>,
        bytes: &[u8],
    ) -> Result<(), u8> {
        let (mark, segments, domain) = self.take_receive(qp)?;
        let pair = &self.pairs[&qp];
        let CreateQp { receive_cq, flags, .. } = pair.created;
        let stride = self.completions[&receive_cq].created.stride as usize;
        let room = if flags & flag::SCATTER != 0 && pair.kind != Kind::Ud { stride / 2 } else { 0 };
        let fits = bytes.len() <= segments.iter().map(|segment| segment.length).sum();
        let scattered = Some(bytes).filter(|bytes| fits && (1..=room).contains(&bytes.len()));
        let outcome =
            if scattered.is_some() { Ok(()) } else { self.scatter(domain, &segments, bytes) };
        self.count("scattered", scattered.is_some().into());
        let source = (from.card.map_or(0, |card| u16::from(card) + 1), from.qp, OPTIONS.roce);
        let (length, completion) = (bytes.len(), Completion::of_receive(mark, outcome.err()));
        self.complete(qp, Completion { length, source, immediate, scattered, ..completion });
        outcome.map_err(|ours| if ours == LOCAL_LENGTH { REMOTE_REQUEST } else { REMOTE_OPERATION })
    }

    pub fn take_datagram(
        &mut self,
        credentials: Credentials,
        immediate: Option<u32>,
        bytes: &[u8],
    ) {
        let Credentials { from, to, .. } = credentials;
        if self.hears(credentials) && bytes.len() <= OPTIONS.mtu {
            match self.deliver(from, to.qp, immediate, &[&global_header(from, to), bytes].concat())
            {
                Ok(()) => {
                    let card = self.pairs[&to.qp].card;
                    self.count(format_args!("served-bytes-{card}"), bytes.len());
                }
                Err(NOT_READY) => self.count("unreceived", 1),
                Err(_) => self.pair(to.qp).state = State::Error,
            }
        }
    }

    pub fn take_request(&mut self, stream: u32, request: Request) {
        let Credentials { from, to, proof, .. } = request.credentials;
        let mut reply = Reply::silence(request.serial, from.qp);
        if !self.hears(request.credentials) {
            return self.answer(stream, to.qp, reply);
        }
        if from.qp == GUESSER {
            reply.results.push(self.try_every_key(from, to.qp));
        } else if OPTIONS.adaptive && request.operations[0].opcode != entry::SEND {
            return self.delay(stream, request);
        }
        if matches!(proof, Proof::DcKey(_))
            && self.fabric.random.f64() < OPTIONS.abort
            && let Some(queue) = self.shared.get_mut(&{ self.pairs[&to.qp].created.srq })
            && let Some((mark, _)) = queue.take()
        {
            self.count("aborted", 1);
            self.complete(to.qp, Completion::of_receive(mark, Some(REMOTE_ABORTED)));
        }
        let serve = |next| self.execute(from, to.qp, next).map(|result| reply.results.push(result));
        reply.stop = request.operations.into_iter().try_for_each(serve).err();
        self.answer(stream, to.qp, reply);
    }

    /// Sends the reply of queue pair `qp`, which fails if it has refused an operation. A DC target outlives
    /// the faults of its initiators.
    pub fn answer(&mut self, stream: u32, qp: u32, reply: Reply) {
        if !matches!(reply.stop, None | Some(RETRY_EXCEEDED | NOT_READY | UNACKNOWLEDGED))
            && let Some(pair) = self.pairs.get_mut(&qp).filter(|pair| pair.kind != Kind::Target)
        {
            pair.state = State::Error;
        }
        self.fabric.send(stream, &Frame::Reply(reply));
    }

    /// Carries out a reliable operation, and pulls the port if this is the one for it.
    pub fn execute(&mut self, from: End, qp: u32, operation: Operation) -> Result<Vec<u8>, u8> {
        let (card, length) = (self.pairs[&qp].card, operation.remote.length);
        require(!self.down.contains(&card), RETRY_EXCEEDED)?;
        let result = self.carry_out(from, qp, operation)?;
        self.count(format_args!("served-bytes-{card}"), length);
        let pair = self.pair(qp);
        let packets = length.div_ceil(128 << pair.attributes.mtu).max(1);
        pair.carried_out = pair.carried_out.wrapping_add(packets as u32);
        if card == OPTIONS.pulled && self.served < OPTIONS.pull {
            self.served += 1;
            if self.served == OPTIONS.pull {
                std::fs::write(options::folder().join(options::state_file(card)), "1: DOWN\n")
                    .expect("the port's state can be written");
                self.check_ports();
                self.count("pulled", 1);
                return Err(UNACKNOWLEDGED);
            }
        }
        Ok(result)
    }

    fn carry_out(&mut self, from: End, qp: u32, operation: Operation) -> Result<Vec<u8>, u8> {
        let Operation { opcode, remote, operands, immediate, payload } = operation;
        let right = match opcode {
            entry::SEND => return self.deliver(from, qp, immediate, &payload).and(Ok(Vec::new())),
            entry::WRITE => right::WRITE,
            entry::READ => right::READ,
            _ => right::ATOMIC,
        };
        let pair = &self.pairs[&qp];
        let may_fetch = pair.kind != Kind::Rc || pair.attributes.peer_reads > 0;
        require(right == right::WRITE || may_fetch, REMOTE_REQUEST)?;
        require(
            right != right::ATOMIC || remote.address % remote.length as u64 == 0,
            REMOTE_REQUEST,
        )?;
        require(pair.attributes.rights & right != 0, REMOTE_ACCESS)?;
        let base = match remote.length {
            0 if immediate.is_none() => return Ok(Vec::new()),
            0 => std::ptr::dangling_mut(),
            _ => self.reach(pair.created.domain, remote, right).ok_or(REMOTE_ACCESS)?,
        };
        let receive = immediate.map(|_| self.take_receive(qp)).transpose()?;
        if right != right::WRITE {
            self.count("host-reads", self.regions.is_in_host(remote.key).into());
        }
        // SAFETY: it is registered, and aligned for an atomic. A write's payload has that length.
        unsafe {
            Ok(match (opcode, remote.length) {
                (entry::WRITE, _) => {
                    base.copy_from(payload.as_ptr(), payload.len());
                    if let Some((mark, ..)) = receive {
                        let (length, taken) = (payload.len(), Completion::of_receive(mark, None));
                        self.complete(qp, Completion { opcode, length, immediate, ..taken });
                    }
                    Vec::new()
                }
                (entry::READ, length) => std::slice::from_raw_parts(base, length).into(),
                // Only answers of 8 bytes come in the host's byte order.
                (_, 4) => {
                    let update = |old: u32| Some(combine(opcode, old.into(), operands) as u32);
                    let (Ok(old) | Err(old)) =
                        AtomicU32::from_ptr(base.cast()).fetch_update(SeqCst, SeqCst, update);
                    old.to_be_bytes().into()
                }
                _ => {
                    let update = |old| Some(combine(opcode, old, operands));
                    let (Ok(old) | Err(old)) =
                        AtomicU64::from_ptr(base.cast()).fetch_update(SeqCst, SeqCst, update);
                    old.to_ne_bytes().into()
                }
            })
        }
    }
}
