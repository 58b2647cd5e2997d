//! Whatever a card may write to a completion queue, polled, and used to free receives.
#![no_main]

use sinew_hw::Slice;
use sinew_hw::abi::{mlx5dv_cq, mlx5dv_srq};
use sinew_hw::mlx5::{CompletionRing, ReceiveRing, decode};

const ENTRIES: usize = 8;
const SLOTS: u16 = 7;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((completion, inside)) = decode(bytes) {
        assert!(inside.is_none_or(|inside| completion.is_receive
            && completion.outcome.is_ok()
            && inside.len() == completion.length as usize));
    }
    let (stride, mut entries, mut receives, mut records) =
        (64 << (bytes.len() % 2), [0xf0u8; 128 * ENTRIES], [0u8; 32 * ENTRIES], [0u32; 3]);
    let (buf, dbrec) = (entries.as_mut_ptr(), records.as_mut_ptr());
    let cq = mlx5dv_cq {
        buf,
        dbrec,
        cqe_cnt: ENTRIES as u32,
        cqe_size: stride as u32,
        ..Default::default()
    };
    let srq = mlx5dv_srq {
        buf: receives.as_mut_ptr(),
        dbrec: dbrec.wrapping_add(2),
        stride: 32,
        tail: SLOTS.into(),
        ..Default::default()
    };
    // SAFETY: the arrays outlive the rings, and no card follows the buffers' addresses.
    unsafe {
        let (mut ring, mut shared) = (
            CompletionRing::new(&cq),
            ReceiveRing::shared(&srq, |length| vec![Default::default(); length]),
        );
        let (mut free, mut polled) = (Vec::from_iter(0..SLOTS), 0);
        for (number, entry) in bytes.chunks_exact(stride).enumerate() {
            // Receives are posted again in batches.
            if number % 4 == 0 {
                assert_eq!(
                    shared.post(free.iter().map(|&slot| (slot, Slice::default()))),
                    std::mem::take(&mut free).len()
                );
            }
            buf.add(number % ENTRIES * stride).copy_from(entry.as_ptr(), stride);
            while let Some((completion, _)) = ring.poll() {
                polled += 1;
                let slot = completion.is_receive.then(|| shared.take(completion.mark)).flatten();
                assert!(
                    polled <= number + 1
                        && slot.is_none_or(|slot| slot < SLOTS && !free.contains(&slot))
                );
                free.extend(slot);
            }
        }
    }
});
