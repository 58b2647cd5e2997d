//! The settings that choose among providers and algorithms, and what explains the choice.

use sinew::{Collective, Error, Job};
use sinew_tests::{Finished, finish, program, ranks, sinew};

fn under(settings: &str, arguments: &str) -> Finished {
    finish(
        sinew(arguments).envs(settings.split_whitespace().filter_map(|word| word.split_once('='))),
    )
}

/// The rows of one collective in the map of a job, from its range to its algorithm.
fn map(settings: &str, job: &str, collective: &str) -> Vec<String> {
    let table = under(
        settings,
        &format!("run {job} {} info collectives --format tsv", program().display()),
    )
    .expect(0)
    .out;
    let mut rows: Vec<[String; 3]> = Vec::new();
    for row in table
        .lines()
        .map(|row| row.split('\t').collect::<Vec<_>>())
        .filter(|row| row[0] == collective)
    {
        let choice = format!("{} {}", row[3], row[4]);
        match rows.last_mut().filter(|last| last[2] == choice) {
            Some(last) => last[1] = row[2].into(),
            None => rows.push([row[1].into(), row[2].into(), choice]),
        }
    }
    rows.iter().map(|[from, to, choice]| format!("{from}-{to} {choice}").trim().into()).collect()
}

#[test]
fn the_map_follows_our_settings_and_those_of_ucc() {
    let allreduce = |settings| map(settings, "-n 2", "allreduce");
    assert_eq!(allreduce(""), ["0-inf shm direct"]);
    for ring in [
        "SINEW_COLL_TUNE=allreduce:0-4k:@ring",
        "UCC_TL_UCP_TUNE=allreduce:0-4K:@4",
        "UCC_TL_UCP_TUNE=0-4096:host:[2-8]:inf:@RING#cuda:0",
    ] {
        assert_eq!(allreduce(ring), ["0-4K p2p ring", "4097-inf shm direct"]);
    }
    assert_eq!(allreduce("SINEW_COLL_TUNE=allreduce:[3-inf]:@ring"), ["0-inf shm direct"]);
    assert_eq!(
        allreduce("SINEW_COLL_TUNE=allreduce:1M-inf:0"),
        ["0-1048575 shm direct", "1M-inf none"]
    );
    for p2p in [
        "UCC_TLS=ucp",
        "UCC_TLS=shm UCC_CL_BASIC_TLS=^shm",
        "UCC_TL_UCP_TUNE=inf",
        "SINEW_COLL_TUNE=shm:0",
        "SINEW_COLL_TUNE=shm:allreduce:9",
    ] {
        assert!(allreduce(p2p).iter().all(|row| row.contains("p2p")), "{p2p}");
    }
    let across = |settings| map(settings, "-n 6 --nodes 3", "allreduce");
    assert_eq!(across(""), ["0-inf shm levels"]);
    assert!(across("UCC_TLS=ucp")[0].ends_with("p2p two_level"));
    assert!(across("UCC_CLS=basic").iter().all(|row| !row.contains("level")));
    assert_eq!(across("UCC_CLS=basic,hier UCC_TLS=ucp"), ["0-inf p2p two_level"]);
}

#[test]
fn the_trace_says_what_ran_and_why_a_higher_score_did_not() {
    let check = "check -c allreduce -d uint64 -m 8:8 --modes blocking -I 0";
    let trace = under("UCC_COLL_TRACE=info", &format!("{check} -o sum")).expect(0).err;
    assert!(
        trace.lines().count() == 1
            && trace.contains("rank 0] allreduce of 8 bytes on 2 ranks: shm direct (score 20"),
        "{trace}"
    );
    under("UCC_COLL_TRACE=debug", &format!("{check} -o sum")).says("rank 1] allreduce");
    under("SINEW_COLL_TRACE=y SINEW_COLL_TUNE=allreduce:@ring", &format!("{check} -o ordered"))
        .expect(0)
        .says("passed over p2p ring (score 50): it needs an operation that commutes");
    under("SINEW_COLL_TRACE=y", &format!("{check} -o sum --nodes 2"))
        .says("passed over shm direct (score 20): the team's ranks are in 2 groups");
    under("SINEW_COLL_TRACE=y SINEW_COLL_TUNE=shm:0", &format!("{check} -o sum"))
        .says("passed over shm direct (score 0): ruled out by SINEW_COLL_TUNE=shm:0");
    under("SINEW_COLL_TRACE=y", "check -c gatherv -m 8:8")
        .says("passed over shm (score 20): it has no gatherv");
}

