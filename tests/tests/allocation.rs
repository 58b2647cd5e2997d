//! The steady path of small messages allocates nothing.

use sinew::{Op, Team};
use sinew_hw::{Data, Operation, verbs::Mode};
use sinew_tests::{Model, is_on_model, queues::Loop};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::OnceLock;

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
        if copies > 4 {
            // They would wait in the ring, unless one behind them is asked for.
            world.send::<u8>(other, 2, &[]).and_then(|()| world.recv::<u8>(other, 2, &mut []))?;
        }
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
        assert!(ALLOCATIONS.get() > 0, "the counter counts");
        // A rare order of arrivals may yet deepen a table, which happens once.
        let counts = [(); 6].map(|()| {
            let before = ALLOCATIONS.get();
            (0..1000)
                .try_for_each(|_| round(world, 4))
                .map(|()| ALLOCATIONS.get() - before)
                .unwrap()
        });
        assert!(counts.contains(&0) && counts.iter().sum::<usize>() < 32, "{counts:?}");
        Ok(())
    });
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn posting_and_polling_make_no_system_call_and_allocate_nothing() {
    if !is_on_model() {
        return drop(Model::new("").run("rc", ""));
    }
    static ALLOCATED: OnceLock<usize> = OnceLock::new();
    let mut queues = Loop::new("rc", Mode::Direct, 1000, 1024);
    // SAFETY: the thread has nothing to tidy up, and the data is short.
    std::thread::spawn(move || unsafe {
        sinew_tests::forbid_all();
        let before = ALLOCATIONS.get();
        for _ in 0..500 {
            queues.post(Operation::Send, Data::Inline(&[b"ABCDEFGH"]), true);
            let sent = std::iter::repeat_with(|| queues.completions.poll().map(|found| found.0))
                .flatten()
                .find(|found| !found.is_receive);
            sent.inspect(|sent| queues.qp.retire(sent.mark)).unwrap().outcome.unwrap();
        }
        ALLOCATED.get_or_init(|| ALLOCATIONS.get() - before);
        libc::syscall(libc::SYS_exit, 0);
    });
    sinew_tests::eventually("the thread", || ALLOCATED.get().is_some());
    assert_eq!(ALLOCATED.get(), Some(&0));
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn small_messages_on_a_card_take_no_allocation_of_their_own() {
    if !is_on_model() {
        return ["rc_verbs", "rc_mlx5", "dc_mlx5", "ud_mlx5"]
            .into_iter()
            .for_each(|lane| drop(Model::new("").run(lane, "")));
    }
    sinew_tests::ranks(2).run(|_, world| {
        round(world, 300)?;
        let before = ALLOCATIONS.get();
        (0..300).try_for_each(|_| round(world, 4))?;
        // A table still grows when a burst or a retransmission sets a new record. Here are 7,000 messages.
        assert!(ALLOCATIONS.get() - before < 30);
        Ok(())
    });
}
