//! Where ranks say that they run, on real and on pretend nodes.

use serde_json::Value;
use sinew_tests::{Finished, finish, mpi, program, sinew};
use std::collections::BTreeSet;

const INFO: &str = "info topology --format json";

/// These cells of each row of a kind, as one text for each.
fn cells(finished: &Finished, kind: &str, names: &[&str]) -> Vec<String> {
    let rows: Vec<Value> = serde_json::from_str(&finished.out).unwrap();
    let text =
        |row: &Value| Vec::from_iter(names.iter().map(|&it| row[it].as_str().unwrap())).join(" ");
    rows.iter().filter(|row| row["kind"] == kind).map(text).collect()
}

fn under_run(options: &str) -> std::process::Command {
    let mut command = sinew(&format!("run {options}"));
    command.arg(program()).args(INFO.split(' '));
    command
}

#[test]
fn ranks_are_where_the_launcher_says_that_it_bound_them() {
    let finished = finish(&mut under_run("-n 3 --report-bindings")).expect(0);
    let said = finished.err.lines().map(|line| {
        let words = line.split(' ').skip(1).step_by(2);
        Vec::from_iter(words.map(|word| word.trim_end_matches([':', ',']))).join(" ")
    });
    let found = cells(&finished, "rank", &["rank", "socket", "numa", "cache", "processors"]);
    assert_eq!(found, Vec::from_iter(said));
    assert!(!cells(&finished, "rank", &["socket", "cache"]).concat().contains('-'));
    assert!(!cells(&finished, "cache", &["allowed"]).concat().is_empty());
}

#[test]
fn each_pretend_node_fills_from_its_first_core() {
    let finished = finish(under_run("-n 23 --nodes 2").env("SINEW_TOPOLOGY", "2x3x2")).expect(0);
    let place = |rank: u32| format!("{} {} {}", rank / 12, rank % 12 / 6, rank % 12 / 2);
    assert_eq!(
        cells(&finished, "rank", &["node", "socket", "cache"]),
        Vec::from_iter((0..23).map(place))
    );
}

#[test]
fn a_pretend_node_keeps_the_real_numa_domain() {
    let domains = |shape| {
        cells(&finish(under_run("-n 4").env("SINEW_TOPOLOGY", shape)).expect(0), "rank", &["numa"])
    };
    assert_eq!(domains("4x1x1"), domains("auto"));
}

#[test]
fn the_innermost_launcher_gives_the_local_rank() {
    let torch = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=1 LOCAL_RANK=5";
    let slurm = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_LOCALID=3";
    for (variables, cache) in [
        (slurm.to_owned(), "3"),
        (format!("{slurm} {torch}"), "5"),
        (format!("{slurm} {torch} SINEW_RANK=0 SINEW_SIZE=1"), "0"),
        (format!("{torch} SINEW_LOCAL_RANK=10"), "2"),
    ] {
        let finished =
            mpi::run(&format!("SINEW_TOPOLOGY=1x8x1 {variables} sinew {INFO}")).expect(0);
        assert_eq!(cells(&finished, "rank", &["cache"]), [cache], "{variables}");
    }
}

#[test]
fn a_bad_shape_is_refused_with_an_example() {
    finish(sinew("info").env("SINEW_TOPOLOGY", "2x8"))
        .expect(2)
        .says("SINEW_TOPOLOGY")
        .says("such as 2x8x8");
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn an_mpis_ranks_take_their_places_on_a_pretend_node() {
    for name in ["openmpi", "mpich"] {
        let line = format!(
            "SINEW_TOPOLOGY=2x2x1 SINEW_LOG_LEVEL=debug sinew exec run {name} 3 yardstick.c barrier"
        );
        let finished = mpi::run(&line).expect(0);
        let places = finished
            .err
            .lines()
            .filter_map(|line| line.split_once("runs at ")?.1.split(", ").nth(2));
        assert_eq!(BTreeSet::from_iter(places), ["cache 0", "cache 1", "cache 2"].into(), "{name}");
    }
}
