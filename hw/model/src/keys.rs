//! Device memory and indirect keys, which are made by `ioctl`, and the work entries that use them.

use crate::card::{Model, syndrome};
use crate::commands::{Outcome, require};
use crate::options::{self, OPTIONS};
use crate::queues::{Segment, number};
use crate::uverbs::Region;
use libc::{EBUSY, EINVAL, ENOMEM, ENOTTY};
use std::collections::BTreeMap;
use zerocopy::IntoBytes;

/// What each card has, for all processes together.
pub const DEVICE_MEMORY: usize = 128 << 10;
const ZERO_BASED: u32 = 32;

/// An object and a method, from `rdma/ib_user_ioctl_cmds.h` and `rdma/mlx5_user_ioctl_cmds.h`.
const ALLOCATE: [u16; 2] = [14, 0];
const FREE: [u16; 2] = [14, 1];
const REGISTER: [u16; 2] = [7, 0];
const CREATE_OBJECT: [u16; 2] = [0x1001, 0x1000];
const DESTROY_OBJECT: [u16; 2] = [0x1001, 0x1001];

#[repr(C)]
struct Attribute {
    id: u16,
    length: u16,
    flags: u32,
    /// A value of up to 8 bytes, or an address.
    data: u64,
}

struct Memory {
    context: i32,
    bytes: Box<[u8]>,
    /// Its file tells other processes that it is taken.
    _claim: tempfile::NamedTempFile,
}

struct Indirect {
    context: i32,
    domain: u32,
    capacity: usize,
    /// The first piece of each row with the row's stride, and how many pieces each has.
    rows: Vec<(Segment, u64)>,
    pieces: u64,
}

#[derive(Default)]
pub struct Keys {
    memories: BTreeMap<u32, Memory>,
    indirect: BTreeMap<u32, Indirect>,
}

impl Keys {
    pub fn len(&self) -> usize {
        self.memories.len() + self.indirect.len()
    }

    pub fn close(&mut self, context: i32) {
        self.memories.retain(|_, memory| memory.context != context);
        self.indirect.retain(|_, key| key.context != context);
    }
}

struct Attributes<'a>(&'a mut [Attribute]);

impl Attributes<'_> {
    fn find(&mut self, id: u16) -> Outcome<&mut Attribute> {
        self.0.iter_mut().find(|attribute| attribute.id == id).ok_or(EINVAL)
    }

    fn get(&mut self, id: u16) -> Outcome<u64> {
        self.find(id).map(|attribute| attribute.data)
    }

    fn bytes(&mut self, id: u16) -> Outcome<&mut [u8]> {
        let found = self.find(id)?;
        // SAFETY: the attribute says that there are this many bytes there.
        Ok(unsafe { std::slice::from_raw_parts_mut(found.data as *mut u8, found.length.into()) })
    }

    fn answer(&mut self, id: u16, value: &[u8]) -> Outcome<()> {
        let mut value = value.iter().copied();
        self.bytes(id)?.fill_with(|| value.next().unwrap_or(0));
        Ok(())
    }
}

impl Model {
    /// All but a few methods are refused, so that the library writes its commands.
    ///
    /// # Safety
    /// `header` must be as the kernel would need it.
    pub unsafe fn control(&mut self, context: i32, header: *mut u8) -> Outcome<()> {
        // SAFETY: the caller's contract.
        let [_, object, method, count] = unsafe { header.cast::<[u16; 4]>().read() };
        // SAFETY: as above.
        let mut given = Attributes(unsafe {
            std::slice::from_raw_parts_mut(header.add(24).cast(), count.into())
        });
        match [object, method] {
            ALLOCATE => {
                self.admit()?;
                let (memory, handle) =
                    (self.claim(context, given.get(1)? as usize)?, self.next_serial());
                self.keys.memories.insert(handle, memory);
                given.find(0)?.data = handle.into();
                given.answer(0x1000, &[]).and(given.answer(0x1001, &[]))
            }
            FREE => {
                let handle = given.get(0)? as u32;
                let start = self.keys.memories.get(&handle).ok_or(EINVAL)?.bytes.as_ptr() as u64;
                require(self.regions.values().all(|region| region.start != start), EBUSY)?;
                self.keys.memories.remove(&handle).map(drop).ok_or(EINVAL)
            }
            REGISTER => {
                self.admit()?;
                let (length, handle) = (given.get(2)?, given.get(5)? as u32);
                let (domain, rights) = (given.get(3)? as u32, given.get(4)? as u32);
                let memory = &mut self.keys.memories.get_mut(&handle).ok_or(EINVAL)?.bytes;
                require(given.get(1)? == 0 && length <= memory.len() as u64, EINVAL)?;
                require(rights & ZERO_BASED != 0, EINVAL)?;
                let start = memory.as_mut_ptr() as u64;
                let key = self.add_region(Region { domain, start, alias: 0, length, rights })?;
                given.find(0)?.data = key.into();
                given.answer(6, key.as_bytes()).and(given.answer(7, key.as_bytes()))
            }
            CREATE_OBJECT => {
                self.admit()?;
                let wanted = given.bytes(0x1001)?;
                // The command that creates a key, for one that is free, made of other keys, and open to UMR.
                require(wanted.len() >= 80 && number(wanted, 0, 2) == 0x200, EINVAL)?;
                require(number(wanted, 16, 4) & 0x5c00_8300 == 0x4000_8200, EINVAL)?;
                let (domain, capacity) =
                    (number(wanted, 29, 3) as u32, number(wanted, 68, 4) as usize);
                require(self.domains.get(&domain) == Some(&context), EINVAL)?;
                let index = self.next_serial() | 1 << 20;
                let key = Indirect { context, domain, capacity, rows: Vec::new(), pieces: 0 };
                self.keys.indirect.insert(index << 8, key);
                given.find(0x1000)?.data = (index << 8).into();
                given.answer(0x1002, [0, 0, index.to_be()].as_bytes())
            }
            DESTROY_OBJECT => {
                self.keys.indirect.remove(&(given.get(0x1000)? as u32)).map(drop).ok_or(EINVAL)
            }
            _ => Err(ENOTTY),
        }
    }

