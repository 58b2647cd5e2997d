//! Carries packets between processes. Each has a slot, which is the upper half of the numbers of its queue pairs.

use borsh::{BorshDeserialize, BorshSerialize};
use rustix::event::{Timespec, epoll};
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{ErrorKind, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

pub const SLOT_SHIFT: u32 = 12;
/// Datagrams are lost when this many bytes wait for a process that stands still.
const CONGESTED: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct End {
    pub card: u8,
    pub qp: u32,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub struct Datagram {
    pub from: End,
    pub to: End,
    pub pkey: u16,
    pub qkey: u32,
    pub immediate: Option<u32>,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub struct Place {
    pub address: u64,
    pub key: u32,
}

#[derive(BorshSerialize, BorshDeserialize)]
pub enum Operation {
    Send(Vec<u8>, Option<u32>),
    Write(Place, Vec<u8>),
    Read(Place, u32),
    Add(Place, u64),
    CompareSwap(Place, u64, u64),
    /// Stands for a read and a write with each key and address there is.
    Guess,
}

/// What a request must show to be heard.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct Credentials {
    pub from: End,
    pub to: End,
    pub pkey: u16,
    pub psn: u32,
    pub mtu: u8,
    /// For DC.
    pub key: Option<u64>,
}

/// Work entries of one queue pair. It sends no more until they are answered.
#[derive(BorshSerialize, BorshDeserialize)]
pub struct Request {
    pub serial: u32,
    pub credentials: Credentials,
    pub operations: Vec<Operation>,
}

#[derive(Clone, Copy, BorshSerialize, BorshDeserialize)]
pub enum Stop {
    /// No card would have answered.
    Silence,
    NotReady,
    Syndrome(u8),
}

#[derive(BorshSerialize, BorshDeserialize)]
pub struct Reply {
    pub serial: u32,
    pub qp: u32,
    /// What each operation that was done brings back, and why the next was not done.
    pub results: Vec<Vec<u8>>,
    pub stop: Option<Stop>,
}

impl Reply {
    pub fn silence(serial: u32, qp: u32) -> Reply {
        Reply { serial, qp, results: Vec::new(), stop: Some(Stop::Silence) }
    }
}

#[derive(BorshSerialize, BorshDeserialize)]
pub enum Frame {
    Datagram(Datagram),
    Request(Request),
    Reply(Reply),
}

/// A connection to another process. It is known by its descriptor.
struct Stream {
    socket: UnixStream,
    input: Vec<u8>,
    output: Vec<u8>,
    written: usize,
}

pub struct Fabric {
    pub slot: u32,
    listener: OwnedFd,
    /// Readable when something has come.
    pub poller: OwnedFd,
    streams: BTreeMap<i32, Stream>,
    /// The streams that we connected, by slot.
    called: BTreeMap<u32, i32>,
    unflushed: BTreeSet<i32>,
}

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// A socket that is bound or connected to a slot's address.
fn socket(
    slot: u32,
    attach: fn(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>,
) -> Option<OwnedFd> {
    let fabric = BuildHasherDefault::<DefaultHasher>::default().hash_one(crate::options::folder());
    let name = format!("mlx5-model/{fabric:x}/{slot}");
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).ok()?;
    attach(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?).ok().map(|()| socket)
}

fn watch(poller: &OwnedFd, socket: &OwnedFd) -> rustix::io::Result<()> {
    let data = epoll::EventData::new_u64(socket.as_raw_fd() as u64);
    epoll::add(poller, socket, data, epoll::EventFlags::IN)
}

impl Default for Fabric {
    /// Takes the slot that the options name, or else a random one.
    fn default() -> Fabric {
        let wanted = Some(crate::options::OPTIONS.slot).filter(|&slot| slot > 0);
        let random = std::iter::repeat_with(|| fastrand::u32(1..1 << SLOT_SHIFT)).take(1000);
        let take = |slot| Some((slot, socket(slot, |socket, name| net::bind(socket, name))?));
        let (slot, listener) =
            wanted.into_iter().chain(random).find_map(take).expect("a free slot");
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC).expect("an epoll descriptor");
        net::listen(&listener, 4096).and(watch(&poller, &listener)).expect("a listening socket");
        let (streams, called, unflushed) = Default::default();
        Fabric { slot, listener, poller, streams, called, unflushed }
    }
}

impl Fabric {
    fn adopt(&mut self, socket: OwnedFd) -> Option<i32> {
        let file = watch(&self.poller, &socket).ok().map(|()| socket.as_raw_fd())?;
        let (input, output, written) = Default::default();
        self.streams.insert(file, Stream { socket: socket.into(), input, output, written });
        Some(file)
    }

    /// `None` if no process has that slot.
    pub fn send(&mut self, slot: u32, frame: &Frame) -> Option<()> {
        if !self.called.contains_key(&slot) {
            let file = self.adopt(socket(slot, |socket, name| net::connect(socket, name))?)?;
            self.called.insert(slot, file);
        }
        let file = self.called[&slot];
        if !matches!(frame, Frame::Datagram(_)) || self.streams[&file].output.len() < CONGESTED {
            self.reply(file, frame);
        }
        Some(())
    }

    pub fn reply(&mut self, file: i32, frame: &Frame) {
        if let Some(Stream { output, .. }) = self.streams.get_mut(&file) {
            let length = borsh::object_length(frame).expect("a frame has a length") as u64;
            (length, frame).serialize(output).expect("a vector takes anything");
            self.unflushed.insert(file);
        }
    }

    /// Returns whether the kernel took anything.
    pub fn flush(&mut self) -> bool {
        let mut moved = false;
        self.unflushed.retain(|file| {
            let Some(stream) = self.streams.get_mut(file) else { return false };
            while let rest @ [_, ..] = &stream.output[stream.written..] {
                let Ok(sent) = net::send(&stream.socket, rest, SendFlags::NOSIGNAL) else {
                    return true;
                };
                (stream.written, moved) = (stream.written + sent, true);
            }
            (stream.output, stream.written) = (Vec::new(), 0);
            false
        });
        moved
    }

    /// The frames that have come, each with its stream, and the slots whose processes have ended.
    pub fn receive(&mut self) -> (Vec<(i32, Frame)>, Vec<u32>) {
        let (mut frames, mut ended, mut broken) = (Vec::new(), Vec::new(), Vec::new());
        let mut room = [MaybeUninit::uninit(); 256];
        let ready = epoll::wait(&self.poller, &mut room, Some(&Timespec::default()));
        for file in
            ready.iter().flat_map(|ready| &*ready.0).map(|event| { event.data }.u64() as i32)
        {
            let Some(Stream { socket, input, .. }) = self.streams.get_mut(&file) else {
                while let Ok(socket) = net::accept_with(&self.listener, FLAGS) {
                    self.adopt(socket);
                }
                continue;
            };
            if !socket.read_to_end(input).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            {
                ended.push(file);
            }
            let mut rest = &input[..];
            while let Some((&length, after)) = rest.split_first_chunk()
                && let Some(frame) = after.get(..u64::from_le_bytes(length) as usize)
            {
                frames.extend(Frame::try_from_slice(frame).map(|frame| (file, frame)));
                rest = &after[frame.len()..];
            }
            if rest.len() != input.len() {
                *input = rest.into();
            }
        }
        for file in ended {
            if let Some(stream) = self.streams.remove(&file) {
                let _ = epoll::delete(&self.poller, &stream.socket);
            }
            broken.extend(self.called.iter().find(|call| *call.1 == file).map(|call| *call.0));
            self.called.retain(|_, called| *called != file);
        }
        (frames, broken)
    }
}
