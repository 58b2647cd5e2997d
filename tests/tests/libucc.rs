//! The stand-in for libucc: the contract of `ucc.h`, and what Open MPI needs beyond it.

use sinew_tests::mpi::{collectives, command, run};
use sinew_tests::{Finished, finish};

/// A part of `ucc.c`, which calls the library itself.
fn direct(settings: &str, ranks: usize, part: &str) -> Finished {
    run(&format!("{settings} sinew exec run openmpi {ranks} ucc.c {part}"))
        .expect(0)
        .says("ucc passed")
}

/// A part of `communicators.c`, whose collectives must have been Sinew's, with no complaint.
fn under_open_mpi(settings: &str, ranks: usize, part: &str) -> Finished {
    let line = format!(
        "SINEW_MPI_COLLECTIVES=n SINEW_STATS=y {settings} sinew exec run openmpi {ranks} communicators.c {part}"
    );
    let done = run(&line).expect(0).says("communicators passed");
    assert!(collectives(&done) > 0, "{}", done.err);
    assert!(!done.err.contains("Error") && !done.err.contains("] WARN "), "{}", done.err);
    done
}

#[test]
#[ignore = "needs Open MPI"]
fn threads_make_communicators_in_any_order() {
    under_open_mpi("SINEW_COLL_TRACE=y", 2, "threads").says("shm direct");
}

#[test]
#[ignore = "needs Open MPI"]
fn blocking_collectives_pass_a_duplication_in_flight() {
    under_open_mpi("", 2, "idup");
}

#[test]
#[ignore = "needs Open MPI"]
fn communicators_of_other_members_reuse_an_id() {
    under_open_mpi("", 3, "reuse");
}

#[test]
#[ignore = "needs Open MPI"]
fn a_communicator_with_spawned_processes_works_and_stops_no_other() {
    under_open_mpi(
        "SINEW_TLS=tcp PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
        2,
        "spawn",
    );
}

#[test]
#[ignore = "needs Open MPI"]
fn reductions_of_each_mpi_type_give_open_mpis_results() {
    under_open_mpi("", 3, "reductions");
}

#[test]
#[ignore = "needs Open MPI"]
fn teams_are_made_and_destroyed_in_any_order_with_collectives_in_flight() {
    for settings in ["SINEW_TLS=shm", "SINEW_TLS=tcp"] {
        direct(settings, 3, "teams");
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn collectives_match_by_tag_or_as_the_teams_ordering_says() {
    for settings in ["", "SINEW_COLL_CHECK=y"] {
        direct(settings, 3, "order");
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn a_collective_that_times_out_gives_its_buffers_back_and_fails_no_other_rank() {
    direct("", 2, "timeout").says("allreduce has timed out after 0.05 s");
}

#[test]
#[ignore = "needs Open MPI"]
fn displacements_of_32_bits_are_unsigned() {
    direct("", 2, "lists");
}

#[test]
#[ignore = "needs Open MPI"]
fn fields_and_flags_that_cannot_be_obeyed_are_refused() {
    direct("", 2, "refusals").says("UCC_SYNC_COLLECTIVES is not supported");
}

#[test]
#[ignore = "needs Open MPI"]
fn ranks_that_differ_on_a_reductions_operation_or_type_get_an_error() {
    direct("", 2, "mismatch").says("matching counts, root, operation and type");
}

#[test]
#[ignore = "needs Open MPI"]
fn a_team_or_a_collective_that_stalls_is_reported() {
    let folder = tempfile::tempdir().unwrap();
    let mut job = command("SINEW_STALL_WARN=200ms sinew exec run openmpi 2 ucc.c stall");
    finish(job.env("SINEW_LOG_FILE", folder.path().join("log"))).expect(0).says("ucc passed");
}

#[test]
#[ignore = "needs Open MPI"]
fn teams_on_several_nodes_set_multicast_up_together() {
    let done = direct("SINEW_MCAST=y SINEW_COLL_TRACE=y", 2, "offload");
    assert_eq!(done.err.matches("ranks: mcast multicast").count(), 2, "{}", done.err);
}