#[test]
fn teams_are_made_whatever_providers_are_allowed() {
    ranks(4).under(&["UCC_TLS=shm", "SINEW_COLL_TUNE=p2p:0"]).run(|_, world| {
        let half = world.split(world.rank() / 2, 0)?;
        assert_eq!(half.algorithm(Collective::Barrier, 0)?, "shm direct");
        assert!(matches!(
            half.gatherv::<u8>(0, &[], &mut [], &[0..0, 0..0]),
            Err(Error::Unsupported(_))
        ));
        half.barrier().and(world.split(world.rank(), 0)?.barrier())
    });
}

#[test]
fn a_collective_that_no_provider_may_run_names_what_ruled_each_out() {
    under("UCC_TLS=ucp UCC_TL_UCP_TUNE=alltoall:0", "check -c alltoall")
        .expect(1)
        .says("no provider may run alltoall")
        .says("(score 20): ruled out by UCC_TLS=ucp")
        .says("(score 0): ruled out by UCC_TL_UCP_TUNE=alltoall:0");
    under("UCC_CL_BASIC_TLS=sharp", "check -c barrier -t half -n 4")
        .expect(1)
        .says("no provider sharp")
        .says("no provider may run barrier");
}

#[test]
fn a_bad_tuning_setting_is_refused_with_the_part_that_is_wrong() {
    for (setting, problem) in [
        ("SINEW_COLL_TUNE=alreduce:0", "\"alreduce\" is not a list of collectives"),
        ("UCC_TL_UCP_TUNE=bcast:@ring", "bcast has no algorithm @ring there; it has p2p:@knomial"),
        ("SINEW_COLL_TUNE=bcast:0-4k", "neither a score nor an @algorithm"),
        ("SINEW_COLL_RADIX=1", "from 2 to 16"),
        ("UCC_TLS=upc", "UCC_TLS=\"upc\" is not valid"),
    ] {
        under(setting, "info").expect(2).says(problem);
    }
}

#[test]
fn ranks_whose_tuning_differs_get_an_error_when_they_join() {
    let with = |setting: &str| {
        let script = format!(
            "[ $SINEW_RANK = 1 ] && export {setting}; exec {} check -c barrier",
            program().display()
        );
        finish(
            sinew("run -n 3 --keep-going sh -c")
                .arg(script)
                .env("SINEW_COLL_TUNE", "bcast:@knomial"),
        )
    };
    for setting in [
        "SINEW_COLL_TUNE=bcast:@pipelined",
        "UCC_TLS=ucp",
        "UCC_CLS=hier",
        "SINEW_COLL_RADIX=3",
        "SINEW_COLL_SEGMENT=1K",
        "UCC_TL_UCP_TUNE=inf",
        "SINEW_COLL_CHECK=y",
    ] {
        let refused = with(setting).expect(1).says(setting);
        assert_eq!(refused.err.matches("have different settings for collectives").count(), 3);
    }
    with("SINEW_COLL_TUNE=' Bcast : @KNOMIAL' UCC_TLS=all SINEW_COLL_TRACE=y").expect(0);
    with("SINEW_COLL_TUNE=@knomial:0k-inf:bcast SINEW_MCAST_ZCOPY_THRESH=16384").expect(0);
    assert!(Job::builder().alone().set("COLL_TUNE", "0").join().unwrap().world().barrier().is_ok());
}

#[test]
fn the_default_is_near_the_best_on_64_simulated_ranks() {
    under("", "sim algorithms -n 64 --size 512").expect(0).says("alltoall");
    // On a network that it was not chosen for, the comparison does fail.
    under("", "sim algorithms -n 64 -c allreduce --size 512 --bandwidth 10")
        .expect(1)
        .says("times as long as the best");
}
