//! The cache of what is kept for ranges of memory.

use sinew_core::cache::Cache;

fn has(cache: &mut Cache<u8, 3>, range: std::ops::Range<usize>) -> Option<u8> {
    cache.find(&range, |_| true).copied()
}

#[test]
fn only_a_range_that_is_wholly_covered_is_found() {
    let mut cache = Cache::new(100);
    cache.insert(10..20, || Some(1));
    cache.insert(20..30, || Some(2));
    assert_eq!(
        [10..20, 22..25, 15..25, 9..20].map(|it| has(&mut cache, it)),
        [Some(1), Some(2), None, None]
    );
    assert_eq!(cache.find(&(10..20), |&value| value != 1), None);
}

#[test]
fn one_byte_that_goes_takes_every_range_that_has_it() {
    let mut cache = Cache::new(100);
    (0..)
        .zip([10..20, 19..30, 20..40])
        .for_each(|(value, range)| _ = cache.insert(range, || Some(value)));
    cache.invalidate(&(19..20));
    assert_eq!(
        (has(&mut cache, 10..11), has(&mut cache, 20..30), cache.bytes()),
        (None, Some(2), 20)
    );
}

#[test]
fn the_range_that_was_used_longest_ago_makes_way_by_count_and_by_bytes() {
    let mut cache = Cache::new(50);
    (0..3).for_each(|nth| _ = cache.insert(nth * 10..nth * 10 + 10, || Some(nth as u8)));
    has(&mut cache, 0..10);
    cache.insert(30..40, || Some(3));
    assert_eq!([10..20, 20..30, 0..10].map(|it| has(&mut cache, it)), [None, Some(2), Some(0)]);
    cache.insert(100..140, || Some(4));
    assert_eq!(
        (has(&mut cache, 20..30), has(&mut cache, 0..10), cache.bytes()),
        (None, Some(0), 50)
    );
    assert_eq!((cache.insert(0..51, || unreachable!()).copied(), cache.bytes()), (None, 50));
}

#[test]
fn values_of_two_kinds_are_kept_for_one_range() {
    let mut cache = Cache::<u8, 3>::new(100);
    for value in [1, 2, 3] {
        cache.insert_beside(0..10, |known| known % 2 != value % 2, || Some(value));
    }
    let found = [1, 2, 3].map(|value| cache.find(&(0..10), |known| *known == value).is_some());
    assert_eq!((found, cache.bytes()), ([false, true, true], 20));
}
