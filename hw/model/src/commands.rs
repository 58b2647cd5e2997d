//! Answers the commands that the libraries would write to the kernel.

use crate::card::{Attributes, Kind, Model, Pair, Region, State, right};
use crate::fabric::SLOT_SHIFT;
use crate::interpose::claim;
use crate::queues::{Completions, Receives};
use crate::uverbs::*;
use libc::{EBUSY, EFAULT, EINVAL, ENOMEM, EOPNOTSUPP};
use rustix::process::{Resource, getrlimit};
use std::os::fd::{IntoRawFd, OwnedFd};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub type Outcome<T = Vec<u8>> = Result<T, i32>;

/// How many registers a context has. They come two to a page, and the first is for queue pairs to share.
const REGISTERS: u32 = 16;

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

/// How many records of `size` bytes wait in a pipe.
fn unread(pipe: Option<&OwnedFd>, size: u64) -> u32 {
    pipe.and_then(|pipe| rustix::io::ioctl_fionread(pipe).ok())
        .map_or(0, |bytes| (bytes / size) as u32)
}

impl Model {
    pub fn command(&mut self, file: i32, bytes: &[u8]) -> Outcome<()> {
        let Header { command, out_words, .. } = parse(bytes)?;
        let (mut body, mut room) = (&bytes[8..], usize::from(out_words) * 4);
        let address = if room > 0 { parse::<u64>(body.split_off(..8).ok_or(EINVAL)?)? } else { 0 };
        if command >> 31 == 1 {
            room = room * 2
                + usize::from(parse::<[u16; 4]>(body.split_off(..8).ok_or(EINVAL)?)?[1]) * 8;
        }
        let mut answer = (self.free(command, body))
            .unwrap_or_else(|| self.admit().and_then(|()| self.make(file, command, body)))?;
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
        require(self.commands != self.options.fail, ENOMEM)
    }

