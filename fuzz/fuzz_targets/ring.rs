//! Both ends of a ring go on while anything is written over it. Neither may touch what lies beyond.
#![no_main]

use sinew_core::ring::{Geometry, Reader, Ring, Writer};

#[derive(zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(transparent)]
struct Word(u64);

impl sinew_core::wire::Header for Word {}

const GEOMETRY: Geometry = Geometry::new(4, 512).unwrap();
const GUARD: u8 = 0xff;

#[repr(C, align(128))]
struct Memory([u8; GEOMETRY.size() + 1024]);

libfuzzer_sys::fuzz_target!(|steps: Vec<(u8, u16, u64)>| {
    let mut memory = Memory([GUARD; _]);
    memory.0[..GEOMETRY.size()].fill(0);
    let base = memory.0.as_mut_ptr();
    // SAFETY: it is aligned, long enough and zeroed. The scribbles are those of another process.
    let ring = unsafe { Ring::from_raw(base, GEOMETRY) };
    let (mut writer, mut reader, data_starts) =
        (Writer::new(ring), Reader::new(ring), GEOMETRY.size() - 512);
    for (kind, place, word) in steps {
        match kind % 5 {
            0 => _ = writer.push(&Word(word), &[1; 300][..usize::from(place) % 300], kind > 127),
            1 => {
                let _ = reader.pop(|_, back| {
                    let mut bytes = [0; 1024];
                    assert!(back.read(&mut bytes) == back.len() && !bytes.contains(&GUARD));
                    true
                });
                let _ = reader.release() && reader.control().writer_bell.must_ring(false);
            }
            2 => {
                _ = (
                    reader.control().claim(place.into()).withdraw(word as u32),
                    reader.control().close.received(),
                )
            }
            // SAFETY: it is within the control words and the cells.
            _ => unsafe {
                base.add(usize::from(place) % data_starts / 8 * 8).cast::<u64>().write(word)
            },
        }
    }
    assert!(memory.0[GEOMETRY.size()..].iter().all(|&byte| byte == GUARD));
});
