//! Answers the commands that the libraries would write to the kernel.

use crate::card::{Context, Kind, Model, Pair, right};
use crate::fabric::SLOT_SHIFT;
use crate::identity::{self, REGISTERS};
use crate::interpose::claim;
use crate::options::OPTIONS;
use crate::queues::{Completions, Receives};
use crate::uverbs::*;
use libc::{EBUSY, EFAULT, EINVAL, ENOMEM, EOPNOTSUPP};
use rustix::process::{Resource, getrlimit};
use std::os::fd::{IntoRawFd, OwnedFd};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub type Outcome<T = Vec<u8>> = Result<T, i32>;

pub fn require(holds: bool, code: i32) -> Outcome<()> {
    if holds { Ok(()) } else { Err(code) }
}

pub fn parse<T: FromBytes>(bytes: &[u8]) -> Outcome<T> {
    T::read_from_prefix(bytes).map(|parsed| parsed.0).map_err(|_| EINVAL)
}

fn reply<T: IntoBytes + Immutable>(value: T) -> Outcome {
    Ok(value.as_bytes().into())
}

fn pipe() -> Outcome<(i32, OwnedFd)> {
    let (reader, writer) = std::io::pipe().map_err(|_| libc::EMFILE)?;
    Ok((reader.into_raw_fd(), writer.into()))
}

/// How many of the records of `size` bytes that were `written` to a pipe have been read.
fn records_read(pipe: Option<&OwnedFd>, written: u32, size: u64) -> u32 {
    let unread = |pipe| (rustix::io::ioctl_fionread(pipe).unwrap_or(0) / size) as u32;
    pipe.map_or(0, |pipe| written.saturating_sub(unread(pipe)))
}

impl Model {
    pub fn command(&mut self, file: i32, bytes: &[u8]) -> Outcome<()> {
        let Header { command, out_words, .. } = parse(bytes)?;
        let (mut body, mut room) = (&bytes[8..], usize::from(out_words) * 4);
        let address = if room > 0 { parse::<u64>(body.split_off(..8).ok_or(EINVAL)?)? } else { 0 };
        if command >> 31 == 1 {
            let [_, provider_words, ..]: [u16; 4] = parse(body.split_off(..8).ok_or(EINVAL)?)?;
            room = room * 2 + usize::from(provider_words) * 8;
        }
        let mut answer = match command {
            DESTROY_AH | DEREG_MR | DETACH_MCAST | DESTROY_QP | DESTROY_SRQ | DESTROY_CQ
            | DEALLOC_PD => self.free(command, body)?,
            _ => self.admit().and_then(|()| self.make(file, command, body))?,
        };
        answer.resize(room, 0);
        if room > 0 {
            // SAFETY: the command says that there is this much room there.
            unsafe { (address as *mut u8).copy_from(answer.as_ptr(), room) };
        }
        Ok(())
    }

    /// Counts a command that makes something, and fails the one that is to fail.
    pub fn admit(&mut self) -> Outcome<()> {
        self.commands += 1;
        self.count("commands", 1);
        require(self.commands != OPTIONS.fail, ENOMEM)
    }

