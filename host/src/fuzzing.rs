//! Feeds the host's own handlers of outside bytes.

use crate::driver::contexts;
use crate::{Job, Source, Tag, launch};
use sinew_core::engine::Mode;
use sinew_core::{Context, Peer};
use std::io::Write;
use std::os::unix::net::UnixStream;

/// The first byte picks who is spoken to.
pub fn launchers(bytes: &[u8]) {
    let Some((&who, said)) = bytes.split_first() else { return };
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(said).and(theirs.shutdown(std::net::Shutdown::Write)).unwrap();
    launch::fuzz(who, ours.into(), said);
}

/// Each message has a context, by the low bits of its first number, and a tag.
pub fn worker(messages: Vec<(u8, u64, Vec<u8>)>) {
    let job = Job::builder().alone().join().unwrap();
    let world = job.world();
    job.worker().set_handler(0, |message| {
        assert!(message.payload().is_none_or(|bytes| bytes.len() == message.payload_len()))
    });
    job.worker().set_handler(1, |message| drop(message.receive(vec![0u8; 50])));
    for (kind, tag, bytes) in messages {
        let context = [Context::ACTIVE, contexts::PAYLOAD, contexts::STREAM, Context(0)]
            [usize::from(kind % 4)];
        let mut driver = world.driver();
        driver.send_copy(Peer(0), context, tag, bytes, Mode::Buffered).unwrap();
        (kind & 4 != 0).then(|| (driver.poll(), driver.read_stream(Peer(0), &mut [0; 20])));
        drop(driver);
        (kind & 8 != 0).then(|| world.try_matched_probe(Source::Any, Tag::ANY));
    }
}
