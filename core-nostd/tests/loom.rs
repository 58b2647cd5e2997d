//! Every ordering of the ring, the queue, sleep and wake-up, the claim, the gate and a team segment, on the shipped code.
//!
//! `RUSTFLAGS="--cfg loom" cargo test --release -p sinew-core --test loom`
#![cfg(loom)]

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU32, Ordering::Relaxed};
use loom::thread;
use sinew_core::access::{Grant, Key, RegionHeader, Rights};
use sinew_core::coll::segment::{Position, Progress, Sleepers, Stamp};
use sinew_core::direct;
use sinew_core::handoff::{Signal, Verdict};
use sinew_core::measure::{Decision, TeamCall, TeamClass};
use sinew_core::memory::SendBuffer;
use sinew_core::ring::queue::{Item, ModelQueue, Queue, QueueReader, QueueWriter};
use sinew_core::ring::{Bell, Changes, Claim, ClaimState, CloseWord, Gate, Inline, Reader, Writer};
use sinew_core::sync::model::{LIGHT, weaken_each};
use sinew_core::wire::{ClosePacket, Header};
use std::sync::Arc;
use zerocopy::{Immutable, IntoBytes};

#[derive(IntoBytes, Immutable)]
#[repr(transparent)]
struct Number(u64);

impl Header for Number {}

fn ends() -> (Writer<'static>, Reader<'static>) {
    Box::leak(Box::<Inline<2, 256>>::default()).split()
}

/// Loom fails the model if two of these race.
fn touch(place: &UnsafeCell<u32>) -> u32 {
    // SAFETY: as above.
    place.with_mut(|count| unsafe { (*count += 1, *count).1 })
}

fn pop(reader: &mut Reader<'_>, number: u64) -> bool {
    let popped = reader.pop(|front, _| {
        assert_eq!(front, [number, !number].as_bytes());
        true
    });
    popped.unwrap()
}

fn push(writer: &mut Writer<'_>, number: u64) -> bool {
    writer.push(&Number(number), (!number).as_bytes(), true)
}

#[test]
fn packets_arrive_whole_and_in_order_across_a_lap() {
    loom::model(|| {
        let (mut writer, mut reader) = ends();
        // It stands for the first packet's place in the data area, which the third takes.
        let place = Arc::new(UnsafeCell::new(0));
        let theirs = place.clone();
        let writing = thread::spawn(move || {
            for number in 1..=3 {
                while !push(&mut writer, number) {
                    thread::yield_now();
                }
            }
            touch(&theirs);
        });
        touch(&place);
        for number in 1..=3 {
            while !pop(&mut reader, number) {
                thread::yield_now();
            }
            let _ = reader.release();
        }
        writing.join().unwrap();
    });
}

/// A lost wake-up leaves the reader asleep, which loom reports as a deadlock.
fn reader_sleeps(light: bool, looks_again: bool) {
    LIGHT.set(light);
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(5);
    model.check(move || {
        let ((mut writer, mut reader), socket) = (ends(), Arc::new(Notify::new()));
        reader.control().reader_bell.disarm(light);
        let line = socket.clone();
        let writing = thread::spawn(move || {
            for number in 1..=2 {
                assert!(push(&mut writer, number));
                if writer.control().reader_bell.must_ring(light) {
                    line.notify();
                }
            }
        });
        for number in 1..=2 {
            while !pop(&mut reader, number) {
                reader.control().reader_bell.arm();
                if !(looks_again && reader.is_ready()) {
                    socket.wait();
                }
                reader.control().reader_bell.disarm(light);
            }
        }
        writing.join().unwrap();
    });
}

#[test]
fn a_sleeping_reader_is_woken() {
    reader_sleeps(false, true);
    reader_sleeps(true, true);
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_catches_a_reader_that_does_not_look_again() {
    reader_sleeps(false, false);
}

#[test]
fn a_writer_asleep_on_a_full_ring_is_woken() {
    loom::model(|| {
        let ((mut writer, mut reader), socket) = (ends(), Arc::new(Notify::new()));
        writer.control().writer_bell.disarm(false);
        assert!(push(&mut writer, 1) && push(&mut writer, 2));
        let line = socket.clone();
        let reading = thread::spawn(move || {
            assert!(pop(&mut reader, 1));
            if reader.release() && reader.control().writer_bell.must_ring(false) {
                line.notify();
            }
        });
        while !push(&mut writer, 3) {
            writer.control().writer_bell.arm();
            if push(&mut writer, 3) {
                break;
            }
            socket.wait();
            writer.control().writer_bell.disarm(false);
        }
        reading.join().unwrap();
    });
}

/// It has one cell that its two writers share, and a reserve for each.
fn queue() -> Queue<'static> {
    Box::leak(Box::<ModelQueue>::default()).queue()
}

