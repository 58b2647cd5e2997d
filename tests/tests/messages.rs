//! What every message does, whichever protocol carries it.

use sinew::{Error, Source, Tag};
use sinew_tests::{announce, await_event, bytes, ranks, shared_file};
use std::io::{IoSlice, IoSliceMut};

const SIZES: &[usize] =
    &[0, 1, 3, 7, 8, 39, 40, 41, 257, 4096, 8193, 20_001, 65_536, 131_073, 300_000, 3_000_001];

/// Each way that a message can be made to travel.
const ROUTES: &[&str] = &[
    "",
    "SINEW_RNDV_THRESH=0",
    "SINEW_RNDV_THRESH=inf",
    "UCX_ZCOPY_THRESH=inf",
    "SINEW_ZCOPY_THRESH=0",
    "SINEW_BCOPY_THRESH=0",
    "SINEW_TLS=tcp",
    "SINEW_TLS=tcp SINEW_RNDV_THRESH=100",
    "SINEW_TLS=udp",
    "SINEW_TLS=udp SINEW_RNDV_THRESH=100",
];

#[test]
fn every_size_arrives_whether_its_receive_is_early_or_late() {
    ranks(2).under(ROUTES).run(|_, world| {
        let other = 1 - world.rank();
        for (&size, late) in SIZES.iter().flat_map(|size| [(size, false), (size, true)]) {
            let (data, mut room) = (bytes(size + world.rank(), size), vec![0; size + 5]);
            let status = world.scope(|scope| {
                if late {
                    scope.send(other, 9, &data)?;
                    assert_eq!(world.probe(other, 9)?.bytes, size);
                    return scope.recv(other, 9, &mut room)?.wait();
                }
                let receive = scope.recv(other, 9, &mut room)?;
                world.barrier()?;
                world.send(other, 9, &data)?;
                receive.wait()
            })?;
            assert_eq!((status.source, status.tag, status.bytes), (other, 9, size));
            assert!(
                room[..size] == bytes(size + other, size) && room[size..] == [0; 5],
                "size {size}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_short_buffer_gives_the_real_length_and_the_next_message_is_intact() {
    ranks(2).under(ROUTES).run(|_, world| {
        for (&size, capacity) in SIZES[1..].iter().flat_map(|size| [(size, 0), (size, size / 2), (size, size - 1)]) {
            if world.rank() == 0 {
                world.send(1, 4, &bytes(size, size))?;
                world.send(1, 4, &bytes(1, 100))?;
                continue;
            }
            let mut room = vec![0; size.max(100)];
            let error = world.recv(0, 4, &mut room[..capacity]).unwrap_err();
            assert!(matches!(error, Error::Truncated { from: 0, tag: 4, length, capacity: had, .. } if (length, had) == (size, capacity)), "{error}");
            assert!(room[..capacity] == bytes(size, size)[..capacity] && room[capacity..].iter().all(|&byte| byte == 0));
            assert_eq!(world.recv(0, 4, &mut room)?.bytes, 100);
            assert_eq!(room[..100], bytes(1, 100));
        }
        Ok(())
    });
}

#[test]
fn messages_of_one_sender_keep_their_order_across_protocols() {
    ranks(4).under(ROUTES).run(|_, world| {
        let size = |number: usize| SIZES[number * 7 % 15];
        if world.rank() > 0 {
            let data: Vec<_> = (0..90).map(|number| bytes(number, size(number))).collect();
            return world.scope(|scope| {
                data.iter().zip(0..).try_for_each(|(data, tag)| scope.send(0, tag, data).map(drop))
            });
        }
        let (mut next, mut room) = ([0; 4], vec![0u8; 300_000]);
        for _ in 0..3 * 90 {
            let status = world.recv(Source::Any, Tag::ANY, &mut room)?;
            let number = next[status.source];
            assert!(
                status.tag == number as u64 && room[..status.bytes] == bytes(number, size(number))
            );
            next[status.source] += 1;
        }
        Ok(())
    });
}

#[test]
fn a_mask_picks_by_some_bits_of_a_64_bit_tag() {
    ranks(2).run(|_, world| {
        let tags = [0xaa00_0000_0000_0001, 0xbb00_0000_0000_0002, u64::MAX];
        if world.rank() == 0 {
            return tags.iter().try_for_each(|&tag| world.send(1, tag, &[tag]));
        }
        for (filter, expected) in [
            (u64::MAX.into(), tags[2]),
            (Tag::masked(0xbb << 56 | 77, 0xff << 56), tags[1]),
            (Tag::ANY, tags[0]),
        ] {
            let mut room = [0u64];
            assert_eq!((world.recv(0, filter, &mut room)?.tag, room), (expected, [expected]));
        }
        Ok(())
    });
}

#[test]
fn vectored_buffers_may_be_cut_differently_on_each_side() {
    ranks(2).under(ROUTES).run(|_, world| {
        for (&size, piece) in
            SIZES.iter().flat_map(|size| [(size, 13), (size, 1000), (size, 1 << 30)])
        {
            let (data, mut room) = (bytes(size, size), vec![0; size]);
            let parts: Vec<_> = data
                .chunks(piece)
                .flat_map(|part| [IoSlice::new(&[]), IoSlice::new(part)])
                .collect();
            let parts = if piece == 1 << 30 { &[IoSlice::new(&data)][..] } else { &parts };
            let mut rooms: Vec<_> = room.chunks_mut(777).map(IoSliceMut::new).collect();
            match world.rank() {
                0 => world.send_vectored(1, 0, parts)?,
                _ => assert_eq!(world.recv_vectored(0, 0, &mut rooms)?.bytes, size),
            }
            if world.rank() == 0 {
                world.scope(|scope| {
                    scope
                        .send_vectored(0, 1, parts)
                        .and(scope.recv_vectored(0, 1, &mut rooms))
                        .map(drop)
                })?;
            }
            assert!(room == data, "{size} in pieces of {piece}");
        }
        Ok(())
    });
}

#[test]
fn a_synchronous_send_ends_only_once_it_is_matched() {
    ranks(2).under(ROUTES).run(|_, world| {
        if world.rank() == 0 {
            world.send_sync::<u8>(1, 0, &[])?;
            assert!(shared_file("receiving").exists());
            return world.start_send_sync(1, 1, vec![5u8]).wait().0.map(drop);
        }
        world.probe(0, 0)?;
        std::thread::sleep(std::time::Duration::from_millis(100));
        announce("receiving");
        world.recv::<u8>(0, 0, &mut [])?;
        assert_eq!(world.start_recv(0, 1, vec![0u8]).wait().1, [5]);
        Ok(())
    });
}

#[test]
fn a_message_that_a_matched_probe_took_is_hidden_from_receives() {
    ranks(2).under(ROUTES).run(|_, world| {
        if world.rank() == 0 {
            let data = [1, 2, 3].map(|seed| bytes(seed, 200_000));
            return world
                .scope(|scope| data.iter().try_for_each(|data| scope.send(1, 0, data).map(drop)));
        }
        let (first, second, mut room) =
            (world.matched_probe(0, 0)?, world.matched_probe(Source::Any, 0)?, vec![0; 200_000]);
        world.recv(0, 0, &mut room)?;
        assert!(room == bytes(3, 200_000));
        drop(second);
        first.recv(&mut room)?;
        assert!(room == bytes(1, 200_000));
        Ok(())
    });
}

#[test]
fn cancelled_operations_match_nothing() {
    ranks(2).run(|_, world| {
        let other = 1 - world.rank();
        let (receive, send) = (
            world.start_recv(other, 1, vec![0u8; 4]),
            world.start_send_sync(other, 2, bytes(0, 1 << 20)),
        );
        assert!(!receive.test());
        receive.cancel();
        send.cancel();
        assert!(matches!(
            (receive.wait().0, send.wait().0),
            (Err(Error::Cancelled), Err(Error::Cancelled))
        ));
        world.barrier()?;
        assert_eq!(world.try_probe(other, 2)?, None);
        world.send(other, 1, &[7u8])?;
        assert_eq!(world.recv(other, 1, &mut [0u8])?.bytes, 1);
        world.barrier()
    });
}

#[test]
fn a_rank_can_send_any_size_to_itself_before_receiving() {
    ranks(1).under(ROUTES).run(|_, world| {
        SIZES.iter().try_for_each(|&size| world.send(0, 0, &bytes(size, size)))?;
        for &size in SIZES {
            let (outcome, room) = world.start_recv(0, 0, vec![0; size]).wait();
            assert!(outcome?.bytes == size && room == bytes(size, size));
        }
        Ok(())
    });
}

#[test]
fn a_dropped_send_still_arrives_and_a_forgotten_receive_harms_nothing() {
    ranks(2).run(|_, world| {
        if world.rank() == 0 {
            drop(world.start_send(1, 0, bytes(1, 1 << 20)));
            announce("dropped");
            return world.send(1, 1, &bytes(2, 1 << 20));
        }
        await_event("dropped");
        let mut room = vec![0; 1 << 20];
        world.scope(|scope| scope.recv(0, 1, &mut room).map(std::mem::forget))?;
        assert!(room == bytes(2, 1 << 20));
        world.recv(0, 0, &mut room)?;
        assert!(room == bytes(1, 1 << 20));
        Ok(())
    });
}

#[test]
fn a_ring_that_was_put_to_rest_still_delivers() {
    ranks(6).run(|_, world| {
        let mut room = [0usize];
        for round in 0..3 {
            if world.rank() > 0 {
                world.send(0, 0, &[round])?;
                world.recv(0, 0, &mut room)?;
                std::thread::sleep(std::time::Duration::from_millis(350));
                continue;
            }
            for _ in 1..6 {
                world.recv(Source::Any, 0, &mut room)?;
                assert_eq!(room, [round]);
            }
            (1..6).try_for_each(|rank| world.send(rank, 0, &room))?;
        }
        Ok(())
    });
}
