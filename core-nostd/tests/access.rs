//! What the target of a one-sided access checks for itself, whatever the caller did.
#![cfg(not(loom))]

mod common;

use common::{Cluster, Heap, room};
use sinew_core::Peer;
use sinew_core::access::{Atomic, Denial, Grant, Key, Rights};
use sinew_core::engine::{Ask, End};
use sinew_core::memory::SendBuffer;

fn end(cluster: &mut Cluster<Heap>, ask: Ask) -> End {
    let handle = cluster.0[0].ask(Peer(1), ask).unwrap();
    cluster.settle();
    cluster.0[0].take(handle).unwrap().end
}

#[test]
fn the_target_refuses_and_changes_nothing() {
    let (mut memory, mut cluster) = ([0u64; 16], Cluster::<Heap>::new(2, 4, 1 << 20));
    let base = memory.as_mut_ptr().cast();
    // SAFETY: `memory` is left alone until the engines have gone.
    let register = |rights| unsafe { cluster.0[1].register(base, Grant { length: 64, rights }, 7) };
    let [open, shut, stale] =
        [Rights::all(), Rights::empty(), Rights::all()].map(register).map(Result::unwrap);
    cluster.0[1].deregister(stale);
    let mut forged = open.to_bytes();
    forged[Key::SIZE - 1] ^= 1;
    static DATA: [u8; 8] = [0xff; 8];
    // SAFETY: it is static, and never changes.
    let (data, add) = (unsafe { SendBuffer::new(DATA.as_ptr(), 8) }, Atomic::Add(1u64).into());
    for (key, offset, denial) in [
        (open, 64, Denial::Bounds),
        (open, u64::MAX - 7, Denial::Bounds),
        (shut, 0, Denial::Right),
        (stale, 0, Denial::Key),
        (Key::from_bytes(&forged).unwrap(), 0, Denial::Key),
    ] {
        for ask in [Ask::Get(key, offset, room(8)), Ask::Fetch(key, offset, add)] {
            assert_eq!(end(&mut cluster, ask), End::Denied(denial));
        }
        for ask in [Ask::Put(key, offset, data), Ask::Update(key, offset, add)] {
            assert_eq!(end(&mut cluster, ask), End::Done);
            assert_eq!(end(&mut cluster, Ask::Flush), End::Denied(denial));
        }
    }
    assert_eq!(end(&mut cluster, Ask::Fetch(open, 4, add)), End::Denied(Denial::Alignment));
    assert_eq!(end(&mut cluster, Ask::Update(open, 56, add)), End::Done);
    drop(cluster);
    assert_eq!(memory, std::array::from_fn(|word| u64::from(word == 7)));
}

#[test]
fn a_rebound_region_answers_only_to_its_latest_key() {
    let (mut memory, mut cluster) = ([0u8; 8], Cluster::<Heap>::new(2, 4, 1 << 20));
    let (base, grant) = (memory.as_mut_ptr(), Grant { length: 8, rights: Rights::READ });
    // SAFETY: `memory` is left alone until the engines have gone.
    let first = unsafe { cluster.0[1].register(base, grant, 7) }.unwrap();
    // SAFETY: as above.
    [0, 1]
        .into_iter()
        .for_each(|call| unsafe { cluster.0[1].rebind(first.varied(call), base, grant) });
    let ends =
        [first, first.varied(0), first.varied(1)].map(|key| end(&mut cluster, Ask::Describe(key)));
    assert_eq!(ends, [End::Denied(Denial::Key), End::Denied(Denial::Key), End::Done]);
}
