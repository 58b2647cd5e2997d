//! The steady path of small messages allocates nothing.

use sinew::{Op, Team};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// `copies` of each message are on their way at once, and arrive before their receives.
fn round(world: &Team, copies: usize) -> sinew::Result<()> {
    let (other, data, mut room) = (1 - world.rank(), [1u8; 1024], [0u8; 1024]);
    for length in [8, 1024] {
        (0..copies).try_for_each(|_| world.send(other, 0, &data[..length]))?;
        world.barrier()?;
        (0..copies).try_for_each(|_| world.recv(other, 0, &mut room).map(drop))?;
        world.scope(|scope| {
            scope.recv(other, 1, &mut room).and(scope.send(other, 1, &data[..length])).map(drop)
        })?;
        world.allreduce(&data[..length], &mut room[..length], Op::Max)?;
    }
    Ok(())
}

#[test]
fn small_messages_and_collectives_allocate_nothing_once_warm() {
    sinew_tests::ranks(2).run(|_, world| {
        round(world, 300)?;
        let before = ALLOCATIONS.get();
        assert!(before > 0, "the counter counts");
        (0..2000).try_for_each(|_| round(world, 4))?;
        assert_eq!(ALLOCATIONS.get(), before);
        Ok(())
    });
}