    fn claim(&mut self, context: i32, length: usize) -> Outcome<Memory> {
        let folder = options::folder()
            .join(format!("memory/{}", self.contexts.get(&context).ok_or(EINVAL)?.card));
        let claim = || {
            std::fs::create_dir_all(&folder)?;
            let lock = std::fs::File::open(&folder)?;
            lock.lock()?;
            let claim = tempfile::NamedTempFile::new_in(&folder)?;
            claim.as_file().set_len(length as u64)?;
            let sizes = std::fs::read_dir(&folder)?
                .filter_map(|file| Some(file.ok()?.metadata().ok()?.len()));
            let taken = OPTIONS.memory_taken + sizes.sum::<u64>() as usize;
            std::io::Result::Ok(Some(claim).filter(|_| taken <= DEVICE_MEMORY))
        };
        let _claim = claim().ok().flatten().ok_or(ENOMEM)?;
        self.count("device-memory", length);
        Ok(Memory { context, bytes: vec![0; length].into(), _claim })
    }

    /// Executes a UMR entry, whose list repeats and is inline.
    pub fn interleave(&mut self, domain: u32, entry: &[u8]) -> Result<(), u8> {
        let (key, refused) = (number(entry, 12, 4) as u32, Err(syndrome::LOCAL_OPERATION));
        let found = self.keys.indirect.get_mut(&key).filter(|found| found.domain == domain);
        let (Some(found), Some((head, list))) = (found, entry.split_at_checked(144)) else {
            return refused;
        };
        let (count, pieces, entries) =
            (number(head, 142, 2) as usize, number(head, 136, 4), number(head, 20, 2) as usize);
        let row = |bytes: &[u8]| {
            let length = number(bytes, 2, 2) as usize;
            (Segment { length, ..Segment::parse(bytes) }, number(bytes, 0, 2))
        };
        let rows = Vec::from_iter(list.chunks(16).take(count).map(row));
        let round = rows.iter().map(|row| row.0.length as u64).sum::<u64>();
        // The length is set, and the key taken into use.
        let is_sound = head[16] == 0x80
            && number(head, 24, 8) & (1 << 29 | 1) == 1 << 29 | 1
            && head[64] == 0
            && (entries, entries) == ((count + 1).next_multiple_of(4), list.len() / 16 + 1)
            && entries <= found.capacity
            && [number(head, 128, 4), number(head, 132, 4), number(head, 88, 8)]
                == [round, 0x400, round * pieces];
        if !is_sound {
            return refused;
        }
        (found.rows, found.pieces) = (rows, pieces);
        Ok(())
    }

    /// The bytes that a segment stands for, through a key of either kind.
    pub fn load(&self, domain: u32, segment: Segment) -> Result<Vec<u8>, u8> {
        let Segment { length, key, address } = segment;
        let Some(indirect) = self.keys.indirect.get(&key).filter(|key| key.domain == domain) else {
            let base = self.reach(domain, segment, 0).ok_or(syndrome::LOCAL_PROTECTION)?;
            // SAFETY: it is registered.
            return Ok(unsafe { std::slice::from_raw_parts(base, length) }.into());
        };
        let round = indirect.rows.iter().map(|row| row.0.length as u64).sum::<u64>().max(1);
        let (end, mut bytes) = ((address + length as u64).div_ceil(round), Vec::new());
        if end > indirect.pieces {
            return Err(syndrome::LOCAL_PROTECTION);
        }
        for piece in address / round..end {
            for &(first, stride) in &indirect.rows {
                let address = first.address + piece * stride;
                bytes.extend(self.load(domain, Segment { address, ..first })?);
            }
        }
        Ok(bytes[(address % round) as usize..][..length].into())
    }

    /// Executes a transpose entry, within the limits that UCC keeps to.
    pub fn transpose(&mut self, domain: u32, entry: &[u8]) -> Result<(), u8> {
        self.datagrams += 1;
        if OPTIONS.no_transpose || entry.len() != 64 || self.datagrams == OPTIONS.spoil {
            return Err(syndrome::LOCAL_OPERATION);
        }
        let [element, columns, rows] =
            [(16, 4), (20, 2), (22, 2)].map(|(at, size)| number(entry, at, size) as usize);
        let [from, to] = [32, 48].map(|at| Segment::parse(&entry[at..]));
        let held =
            rows * (columns.next_power_of_two() * element.max(8).next_power_of_two()).max(128);
        let fits = element <= 128 && rows.max(columns) <= 64 && held <= 8192;
        if !fits || [from.length, to.length] != [element * rows * columns; 2] {
            return Err(syndrome::LOCAL_OPERATION);
        }
        let matrix = self.load(domain, from)?;
        let cells = (0..rows * columns).map(|at| (at % rows * columns + at / rows) * element);
        let transposed = Vec::from_iter(cells.flat_map(|at| &matrix[at..at + element]).copied());
        self.scatter(domain, &[to], &transposed)
    }
}
