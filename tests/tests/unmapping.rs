//! The monitor that sees memory go.

use rustix::mm::{Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::mm::{madvise, mmap_anonymous, mprotect, mremap, munmap};
use sinew_base::sys::unmapping::Monitor;

const LENGTH: usize = 64 << 10;

fn map(at: usize, flags: MapFlags) -> Option<usize> {
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: it replaces nothing.
    unsafe { mmap_anonymous(at as *mut _, LENGTH, rights, flags) }.ok().map(|base| base.addr())
}

/// The other thread's `munmap` has not returned when its addresses are free again, and its event may be unread.
#[test]
#[ignore = "needs userfaultfd"]
fn an_unmapping_is_in_the_log_as_soon_as_its_addresses_can_be_mapped_again() {
    let monitor = Monitor::get().unwrap();
    for _ in 0..2000 {
        let at = map(0, MapFlags::PRIVATE).unwrap();
        monitor.watch(&(at..at + LENGTH)).unwrap();
        let (mut seen, mut has_gone) = (monitor.logged(), false);
        // SAFETY: nothing refers to it.
        let other = std::thread::spawn(move || unsafe { munmap(at as *mut _, LENGTH) }.unwrap());
        while map(at, MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE).is_none()
            && !other.is_finished()
        {}
        while !monitor.is_current() {}
        monitor.catch_up(&mut seen, |gone| has_gone |= gone.contains(&at));
        assert!(has_gone);
        other.join().unwrap();
    }
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_reader_that_falls_behind_drops_everything_and_shared_memory_is_not_watched() {
    let monitor = Monitor::get().unwrap();
    let (mut seen, mut last) = (monitor.logged(), 0..0);
    for _ in 0..1100 {
        let at = map(0, MapFlags::PRIVATE).unwrap();
        monitor.watch(&(at..at + LENGTH)).unwrap();
        // SAFETY: nothing refers to it.
        unsafe { munmap(at as *mut _, LENGTH) }.unwrap();
    }
    while !monitor.is_current() {}
    monitor.catch_up(&mut seen, |gone| last = gone);
    assert_eq!(last, 0..usize::MAX);
    let shared = map(0, MapFlags::SHARED).unwrap();
    assert!(monitor.watch(&(shared..shared + LENGTH)).is_err());
}

/// `mremap` takes only one mapping, so none of these may leave the two halves apart.
#[test]
#[ignore = "needs userfaultfd"]
fn a_watched_mapping_can_still_be_grown_whole_after_mprotect_madvise_and_mremap() {
    const OPEN: MprotectFlags = MprotectFlags::READ.union(MprotectFlags::WRITE);
    let monitor = Monitor::get().unwrap();
    let nothing: fn(*mut u8) = |_| {};
    // SAFETY: each changes only the second half of the mapping below, which nothing refers to.
    let [open, close, discard]: [fn(*mut u8); 3] = unsafe {
        [
            |half| mprotect(half.cast(), LENGTH, OPEN).unwrap(),
            |half| mprotect(half.cast(), LENGTH, MprotectFlags::empty()).unwrap(),
            |half| madvise(half.cast(), LENGTH, Advice::LinuxDontNeed).unwrap(),
        ]
    };
    for (before, after) in
        [(open, [nothing; 2]), (nothing, [open; 2]), (open, [close, open]), (open, [discard; 2])]
    {
        // SAFETY: all of it stays within a mapping that is made here, and only the latest address of that is used.
        unsafe {
            let (rights, flags) = (ProtFlags::empty(), MapFlags::PRIVATE);
            let at = mmap_anonymous(std::ptr::null_mut(), 2 * LENGTH, rights, flags).unwrap();
            let half = at.cast::<u8>().add(LENGTH);
            open(at.cast());
            at.cast::<u8>().write_volatile(1);
            before(half);
            monitor.watch(&(at.addr()..half.addr())).unwrap();
            after.into_iter().for_each(|change| change(half));
            half.write_volatile(2);
            let at = mremap(at, 2 * LENGTH, 64 * LENGTH, MremapFlags::MAYMOVE).unwrap();
            let at = mremap(at, 64 * LENGTH, 4096 * LENGTH, MremapFlags::MAYMOVE).unwrap();
            assert_eq!([0, LENGTH].map(|offset| at.cast::<u8>().add(offset).read()), [1, 2]);
            munmap(at, 4096 * LENGTH).unwrap();
        }
    }
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_watched_block_of_the_allocator_can_be_grown_among_later_ones() {
    let (monitor, mut block, mut others) = (Monitor::get().unwrap(), vec![1u8; 1 << 20], vec![]);
    for _ in 0..6 {
        let (start, length) = (block.as_ptr().addr(), block.len());
        monitor.watch(&(start..start + length)).unwrap();
        others.push(vec![0u8; 40 << 20]);
        block.resize(2 * length, 1);
        assert_eq!([block[0], block[length - 1]], [1; 2]);
    }
}