fn enqueue(writer: &mut QueueWriter<'_>, number: u64) -> bool {
    writer.push([number, !number].as_bytes(), SendBuffer::EMPTY, true)
}

/// The writer and the number of the next packet, which is not yet taken.
fn front(reader: &mut QueueReader<'_>) -> Option<(u32, u64)> {
    reader.fetch().unwrap();
    let entry = reader.entry()?;
    let Item::Packet(front, _) = entry.item else { panic!("it is no packet") };
    let [number, check]: [u64; 2] = zerocopy::FromBytes::read_from_bytes(&front).unwrap();
    assert_eq!(number, !check);
    Some((entry.writer, number))
}

fn bounded(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(body);
}

/// No push is tried twice and the reader never waits, so a writer that stops at any point holds up nobody.
#[test]
fn two_writers_never_wait_for_each_other_and_their_packets_arrive_whole() {
    bounded(3, || {
        let queue = queue();
        let (mut reader, mut seen) = (QueueReader::new(queue), Vec::new());
        let writers = [0, 1].map(|number| {
            let mut writer = QueueWriter::new(queue, number).unwrap();
            thread::spawn(move || assert!(enqueue(&mut writer, 7 + u64::from(number))))
        });
        for writer in [None].into_iter().chain(writers.map(Some)) {
            writer.into_iter().for_each(|writer| writer.join().unwrap());
            while let Some(packet) = front(&mut reader) {
                let _ = (seen.push(packet), reader.take());
            }
        }
        seen.sort();
        assert_eq!(seen, [(0, 7), (1, 8)]);
    });
}

/// Each side sleeps when it has to wait, and a lost wake-up is a deadlock.
#[test]
fn a_queue_keeps_order_and_wakes_both_sides_as_its_cells_are_used_again() {
    bounded(3, || {
        let queue = queue();
        let (mut writer, mut reader) =
            (QueueWriter::new(queue, 0).unwrap(), QueueReader::new(queue));
        // The cell stands for the first packet's block, which the third takes.
        let shared =
            Arc::new((Bell::default(), [Notify::new(), Notify::new()], UnsafeCell::new(0)));
        let (theirs, bell) = (shared.clone(), &queue.head().bell);
        [bell, &shared.0].into_iter().for_each(|bell| bell.disarm(false));
        let writing = thread::spawn(move || {
            let (own, [to_reader, to_writer], block) = &*theirs;
            for number in 1..=3 {
                while !enqueue(&mut writer, number) {
                    own.arm();
                    if enqueue(&mut writer, number) {
                        break;
                    }
                    to_writer.wait();
                    own.disarm(false);
                }
                if bell.must_ring(false) {
                    to_reader.notify();
                }
            }
            touch(block);
        });
        let (writers, [to_reader, to_writer], block) = &*shared;
        touch(block);
        for number in 1..=3 {
            while !reader.is_ready() {
                bell.arm();
                if !reader.is_ready() {
                    to_reader.wait();
                }
                bell.disarm(false);
            }
            assert_eq!(front(&mut reader), Some((0, number)));
            if reader.take() && writers.must_ring(false) {
                to_writer.notify();
            }
        }
        writing.join().unwrap();
    });
}

#[test]
fn a_ring_is_lent_to_one_writer_at_a_time() {
    bounded(3, || {
        let (queue, ring) = (queue(), Arc::new(UnsafeCell::new(0)));
        let writers = [0, 1].map(|number| {
            let (mut writer, ring) = (QueueWriter::new(queue, number).unwrap(), ring.clone());
            thread::spawn(move || {
                if writer.borrow_ring().is_some() {
                    let _ = (touch(&ring), writer.return_ring());
                }
            })
        });
        let mut reader = QueueReader::new(queue);
        reader.fetch().unwrap();
        while let Some(entry) = reader.entry() {
            if let Item::ReturnsRing = entry.item {
                touch(&ring);
                reader.free_ring(0);
            }
            let _ = reader.take();
        }
        writers.into_iter().for_each(|writer| writer.join().unwrap());
    });
}

