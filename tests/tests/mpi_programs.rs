//! What an MPI runs by itself, it runs under `sinew exec`.

use sinew_tests::mpi::{command, run, sent};
use sinew_tests::{Finished, finish};

/// Each MPI, after the variables that it is run with. The last is MPICH's path between nodes.
const STACKS: [(&str, &str); 4] =
    [("", "openmpi"), ("", "openmpi4"), ("", "mpich"), ("MPIR_CVAR_NOLOCAL=1", "mpich")];

fn passes(line: &str, parts: &str) -> Finished {
    let done = run(&format!("{line} ordinary.c {parts}")).expect(0);
    assert_eq!(done.out.matches("passed").count(), parts.split(' ').count(), "{line}: {done:?}");
    done
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn mixed_types_wildcards_graphs_and_accumulates_give_the_right_results() {
    for (settings, stack) in STACKS {
        let line = format!("{settings} sinew exec run {stack} 3");
        passes(&line, "types wildcards graph accumulate fetch");
    }
    passes("I_MPI_FABRICS=shm sinew exec run intel 3", "types wildcards graph accumulate fetch");
    passes("MPIR_CVAR_NOLOCAL=1 SINEW_TLS=tcp sinew exec run mpich 2", "wildcards accumulate");
}

#[test]
#[ignore = "needs root and Open MPI"]
fn windows_work_between_nodes() {
    for stack in ["openmpi", "openmpi4"] {
        let mut job =
            command(&format!("pair sinew exec run {stack} 2 ordinary.c fetch accumulate"));
        let done = finish(job.env("LAUNCHER_FLAGS", "--host near,far --bind-to none")).expect(0);
        assert_eq!(done.out.matches("passed").count(), 2);
        assert_eq!(done.err.contains("links MPI_Fetch_and_op"), stack == "openmpi4", "{done:?}");
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn a_program_with_sessions_runs_and_is_told_why_open_mpi_keeps_it() {
    for how in ["", "beside-world"] {
        run(&format!("sinew exec run openmpi 2 sessions.c {how}")).expect(0).says("MPI sessions");
        let done = run(&format!("MPIR_CVAR_NOLOCAL=1 sinew exec run mpich 2 sessions.c {how}"));
        assert!(!done.expect(0).err.contains("nothing used Sinew"));
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn settings_that_leave_no_lane_have_open_mpi_use_its_own_layer() {
    for stack in ["openmpi", "openmpi4"] {
        passes(&format!("UCX_TLS=rc sinew exec run {stack} 2"), "types")
            .says("UCX_TLS=rc allows no lane that this machine has");
    }
}

#[test]
#[ignore = "needs Open MPI, MPICH and gfortran"]
fn a_fortran_program_gives_the_right_results() {
    for (settings, stack) in STACKS.into_iter().chain([("I_MPI_FABRICS=shm", "intel")]) {
        run(&format!("{settings} sinew exec run {stack} 2 ordinary.f90")).expect(0).says("passed");
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn a_program_that_sends_first_finishes_and_a_flood_stays_bounded() {
    for (settings, stack) in [STACKS[0], STACKS[1], STACKS[3], ("SINEW_TLS=tcp", "openmpi")] {
        let line = format!("{settings} sinew exec run {stack} 2");
        passes(&line, "flood send-first");
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn spawned_ranks_join_and_leave() {
    let oversubscribed = "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe";
    passes(&format!("{oversubscribed} sinew exec run openmpi 2"), "spawn");
    for (settings, _) in &STACKS[2..] {
        let mut job = command(&format!(
            "{settings} UCX_NET_DEVICES=lo sinew exec run mpich 2 ordinary.c spawn"
        ));
        finish(job.env("LAUNCHER_FLAGS", "-launcher fork -hosts 127.0.0.1 -iface lo"))
            .expect(0)
            .says("passed");
    }
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_keeps_its_shared_memory_and_that_is_said_once() {
    let said = "nothing used Sinew: MPICH sends within a node through its own shared memory";
    for line in ["sinew exec run mpich 2", "sinew exec env sinew exec run mpich 2"] {
        assert_eq!(
            passes(&format!("SINEW_MPI_COLLECTIVES=n {line}"), "node").err.matches(said).count(),
            1
        );
    }
}

#[test]
#[ignore = "needs Debian's Open MPI, and MPICH"]
fn an_mpi_that_does_not_use_ucx_runs_as_it_is() {
    let (components, all) = (tempfile::tempdir().unwrap(), run("ompi_info --path pkglibdir").out);
    for file in std::fs::read_dir(all.split_whitespace().last().unwrap()).unwrap().flatten() {
        if !file.file_name().to_string_lossy().contains("ucx") {
            std::os::unix::fs::symlink(file.path(), components.path().join(file.file_name()))
                .unwrap();
        }
    }
    let path = format!("OMPI_MCA_mca_base_component_path={}", components.path().display());
    passes(
        &format!("{path} SINEW_MPI_COLLECTIVES=n sinew exec run openmpi4 2"),
        "types accumulate",
    )
    .says("nothing used Sinew: no process opened libucp");
    passes(
        "SINEW_MPI_COLLECTIVES=n MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lo sinew exec run mpich 2",
        "types",
    )
    .says("`MPIR_CVAR_CH4_NETMOD=ofi` chooses another layer");
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn a_stalled_receive_is_reported_in_the_terms_of_mpi() {
    for (settings, stack) in [STACKS[0], STACKS[3]] {
        let done =
            passes(&format!("{settings} SINEW_STALL_WARN=1s sinew exec run {stack} 2"), "stall")
                .says("a wait is still for a message from rank 1 of communicator 0 with tag 7")
                .says("4 bytes from rank 1 of communicator 0 with tag 8");
        assert_eq!(done.err.matches("with tag 7").count(), 1, "{}", done.err);
    }
}

#[test]
#[ignore = "needs root, and PETSc with each MPI"]
fn petsc_gives_the_answer_of_the_plain_mpi_on_one_node_and_on_two() {
    for (stack, hosts) in [
        ("openmpi-petsc", "--host near:2,far:2 --mca mpi_yield_when_idle 1"),
        ("mpich-petsc", "-hosts near:2,far:2"),
    ] {
        let solve = format!("run {stack} 4 petsc.c");
        let plain =
            run(&format!("OPENBLAS_NUM_THREADS=1 {solve}")).expect(0).says("converged 1").out;
        let answer = |done: &Finished| {
            done.out.lines().find(|line| line.starts_with("converged")).map(String::from)
        };
        let layer = "OPENBLAS_NUM_THREADS=1 SINEW_STATS=y";
        let here = run(&format!("{layer} sinew exec {solve}")).expect(0);
        let apart = run(&format!("{layer} MPIR_CVAR_NOLOCAL=1 sinew exec {solve}")).expect(0);
        let mut across = command(&format!("{layer} pair sinew exec {solve}"));
        let across = finish(across.env("LAUNCHER_FLAGS", hosts)).expect(0);
        println!("{stack}: {plain}");
        assert_eq!(
            [&here, &apart, &across].map(answer),
            [(); 3].map(|()| Some(plain.trim().into()))
        );
        assert!(
            sent(&apart, "shm") > 100 && sent(&across, "tcp") > 100,
            "{}{}",
            apart.err,
            across.err
        );
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn types_with_gaps_move_a_piece_at_a_time_and_windows_take_no_descriptors() {
    for (settings, stack) in [STACKS[0], STACKS[3], ("SINEW_TLS=udp", "openmpi")] {
        let done =
            run(&format!("{settings} sinew exec run {stack} 2 memory.c gaps records windows"));
        assert_eq!(done.expect(0).out.matches("passed").count(), 3, "{settings} {stack}");
    }
    run("OMPI_MCA_osc=ucx sinew exec run openmpi 2 memory.c windows").expect(0).says("passed");
}

#[test]
#[ignore = "needs Open MPI"]
fn an_openshmem_target_need_not_make_progress() {
    run("sinew exec run openmpi 2 shmem_target.c").expect(0).says("passed");
}

#[test]
#[ignore = "needs UCX's headers and a C compiler"]
fn libucp_reaches_a_busy_owners_memory_refuses_stale_keys_and_packs_in_pieces() {
    let done = run("sinew exec run openmpi 0 ucp_memory.c").expect(0);
    assert_eq!(done.out.matches("passed").count(), 4, "{}", done.out);
}

#[test]
#[ignore = "needs Open MPI"]
fn a_first_message_on_one_node_needs_nothing_of_a_busy_peer() {
    let folder = tempfile::tempdir().unwrap();
    let line = format!("sinew exec run openmpi 4 first_message.c {}", folder.path().display());
    assert_eq!(run(&line).expect(0).out.matches("passed").count(), 2);
}

#[test]
#[ignore = "needs Open MPI"]
fn a_rank_has_one_worker_for_its_messages_and_its_collectives() {
    let done = run("SINEW_STATS=y sinew exec run openmpi 2 yardstick.c barrier latency").expect(0);
    assert!(sent(&done, "shm") > 0 && sinew_tests::mpi::collectives(&done) > 0, "{done:?}");
    assert_eq!(done.err.matches("] counters").count(), 2, "{}", done.err);
}

#[test]
#[ignore = "needs UCX's headers and a C compiler"]
fn libucp_keeps_nothing_for_a_peer_that_has_left_and_notices_an_idle_peers_death() {
    // The C library counts the blocks in a thread's cache as in use.
    let exact = "GLIBC_TUNABLES=glibc.malloc.tcache_count=0";
    for lane in ["shm", "tcp", "udp"] {
        let done = run(&format!(
            "{exact} SINEW_TLS={lane} UCX_NET_DEVICES=lo sinew exec run openmpi 0 ucp_peers.c"
        ));
        assert_eq!(done.expect(0).out.matches("passed").count(), 5, "{lane}");
    }
}
