//! Finding and mapping a node segment.
//!
//! Each worker of a large node starts with an empty file, and all take that of the one with the lowest id, through
//! `/proc`. So they agree without a message. One that cannot open it writes to rings of its own. One that has chosen
//! another file passes that to its readers, which then poll both.

use super::channel::Doorbell;
use super::connect::WAKE_UP;
use super::{Shm, Standing};
use crate::sys::mapping::{self, Mapping};
use crate::sys::poller::{Source, Token, Watched};
use crate::sys::{self, local, machine};
use rustix::fs::{FallocateFlags, fallocate, fstat};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use sinew_base::transport::WorkerContext;
use sinew_core::ring::Ring;
use sinew_core::ring::node::{self, Directory, Layout, RING};
use sinew_core::ring::queue::{Queue, QueueReader};
use sinew_core::route::Lane;
use sinew_core::wire::AddressHeader;
use sinew_core::{Bytes, Nanos, Peer};
use socket2::Socket;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// An MPI's node is taken to have at most so many ranks, if its launcher does not say.
const MOST_ASSUMED: usize = 256;
/// A segment may span one part in so many of what `ulimit -v` allows.
const SHARE_OF_ADDRESSES: u64 = 16;

/// Who writes to our queue from a place in the segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sender {
    Unknown,
    Peer(Peer),
    /// Its packets are dropped.
    Closed,
}

/// A node segment in which we read our queue. What refers to its memory is kept in the [`Shm`] that owns it.
pub(super) struct NodeSegment {
    pub reader: Box<QueueReader<'static>>,
    pub directory: &'static Directory,
    pub layout: Layout,
    /// Ours.
    pub place: u32,
    /// By place.
    pub senders: Vec<Sender>,
    /// The closed senders that may still hold a cell or a ring.
    pub closed: Vec<u32>,
    /// The senders whose reserves have taken memory, each with the period of its last use.
    pub reserves: Vec<(u32, u32)>,
    pub closes_seen: u32,
    pub ends_seen: u32,
    pub file: OwnedFd,
    pub inode: u64,
    socket: Arc<Socket>,
    memory: Mapping,
}

/// A worker's node segments, and what it keeps for all of them.
#[derive(Default)]
pub(super) struct Segments {
    pub all: Vec<NodeSegment>,
    /// The one that we write in.
    home: Option<usize>,
    /// The file that we offer to the node, if that is large.
    offered: Option<OwnedFd>,
    has_searched: bool,
    /// The ranks of the node.
    ranks: usize,
    /// The socket that wakes us, and its name.
    socket: Option<(Watched, u64)>,
    /// That of our process ids.
    pub namespace: u32,
    /// The number of the present period, and when it began.
    pub period: u32,
    pub period_began: Nanos,
    /// The packets that the queues have brought, those that queues and rings had when the period began, and whether
    /// any came in the last.
    pub taken: u32,
    pub taken_before: u32,
    pub was_busy: bool,
    /// The peers of which we have borrowed a ring.
    pub lenders: Vec<Peer>,
}

fn name(id: u64) -> String {
    format!("sinew-node-{id:016x}")
}

/// The file that the worker `id` offers as its node's segment, if that may need one. It must exist before any peer has
/// the worker's address.
pub(crate) fn offer_segment(context: &WorkerContext, id: u64) -> Option<OwnedFd> {
    let is_needed = node::is_needed(context.size.local_ranks.unwrap_or(context.size.ranks));
    is_needed.then(|| mapping::create(&name(id), Directory::SIZE as u64).ok())?
}

impl Segments {
    /// `on_lane` counts the ranks of the address table that shared memory leads to.
    pub fn new(context: &WorkerContext, offered: Option<OwnedFd>, on_lane: usize) -> Segments {
        let is_listed = context.address_table().len() > 1;
        let assumed = if is_listed { on_lane } else { context.size.ranks.min(MOST_ASSUMED) };
        let ranks = context.size.local_ranks.unwrap_or(assumed);
        Segments { offered: offered.filter(|_| node::is_needed(ranks)), ranks, ..Self::default() }
    }

    /// Whether the node is large enough to have a segment.
    pub fn is_expected(&self) -> bool {
        self.offered.is_some()
    }