    pub fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    fn make(&mut self, file: i32, command: u32, body: &[u8]) -> Outcome {
        let card = self.contexts.get(&file).ok_or(EINVAL)?.card;
        let owns = |domain: u32| require(self.domains.get(&domain) == Some(&file), EINVAL);
        match command {
            GET_CONTEXT => {
                let (async_fd, events) = pipe()?;
                self.contexts.entry(file).or_default().events = Some(events);
                reply(ContextReply {
                    async_fd,
                    vectors: 1,
                    qp_table: 1 << 24,
                    register_size: 512,
                    registers: REGISTERS,
                    cache_line: 64,
                    longest_send: 512,
                    longest_receive: 512,
                    most_blocks: 1 << 15,
                    most_receives: 1 << 15,
                    most_shared: 1 << 15,
                    ports: 1,
                    length: 48,
                    cqe_version: 1,
                    // Address handles on Ethernet are made by a command.
                    extras: 2,
                    ..Default::default()
                })
            }
            QUERY_DEVICE => reply(DeviceReply {
                guids: [u64::from(card + 1).to_be(); 2],
                longest_region: u64::MAX,
                page_sizes: 4096,
                vendor: 0x02c9,
                part: 4123,
                pairs: 1 << SLOT_SHIFT,
                entries: 1 << 15,
                segments: [30; 2],
                cqs: 1 << 16,
                cqes: (1 << 22) - 1,
                regions: 1 << 20,
                domains: 1 << 16,
                reads: [16, 0, 1 << 16, 16, 0],
                atomics: 1 + u32::from(self.options.global_atomics),
                handles: 1 << 20,
                shared: [1 << 16, (1 << 15) - 1, 31],
                pkeys: 3,
                ports: 1,
                ..Default::default()
            }),
            EX_QUERY_DEVICE => self.make(file, QUERY_DEVICE, body).map(|mut answer| {
                answer.resize(304, 0);
                answer[180..184].copy_from_slice(304u32.as_bytes());
                answer[288..296].copy_from_slice((crate::keys::DEVICE_MEMORY as u64).as_bytes());
                answer
            }),
            ATTACH_MCAST => parse(body).and_then(|wanted| self.attach(wanted)).and(Ok(Vec::new())),
            QUERY_PORT => {
                require(body.first() == Some(&1), EINVAL)?;
                self.check_ports();
                let (up, roce) = (self.up[usize::from(card)], self.options.roce);
                reply(PortReply {
                    longest: 1 << 30,
                    gids: self.options.gids(card).len() as u32,
                    pkeys: 3,
                    lid: if roce { 0 } else { u16::from(card) + 1 },
                    state: if up { 4 } else { 1 },
                    mtus: [5, (self.options.mtu / 128).ilog2() as u8],
                    width: 2,
                    speed: 32,
                    physical: if up { 5 } else { 3 },
                    link_layer: 1 + u8::from(roce),
                    ..Default::default()
                })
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
            REG_MR => parse(body)
                .and_then(|wanted: Register| owns(wanted.domain).map(|()| wanted))
                .and_then(|wanted| self.register(wanted)),
            CREATE_COMP_CHANNEL => {
                let (reader, writer) = pipe()?;
                self.channels.insert(claim(reader), writer);
                reply(reader)
            }
            CREATE_CQ => {
                let CreateCq { name, entries, channel, base, record, stride, .. } = parse(body)?;
                require((entries + 1).is_power_of_two() && matches!(stride, 64 | 128), EINVAL)?;
                let channel =
                    self.channels.get(&channel).and_then(|channel| channel.try_clone().ok());
                let (base, record, stride, count) =
                    (base as usize, record as usize, stride as usize, entries + 1);
                let (doorbell, number) =
                    (self.contexts[&file].pages.get(&0).ok_or(EINVAL)? + 0x20, self.next_serial());
                let queue = Completions {
                    context: file,
                    name,
                    number,
                    doorbell,
                    channel,
                    base,
                    count,
                    stride,
                    record,
                    produced: 0,
                    events: 0,
                    overrun: false,
                };
                queue.disarm();
                self.completions.insert(number, queue);
                reply([number, entries, number])
            }
            CREATE_SRQ => {
                let CreateSrq { domain, entries, segments, base, record, .. } = parse(body)?;
                owns(domain)?;
                let (count, stride) = (
                    (entries as usize + 1).next_power_of_two(),
                    (16 + 16 * segments as usize).next_power_of_two().max(32),
                );
                let number = self.next_serial();
                self.shared.insert(
                    number,
                    Receives {
                        domain,
                        base: base as usize,
                        count,
                        stride,
                        record: record as usize,
                        consumed: 0,
                        next: Some(0),
                    },
                );
                reply([number, entries, segments, number, number])
            }
            CREATE_QP => parse(body)
                .and_then(|wanted: CreateQp| owns(wanted.domain).map(|()| wanted))
                .and_then(|wanted| self.create_pair(file, wanted)),
            QUERY_QP => Ok(Vec::new()),
            MODIFY_QP | EX_MODIFY_QP => parse(body)
                .and_then(|wanted: Modify| self.modify(wanted).and(reply([0, 8, 8, wanted.qp]))),
            _ => Err(EOPNOTSUPP),
        }
    }

    fn register(
        &mut self,
        Register { start, length, virtual_address: alias, domain, rights }: Register,
    ) -> Outcome {
        require(
            length > 0
                && (start ^ alias) % 4096 == 0
                && (rights & (right::WRITE | right::ATOMIC) == 0
                    || rights & right::LOCAL_WRITE != 0),
            EINVAL,
        )?;
        let pages = |start: u64, length: u64| (start % 4096 + length).next_multiple_of(4096);
        let pinned = pages(start, length)
            + self.regions.values().map(|region| pages(region.start, region.length)).sum::<u64>();
        require(
            !self.options.memlock
                || getrlimit(Resource::Memlock).current.is_none_or(|limit| pinned <= limit),
            ENOMEM,
        )?;
        // As pinning does, this fails for memory that is not mapped, or may not be written.
        let advice = if rights & right::LOCAL_WRITE != 0 {
            libc::MADV_POPULATE_WRITE
        } else {
            libc::MADV_POPULATE_READ
        };
        let first = (start - start % 4096) as *mut _;
        // SAFETY: it changes no byte.
        let status = unsafe { libc::madvise(first, pages(start, length) as usize, advice) };
        require(status == 0, EFAULT)?;
        let key = self.add_region(Region { domain, start, alias, length, rights })?;
        reply([key; 3])
    }

    /// Worse than any card, it uses a key again as soon as it can.
    pub fn add_region(&mut self, region: Region) -> Outcome<u32> {
        let key = (3..)
            .map(|index| index << 8 | 0x5a)
            .find(|key| !self.regions.contains_key(key))
            .ok_or(ENOMEM)?;
        self.regions.insert(key, region);
        self.count("registered", 1);
        Ok(key)
    }

    fn create_pair(&mut self, context: i32, wanted: CreateQp) -> Outcome {
        let CreateQp { domain, send_cq, receive_cq, srq, flags, index, capacities, .. } = wanted;
        let kind = match (wanted.kind, flags >> 4 & 3) {
            (2, 0) => Kind::Rc,
            (4, 0) => Kind::Ud,
            (0xff, 1) if wanted.has_srq != 0 && !self.options.no_dc => Kind::Target(wanted.key),
            (0xff, 2) if !self.options.no_dc => Kind::Initiator,
            _ => return Err(EOPNOTSUPP),
        };
        let shared = (wanted.has_srq != 0).then_some(srq);
        require(
            [send_cq, receive_cq].iter().all(|queue| self.completions.contains_key(queue))
                && shared.is_none_or(|srq| self.shared.contains_key(&srq)),
            EINVAL,
        )?;
        let mut numbers = (1..=1 << SLOT_SHIFT).map(|step| {
            (self.fabric.slot << SLOT_SHIFT) | ((self.last_pair + step) % (1 << SLOT_SHIFT))
        });
        let number = numbers.find(|number| !self.pairs.contains_key(number)).ok_or(ENOMEM)?;
        let (base, record, count, stride) = (
            wanted.base as usize,
            wanted.record as usize,
            wanted.receives as usize,
            1 << wanted.receive_shift,
        );
        let is_free = |register: &u32| {
            !self.pairs.values().any(|pair| {
                pair.context == context && pair.register.is_some_and(|taken| taken.0 == *register)
            })
        };
        let register = (1..REGISTERS)
            .map(|place| place / 2 * 4 + place % 2)
            .find(is_free)
            .filter(|_| wanted.blocks > 0);
        let Some(crate::card::Context { card, pages, .. }) = self.contexts.get(&context) else {
            return Err(EINVAL);
        };
        let register = register.and_then(|register| {
            Some((
                register,
                pages.get(&(register as usize / 4))? + 0x800 + register as usize % 4 * 512,
            ))
        });
        let pair = Pair {
            kind,
            state: State::Reset,
            context,
            card: *card,
            domain,
            index,
            send_cq,
            receive_cq,
            shared,
            own: (count > 0).then_some(Receives {
                domain,
                base,
                count,
                stride,
                record,
                consumed: 0,
                next: None,
            }),
            scatters: flags & 2 != 0 && kind != Kind::Ud,
            sends: base + count * stride,
            blocks: wanted.blocks as usize,
            record,
            register,
            consumed: 0,
            flight: Default::default(),
            attributes: Attributes::default(),
        };
        self.last_pair = number;
        self.pairs.insert(number, pair);
        self.count(
            format_args!(
                "made-{}",
                match kind {
                    Kind::Ud => "ud",
                    Kind::Rc => "rc",
                    Kind::Initiator => "dci",
                    Kind::Target(_) => "dct",
                }
            ),
            1,
        );
        // A target is told its number when it starts.
        let told = if let Kind::Target(_) = kind { 0 } else { number };
        Ok([&[number, told][..], &capacities, &[0, register.map_or(0, |register| register.0)]]
            .concat()
            .as_bytes()
            .into())
    }

    /// `None` if the command is not one that frees.
    fn free(&mut self, command: u32, body: &[u8]) -> Option<Outcome> {
        let handle = parse::<u32>(body).ok()?;
        let used = |uses: &dyn Fn(&Pair) -> bool| require(!self.pairs.values().any(uses), EBUSY);
        let gone = |was_there: bool| require(was_there, EINVAL).map(|()| Vec::new());
        Some(match command {
            DESTROY_AH => gone(self.handles.remove(&handle).is_some()),
            DEREG_MR => gone(self.regions.remove(&handle).is_some()),
            DETACH_MCAST => parse(body).and_then(|wanted| gone(self.detach(wanted))),
            DESTROY_QP => require(!self.groups.has(handle), EBUSY)
                .and_then(|()| gone(self.pairs.remove(&handle).is_some())),
            DESTROY_SRQ => used(&|pair| pair.shared == Some(handle))
                .and_then(|()| gone(self.shared.remove(&handle).is_some())),
            DESTROY_CQ => used(&|pair| pair.send_cq == handle || pair.receive_cq == handle)
                .and_then(|()| {
                    // The library waits until as many events as it has read are acknowledged.
                    let queue = self.completions.remove(&handle).ok_or(EINVAL)?;
                    let faults = u32::from(queue.overrun)
                        .saturating_sub(unread(self.contexts[&queue.context].events.as_ref(), 16));
                    reply([
                        queue.channel.as_ref().map_or(0, |channel| {
                            queue.events.saturating_sub(unread(Some(channel), 8))
                        }),
                        faults,
                    ])
                }),
            DEALLOC_PD => {
                let mut domains = self
                    .regions
                    .values()
                    .map(|region| region.domain)
                    .chain(self.shared.values().map(|queue| queue.domain))
                    .chain(self.handles.values().copied());
                used(&|pair| pair.domain == handle)
                    .and(require(!domains.any(|domain| domain == handle), EBUSY))
                    .and_then(|()| gone(self.domains.remove(&handle).is_some()))
            }
            _ => return None,
        })
    }
}