#[test]
fn exactly_one_side_copies_the_offered_half() {
    loom::model(|| {
        let (claim, copies) = (Arc::new(Claim::default()), Arc::new(UnsafeCell::new(0)));
        let (theirs, their_copies) = (claim.clone(), copies.clone());
        let sender = thread::spawn(move || {
            assert!(!theirs.take(6), "an earlier ticket is worthless");
            if theirs.take(7) {
                touch(&their_copies);
                theirs.settle(7, true);
            }
        });
        // The receiver's own last use of its buffer.
        touch(&copies);
        claim.open(7);
        loop {
            match claim.withdraw(7) {
                ClaimState::Void => break assert_eq!(touch(&copies), 2),
                ClaimState::Copied => break,
                _ => thread::yield_now(),
            }
        }
        assert_eq!(touch(&copies), 3);
        sender.join().unwrap();
    });
}

#[test]
fn no_access_passes_a_gate_that_is_closed_and_clear() {
    for light in [false, true] {
        LIGHT.set(light);
        loom::model(move || {
            let region = Arc::new((Gate::default(), UnsafeCell::new(0)));
            let mut packed = [7; Key::SIZE];
            packed[..2].copy_from_slice(&[b'K', sinew_core::wire::VERSION]);
            let (theirs, key) = (region.clone(), Key::from_bytes(&packed).unwrap());
            let neighbour = thread::spawn(move || theirs.0.pass(key, light, || touch(&theirs.1)));
            region.0.close();
            while region.0.is_inside(key) {
                thread::yield_now();
            }
            let count = touch(&region.1);
            assert_eq!(neighbour.join().unwrap(), (count == 2).then_some(1));
        });
    }
}

#[test]
fn a_region_that_is_seen_open_shows_its_grant() {
    loom::model(|| {
        let header = Arc::new(RegionHeader::default());
        let (theirs, grant) = (header.clone(), Grant { length: 64, rights: Rights::READ });
        let owner = thread::spawn(move || theirs.open(7, grant, true));
        assert!(header.describe(7).is_none_or(|found| found == (grant, true)));
        owner.join().unwrap();
    });
}

/// Rank 0's made-up times make it try another way as soon as it can.
#[test]
fn two_ranks_take_a_change_of_algorithm_at_the_same_call() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let shared = Arc::new(Decision::default());
        let run = |rank, shared: &Decision| {
            let mut class = TeamClass::default();
            Vec::from_iter([0, 2, 4].map(|number| {
                let call =
                    TeamCall { number, bytes: 64 << 20, usual: 0, allowed: 3, rank, ranks: 2 };
                class.choose(shared, call, || sinew_core::Nanos::millis(number))
            }))
        };
        let theirs = shared.clone();
        let other = thread::spawn(move || run(1, &theirs));
        assert_eq!(run(0, &shared), other.join().unwrap());
    });
}

/// One slot serves three rounds, of which two have the same number within their calls.
#[test]
fn a_slot_is_read_only_when_stamped_and_written_only_when_free() {
    const ROUNDS: [Position; 3] = [
        Position { call: 0, round: 0 },
        Position { call: 0, round: 1 },
        Position { call: 1, round: 1 },
    ];
    // Two threads that spin on each other have too many orders to try them all.
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let segment = Arc::new((Stamp::default(), Progress::default(), UnsafeCell::new(0)));
        let theirs = segment.clone();
        let writing = thread::spawn(move || {
            let (stamp, progress, slot) = &*theirs;
            for (at, number) in ROUNDS.into_iter().zip(1..) {
                while progress.get() < at {
                    thread::yield_now();
                }
                // SAFETY: loom fails the model if this races with the read.
                slot.with_mut(|slot| unsafe { *slot = number });
                stamp.set(at, number);
            }
        });
        let (stamp, progress, slot) = &*segment;
        for (at, number) in ROUNDS.into_iter().zip(1..) {
            progress.set(at);
            while stamp.get(at).is_none() {
                thread::yield_now();
            }
            // SAFETY: as above.
            assert_eq!((slot.with(|slot| unsafe { *slot }), stamp.get(at)), (number, Some(number)));
        }
        writing.join().unwrap();
    });
}

