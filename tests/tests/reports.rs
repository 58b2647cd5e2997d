//! Failures that users of other libraries have reported, and that no other suite meets in their own shape.

use sinew::Op;
use sinew_tests::{Model, bytes, is_on_model, mpi, ranks};

const BLOCK: usize = 4 << 20;

fn gather_large_blocks(size: usize, variants: &[&'static str]) {
    ranks(size).under(variants).run(|_, world| {
        let mut all = vec![0u8; if world.rank() == 0 { size * BLOCK } else { 0 }];
        world.gather(0, &bytes(world.rank(), BLOCK), &mut all)?;
        assert!(all.chunks(BLOCK).enumerate().all(|(rank, block)| block == bytes(rank, BLOCK)));
        world.barrier()
    });
}

#[test]
fn a_gather_of_4_mib_from_dozens_of_ranks_ends_on_datagrams() {
    gather_large_blocks(25, &["SINEW_TLS=udp", "SINEW_TLS=udp SINEW_RNDV_THRESH=inf"]);
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn so_it_does_on_a_lossy_card_with_the_smallest_queue() {
    match is_on_model() {
        true => gather_large_blocks(4, &[""]),
        false => _ = Model::new("drop=0.01").run("ud_mlx5", "IB_QUEUE_LEN=4"),
    }
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn an_allgather_of_any_size_ends_with_the_smallest_queue() {
    for lane in ["ud_verbs", "rc_mlx5", "dc_mlx5"] {
        let check = "check -n 6 --nodes 6 -c allgather -t world -d uint8 -m 1:131072:2";
        Model::new("")
            .sinew(&format!("TLS={lane} IB_QUEUE_LEN=4"), check)
            .expect(0)
            .says("on 6 ranks");
    }
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn more_buffers_than_stay_registered_are_all_sent() {
    if !is_on_model() {
        let model = Model::new("");
        model.run("rc_mlx5", "ZCOPY_THRESH=32K");
        // Only 256 of each rank's stay registered, so on their second use the others are registered again.
        let registered = model.ledger()("registered");
        return assert!(
            registered >= 2 * (300 + 44) && model.ledger()("leaked") == 0,
            "{registered}"
        );
    }
    ranks(2).run(|job, world| {
        let mut buffers =
            (0..300).map(|_| job.buffer::<u8>(64 << 10)).collect::<sinew::Result<Vec<_>>>()?;
        for seed in 0..600 {
            let buffer = &mut buffers[seed % 300];
            (world.rank() == 0).then(|| buffer.copy_from_slice(&bytes(seed, 64 << 10)));
            world.bcast(0, buffer)?;
            assert!(**buffer == bytes(seed, 64 << 10));
        }
        world.barrier()
    });
}

#[test]
fn an_average_is_right_at_every_team_size_and_of_no_elements() {
    ranks(9).under(sinew_tests::PROVIDERS).run(|_, world| {
        for size in 1..=9 {
            let Some(team) = world.subset(&Vec::from_iter(0..size))? else { continue };
            let mut means = [0.0; 5];
            team.allreduce::<f64>(&[], &mut [], Op::Average)?;
            team.allreduce(&[2.0 * team.rank() as f64; 5], &mut means, Op::Average)?;
            assert_eq!(means, [size as f64 - 1.0; 5]);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs Open MPI and strace"]
fn under_mpi_an_incast_ends_without_attach_and_on_datagrams() {
    mpi::run("SINEW_TLS=udp sinew exec run openmpi 12 incast.c").expect(0).says("incast passed");
    // The first call is a rank's own probe.
    let refuse = "strace -qq -o /dev/null -e trace=process_vm_readv,process_vm_writev -e inject=process_vm_readv,process_vm_writev:error=EPERM:when=2+";
    let built = mpi::run("run openmpi 0 incast.c --path").expect(0).out;
    mpi::run(&format!("SINEW_LOG_LEVEL=info sinew exec run openmpi 3 {refuse} {built}"))
        .expect(0)
        .says("incast passed")
        .says("now use rndv-pipeline");
}
