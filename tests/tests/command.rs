//! `sinew bench`, `check` and `info`, the settings, and the examples.

use sinew_tests::{example, finish, sinew};

#[test]
#[ignore = "starts 64 processes"]
fn check_passes_on_64_ranks() {
    finish(&mut sinew("check -n 64 -d int32 -o sum -m 4K:4K"))
        .expect(0)
        .says("cases on 64 ranks")
        .says("passed, 0 failed");
}

#[test]
fn check_takes_the_arguments_of_the_test_program_of_ucc() {
    finish(&mut sinew("check -c alltoall -t world -d uint8 -m 1:128"))
        .expect(0)
        .says("48 cases on 2 ranks, 48 passed");
    finish(&mut sinew("check -c alltoall -d uint8 -m 1:64:8")).expect(0).says("18 cases");
    finish(&mut sinew("check -c allreduce -d float32 -o avg -m 4:4 -I 1"))
        .expect(0)
        .says("3 cases on 2 ranks, 3 passed");
}

#[test]
fn bench_times_one_sided_access_and_active_messages_on_each_lane() {
    for (nodes, how) in [(1, "shm direct"), (2, "tcp packets")] {
        let table =
            finish(&mut sinew(&format!("bench put get atomic am --sizes 8,20K --nodes {nodes}")))
                .expect(0)
                .out;
        assert_eq!(table.lines().count(), 8, "{table}");
        assert!(table.contains(how), "{table}");
        assert!(table.contains("atomic") && table.contains("am "), "{table}");
    }
}

#[test]
fn bench_has_a_row_for_every_collective() {
    let names: Vec<_> = sinew::Collective::ALL.iter().map(|collective| collective.name()).collect();
    let rows =
        finish(&mut sinew(&format!("bench {} -n 3 --sizes 1003 --format tsv", names.join(" "))))
            .expect(0)
            .out;
    assert!(rows.lines().filter_map(|row| row.split('\t').next()).eq(names));
}

#[test]
fn check_fails_when_one_bit_of_one_ranks_result_is_wrong() {
    for collective in
        ["bcast", "allreduce", "allgather", "alltoall", "scatter", "reduce_scatter", "exscan"]
    {
        let finished =
            finish(&mut sinew(&format!("check -n 3 -c {collective} -m 64:128 --corrupt 2")));
        finished.expect(1).says(&format!("FAILED on rank 2: {collective}")).says("ranks, 0 passed");
    }
}

#[test]
fn bench_prints_a_row_for_each_test_and_size_in_every_format() {
    let rows = finish(&mut sinew("bench latency echo stream match barrier allreduce bcast allgather alltoall --sizes 3,1.5k --format tsv")).expect(0).out;
    let rows: Vec<Vec<_>> = rows.lines().map(|row| row.split('\t').collect()).collect();
    assert_eq!(rows.len(), 17);
    assert_eq!(rows[1][..2], ["latency", "1536"]);
    assert!(
        rows.iter()
            .all(|row| row.len() == 4 && row[2].parse::<f64>().unwrap() > 0.0 && row[3] == "us")
    );

    let json = finish(&mut sinew("bench echo --sizes 0,5M -n 3 --memory buffer --format json"))
        .expect(0)
        .out;
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert!(json[0]["protocol"] == "shm eager-short" && json[1]["bytes"] == 5 << 20);
    finish(&mut sinew("bench stream --sizes 1K")).expect(0).says("MB/s").says("shm eager-copy");
}

#[test]
fn bad_usage_exits_with_2_and_names_what_was_wrong() {
    for (arguments, named) in [
        ("bench --frobnicate", "--frobnicate"),
        ("bench latancy", "latency"),
        ("bench --sizes 8,lots", "lots"),
        ("bench latency -n 1", "needs two ranks"),
        ("bench latency --sizes 900T", "--sizes needs"),
        ("check -n 0", "'0'"),
        ("check -m 9:1", "MIN is above MAX"),
        ("check -c scan -d int8 -o avg", "nothing to check"),
        ("check -d float7", "float32"),
        ("run -n many true", "many"),
        ("run -n 2 ./no-such-program", "no-such-program"),
        ("info nothing", "protocols"),
    ] {
        finish(&mut sinew(arguments)).expect(2).says(named);
    }
}

