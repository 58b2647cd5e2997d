//! Decodes a work entry, and refuses what a card would.

use crate::card::{Kind, Pair, syndrome};
use crate::fabric::Place;
use crate::queues::{Segment, fetch, number};

pub const NOP: u8 = 0x00;
pub const WRITE: u8 = 0x08;
pub const SEND: u8 = 0x0a;
pub const SEND_IMMEDIATE: u8 = 0x0b;
pub const READ: u8 = 0x10;
pub const COMPARE_SWAP: u8 = 0x11;
pub const ADD: u8 = 0x12;
pub const UMR: u8 = 0x25;
pub const TRANSPOSE: u8 = 0x32;

/// Whom a UD or DC entry is for.
#[derive(Clone, Copy, PartialEq)]
pub struct Vector {
    pub key: u64,
    pub qp: u32,
    pub lid: u16,
    pub source: usize,
    pub gid: u128,
}

pub enum Data {
    Inline(Vec<u8>),
    Pointer(Segment),
}

/// What the first segment says.
#[derive(Clone, Copy)]
pub struct Control {
    pub mark: u16,
    pub blocks: u16,
    pub opcode: u8,
    pub signalled: bool,
}

impl Control {
    pub fn is_send(self) -> bool {
        matches!(self.opcode, SEND | SEND_IMMEDIATE)
    }
}

pub struct Entry {
    pub control: Control,
    pub bytes: Vec<u8>,
    pub immediate: Option<u32>,
    pub vector: Option<Vector>,
    pub place: Place,
    /// What is swapped in or added, and what is compared.
    pub operands: (u64, u64),
    pub data: Vec<Data>,
}

fn segment(pair: &Pair, mark: u16, index: usize) -> [u8; 16] {
    fetch(pair.sends + (usize::from(mark) * 64 + index * 16) % (pair.blocks * 64))
}

pub fn control(pair: &Pair, mark: u16) -> Control {
    let bytes = segment(pair, mark, 0);
    let blocks = u16::from(bytes[7] & 0x3f).div_ceil(4).max(1);
    Control { mark, blocks, opcode: bytes[3], signalled: bytes[11] & 8 != 0 }
}

/// Whether half of a register has all of the entry that it names, if that fits. One bare segment need not.
pub fn is_copied(pair: &Pair, half: &[u8; 256]) -> bool {
    let (mark, size) = (number(half, 1, 2) as u16, usize::from(half[7]));
    let mut copies = half.chunks(16).take(size).enumerate();
    !(2..=16).contains(&size) || copies.all(|(index, copy)| copy == segment(pair, mark, index))
}

/// The entry at block `mark`, or the syndrome that it earns.
pub fn decode(pair: &Pair, mark: u16) -> Result<Entry, u8> {
    let require = |holds: bool| if holds { Ok(()) } else { Err(syndrome::LOCAL_OPERATION) };
    let (first, control) = (segment(pair, mark, 0), control(pair, mark));
    let (size, opcode) = (usize::from(first[7]), control.opcode);
    require(first[0] == 0 && (1..=32).contains(&size))?;
    require(number(&first, 1, 2) == mark.into() && number(&first, 4, 3) == pair.number.into())?;
    let is_send = control.is_send();
    let is_reliable = matches!(opcode, WRITE | READ | COMPARE_SWAP | ADD | UMR | TRANSPOSE);
    require(is_send || opcode == NOP || is_reliable && pair.kind != Kind::Ud)?;

    let bytes = Vec::from_iter((0..size).flat_map(|index| segment(pair, mark, index)));
    let is_bare = matches!(opcode, NOP | UMR | TRANSPOSE);
    let mut rest = if is_bare { &[] } else { &bytes[16..] };
    let mut take = |length: usize| rest.split_off(..length).ok_or(syndrome::LOCAL_OPERATION);
    let (mut vector, mut place, mut operands) = (None, Place { address: 0, key: 0 }, (0, 0));
    if pair.kind != Kind::Rc && !is_bare {
        let bytes = take(48)?;
        require(bytes[8] == 0x80)?;
        vector = Some(Vector {
            key: number(bytes, 0, 8),
            qp: number(bytes, 9, 3) as u32,
            lid: number(bytes, 14, 2) as u16,
            source: (number(bytes, 28, 4) >> 20 & 0xff) as usize,
            gid: u128::from(number(bytes, 32, 8)) << 64 | u128::from(number(bytes, 40, 8)),
        });
    }
    if !is_send && !is_bare {
        let bytes = take(16)?;
        place = Place { address: number(bytes, 0, 8), key: number(bytes, 8, 4) as u32 };
    }
    let is_atomic = matches!(opcode, COMPARE_SWAP | ADD);
    if is_atomic {
        let bytes = take(16)?;
        operands = (number(bytes, 0, 8), number(bytes, 8, 8));
    }
    let mut data = Vec::new();
    while let Some(&lead) = rest.first() {
        let (is_inline, length) = (lead & 0x80 != 0, number(rest, 0, 4) as usize & 0x7fff_ffff);
        require(!is_inline || !is_atomic && opcode != READ)?;
        let size = if is_inline { (4 + length).next_multiple_of(16) } else { 16 };
        let bytes = rest.split_off(..size).ok_or(syndrome::LOCAL_LENGTH)?;
        data.push(if is_inline {
            Data::Inline(bytes[4..4 + length].into())
        } else {
            Data::Pointer(Segment::parse(bytes))
        });
    }
    let immediate = (opcode == SEND_IMMEDIATE).then(|| number(&first, 12, 4) as u32);
    let entry = Entry { control, immediate, vector, place, operands, data, bytes };
    let fits = if is_atomic { entry.length() == 8 } else { entry.length() <= 1 << 30 };
    if fits { Ok(entry) } else { Err(syndrome::LOCAL_LENGTH) }
}

impl Entry {
    /// Whether the card does it alone.
    pub fn is_local(&self) -> bool {
        matches!(self.control.opcode, UMR | TRANSPOSE)
    }

    pub fn length(&self) -> usize {
        let length = |data: &Data| match data {
            Data::Inline(bytes) => bytes.len(),
            Data::Pointer(segment) => segment.length,
        };
        self.data.iter().map(length).sum()
    }

    pub fn pointers(&self) -> Vec<Segment> {
        let pointer = |data: &Data| if let Data::Pointer(to) = data { Some(*to) } else { None };
        self.data.iter().filter_map(pointer).collect()
    }
}
