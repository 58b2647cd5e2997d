//! Two engines exchange messages and run an allreduce, and the mlx5 rings post and complete work, in a
//! program with no `std`, no `main` of Rust's and no allocator: it would not link if the core or the
//! rings used `alloc`. The C library only starts it, copies memory and prints the verdict.
#![no_std]
#![no_main]

mod card;

use sinew_core::coll::{Buffers, Call, Collective, Datatype, Op, Run, Shape};
use sinew_core::engine::{Carry, End, Engine, Fabric, Inbox, Intake, Mode};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::proto::{Profile, Table, Thresholds};
use sinew_core::ring::{Inline, Reader, Writer};
use sinew_core::select::{Layout, Query, Tuning};
use sinew_core::table::Fixed;
use sinew_core::tag::Pattern;
use sinew_core::wire::Header;
use sinew_core::{Context, Peer};

#[link(name = "c")]
unsafe extern "C" {
    fn write(file: i32, bytes: *const u8, length: usize) -> isize;
    safe fn _exit(code: i32) -> !;
}

fn say(text: &str) {
    // SAFETY: the pointer and the length are those of `text`.
    unsafe { write(1, text.as_ptr(), text.len()) };
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    say("test bare::exchange ... FAILED\n");
    _exit(1)
}

/// All that an embedder has to write: a ring each way to one peer.
struct Rings<'a> {
    peer: Peer,
    writer: Writer<'a>,
    reader: Reader<'a>,
    table: Table,
}

// SAFETY: it keeps no buffer.
unsafe impl Fabric for Rings<'_> {
    fn send<H: Header>(&mut self, _: Peer, header: &H, payload: SendBuffer, carry: Carry) -> bool {
        self.writer.push_gathered(header, payload, carry == Carry::Inline)
    }

    fn poll(&mut self, inbox: &mut impl Inbox) {
        while self.reader.pop(|front, back| inbox.packet(self.peer, front, back) != Intake::Later)
            == Ok(true)
        {
            let _ = self.reader.release();
        }
    }

    fn table(&mut self, _: Peer, _: &SendBuffer) -> &Table {
        &self.table
    }
}

type Node<'a> = Engine<Rings<'a>, Fixed<2, 16, 32>>;

fn node<'a>(me: u32, writer: Writer<'a>, reader: Reader<'a>) -> Node<'a> {
    let table = Table::new(Profile::packets(256, 100, 5000), Thresholds::default());
    Engine::new(Peer(me), Rings { peer: Peer(1 - me), writer, reader, table }, 4096)
}

fn exchange(nodes: &mut [Node<'_>; 2], from: usize, length: usize) {
    let (data, mut room): ([u8; 5000], _) =
        (core::array::from_fn(|at| (at * 7 + length) as u8), [0u8; 5000]);
    // SAFETY: both arrays outlive the operations, and are left alone until those have ended.
    let (source, sink) = unsafe {
        (SendBuffer::new(data.as_ptr(), length), ReceiveBuffer::new(room.as_mut_ptr(), length))
    };
    let send =
        nodes[from].send(Peer(1 - from as u32), Context(0), 7, source, Mode::Standard).unwrap();
    nodes[1 - from].progress();
    let receive =
        nodes[1 - from].receive(Pattern::new(Context(0), None, 7, u64::MAX), sink).unwrap();
    while nodes[0].progress() | nodes[1].progress() {}
    assert!(nodes[from].take(send).unwrap().end == End::Done);
    assert!(nodes[1 - from].take(receive).unwrap().end == End::Done);
    assert!(room[..length] == data[..length]);
}

fn allreduce(nodes: &mut [Node<'_>; 2]) {
    let mut memory = [[20u64, 0, 0, 0], [22, 0, 0, 0]];
    let calls = [0, 1].map(|rank| {
        let (base, mut shape) = (
            memory[rank].as_mut_ptr().cast::<u8>(),
            Shape::new(Collective::Allreduce, rank as u32, 2, 1, 8),
        );
        // SAFETY: three separate parts, which are left alone until both runs have ended.
        let buffers = unsafe {
            Buffers {
                input: SendBuffer::new(base, 8),
                output: ReceiveBuffer::new(base.add(8), 8),
                scratch: ReceiveBuffer::new(base.add(16), 16),
            }
        };
        let choice = Tuning::default().choose(&Layout::new(2, 2), &Query::of(&shape)).unwrap();
        choice.apply(&mut shape);
        let (algorithm, kernel) = (choice.algorithm, Datatype::Uint64.kernel(Op::Sum));
        Call { algorithm, shape, buffers, kernel, context: Context(1), ..Call::default() }
    });
    let mut runs = [Run::default(), Run::default()];
    for _ in 0..10 {
        for rank in 0..2 {
            nodes[rank].progress();
            runs[rank].advance(&mut nodes[rank], &calls[rank]);
        }
    }
    assert!((0..2).all(|rank| runs[rank].advance(&mut nodes[rank], &calls[rank]) == Some(Ok(()))));
    assert!(memory[0][1] == 42 && memory[1][1] == 42);
}

#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    let (mut there, mut back) = (Inline::<8, 1024>::default(), Inline::<8, 1024>::default());
    let ((first_writer, second_reader), (second_writer, first_reader)) =
        (there.split(), back.split());
    let mut nodes = [node(0, first_writer, first_reader), node(1, second_writer, second_reader)];
    // One size for each protocol that needs no operating system.
    for length in [0, 8, 200, 1000, 5000] {
        exchange(&mut nodes, 0, length);
        exchange(&mut nodes, 1, length);
    }
    allreduce(&mut nodes);
    card::send_to_self();
    say("test bare::exchange ... ok\n");
    0
}
