//! What a card does with the packets that reach it.

use crate::card::{Kind, Model, Pair, State, append, right, syndrome};
use crate::fabric::{Credentials, Datagram, End, Frame, Operation, Place, Reply, Request, Stop};
use crate::options::OPTIONS;
use crate::queues::{Completion, Segment};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// The room for a global header, in front of every datagram.
const GLOBAL_HEADER: usize = 40;

impl Model {
    pub fn complete(&mut self, qp: u32, completion: Completion<'_>) {
        let pair = &self.pairs[&qp];
        let cq = if completion.is_receive { pair.receive_cq } else { pair.send_cq };
        let queue = self.completions.get_mut(&cq).expect("it is in use");
        if !queue.push(&Completion { qp, index: pair.index, ..completion }) {
            let (context, name) = (queue.context, queue.created.name);
            self.raise(context, name, 0);
            self.count("overrun", 1);
        }
    }

    pub fn scatter(&self, domain: u32, segments: &[Segment], mut bytes: &[u8]) -> Result<(), u8> {
        for &segment in segments {
            let length = segment.length.min(bytes.len());
            if length == 0 {
                break;
            }
            let base = self.reach(domain, Segment { length, ..segment }, right::LOCAL_WRITE);
            // SAFETY: it is registered.
            unsafe { base.ok_or(syndrome::LOCAL_PROTECTION)?.copy_from(bytes.as_ptr(), length) };
            bytes = &bytes[length..];
        }
        if bytes.is_empty() { Ok(()) } else { Err(syndrome::LOCAL_LENGTH) }
    }

    /// The queue pair that hears a packet. Two limited members of a partition cannot talk.
    fn listener(&self, to: End, pkey: u16) -> Option<&Pair> {
        let pair = self.pairs.get(&to.qp).filter(|pair| pair.card == to.card)?;
        let ours = pair.attributes.pkey;
        let same_partition = (ours ^ pkey) & 0x7fff == 0 && (ours | pkey) & 0x8000 != 0;
        (same_partition && self.up[usize::from(to.card)] && pair.is_listening()).then_some(pair)
    }

    /// Puts a message in the next receive. `None` if there is none.
    fn deliver(
        &mut self,
        from: End,
        qp: u32,
        bytes: &[u8],
        immediate: Option<u32>,
    ) -> Option<Result<(), u8>> {
        let pair = self.pairs.get_mut(&qp)?;
        let queue = pair.own.as_mut().or_else(|| self.shared.get_mut(&pair.shared?))?;
        let ((mark, segments), domain) = (queue.take()?, queue.domain);
        if OPTIONS.trace {
            append("receives", &format!("{:02x?}\n", Vec::from_iter(queue.entry(mark))));
        }
        let stride = self.completions[&pair.receive_cq].created.stride as usize;
        let room = if pair.scatters { stride / 2 } else { 0 };
        let fits = bytes.len() <= segments.iter().map(|segment| segment.length).sum();
        let scattered = Some(bytes).filter(|bytes| fits && (1..=room).contains(&bytes.len()));
        let outcome =
            if scattered.is_some() { Ok(()) } else { self.scatter(domain, &segments, bytes) };
        self.count("scattered", scattered.is_some().into());
        let source = (u16::from(from.card) + 1, from.qp, OPTIONS.roce);
        let (length, completion) = (bytes.len(), Completion::of_receive(mark, outcome.err()));
        self.complete(qp, Completion { length, immediate, source, scattered, ..completion });
        Some(outcome)
    }

    pub fn take_datagram(&mut self, Datagram { from, to, pkey, qkey, immediate, bytes }: Datagram) {
        let accepts = |pair: &Pair| pair.kind == Kind::Ud && pair.attributes.qkey == qkey;
        if self.listener(to, pkey).is_some_and(accepts) && bytes.len() <= OPTIONS.mtu {
            let bytes = [&[0; GLOBAL_HEADER], &bytes[..]].concat();
            match self.deliver(from, to.qp, &bytes, immediate) {
                None => self.count("unreceived", 1),
                Some(outcome) => outcome.unwrap_or_else(|_| self.break_down(to.qp)),
            }
        }
    }

    fn abort_receive(&mut self, qp: u32) {
        let queue = self.pairs[&qp].shared.and_then(|queue| self.shared.get_mut(&queue));
        if let Some((mark, _)) = queue.and_then(|queue| queue.take()) {
            self.count("aborted", 1);
            self.complete(qp, Completion::of_receive(mark, Some(syndrome::REMOTE_ABORTED)));
        }
    }