    /// Whether any of our queues has a packet.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.all.iter().any(|segment| segment.reader.is_ready())
    }

    /// The doorbell of the worker `id`, if it reads a queue in one of these.
    pub fn doorbell(&self, id: u64) -> Option<Doorbell> {
        self.all.iter().find_map(|segment| {
            let doorbell = segment.doorbell(segment.directory.find(segment.layout, id)?);
            doorbell.member.wake_name().map(|_| doorbell)
        })
    }

    /// Reads the wake-ups that have come. It is bounded, so that nobody can keep us here.
    pub fn drain_wake_ups(&self) {
        let Some((watched, _)) = &self.socket else { return };
        let _ = (0..256).try_for_each(|_| local::receive(&watched.socket, &mut [0]).map(drop));
    }

    /// Ends our own next sleep, for a queue or a ring that may have been added after the bells were armed.
    pub fn stay_awake(&self) {
        if let Some((watched, name)) = &self.socket {
            let _ = local::send_wake_up(&watched.socket, *name);
        }
    }
}

impl Drop for NodeSegment {
    /// The process may live on, and the others need not wait for their next check.
    fn drop(&mut self) {
        self.directory.mark_ended(self.directory.member(self.place));
    }
}

/// # Safety
/// The mapping must be of a node segment with this layout, and outlive the view.
unsafe fn queue_in(memory: &Mapping, layout: Layout, place: u32) -> Queue<'static> {
    assert!(place < layout.0.writers());
    // SAFETY: the area is aligned, within the mapping, and starts as zeros.
    unsafe { Queue::from_raw(memory.base().add(layout.area(place).start), layout.0) }
}

/// # Safety
/// The mapping must have at least a directory's bytes, and outlive the view.
unsafe fn directory_in(memory: &Mapping) -> &'static Directory {
    // SAFETY: a mapping is aligned, and any bytes are a valid directory.
    unsafe { &*memory.base().cast() }
}

/// The place of a worker. Its area is to lie in its NUMA domain, whoever touches it first.
fn enter(
    directory: &Directory,
    layout: Layout,
    file: &OwnedFd,
    worker: &AddressHeader,
) -> Option<u32> {
    let is_new = directory.find(layout, worker.id.get()).is_none();
    let place = directory.enter(layout, worker.id.get())?;
    let area = layout.area(place);
    // The policy is the file's, so a mapping of the area alone sets it, and the whole one is not split.
    if is_new
        && worker.locality.domain != 0
        && let Ok(area) = Mapping::new(file, area.start as u64, area.len())
    {
        area.prefer(worker.locality);
    }
    Some(place)
}

impl NodeSegment {
    pub fn queue(&self, place: u32) -> Queue<'static> {
        // SAFETY: it is the segment's mapping.
        unsafe { queue_in(&self.memory, self.layout, place) }
    }

    /// # Safety
    /// This process must make only the end of it that it has been lent, or reads.
    pub unsafe fn ring(&self, place: u32, ring: usize) -> Ring<'static> {
        assert!(place < self.layout.0.writers());
        // SAFETY: it is aligned and within the mapping, and a ring is all zeros when it is lent.
        unsafe { Ring::from_raw(self.memory.base().add(self.layout.ring(place, ring).start), RING) }
    }

    pub fn doorbell(&self, place: u32) -> Doorbell {
        let (member, head) = (self.directory.member(place), self.queue(place).head());
        Doorbell { socket: self.socket.clone(), member, head }
    }

    /// The place of a peer, unless the segment is full.
    pub fn enter(&self, worker: &AddressHeader) -> Option<u32> {
        enter(self.directory, self.layout, &self.file, worker)
    }

    /// Makes these bytes of the file zeros, and gives their memory back. Returns whether it could.
    pub fn empty(&self, bytes: Range<usize>) -> bool {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&self.file, punch, bytes.start as u64, bytes.len() as u64).is_ok()
    }

    /// Lets another sender borrow one of our rings, which nobody uses any more.
    pub fn free_ring(&self, ring: usize) {
        let bytes = self.layout.ring(self.place, ring);
        if !self.empty(bytes.clone()) {
            // SAFETY: they are within the mapping, and nothing refers to them.
            unsafe { self.memory.base().add(bytes.start).write_bytes(0, bytes.len()) };
        }
        self.reader.free_ring(ring);
    }
}

impl Shm {
    /// The segment in which we write. It is looked for once, when we know of enough neighbours to need it.
    pub(super) fn home(&mut self) -> Option<usize> {
        if self.segments.has_searched {
            return self.segments.home;
        }
        let ids = self.ids_on_node();
        if !node::is_needed(ids.len()) {
            return None;
        }
        // Workers that learn of each other one by one would not agree on the lowest, so they follow their senders.
        let joined = match self.context.address_table().len() == 1 && !self.segments.all.is_empty()
        {
            true => Ok(0),
            false => {
                let most = getrlimit(Resource::As).current.unwrap_or(u64::MAX) / SHARE_OF_ADDRESSES;
                self.open_segment(&ids).and_then(|file| self.join(file, most))
            }
        };
        let home = joined.and_then(|home| {
            let fits = self.segments.all[home].layout.0.max_payload() >= self.tables.max_payload();
            fits.then_some(home).ok_or(io::Error::other("its blocks are shorter than our packets"))
        });
        let log = |error: &_| {
            let instead = "so each neighbour that is sent to takes a ring and a descriptor";
            self.context.log.info(format_args!("no node segment ({error}), {instead}"));
        };
        (self.segments.home, self.segments.has_searched) = (home.inspect_err(log).ok(), true);
        self.segments.home
    }