    pub fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    fn make(&mut self, file: i32, command: u32, body: &[u8]) -> Outcome {
        let context = self.contexts.get_mut(&file).ok_or(EINVAL)?;
        let card = context.card;
        let owns = |domain: u32| require(self.domains.get(&domain) == Some(&file), EINVAL);
        match command {
            GET_CONTEXT => {
                let (async_fd, events) = pipe()?;
                context.events = Some(events);
                reply(identity::context(async_fd))
            }
            QUERY_DEVICE => reply(identity::device(card)),
            EX_QUERY_DEVICE => {
                let mut answer = reply(identity::device(card))?;
                answer.resize(304, 0);
                answer[180..184].copy_from_slice(304u32.as_bytes());
                answer[288..296].copy_from_slice((crate::keys::DEVICE_MEMORY as u64).as_bytes());
                Ok(answer)
            }
            ATTACH_MCAST => self.attach(parse(body)?).and(Ok(Vec::new())),
            QUERY_PORT => {
                require(body.first() == Some(&1), EINVAL)?;
                self.check_ports();
                reply(identity::port(card, self.up[usize::from(card)]))
            }
            ALLOC_PD => {
                let domain = self.next_serial();
                self.domains.insert(domain, file);
                reply([domain; 2])
            }
            CREATE_AH => {
                let domain = parse::<[u32; 3]>(body)?[2];
                owns(domain)?;
                let handle = self.next_serial();
                self.handles.insert(handle, domain);
                reply([handle, 10, 2])
            }
            REG_MR => {
                owns(parse::<Region>(body)?.domain).and_then(|()| self.register(parse(body)?))
            }
            CREATE_COMP_CHANNEL => {
                let (reader, writer) = pipe()?;
                self.channels.insert(claim(reader), writer);
                reply(reader)
            }
            CREATE_CQ => {
                let created @ CreateCq { entries, channel, stride, .. } = parse(body)?;
                require((entries + 1).is_power_of_two() && matches!(stride, 64 | 128), EINVAL)?;
                let channel = self.channels.get(&channel).and_then(|end| end.try_clone().ok());
                let doorbell = context.pages.get(&0).ok_or(EINVAL)? + 0x20;
                let number = self.next_serial();
                let queue =
                    Completions { created, number, doorbell, channel, ..Default::default() };
                queue.disarm();
                self.completions.insert(number, Completions { context: file, ..queue });
                reply([number, entries, number])
            }
            CREATE_SRQ => {
                let CreateSrq { domain, entries, segments, base, record, .. } = parse(body)?;
                owns(domain)?;
                let count = (entries as usize + 1).next_power_of_two();
                let stride = (16 + 16 * segments as usize).next_power_of_two().max(32);
                let (number, next) = (self.next_serial(), Some(0));
                let queue = Receives { domain, base, count, stride, record, consumed: 0, next };
                self.shared.insert(number, queue);
                reply([number, entries, segments, number, number])
            }
            CREATE_QP => {
                let wanted: CreateQp = parse(body)?;
                owns(wanted.domain).and_then(|()| self.create_pair(file, wanted))
            }
            QUERY_QP => Ok(Vec::new()),
            MODIFY_QP | EX_MODIFY_QP => {
                let wanted: Modify = parse(body)?;
                self.modify(wanted).and(reply([0, 8, 8, wanted.qp]))
            }
            _ => Err(EOPNOTSUPP),
        }
    }

    fn register(&mut self, region: Region) -> Outcome {
        let Region { start, length, alias, rights, .. } = region;
        let is_writable = rights & right::LOCAL_WRITE != 0;
        require(length > 0 && (start ^ alias) % 4096 == 0, EINVAL)?;
        require(is_writable || rights & (right::WRITE | right::ATOMIC) == 0, EINVAL)?;
        let pages = |region: &Region| (region.start % 4096 + region.length).next_multiple_of(4096);
        let pinned = pages(&region) + self.regions.values().map(pages).sum::<u64>();
        let limit = || getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
        require(!OPTIONS.memlock || pinned <= limit(), ENOMEM)?;
        // As pinning does, this fails for memory that is not mapped, or may not be written.
        let advice = if is_writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
        let first = (start - start % 4096) as *mut _;
        // SAFETY: it changes no byte.
        require(unsafe { libc::madvise(first, pages(&region) as usize, advice) } == 0, EFAULT)?;
        reply([self.add_region(region)?; 3])
    }

    /// Worse than any card, it uses a key again as soon as it can.
    pub fn add_region(&mut self, region: Region) -> Outcome<u32> {
        let mut keys = (3..).map(|index| index << 8 | 0x5a);
        let key = keys.find(|key| !self.regions.contains_key(key)).ok_or(ENOMEM)?;
        self.regions.insert(key, region);
        self.count("registered", 1);
        Ok(key)
    }

