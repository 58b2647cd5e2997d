//! A card's queues that talk to themselves, used through `sinew-hw` alone.

use sinew_hw::verbs::{
    Access, AddressHandle, Completions, Device, Library, Mode, Path, QpAttributes, QueuePair,
    Receives, Registration, Transport,
};
use sinew_hw::{Completion, Data, Destination, Operation, Order, Remote, Slice, Work};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Where the memory is, in every process and in `tests/system/loop.h`.
pub const BASE: u64 = 0x1000_0000;
/// Its first 8 KiB are free for use, and the rest are receives of 512 bytes.
pub const LENGTH: usize = 1 << 20;
/// The key of a UD queue pair or a DC target.
pub const KEY: u32 = 0x1234;

/// A queue pair, and whatever receives from it.
#[allow(missing_docs, reason = "the types say it")]
pub struct Loop {
    pub qp: QueuePair,
    pub completions: Completions,
    pub receives: Receives,
    pub to: Option<Destination>,
    pub way: Arc<AddressHandle>,
    pub other: QueuePair,
    pub memory: Registration,
    pub device: Arc<Device>,
}

impl Loop {
    /// `transport` is `ud`, `rc` or `dc`. It posts this many receives, and has room for that many completions.
    pub fn new(transport: &str, mode: Mode, receives: u16, completions: u16) -> Loop {
        let library = Box::leak(Box::new(Library::load().unwrap()));
        let device = Device::open(library, &library.devices()[0]).unwrap();
        // SAFETY: nothing else is mapped there, and the pages are never unmapped.
        let memory = unsafe {
            let rights = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
            libc::mmap(BASE as *mut _, LENGTH, rights, flags, -1, 0);
            Registration::new(&device, BASE as *const u8, LENGTH, Access::all()).unwrap()
        };
        let (completions, port) =
            (Completions::new(&device, completions, mode).unwrap(), device.port(1).unwrap());
        // The last of the IPv4 addresses is that of RoCE v2.
        let gids =
            (0..8).rev().filter_map(|index| Some((index, device.gid(1, index.into())?.bytes)));
        let global = gids.filter(|_| port.needs_gid).find(|gid| gid.1[10..12] == [255; 2]);
        let path = Path { port: 1, lid: port.lid, global, ..Path::default() };
        let way = AddressHandle::new(&device, &path).unwrap();
        let link = |peer| QpAttributes {
            path,
            mtu: port.mtu,
            peer,
            rights: Access::all(),
            reads: 4,
            patience: 16,
            receive_retries: 6,
            ..QpAttributes::default()
        };
        let [receiver, sender] = match transport {
            "ud" => [Transport::Datagram { receives: 1024, qkey: KEY }; 2],
            "rc" => [Transport::Reliable; 2],
            _ => [Transport::Target(KEY.into()), Transport::Initiator],
        };
        let shared = (transport != "ud").then(|| Receives::shared(&completions, 1024).unwrap());
        let mut other = QueuePair::new(&completions, receiver, 0, shared.as_ref()).unwrap();
        let mut qp = QueuePair::new(&completions, sender, 15, None).unwrap();
        let own = other.start(&link(qp.number())).unwrap();
        qp.start(&link(other.number())).unwrap();
        let to = match transport {
            "ud" => Some(way.to_datagram(other.number(), KEY)),
            "rc" => None,
            _ => Some(way.to_target(other.number(), KEY.into())),
        };
        let queue = shared.or(own).unwrap();
        let mut this = Loop { qp, completions, receives: queue, to, way, other, memory, device };
        let buffers = Vec::from_iter(
            (0..receives).map(|slot| (slot, this.slice(8192 + 512 * u64::from(slot), 512))),
        );
        // SAFETY: the memory is never freed.
        assert_eq!(unsafe { this.receives.post(buffers.into_iter()) }, usize::from(receives));
        this
    }

    /// A part of the memory.
    pub fn slice(&self, offset: u64, length: u32) -> Slice {
        Slice { address: BASE + offset, length, key: self.memory.local_key }
    }

    /// A place in the memory.
    pub fn remote(&self, offset: u64) -> Remote {
        Remote { address: BASE + offset, key: self.memory.remote_key }
    }

    /// Posts an entry that there is room for. A compare-and-swap is fenced.
    pub fn post(&mut self, operation: Operation, data: Data<'_>, signal: bool) -> u16 {
        let is_fenced = matches!(operation, Operation::CompareSwap(..));
        let order = if is_fenced { Order::Fence } else { Order::Relaxed };
        let work = Work { operation, data, to: self.to.as_ref(), signal, order };
        // SAFETY: the memory is never freed, and callers keep inline data short.
        unsafe { self.qp.post(&work) }.unwrap()
    }

    /// Waits for the next completion of either kind, and passes over those of the other.
    pub fn next(&mut self, of_receive: bool) -> Completion {
        let start = Instant::now();
        loop {
            assert!(start.elapsed() < Duration::from_secs(20), "no completion");
            match self.completions.poll().map(|(completion, _)| completion) {
                Some(completion) if completion.is_receive == of_receive => {
                    if !of_receive {
                        // SAFETY: it is the latest.
                        unsafe { self.qp.retire(completion.mark) };
                    }
                    return completion;
                }
                _ => std::hint::spin_loop(),
            }
        }
    }

    /// Posts a signalled entry, and waits for it.
    pub fn run(&mut self, operation: Operation, data: Data<'_>) -> Completion {
        let (mark, completion) = (self.post(operation, data, true), self.next(false));
        assert_eq!((completion.mark, completion.qp), (mark, self.qp.number()));
        completion
    }
}

/// A copy of some of the memory.
pub fn peek<const N: usize>(offset: u64) -> [u8; N] {
    // SAFETY: a `Loop` has mapped it.
    unsafe { ((BASE + offset) as *const [u8; N]).read_volatile() }
}