    /// A DC target outlives the faults of its initiators.
    fn break_down(&mut self, qp: u32) {
        let pair = self.pairs.get_mut(&qp);
        if let Some(pair) = pair.filter(|pair| !matches!(pair.kind, Kind::Target(_))) {
            pair.state = State::Error;
        }
    }

    /// An RC packet names the port that it comes from, but not the queue pair.
    fn hears(&self, Credentials { from, to, pkey, psn, mtu, key }: Credentials) -> bool {
        let expects = |pair: &Pair| match (pair.kind, &pair.attributes) {
            (Kind::Rc, ours) => {
                key.is_none() && (ours.peer_card, ours.receive_psn) == (Some(from.card), psn)
            }
            (kind, _) => key.map(Kind::Target) == Some(kind),
        };
        self.listener(to, pkey).is_some_and(|pair| pair.attributes.mtu == mtu && expects(pair))
    }

    pub fn take_request(&mut self, socket: i32, request: Request) {
        let Credentials { from, to, key, .. } = request.credentials;
        let mut reply = Reply::silence(request.serial, from.qp);
        if !self.hears(request.credentials) {
            return self.answer(socket, to.qp, reply);
        }
        let first = request.operations.first();
        if OPTIONS.adaptive && !matches!(first, Some(Operation::Send(..) | Operation::Guess)) {
            return self.delay(socket, request);
        }
        if key.is_some() && fastrand::f64() < OPTIONS.abort {
            self.abort_receive(to.qp);
        }
        let serve = |next| self.execute(from, to.qp, next).map(|result| reply.results.push(result));
        reply.stop = request.operations.into_iter().try_for_each(serve).err();
        self.answer(socket, to.qp, reply);
    }

    /// Sends the reply of queue pair `qp`, which fails if it has refused an operation.
    pub fn answer(&mut self, socket: i32, qp: u32, reply: Reply) {
        if let Some(Stop::Syndrome(_)) = reply.stop {
            self.break_down(qp);
        }
        self.fabric.reply(socket, &Frame::Reply(reply));
    }

    pub fn execute(&mut self, from: End, qp: u32, operation: Operation) -> Result<Vec<u8>, Stop> {
        let pair = &self.pairs[&qp];
        let reach = |Place { address, key }, right: u32, length: usize| {
            let base = match length {
                0 => Some(std::ptr::dangling_mut()),
                _ => self.reach(pair.domain, Segment { length, key, address }, right),
            };
            let base = base.filter(|_| pair.attributes.rights & right != 0);
            base.ok_or(Stop::Syndrome(syndrome::REMOTE_ACCESS))
        };
        let word = |place: Place| match place.address % 8 {
            // SAFETY: it is registered and aligned.
            0 => Ok(unsafe { AtomicU64::from_ptr(reach(place, right::ATOMIC, 8)?.cast()) }),
            _ => Err(Stop::Syndrome(syndrome::REMOTE_REQUEST)),
        };
        match operation {
            Operation::Guess => Ok(self.try_every_key(from, qp)),
            Operation::Read(..) | Operation::Add(..) | Operation::CompareSwap(..)
                if pair.kind == Kind::Rc && pair.attributes.peer_reads == 0 =>
            {
                Err(Stop::Syndrome(syndrome::REMOTE_REQUEST))
            }
            Operation::Write(place, bytes) => reach(place, right::WRITE, bytes.len()).map(|base| {
                // SAFETY: it is registered.
                unsafe { base.copy_from(bytes.as_ptr(), bytes.len()) };
                Vec::new()
            }),
            // SAFETY: it is registered.
            Operation::Read(place, length) => reach(place, right::READ, length as usize)
                .map(|base| unsafe { std::slice::from_raw_parts(base, length as usize) }.into()),
            Operation::Add(place, addend) => {
                Ok(word(place)?.fetch_add(addend, SeqCst).to_ne_bytes().into())
            }
            Operation::CompareSwap(place, compared, new) => {
                let (Ok(seen) | Err(seen)) =
                    word(place)?.compare_exchange(compared, new, SeqCst, SeqCst);
                Ok(seen.to_ne_bytes().into())
            }
            Operation::Send(bytes, immediate) => match self.deliver(from, qp, &bytes, immediate) {
                None => Err(Stop::NotReady),
                Some(Ok(())) => Ok(Vec::new()),
                Some(Err(syndrome::LOCAL_LENGTH)) => Err(Stop::Syndrome(syndrome::REMOTE_REQUEST)),
                Some(Err(_)) => Err(Stop::Syndrome(syndrome::REMOTE_OPERATION)),
            },
        }
    }
}