    fn create_pair(&mut self, context: i32, wanted: CreateQp) -> Outcome {
        let CreateQp { domain, send_cq, receive_cq, srq, flags, index, base, record, .. } = wanted;
        let shared = (wanted.has_srq != 0).then_some(srq);
        let (kind, name) = match (wanted.kind, flags >> 4 & 3) {
            (2, 0) => (Kind::Rc, "made-rc"),
            (4, 0) => (Kind::Ud, "made-ud"),
            (0xff, 1) if shared.is_some() && !OPTIONS.no_dc => {
                (Kind::Target(wanted.key), "made-dct")
            }
            (0xff, 2) if !OPTIONS.no_dc => (Kind::Initiator, "made-dci"),
            _ => return Err(EOPNOTSUPP),
        };
        require([send_cq, receive_cq].iter().all(|cq| self.completions.contains_key(cq)), EINVAL)?;
        require(shared.is_none_or(|srq| self.shared.contains_key(&srq)), EINVAL)?;
        let (first, all) = (self.fabric.slot << SLOT_SHIFT, 1 << SLOT_SHIFT);
        let mut numbers = (1..=all).map(|step| first | ((self.last_pair + step) % all));
        let number = numbers.find(|number| !self.pairs.contains_key(number)).ok_or(ENOMEM)?;
        let Context { card, pages, .. } = &self.contexts[&context];
        let ours = self.pairs.values().filter(|pair| pair.context == context);
        let taken = Vec::from_iter(ours.filter_map(|pair| Some(pair.register?.0)));
        let mut registers = (1..REGISTERS as usize).map(|place| place / 2 * 4 + place % 2);
        let free = registers.find(|register| wanted.blocks > 0 && !taken.contains(register));
        let register = free.and_then(|at| Some((at, pages.get(&(at / 4))? + 0x800 + at % 4 * 512)));
        let (count, stride) = (wanted.receives as usize, 1 << wanted.receive_shift);
        let own = Receives { domain, base, count, stride, record, consumed: 0, next: None };
        let pair = Pair {
            number,
            kind,
            context,
            card: *card,
            domain,
            index,
            send_cq,
            receive_cq,
            shared,
            own: (count > 0).then_some(own),
            scatters: flags & 2 != 0 && kind != Kind::Ud,
            sends: base + count * stride,
            blocks: wanted.blocks as usize,
            record,
            register,
            ..Pair::default()
        };
        self.last_pair = number;
        self.pairs.insert(number, pair);
        self.count(name, 1);
        // A target is told its number when it starts.
        let told = if let Kind::Target(_) = kind { 0 } else { number };
        let register = register.map_or(0, |register| register.0 as u32);
        Ok([&[number, told][..], &{ wanted.capacities }, &[0, register]].concat().as_bytes().into())
    }

    fn free(&mut self, command: u32, body: &[u8]) -> Outcome {
        let handle = parse::<u32>(body)?;
        let is_in_use = match command {
            DESTROY_QP => self.groups.has(handle),
            DESTROY_SRQ => self.pairs.values().any(|pair| pair.shared == Some(handle)),
            DESTROY_CQ => {
                self.pairs.values().any(|qp| [qp.send_cq, qp.receive_cq].contains(&handle))
            }
            DEALLOC_PD => {
                self.pairs.values().any(|pair| pair.domain == handle)
                    || self.regions.values().any(|region| region.domain == handle)
                    || self.shared.values().any(|queue| queue.domain == handle)
                    || self.handles.values().any(|&domain| domain == handle)
            }
            _ => false,
        };
        require(!is_in_use, EBUSY)?;
        let was_there = match command {
            DESTROY_AH => self.handles.remove(&handle).is_some(),
            DEREG_MR => self.regions.remove(&handle).is_some(),
            DETACH_MCAST => self.detach(parse(body)?),
            DESTROY_QP => self.pairs.remove(&handle).is_some(),
            DESTROY_SRQ => self.shared.remove(&handle).is_some(),
            DEALLOC_PD => self.domains.remove(&handle).is_some(),
            _ => {
                // The library waits until as many events as it has read are acknowledged.
                let queue = self.completions.remove(&handle).ok_or(EINVAL)?;
                let faults = self.contexts[&queue.context].events.as_ref();
                let faults = records_read(faults, queue.overrun.into(), 16);
                return reply([records_read(queue.channel.as_ref(), queue.events, 8), faults]);
            }
        };
        require(was_there, EINVAL).and(Ok(Vec::new()))
    }
}
