//! Decodes a work entry and gathers its data, and refuses what a card would.

use crate::card::{Model, syndrome::*};
use crate::commands::require;
use crate::fabric::{Credentials, End, Operation, Proof};
use crate::options::OPTIONS;
use crate::pairs::{Kind, Pair};
use crate::queues::{Segment, fetch, number};

pub const NOP: u8 = 0x00;
pub const WRITE: u8 = 0x08;
const WRITE_IMMEDIATE: u8 = 0x09;
pub const SEND: u8 = 0x0a;
const SEND_IMMEDIATE: u8 = 0x0b;
pub const READ: u8 = 0x10;
pub const COMPARE_SWAP: u8 = 0x11;
pub const ADD: u8 = 0x12;
const MASKED_COMPARE_SWAP: u8 = 0x14;
const MASKED_ADD: u8 = 0x15;
pub const UMR: u8 = 0x25;
pub const TRANSPOSE: u8 = 0x32;

/// Whether an entry brings something back.
pub fn fetches(opcode: u8) -> bool {
    matches!(opcode, READ | COMPARE_SWAP | ADD | MASKED_COMPARE_SWAP | MASKED_ADD)
}

/// What the first segment says.
#[derive(Clone, Copy)]
pub struct Control {
    pub mark: u16,
    pub blocks: u16,
    pub opcode: u8,
    pub signalled: bool,
    /// Whether the card does it alone.
    pub is_local: bool,
}

pub struct Entry {
    pub control: Control,
    pub bytes: Vec<u8>,
    pub credentials: Credentials,
    /// For UD and DC, the GID that it goes to.
    pub gid: [u8; 16],
    pub operation: Operation,
    /// Where what it brings back goes.
    pub buffers: Vec<Segment>,
    pub is_inline: bool,
    pub is_compact: bool,
    pub traffic_class: u8,
    /// How many of its pointers the card followed into host memory.
    pub host_reads: usize,
}

fn segment(pair: &Pair, mark: u16, index: usize) -> [u8; 16] {
    // The send queue follows the queue pair's own receives.
    let sends = pair.created.base + pair.own.as_ref().map_or(0, |own| own.count * own.stride);
    fetch(sends + (usize::from(mark) * 64 + index * 16) % (pair.created.blocks as usize * 64))
}

pub fn control(pair: &Pair, mark: u16) -> Control {
    let bytes = segment(pair, mark, 0);
    let (blocks, opcode) = (u16::from(bytes[7] & 0x3f).div_ceil(4).max(1), bytes[3]);
    let (signalled, is_local) = (bytes[11] & 8 != 0, matches!(opcode, NOP | UMR | TRANSPOSE));
    Control { mark, blocks, opcode, signalled, is_local }
}

/// Whether half of a register has all of the entry that it names, if that fits. One bare segment need not.
pub fn is_copied(pair: &Pair, half: &[u8; 256]) -> bool {
    let (mark, size) = (number(half, 1, 2) as u16, usize::from(half[7]));
    let mut copies = half.chunks(16).take(size).enumerate();
    !(2..=16).contains(&size) || copies.all(|(index, copy)| copy == segment(pair, mark, index))
}

