//! The three ways of moving a large message, and the fall-back between them.

use sinew::{Job, Team, Topic};
use sinew_tests::{ATTACH, announce, await_event, bytes, forbid, ranks};
use std::io::IoSlice;

const LARGE: usize = 8 << 20;
/// Which of these is the default depends on the processor.
const SPLIT: &str = "SINEW_PROTO_TUNE=64K-inf:@rndv-split";
const PIPELINE: &str = "SINEW_PROTO_TUNE=64K-inf:@rndv-pipeline";

fn exchange(world: &Team, seed: usize) -> sinew::Result<()> {
    for from in [0, 1] {
        let mut data = if world.rank() == from { bytes(seed, LARGE) } else { vec![0; LARGE] };
        if world.rank() == from {
            world.send(1 - from, 0, &data)?;
        } else {
            world.recv(from, 0, &mut data)?;
            assert!(data == bytes(seed, LARGE));
        }
    }
    Ok(())
}

fn can_attach(job: &Job) -> bool {
    job.report(Topic::Devices).rows.iter().any(|row| row[1] == "cma" && row[2] == "yes")
}

#[test]
fn attach_may_be_refused_at_any_point_on_either_side() {
    // Refusing one call on one rank makes one half of a split copy fail after the other has moved.
    let variants = ["RANK=0 CALL=0", "RANK=0 CALL=1", "RANK=1 CALL=0", "RANK=1 CALL=1"];
    let split = || Job::builder().set("ZCOPY_THRESH", "64K");
    ranks(2).under(&variants).run_with(split, |_, world| {
        let number = |name| std::env::var(name).unwrap().parse::<usize>().unwrap();
        exchange(world, 0)?;
        if world.rank() == number("RANK") {
            forbid(&[ATTACH[number("CALL")]]);
        }
        (1..4).try_for_each(|seed| exchange(world, seed))
    });
}

#[test]
fn attach_that_is_refused_from_the_start_is_explained() {
    std::thread::spawn(|| {
        forbid(&ATTACH);
        let job = Job::builder().alone().join().unwrap();
        assert!(
            job.report(Topic::Devices)
                .to_string()
                .contains("process_vm_readv: Operation not permitted")
        );
        let ordinary = job
            .report(Topic::Protocols)
            .rows
            .into_iter()
            .rfind(|row| row[..2] == ["shm", "ordinary"]);
        assert_eq!(ordinary.unwrap()[4], "rndv-pipeline");
    })
    .join()
    .unwrap();
}