#[test]
fn a_later_stamp_shows_that_its_rank_has_read_an_earlier_slot() {
    const LATER: Position = Position { call: 1, round: 0 };
    loom::model(|| {
        let segment = Arc::new((Stamp::default(), UnsafeCell::new(1)));
        let theirs = segment.clone();
        let reading = thread::spawn(move || {
            // SAFETY: loom fails the model if this races with the write.
            assert_eq!(theirs.1.with(|slot| unsafe { *slot }), 1);
            theirs.0.set(LATER, 0);
        });
        if segment.0.get(LATER).is_some() {
            // SAFETY: as above.
            segment.1.with_mut(|slot| unsafe { *slot = 2 });
        }
        reading.join().unwrap();
    });
}

#[test]
fn a_rank_asleep_at_a_segment_is_woken_by_a_stamp() {
    [false, true].into_iter().for_each(segment_sleeps);
}

fn segment_sleeps(light: bool) {
    LIGHT.set(light);
    loom::model(move || {
        let segment =
            Arc::new((Stamp::default(), Sleepers::default(), Bell::default(), Notify::new()));
        segment.2.disarm(false);
        let theirs = segment.clone();
        let writing = thread::spawn(move || {
            let (stamp, sleepers, bell, socket) = &*theirs;
            stamp.set(Position::default(), 0);
            if sleepers.any(light) && bell.must_ring(false) {
                socket.notify();
            }
        });
        let (stamp, sleepers, bell, socket) = &*segment;
        while stamp.get(Position::default()).is_none() {
            sleepers.enter(bell);
            if stamp.get(Position::default()).is_none() {
                socket.wait();
            }
            sleepers.leave(bell);
        }
        writing.join().unwrap();
    });
}

/// Runs two sides on two words that stand for plain memory, and gives `check` what they return.
fn two_sides<T: Default + 'static>(
    sides: [fn(&T, &[AtomicU32; 2]) -> bool; 2],
    check: fn([bool; 2]) -> bool,
) {
    loom::model(move || {
        let shared = Arc::new((T::default(), <[AtomicU32; 2]>::default()));
        let theirs = shared.clone();
        let other = thread::spawn(move || sides[1](&theirs.0, &theirs.1));
        assert!(check([sides[0](&shared.0, &shared.1), other.join().unwrap()]));
    });
}

#[test]
fn a_copy_that_saw_a_buffer_change_sees_the_close_packet() {
    two_sides::<CloseWord>(
        [
            |control, [buffer, _]| {
                (control.send(ClosePacket::default()), buffer.store(1, Relaxed), true).2
            },
            |control, [buffer, _]| buffer.load(Relaxed) == 0 || control.received().is_some(),
        ],
        |[_, is_sound]| is_sound,
    );
}

#[test]
fn a_close_packet_comes_after_its_senders_packets() {
    two_sides::<CloseWord>(
        [
            |word, [packet, _]| {
                (packet.store(1, Relaxed), word.send(ClosePacket::default()), true).2
            },
            |word, [packet, _]| word.received().is_none() || packet.load(Relaxed) == 1,
        ],
        |[_, is_sound]| is_sound,
    );
}

#[test]
fn a_change_that_has_been_announced_can_be_seen() {
    two_sides::<Changes>(
        [
            |changes, [word, _]| (word.store(1, Relaxed), changes.announce(), true).2,
            |changes, [word, _]| !changes.take(&mut 0) || word.load(Relaxed) == 1,
        ],
        |[_, is_sound]| is_sound,
    );
}

#[test]
fn a_get_that_sees_a_put_sees_the_one_before() {
    two_sides::<()>(
        [
            |_, [data, flag]| {
                (data.store(1, Relaxed), direct::before_put(), flag.store(1, Relaxed), true).3
            },
            |_, [data, flag]| {
                flag.load(Relaxed) == 0 || (direct::after_get(), data.load(Relaxed)).1 == 1
            },
        ],
        |[_, is_sound]| is_sound,
    );
}

#[test]
fn of_two_that_put_flush_and_get_one_sees_the_other() {
    two_sides::<()>(
        [
            |_, [ours, theirs]| {
                (ours.store(1, Relaxed), direct::flush(), theirs.load(Relaxed)).2 == 1
            },
            |_, [theirs, ours]| {
                (ours.store(1, Relaxed), direct::flush(), theirs.load(Relaxed)).2 == 1
            },
        ],
        |[first, second]| first || second,
    );
}