impl Model {
    /// The entry at block `mark`, or the syndrome that it earns.
    pub fn decode(&self, pair: &Pair, mark: u16) -> Result<Entry, u8> {
        let (first, control) = (segment(pair, mark, 0), control(pair, mark));
        let (size, Control { opcode, is_local, .. }) = (usize::from(first[7]), control);
        // The modifier of a masked atomic is its width.
        let width = match (opcode, first[0]) {
            (MASKED_COMPARE_SWAP | MASKED_ADD, 8) => 4,
            (MASKED_COMPARE_SWAP | MASKED_ADD, 9) => 8,
            (MASKED_COMPARE_SWAP | MASKED_ADD, _) | (_, 1..) => return Err(LOCAL_OPERATION),
            _ => 8,
        };
        let immediate = matches!(opcode, SEND_IMMEDIATE | WRITE_IMMEDIATE)
            .then(|| number(&first, 12, 4) as u32);
        let (is_masked, opcode) = match opcode {
            SEND_IMMEDIATE => (false, SEND),
            WRITE_IMMEDIATE => (false, WRITE),
            MASKED_COMPARE_SWAP => (true, COMPARE_SWAP),
            MASKED_ADD => (true, ADD),
            _ => (false, opcode),
        };
        require((1..=32).contains(&size), LOCAL_OPERATION)?;
        require(number(&first, 1, 2) == mark.into(), LOCAL_OPERATION)?;
        require(number(&first, 4, 3) == pair.number.into(), LOCAL_OPERATION)?;
        let is_reliable =
            opcode == WRITE || is_local || fetches(opcode) && pair.attributes.reads > 0;
        require(
            matches!(opcode, SEND | NOP) || is_reliable && pair.kind != Kind::Ud,
            LOCAL_OPERATION,
        )?;

        let bytes = Vec::from_iter((0..size).flat_map(|index| segment(pair, mark, index)));
        let mut rest = if is_local { &[] } else { &bytes[16..] };
        let mut take = |length: usize| rest.split_off(..length).ok_or(LOCAL_OPERATION);
        let (mut credentials, mut gid) = (pair.connection(), [0; 16]);
        let (mut is_compact, mut traffic_class) = (false, pair.attributes.path.traffic_class);
        if pair.kind != Kind::Rc && !is_local {
            let vector = &mut [0; 48];
            vector[..16].copy_from_slice(take(16)?);
            // The compact vector has no global header, without which nothing travels on Ethernet.
            is_compact = vector[8] == 0 && !OPTIONS.roce;
            if !is_compact {
                require(vector[8] == 0x80, LOCAL_OPERATION)?;
                vector[16..].copy_from_slice(take(32)?);
            }
            traffic_class = vector[26];
            gid.copy_from_slice(&vector[32..]);
            let (lid, source) = (number(vector, 14, 2) as u16, (number(vector, 28, 4) >> 20) as u8);
            let to = End { card: OPTIONS.route(lid, source, gid), qp: number(vector, 9, 3) as u32 };
            let proof = match pair.kind {
                Kind::Ud => Proof::Qkey(number(vector, 0, 4) as u32),
                _ => Proof::DcKey(number(vector, 0, 8)),
            };
            credentials = pair.credentials(to, proof);
        }
        let mut operation = Operation { opcode, immediate, ..Operation::default() };
        let Operation { remote, operands, payload, .. } = &mut operation;
        if opcode != SEND && !is_local {
            let bytes = take(16)?;
            (remote.address, remote.key) = (number(bytes, 0, 8), number(bytes, 8, 4) as u32);
        }
        let is_atomic = matches!(opcode, COMPARE_SWAP | ADD);
        if is_atomic {
            let count = if is_masked && opcode == COMPARE_SWAP { 4 } else { 2 };
            let bytes = take((count * width).max(16))?;
            *operands = std::array::from_fn(|at| {
                if at < count { number(bytes, at * width, width) } else { u64::MAX }
            });
            if !is_masked && opcode == ADD {
                operands[1] = 0;
            }
        }
        let longest = if pair.kind == Kind::Ud { OPTIONS.mtu } else { 1 << 30 };
        let (mut buffers, mut is_inline) = (Vec::new(), false);
        let mut host_reads = 0;
        while let Some(&lead) = rest.first() {
            let (pointer, inline) =
                (Segment::parse(rest), number(rest, 0, 4) as usize & 0x7fff_ffff);
            is_inline = lead & 0x80 != 0;
            require(!is_inline || !fetches(opcode), LOCAL_OPERATION)?;
            let size = if is_inline { (4 + inline).next_multiple_of(16) } else { 16 };
            let bytes = rest.split_off(..size).ok_or(LOCAL_LENGTH)?;
            remote.length += if is_inline { inline } else { pointer.length };
            require(remote.length <= longest, LOCAL_LENGTH)?;
            match is_inline {
                true => payload.extend_from_slice(&bytes[4..4 + inline]),
                false if fetches(opcode) => buffers.push(pointer),
                false => {
                    payload.append(&mut self.load(pair.created.domain, pointer)?);
                    host_reads += usize::from(self.regions.is_in_host(pointer.key));
                }
            }
        }
        require(!is_atomic || remote.length == width, LOCAL_LENGTH)?;
        Ok(Entry {
            control,
            bytes,
            credentials,
            gid,
            operation,
            buffers,
            is_inline,
            is_compact,
            host_reads,
            traffic_class,
        })
    }
}
