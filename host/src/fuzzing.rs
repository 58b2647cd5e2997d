//! Feeds the host's own handlers of outside bytes.

use crate::settings::Settings;
use crate::settings::profile::Profile;
use crate::{Job, Source, Tag};
use sinew_core::engine::Mode;
use sinew_core::{Context, Peer};

pub use sinew_launch::fuzz as launchers;

/// Each message has a context, by the low bits of its first number, and a tag.
pub fn worker(messages: Vec<(u8, u64, Vec<u8>)>) {
    let job = Job::builder().alone().join().unwrap();
    let world = job.world();
    job.worker().set_handler(0, |message| {
        assert!(message.payload().is_none_or(|bytes| bytes.len() == message.payload_len()))
    });
    job.worker().set_handler(1, |message| drop(message.receive(vec![0u8; 50])));
    for (kind, tag, bytes) in messages {
        let context =
            [Context::ACTIVE, Context::PAYLOAD, Context::STREAM, Context(0)][usize::from(kind % 4)];
        let mut driver = world.driver();
        driver.send_copy(Peer(0), context, tag, bytes, Mode::Buffered).unwrap();
        if kind & 4 != 0 {
            let _ = (driver.poll(), driver.read_stream(Peer(0), &mut [0; 20]));
        }
        drop(driver);
        if kind & 8 != 0 {
            let _ = world.try_matched_probe(Source::Any, Tag::ANY);
        }
    }
}

/// Reads the bytes as each of the two files, alone and as the end of a profile.
pub fn files(bytes: &[u8]) {
    let (path, mut settings) = (std::path::Path::new("file"), Settings::resolve(&[], &[]).unwrap());
    let _ = settings.underlay(path, bytes).map_err(|error| error.to_string());
    assert!(settings.entries.iter().all(|entry| entry.setting.kind.check(&entry.text).is_ok()));
    let head = b"[[measured]]\nhardware = 'h'\nranks = 2\nnodes = 1\n";
    for bytes in [bytes, &[head, bytes].concat()] {
        let Ok(profile) = Profile::parse(path, bytes) else { continue };
        let saved = profile.to_string();
        assert_eq!(Profile::parse(path, saved.as_bytes()).unwrap().to_string(), saved);
    }
}
