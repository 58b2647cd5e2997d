//! Work goes through the mlx5 rings, on memory of the program's own for which it plays the card.

use core::sync::atomic::AtomicUsize;
use sinew_hw::abi::{mlx5_wqe_av, mlx5dv_cq, mlx5dv_qp};
use sinew_hw::mlx5::{CompletionRing, Doorbell, ReceiveEntry, ReceiveRing, SendRing};
use sinew_hw::{Data, Destination, Operation, Slice, Work};

const QP: u32 = 0x1234;
const DEPTH: usize = 4;

/// What a driver of the embedder's would have set up with the card's firmware.
#[repr(C, align(64))]
struct Memory {
    sends: [[u8; 64]; 2 * DEPTH],
    completions: [[u8; 64]; DEPTH],
    receives: [[u8; 16]; DEPTH],
    register: u64,
    /// The doorbell records of the receives, the sends, and the completions.
    records: [u32; 4],
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Carries out the UD send of this round, which takes two blocks, into that round's receive.
fn play_card(memory: &mut Memory, round: usize) {
    let [receives, blocks, ..] = memory.records.map(|record| u32::from_be(record) as usize);
    assert!((receives, blocks) == (round + 1, 2 * round + 2));
    let [first, second] = [0, 1].map(|block| memory.sends[round % DEPTH * 2 + block]);
    assert!(memory.register.to_ne_bytes() == first[..8]);
    assert!(first[3] == 0x0a && number(&first[4..7]) == QP.into() && first[11] == 8);
    assert!(number(&first[16..20]) == 7 && number(&first[25..28]) == QP.into());
    assert!(number(&second[..4]) == 1 << 31 | 8);
    let buffer = number(&memory.receives[round % DEPTH][8..]) as *mut [u8; 8];
    // SAFETY: the buffer is left to the card until its completion has been polled.
    unsafe { buffer.write(second[4..12].try_into().unwrap()) };
    // The kinds of the receive's and the send's completions, and their marks.
    for (index, (kind, mark)) in (2 * round..).zip([(2, round), (0, 2 * round)]) {
        let entry = &mut memory.completions[index % DEPTH];
        entry[44..48].copy_from_slice(&8u32.to_be_bytes());
        entry[56..60].copy_from_slice(&QP.to_be_bytes());
        entry[60..62].copy_from_slice(&(mark as u16).to_be_bytes());
        entry[63] = kind << 4 | (index / DEPTH % 2) as u8;
    }
}

/// Sends messages to itself until every queue has wrapped around.
pub fn send_to_self() {
    let mut memory = Memory {
        sends: [[0; 64]; 2 * DEPTH],
        completions: [[0xf0; 64]; DEPTH],
        receives: [[0; 16]; DEPTH],
        register: 0,
        records: [0; 4],
    };
    let (memory, turn) = (&raw mut memory, AtomicUsize::new(0));
    let mut table = [ReceiveEntry::default(); DEPTH];
    let to = Destination::new(mlx5_wqe_av::default(), QP, 7 << 32);
    // SAFETY: the memory outlives the rings, and the card runs only between their calls. Each
    // buffer outlives its receive.
    unsafe {
        let dbrec = (&raw mut (*memory).records).cast::<u32>();
        let doorbell =
            Doorbell::new(dbrec.add(1).cast(), (&raw mut (*memory).register).cast(), 0, &turn);
        let mut sends =
            SendRing::new((&raw mut (*memory).sends).cast(), 2 * DEPTH as u16, QP, doorbell);
        let (rq_buf, rq_count) = ((&raw mut (*memory).receives).cast(), DEPTH as u32);
        let qp = mlx5dv_qp { dbrec, rq_buf, rq_count, rq_stride: 16, ..Default::default() };
        let mut receives = ReceiveRing::own(&qp, |length| &mut table[..length]);
        let mut completions = CompletionRing::new(&mlx5dv_cq {
            buf: (&raw mut (*memory).completions).cast(),
            dbrec: dbrec.add(2),
            cqe_cnt: DEPTH as u32,
            cqe_size: 64,
            ..Default::default()
        });
        for round in 0..5 * DEPTH {
            let (message, mut buffer, slot) = ([round as u8 + 1; 8], [0u8; 8], 100 + round as u16);
            let room = Slice { address: &raw mut buffer as u64, length: 8, key: 1 };
            assert!(receives.post([(slot, room)].into_iter()) == 1);
            let pieces = [&message[..]];
            let work = Work::new(Operation::Send, Data::Inline(&pieces));
            let mark = sends.post(&Work { to: Some(&to), signal: true, ..work }).unwrap();
            assert!(completions.poll().is_none());
            play_card(&mut *memory, round);
            let received = completions.poll().unwrap().0;
            assert!(received.is_receive && received.outcome.is_ok() && received.length == 8);
            assert!(receives.take(received.mark) == Some(slot) && buffer == message);
            let sent = completions.poll().unwrap().0;
            assert!(!sent.is_receive && sent.outcome.is_ok() && (sent.qp, sent.mark) == (QP, mark));
            sends.retire(mark);
        }
    }
}