#[test]
fn a_bad_setting_is_named_once_and_an_unknown_one_gets_a_suggestion() {
    let refused = finish(sinew("check -n 4").env("SINEW_RNDV_THRESH", "banana")).expect(2);
    assert_eq!(
        refused.err.matches("SINEW_RNDV_THRESH=\"banana\" is not valid: expected a size").count(),
        1
    );
    finish(sinew("info").env("SINEW_LOG_FILE", "/proc/no/where")).expect(2).says("SINEW_LOG_FILE");
    finish(sinew("info").env("SINEW_RANK", "1")).expect(1).says("SINEW_SIZE is not set");
    finish(sinew("check -c barrier").env("SINEW_LOGLEVEL", "info"))
        .expect(0)
        .says("did you mean SINEW_LOG_LEVEL?");
}

#[test]
fn a_threshold_shows_in_the_table_and_in_the_protocol_used() {
    let table =
        finish(sinew("info protocols --format tsv").env("UCX_RNDV_THRESH", " 2 KiB")).expect(0).out;
    assert!(
        table
            .lines()
            .any(|row| row.starts_with("shm\tordinary\t2K\t")
                && row.ends_with("UCX_RNDV_THRESH=2 KiB")),
        "{table}"
    );
    finish(sinew("bench latency --sizes 2K").env("UCX_RNDV_THRESH", "2k"))
        .expect(0)
        .says("shm rndv-");
}

#[test]
fn a_job_is_silent_unless_asked_to_explain_or_log() {
    assert_eq!(finish(&mut sinew("check -c barrier")).expect(0).err, "");
    let folder = tempfile::tempdir().unwrap();
    let mut command = sinew("check -c barrier");
    let explained = finish(
        command
            .env("SINEW_PROTO_INFO", "Yes")
            .env("SINEW_PROTO_INFO_DIR", folder.path().join("new")),
    )
    .expect(0);
    assert!(explained.err.lines().any(|row| row.starts_with("shm") && row.contains("eager-short")));
    let graph =
        std::fs::read_to_string(folder.path().join("new/sinew-protocols-rank1.dot")).unwrap();
    assert!(
        graph.starts_with("digraph")
            && graph.contains("rndv-pipeline")
            && graph.contains("never chosen")
    );

    let logs = tempfile::tempdir().unwrap();
    finish(
        sinew("check -c barrier")
            .env("SINEW_LOG_LEVEL", "INFO")
            .env("SINEW_LOG_FILE", logs.path().join("%h-%p.log")),
    )
    .expect(0);
    let logs: Vec<_> = std::fs::read_dir(logs.path())
        .unwrap()
        .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap())
        .collect();
    assert!(logs.len() == 2 && logs.iter().all(|log| log.contains("joined a job of 2")));
}

#[test]
#[ignore = "needs Graphviz"]
fn graphviz_draws_the_protocol_decision() {
    let folder = tempfile::tempdir().unwrap();
    finish(sinew("info").env("SINEW_PROTO_INFO_DIR", folder.path())).expect(0);
    let mut dot = std::process::Command::new("dot");
    finish(dot.arg("-Tsvg").arg(folder.path().join("sinew-protocols-rank0.dot")))
        .expect(0)
        .says("<svg");
}

#[test]
fn info_is_valid_json_and_the_reference_page_is_the_settings_table() {
    let json: serde_json::Value =
        serde_json::from_str(&finish(&mut sinew("info --format json")).expect(0).out).unwrap();
    assert_eq!(json["config"].as_array().unwrap().len(), sinew_core::config::ALL.len());
    let page = include_str!("../../docs/settings.md");
    let code = |text: &str| if text.is_empty() { String::new() } else { format!("`{text}`") };
    let row = |setting: &&sinew_core::config::Setting| {
        format!(
            "| `{}` | {} | {} | {} |\n",
            setting.name,
            code(setting.default),
            code(&setting.aliases.join(", ")),
            setting.help
        )
    };
    let table: String = sinew_core::config::ALL.iter().map(row).collect();
    assert!(page.contains(&table), "docs/settings.md should have:\n{table}");
}

#[test]
fn the_examples_give_the_same_answer_on_any_number_of_ranks() {
    finish(sinew("run -n 5").arg(example("ring")))
        .expect(0)
        .says("around 5 ranks, and their numbers add up to 10");
    let alone = finish(&mut std::process::Command::new(example("heat")))
        .expect(0)
        .says("settled after")
        .out;
    assert_eq!(finish(sinew("run -n 3").arg(example("heat"))).expect(0).out, alone);
}