#[test]
fn a_buffer_is_copied_without_attach_and_without_its_sender() {
    ranks(2).run(|job, world| {
        forbid(&ATTACH);
        // The heap grows between rounds, and its freed parts are used again.
        for (round, length) in [LARGE / 4, LARGE, LARGE / 2].into_iter().enumerate() {
            let (_before, mut buffer) = (job.buffer::<u8>(5000)?, job.buffer::<u8>(length)?);
            assert!(buffer.iter().all(|&byte| byte == 0));
            if world.rank() == 0 {
                buffer.copy_from_slice(&bytes(round, length));
                world.scope(|scope| {
                    scope
                        .send(1, 0, &buffer[100..])
                        .map(|_| await_event(&format!("received {round}")))
                })?;
                world.send(1, 0, &buffer)?;
            } else {
                world.recv(0, 0, &mut buffer)?;
                assert!(buffer[..length - 100] == bytes(round, length)[100..]);
                announce(&format!("received {round}"));
                world.recv(0, 0, &mut buffer)?;
                assert!(buffer[..] == bytes(round, length));
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs cross-memory attach, which Yama may forbid"]
fn a_large_receive_ends_while_its_sender_computes() {
    ranks(2).under(&["", SPLIT, PIPELINE]).run(|job, world| {
        assert!(can_attach(job));
        let data = bytes(1, LARGE);
        if world.rank() == 0 {
            let parts: Vec<_> = data.chunks(1000).map(IoSlice::new).collect();
            return world.scope(|scope| {
                scope.send(1, 0, &data)?;
                scope.send_vectored(1, 0, &parts)?;
                scope.send_sync(1, 0, &data)?;
                announce("sent");
                await_event("received");
                Ok(())
            });
        }
        await_event("sent");
        // Even with our ring to it full, so that no answer can be sent.
        (0..1000).for_each(|_| drop(world.start_send(0, 1, vec![0u8])));
        for _ in 0..3 {
            assert!(world.start_recv(0, 0, vec![0; LARGE]).wait().1 == data);
        }
        announce("received");
        Ok(())
    });
}

#[test]
#[ignore = "needs cross-memory attach, which Yama may forbid"]
fn the_rest_of_a_pipeline_is_read_when_its_sender_goes_away() {
    ranks(2).under(&[PIPELINE]).run(|_, world| {
        for round in 0..4 {
            let (data, event) = (bytes(round, LARGE), format!("received {round}"));
            if world.rank() == 0 {
                // It leaves before the first packet, or after some: the ring cannot hold them all.
                let send = world.start_send(1, 0, data);
                await_event(&format!("asked {round}"));
                (0..round).for_each(|_| assert!(!send.test()));
                announce(&format!("left {round}"));
                await_event(&event);
                send.wait().0?;
            } else {
                world.probe(0, 0)?;
                let receive = world.start_recv(0, 0, vec![0; LARGE]);
                assert!(!receive.test());
                announce(&format!("asked {round}"));
                await_event(&format!("left {round}"));
                assert!(receive.wait().1 == data);
                announce(&event);
            }
            world.barrier()?;
        }
        // Each has a send under way and its ring full. The one that leaves first must have said `Done`.
        let (me, other) = (world.rank(), 1 - world.rank());
        let send = world.start_send(other, 1, bytes(me, LARGE));
        world.probe(other, 1)?;
        let receive = world.start_recv(other, 1, vec![0; LARGE]);
        if me == 0 {
            assert!(!receive.test());
            await_event("overtaken");
            send.wait().0?;
            announce("sent");
            assert!(receive.wait().1 == bytes(1, LARGE));
        } else {
            assert!(receive.wait().1 == bytes(0, LARGE));
            announce("overtaken");
            await_event("sent");
            send.wait().0?;
        }
        // Where reading is refused, the receiver goes on waiting for the packets.
        forbid(&ATTACH);
        if world.rank() == 0 {
            let send = world.start_send(1, 0, bytes(9, LARGE));
            std::thread::sleep(std::time::Duration::from_millis(500));
            return send.wait().0.map(drop);
        }
        assert!(world.start_recv(0, 0, vec![0; LARGE]).wait().1 == bytes(9, LARGE));
        Ok(())
    });
}

#[test]
#[ignore = "needs 5 GiB of memory"]
fn a_message_beyond_4_gib_arrives() {
    const LENGTH: usize = (4 << 30) + 12_345;
    ranks(2).under(&["", "SINEW_ZCOPY_THRESH=inf", "SINEW_TLS=tcp", "SINEW_TLS=udp"]).run(
        |_, world| {
            // The sender's untouched pages take no memory.
            let (mut data, marks) =
                (vec![0u8; LENGTH], (0..LENGTH).step_by(1_000_003).chain([LENGTH - 1]));
            if world.rank() == 0 {
                marks.for_each(|at| data[at] = (at % 255) as u8 + 1);
                return world.send(1, 0, &data);
            }
            assert_eq!(world.recv(0, 0, &mut data)?.bytes, LENGTH);
            marks.for_each(|at| assert_eq!(std::mem::take(&mut data[at]), (at % 255) as u8 + 1));
            assert!(data.chunks(4096).all(|page| page == &[0; 4096][..page.len()]));
            Ok(())
        },
    );
}