    /// The ids of the job's workers on this node that we know of, ours too, in order.
    fn ids_on_node(&self) -> Vec<u64> {
        let (context, own) = (&self.context, self.context.own().header);
        let is_here = |rank: &Peer| {
            self.neighbours.get(rank.index()).is_some_and(|it| it.standing != Standing::Elsewhere)
        };
        let others = context.connections(Peer::UNKNOWN).others();
        let ranks = context.address_table().peers().filter(is_here);
        let all = ranks.chain(others.filter(|&peer| context.is_of_job(peer)));
        let headers = all.map(|peer| context.contact(peer).header);
        let alike = headers.filter(|it| (it.node, it.user) == (own.node, own.user));
        let mut ids = Vec::from_iter(alike.map(|it| it.id.get()));
        ids.sort_unstable();
        ids
    }

    /// The file of the first of these workers that has not ended.
    fn open_segment(&self, ids: &[u64]) -> io::Result<OwnedFd> {
        for &id in ids.iter().take_while(|&&id| id != self.context.own().header.id.get()) {
            let opened = local::connect(id).map_err(io::Error::from).and_then(|socket| {
                mapping::find_in(local::same_user(socket).ok_or(Errno::ACCESS)?, &name(id))
            });
            if opened.is_ok() || !local::is_free(id) {
                return opened;
            }
        }
        self.segments.offered.as_ref().ok_or(Errno::NOENT)?.try_clone()
    }

    /// Maps a segment and reads our queue there, unless we do already. It may span `most` bytes. Returns its index.
    pub(super) fn join(&mut self, file: OwnedFd, most: u64) -> io::Result<usize> {
        let (inode, own) = (fstat(&file)?.st_ino, self.context.own().header);
        if let Some(index) = self.segments.all.iter().position(|it| it.inode == inode) {
            return Ok(index);
        }
        let start = Mapping::new(&file, 0, Directory::SIZE)?;
        // SAFETY: the view ends with this statement.
        let layout =
            unsafe { directory_in(&start) }.layout(self.segments.ranks, self.tables.max_payload());
        let layout = layout.ok_or(io::ErrorKind::InvalidData)?;
        let size = layout.size() as u64;
        if size > most {
            return Err(io::Error::other(format!("{} is too much of ulimit -v", Bytes(size))));
        }
        // A rank that may not make so long a file can still use one that another has made.
        if mapping::size(&file)? < size {
            mapping::grow(&file, size)?;
        }
        let memory = Mapping::new(&file, 0, layout.size())?;
        memory.leave_out_of_core_dumps();
        // SAFETY: the views are kept with the mapping, in the `Shm` that owns it.
        let directory = unsafe { directory_in(&memory) };
        let (socket, wake_name) = self.wake_up_socket()?;
        let place = enter(directory, layout, &file, &own).ok_or(io::Error::other("it is full"))?;
        self.segments.namespace = machine::processes();
        directory.member(place).set_process(self.segments.namespace, std::process::id() as i32);
        directory.member(place).join(wake_name);
        self.segments.all.push(NodeSegment {
            // SAFETY: as above.
            reader: Box::new(QueueReader::new(unsafe { queue_in(&memory, layout, place) })),
            senders: vec![Sender::Unknown; layout.0.writers() as usize],
            closed: Vec::new(),
            reserves: Vec::new(),
            closes_seen: 0,
            ends_seen: 0,
            directory,
            layout,
            place,
            file,
            inode,
            socket,
            memory,
        });
        self.has_chores = true;
        self.segments.stay_awake();
        self.context.log.debug(format_args!("joined a node segment, in place {place}"));
        Ok(self.segments.all.len() - 1)
    }

    fn wake_up_socket(&mut self) -> io::Result<(Arc<Socket>, u64)> {
        let (watched, name) = match &mut self.segments.socket {
            Some(open) => open,
            none => {
                let (name, token) = (sys::random()? | 1, Token(Source::of(Lane::Shm), WAKE_UP));
                let socket = Arc::new(local::bind_for_wake_ups(name)?.into());
                none.insert((self.context.poller.watch_input(&socket, token)?, name))
            }
        };
        Ok((watched.socket.clone(), *name))
    }
}