#[test]
fn weakening_any_ordering_fails_a_model() {
    let verdicts = weaken_each("weakening_any_ordering");
    assert!(verdicts.values().all(Option::is_some));
    // And no ordering of the shipped code is outside the models.
    let found = std::process::Command::new("grep")
        .args([
            "-rnE",
            r"^ *[^/ ].*[( ](Acquire|Release|AcqRel|SeqCst)[,)]",
            "src",
            "--exclude=model.rs",
            "--exclude=atomic.rs",
            "--exclude=card.rs",
        ])
        .output()
        .unwrap();
    let lines = String::from_utf8(found.stdout).unwrap();
    for line in lines.lines().filter(|line| !line.contains(":use ")) {
        let place = Vec::from_iter(line.split(':').take(2)).join(":") + ":";
        assert!(verdicts.keys().any(|name| name.contains(&place)), "no model reaches {line}");
    }
    assert!(lines.lines().count() > 20);
}

mod sync {
    pub use loom::sync::{Condvar, Mutex, MutexGuard};
}

/// The host's, as shipped. The host itself does not build under loom.
#[test]
fn a_verdict_brings_what_was_written_before_it() {
    loom::model(|| {
        let request = Arc::new((Verdict::new(1), AtomicU32::new(0)));
        let theirs = request.clone();
        let finisher = thread::spawn(move || (theirs.1.store(7, Relaxed), theirs.0.give(0)));
        assert!(request.0.read() == 1 || request.1.load(Relaxed) == 7);
        finisher.join().unwrap();
    });
}

#[test]
fn a_signal_is_seen_or_finds_its_sleeper_wakeable() {
    loom::model(|| {
        let worker = Arc::new((Signal::default(), AtomicU32::new(0)));
        let theirs = worker.clone();
        let sleeper = thread::spawn(move || (theirs.1.store(1, Relaxed), theirs.0.take()).1);
        worker.0.raise();
        let is_woken = worker.1.load(Relaxed) == 1;
        assert!(sleeper.join().unwrap() || is_woken);
    });
}

#[path = "../../host/src/runtime/wakers.rs"]
mod wakers;

/// Stays readable until it is taken, as a descriptor does.
#[derive(Default)]
struct Readable(loom::sync::Mutex<bool>, loom::sync::Condvar);

impl Readable {
    fn give(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
    }

    fn take(&self) {
        let mut given = self.0.lock().unwrap();
        while !std::mem::take(&mut *given) {
            given = self.1.wait(given).unwrap();
        }
    }
}

impl std::task::Wake for Readable {
    fn wake(self: Arc<Self>) {
        self.give();
    }
}

/// Two threads wait on a shared worker, the second for something that the first does once it has
/// been woken. The lock holds whether the worker is armed, and how far things have got.
#[test]
fn no_waiter_on_a_shared_worker_sleeps_through_anothers_work() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let shared = Arc::new((
            loom::sync::Mutex::new((false, 0)),
            wakers::WakerSet::default(),
            Readable::default(),
        ));
        let use_worker =
            move |shared: &(loom::sync::Mutex<(bool, u32)>, wakers::WakerSet, Readable)| {
                let (worker, wakers, news) = shared;
                let mut worker = worker.lock().unwrap();
                if std::mem::take(&mut worker.0) && wakers.is_open() {
                    news.give();
                }
                worker.1 += 1;
            };
        let waiter = |needed| {
            let shared = shared.clone();
            thread::spawn(move || {
                let woken = Arc::new(Readable::default());
                let waker = woken.clone().into();
                loop {
                    let mut worker = shared.0.lock().unwrap();
                    if worker.1 >= needed {
                        break;
                    }
                    if !(worker.0 && shared.1.join(&waker, false)) {
                        worker.0 = shared.1.join(&waker, true);
                    }
                    drop(worker);
                    woken.take();
                }
                use_worker(&shared);
            })
        };
        let (waiters, theirs) = ([waiter(1), waiter(2)], shared.clone());
        let watcher = thread::spawn(move || theirs.1.watch(|| theirs.2.take()));
        use_worker(&shared);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
        shared.1.stop();
        shared.2.give();
        watcher.join().unwrap();
    });
}
