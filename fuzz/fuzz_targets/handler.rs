//! An embedder's handler of active messages, behind an engine that gets any packets.
#![no_main]

use sinew_core::Peer;
use sinew_core::engine::{Active, Carry, Engine, Fabric, Inbox};
use sinew_core::memory::{Foreign, ReceiveBuffer, SendBuffer};
use sinew_core::proto::{Profile, Table, Thresholds};
use sinew_core::table::Fixed;
use sinew_core::wire::Header;

fn handle(_tag: u64, message: &[u8]) {
    assert!(message.len() < 256);
}

struct Stranger(Option<Vec<u8>>, Table);

// SAFETY: it keeps no buffer.
unsafe impl Fabric for Stranger {
    fn send<H: Header>(&mut self, _: Peer, _: &H, _: SendBuffer, _: Carry) -> bool {
        true
    }
    fn poll(&mut self, inbox: &mut impl Inbox) {
        self.0.take().map(|packet| inbox.packet(Peer(1), &packet, Foreign::EMPTY));
    }
    fn table(&mut self, _: Peer, _: &SendBuffer) -> &Table {
        &self.1
    }
}

libfuzzer_sys::fuzz_target!(|packets: Vec<Vec<u8>>| {
    let mut room = [0; 256];
    let table = Table::new(Profile::packets(64, 100, 1000), Thresholds::default());
    let mut engine = Engine::<_, Fixed<2, 8, 4>>::new(Peer(0), Stranger(None, table), 1024);
    for packet in packets {
        // SAFETY: it outlives the engine, and is read only once the engine has let go of it.
        engine.await_active(unsafe { ReceiveBuffer::new(room.as_mut_ptr(), room.len()) });
        engine.fabric_mut().0 = Some(packet);
        engine.progress();
        if let Some(Active::Landed { tag, length, .. }) = engine.next_active() {
            handle(tag, &room[..length]);
        }
    }
});
