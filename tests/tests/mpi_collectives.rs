//! MPI's collectives run on Sinew, under every MPI.

use sinew_tests::mpi::{command, programs, run};
use sinew_tests::{Finished, finish};

const STACKS: [&str; 4] = ["openmpi", "openmpi4", "mpich", "intel"];
/// Open MPI would otherwise add the collectives of its own that it hands to libucc.
const COUNTING: &str = "SINEW_STATS=y OMPI_MCA_coll_ucc_enable=0 I_MPI_FABRICS=shm";

/// Checks that some rank has run on Sinew just the calls that the program says rank 0 should have.
fn ran_on_sinew(done: Finished) -> Finished {
    let done = done.expect(0);
    let expected = done.out.lines().find_map(|line| line.strip_prefix("expected ")).unwrap();
    assert!(done.err.contains(&format!("collectives {expected}\n")), "{done:?}");
    done
}

fn passes(line: &str, parts: &str) {
    let done = ran_on_sinew(run(&format!("{COUNTING} {line} collectives.c {parts}")));
    assert_eq!(done.out.matches("passed").count(), parts.split(' ').count(), "{line}");
}

#[test]
#[ignore = "needs Open MPI 4 and 5, MPICH and Intel MPI"]
fn every_form_type_and_communicator_gives_the_right_result() {
    for stack in STACKS {
        passes(
            &format!("sinew exec run {stack} 2"),
            "forms types communicators progress corners sloppy",
        );
        passes(&format!("sinew exec run {stack} 3"), "forms progress");
    }
    passes("SINEW_TLS=tcp sinew exec run mpich 2", "forms progress");
    passes("OMPI_MCA_pml=ob1 sinew exec run openmpi 2", "forms progress");
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn collectives_work_by_levels_across_pretend_nodes() {
    for (stack, rank) in [("openmpi", "OMPI_COMM_WORLD_RANK"), ("mpich", "PMI_RANK")] {
        let program = run(&format!("run {stack} 0 collectives.c --path")).expect(0).out;
        let place = format!("SINEW_NODE=$(({rank} % 2)) SINEW_LOCAL_RANK=$(({rank} / 2))");
        let mut job = command(&format!(
            "SINEW_COLL_TRACE=y SINEW_TOPOLOGY=1x2x2 sinew exec run {stack} 5 sh -c"
        ));
        finish(job.arg(format!("{place} exec {} forms types", program.trim())))
            .expect(0)
            .says("forms passed")
            .says("types passed")
            .says("cache: shm, node: shm, network: p2p knomial");
    }
}

#[test]
#[ignore = "needs Open MPI 4 and 5, MPICH and Intel MPI"]
fn threads_make_collectives_at_once() {
    for stack in STACKS {
        passes(&format!("sinew exec run {stack} 2"), "threads");
    }
}

#[test]
#[ignore = "needs Open MPI 4 and 5, MPICH and Intel MPI"]
fn communicators_are_made_by_threads_without_blocking_and_again_and_again() {
    for (stack, part) in
        STACKS.into_iter().flat_map(|it| ["threads", "idup", "reuse"].map(|part| (it, part)))
    {
        let done =
            run(&format!("{COUNTING} sinew exec run {stack} 3 communicators.c {part}")).expect(0);
        assert!(sinew_tests::mpi::collectives(&done) > 0, "{stack} {part}: {done:?}");
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn addresses_are_gathered_only_while_a_member_is_unknown() {
    for stack in ["openmpi", "mpich"] {
        let line = format!("SINEW_LOG_LEVEL=info sinew exec run {stack} 3 communicators.c reuse");
        let learnt = run(&line).expect(0).err.matches("learnt the addresses").count();
        // Each rank has two others to learn.
        assert!((3..=6).contains(&learnt), "{stack}: {learnt}");
    }
}

#[test]
#[ignore = "needs Open MPI 4 and 5, MPICH, Intel MPI and gfortran"]
fn each_fortran_binding_reaches_sinew() {
    // Intel MPI's package has no modules. MPICH's serve for it, but for that of Fortran 2008.
    let all = STACKS.into_iter().flat_map(|stack| [77, 90, 8].map(|binding| (stack, binding)));
    for (stack, binding) in all.filter(|&it| it != ("intel", 8)) {
        let build = format!("BUILD_FLAGS=-DBINDING={binding}");
        ran_on_sinew(run(&format!("{COUNTING} {build} sinew exec run {stack} 2 bindings.f90")));
    }
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn another_profiling_tool_sees_its_calls_whether_it_is_loaded_before_or_after() {
    for stack in ["openmpi", "mpich"] {
        let mut build = command(&format!("run {stack} 0 profiler.c --path"));
        let tool =
            finish(build.env("BUILD_FLAGS", "-shared -fPIC")).expect(0).out.trim().to_owned();
        for setting in [format!("LD_PRELOAD={tool}"), format!("BUILD_FLAGS={tool}")] {
            let line = format!("{COUNTING} {setting} sinew exec run {stack} 2 collectives.c types");
            ran_on_sinew(run(&line)).says("profiled 84");
        }
    }
}

#[test]
#[ignore = "needs MPICH"]
fn one_rank_that_declines_leaves_the_collectives_to_the_mpi_on_all() {
    let program = run("run mpich 0 collectives.c --path").expect(0).out;
    let script = format!(
        "[ $PMI_RANK = 1 ] && export SINEW_MPI_COLLECTIVES=n; exec {} types",
        program.trim()
    );
    let done = finish(command("SINEW_STATS=y sinew exec run mpich 2 sh -c").arg(script)).expect(0);
    assert_eq!(sinew_tests::mpi::collectives(&done.says("types passed")), 0);
}

#[test]
#[ignore = "needs Open MPI"]
fn a_job_that_tolerates_faults_is_left_to_open_mpi() {
    let mut job = command("SINEW_STATS=y sinew exec run openmpi 2 collectives.c progress");
    let done = finish(job.env("LAUNCHER_FLAGS", "--with-ft ulfm --mca btl self,sm")).expect(0);
    let done = done.says("progress passed").says("the job tolerates faults");
    assert_eq!(sinew_tests::mpi::collectives(&done), 0);
}

#[test]
#[ignore = "needs Intel MPI"]
fn intels_benchmarks_run() {
    let (imb, tests) = (programs("impi_rt").join("IMB-MPI1"), "-msglog 3:12 -iter 20 -time 1");
    let done =
        run(&format!("{COUNTING} sinew exec run intel 2 {} {tests}", imb.display())).expect(0);
    assert!(
        sinew_tests::mpi::collectives(&done.says("All processes entering MPI_Finalize")) > 1000
    );
}
