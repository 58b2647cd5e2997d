//! The byte stream of the `tcp` lane, cut anywhere, against an engine with operations in flight
//! and small tables. Nothing may be written outside a receive's buffer or a writable region.
#![no_main]

use sinew_core::access::{Grant, Rights};
use sinew_core::engine::{Active, Ask, Carry, Engine, Fabric, Fault, Inbox, Mode};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};
use sinew_core::proto::{Profile, Table, Thresholds};
use sinew_core::stream::{Deframer, Stop};
use sinew_core::table::Fixed;
use sinew_core::tag::Pattern;
use sinew_core::wire::Header;
use sinew_core::{Context, Peer};

const GUARD: u8 = 0xa5;

struct Stream {
    deframer: Deframer,
    waiting: Vec<u8>,
    table: Table,
}

// SAFETY: it keeps no buffer.
unsafe impl Fabric for Stream {
    fn send<H: Header>(&mut self, _: Peer, _: &H, payload: SendBuffer, _: Carry) -> bool {
        payload.read(&mut [0; 64]) == payload.len()
    }

    fn poll(&mut self, inbox: &mut impl Inbox) {
        if let Some(mut room) = self.deframer.landing(Peer(1), inbox) {
            let length = room.len().min(self.waiting.len());
            room.fill(self.waiting.drain(..length).as_slice().into());
            self.deframer.landed(Peer(1), length, inbox);
        }
        match self.deframer.feed(Peer(1), &self.waiting, inbox) {
            Ok(()) => self.waiting.clear(),
            Err(Stop::Later(position)) => _ = self.waiting.drain(..position),
            Err(_) => inbox.lost(Peer(1), Fault::Malformed),
        }
    }

    fn table(&mut self, _: Peer, _: &SendBuffer) -> &Table {
        &self.table
    }
}

libfuzzer_sys::fuzz_target!(|pieces: Vec<(Option<u8>, Vec<u8>)>| {
    static DATA: [u8; 1000] = [1; 1000];
    let table = Table::new(Profile::packets(64, 100, 1000), Thresholds::default());
    let mut rooms: Vec<(usize, Vec<u8>)> = Vec::new();
    let mut engine = Engine::<_, Fixed<2, 8, 2>>::new(
        Peer(0),
        Stream { deframer: Deframer::default(), waiting: Vec::new(), table },
        1024,
    );
    // SAFETY: it is static, and never changes.
    engine
        .send(
            Peer(1),
            Context(0),
            0,
            unsafe { SendBuffer::new(DATA.as_ptr(), DATA.len()) },
            Mode::Standard,
        )
        .unwrap();
    // Secrets of zero let the fuzzer find the keys. The last room is for reading only.
    let mut key = None;
    for (writable, rights) in [(40, Rights::all()), (0, Rights::READ)] {
        let mut room = vec![GUARD; writable + 64];
        // SAFETY: `rooms` outlives the engine, and is not read before that has gone.
        key = unsafe { engine.register(room.as_mut_ptr(), Grant { length: 40, rights }, 0) }.ok();
        rooms.push((writable, room));
    }
    for (receive, bytes) in pieces {
        if let Some(length) = receive.map(usize::from) {
            let mut room = vec![GUARD; length + 64];
            // SAFETY: `rooms` outlives the engine, and is not read before that has gone.
            let buffer = unsafe { ReceiveBuffer::new(room.as_mut_ptr(), length) };
            match length % 4 {
                0 => _ = engine.ask(Peer(1), Ask::Get(key.unwrap(), 0, buffer)),
                1 => match engine.next_active() {
                    Some(Active::Claimed(message)) => {
                        _ = engine.receive_claimed(message.handle, buffer)
                    }
                    _ => engine.await_active(buffer),
                },
                _ => _ = engine.receive(Pattern::new(Context(0), None, 0, 0), buffer),
            }
            rooms.push((length, room));
        }
        engine.fabric_mut().waiting.extend(bytes);
        engine.progress();
    }
    drop(engine);
    assert!(rooms.iter().all(|(length, room)| room[*length..] == [GUARD; 64]));
});
