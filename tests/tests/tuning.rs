//! The file of settings, the profile, `sinew tune`, and the bench's audit and plot.

use sinew::{Collective, Job};
use sinew_tests::{Finished, finish, ranks, shared_file, sinew};
use std::path::Path;

/// The command, for a user whose XDG folder is `home`.
fn at(home: &Path, settings: &str, arguments: &str) -> Finished {
    let settings = settings.split_whitespace().filter_map(|word| word.split_once('='));
    let mut command = sinew(arguments);
    command.env_remove("SINEW_PROFILE").env_remove("SINEW_CONFIG_FILE");
    finish(command.env("XDG_CONFIG_HOME", home).envs(settings).current_dir(home))
}

fn home_with(name: &str, content: impl AsRef<[u8]>) -> tempfile::TempDir {
    let home = tempfile::tempdir().unwrap();
    std::fs::create_dir(home.path().join("sinew")).unwrap();
    std::fs::write(home.path().join("sinew").join(name), content).unwrap();
    home
}

/// A file as it was written, and as editors and Windows leave it.
fn saved(text: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    vec![text.into(), windows.into(), wide, text.to_uppercase().into(), text.trim_end().into()]
}

/// For a job of `size` ranks here, whether or not they are oversubscribed.
fn profile(size: usize, protocols: &str, collectives: &str) -> String {
    let hardware = sinew_base::settings::profile::hardware();
    let section = |oversubscribed| {
        format!(
            "[[measured]]\nhardware = {hardware:?}\nranks = {size}\nnodes = 1\ncrowded = {oversubscribed}\nprotocols = [{protocols}]\ncollectives = [{collectives}]\n"
        )
    };
    format!("version = 1\n{}{}", section(false), section(true))
}

const ROUTES: &str = "bench latency allreduce --sizes 1K";

#[test]
fn the_file_of_settings_reads_alike_however_it_was_saved_and_yields_to_the_environment() {
    for bytes in saved(
        "# ours\nversion = 1\nrndv_thresh = 512\nzcopy_thresh = \"inf\"\nstats = false\ncoll_tune = [\"allreduce:@ring\"]\n",
    ) {
        let home = home_with("settings.toml", bytes);
        at(home.path(), "", ROUTES).expect(0).says("rndv-pipeline").says("p2p ring");
        at(home.path(), "", "info config").says("settings.toml, line 3");
    }
    let home = home_with("settings.toml", "rndv_thresh = 512\n");
    at(home.path(), "UCX_RNDV_THRESH=inf", ROUTES).expect(0).says("eager-copy");
    at(home.path(), "SINEW_CONFIG_FILE=none", ROUTES).expect(0).says("eager-copy");
    std::fs::write(home.path().join("other.toml"), "coll_tune = 'allreduce:@ring'").unwrap();
    at(home.path(), "SINEW_CONFIG_FILE=other.toml", ROUTES)
        .expect(0)
        .says("eager-copy")
        .says("p2p ring");
    at(home.path(), "SINEW_CONFIG_FILE=absent.toml", ROUTES)
        .expect(2)
        .says("cannot read absent.toml");
}

#[test]
fn the_files_of_the_first_release_open_whole() {
    let settings = include_str!("../released/settings.toml");
    let shown = at(home_with("settings.toml", settings).path(), "", "info config --format tsv");
    let shown = shown.expect(0);
    assert_eq!(shown.err, "");
    // The first two lines are a comment and the version.
    for (line, number) in settings.lines().zip(1..).skip(2) {
        let key = line.split(' ').next().unwrap().to_uppercase().replace("SINEW_", "");
        let row = shown.out.lines().find(|row| row.starts_with(&format!("SINEW_{key}\t")));
        assert!(row.unwrap().contains(&format!("settings.toml, line {number}\t")), "{row:?}");
    }

    let saved = include_str!("../released/profile.toml");
    let here = sinew_base::settings::profile::hardware();
    let saved = saved.replace(saved.split('"').nth(1).unwrap(), &here);
    let shown = at(home_with("profile.toml", saved).path(), "", "info profile --format tsv");
    let rows = [
        "2\t1\tfalse\tshm:heap:16k-128k:@eager-multi",
        "2\t1\tfalse\tbcast:256k-inf:p2p:inf:@knomial",
        "8\t2\ttrue\tshm:buffer:4k-8k:@rndv-pipeline",
        "8\t2\ttrue\ttcp:1m-inf:@rndv-pipeline",
    ];
    assert_eq!(rows.into_iter().fold(shown.expect(0), Finished::says).err, "");
}

#[test]
fn a_damaged_file_is_refused_with_its_line() {
    for (name, text, said) in [
        ("settings.toml", "tls = 'shm'\r\n\r\ntimeout = \"5s\r\n", "line 3"),
        ("settings.toml", "\nrndv_thresh = 'lots'", "line 2: rndv_thresh = \"lots\" is not valid"),
        ("settings.toml", "tls = 'shm'\nTLS = 'tcp'", "line 2: SINEW_TLS has been set above"),
        ("settings.toml", "tls = [\n'shm',\n'pigeon']", "line 3: tls"),
        ("settings.toml", "version = 2", "line 1: its version is 2"),
        ("profile.toml", &profile(2, "\n'shm:@fast'", ""), "line 8: \"@fast\" is not"),
        ("profile.toml", "version = 1\n[[measured]]\nranks = 2", "line 2: this section lacks"),
    ] {
        let home = home_with(name, text);
        let refused = at(home.path(), "", ROUTES).expect(2).says(name).says(said);
        assert_eq!(refused.err.matches("sinew:").count(), 1, "{}", refused.err);
    }
    let home = home_with("settings.toml", b"# caf\xe9\nlog_file = 'caf\xe9'");
    at(home.path(), "", ROUTES).expect(2).says("line 2: this value is not in UTF-8");
    let home = home_with("settings.toml", "rndv_tresh = 1");
    at(home.path(), "", "info devices").expect(0).says("did you mean SINEW_RNDV_THRESH?");
}

#[test]
fn a_profile_is_loaded_by_itself_however_it_was_saved_and_yields_to_settings() {
    let text =
        profile(2, "\"shm:heap:512-2K:@rndv-pipeline\"", "\"allreduce:1K-2K:p2p:inf:@ring\"");
    for bytes in saved(&text) {
        at(home_with("profile.toml", bytes).path(), "", ROUTES)
            .expect(0)
            .says("rndv-pipeline")
            .says("p2p ring");
    }
    let home = home_with("profile.toml", text);
    at(home.path(), "", "info profile").says("allreduce:1k-2k:p2p:inf:@ring");
    at(home.path(), "", "info protocols").says("SINEW_PROFILE=");
    at(home.path(), "SINEW_RNDV_THRESH=1M SINEW_COLL_TUNE=allreduce:@tree", ROUTES)
        .says("eager-copy")
        .says("p2p tree");
    at(home.path(), "SINEW_PROFILE=none", ROUTES).says("eager-copy").says("shm direct");
}

#[test]
fn a_profile_of_other_hardware_is_ignored_with_a_note() {
    let text =
        profile(2, "'@rndv-pipeline'", "").replace("hardware = \"", "hardware = \"an abacus, ");
    at(home_with("profile.toml", text).path(), "", ROUTES)
        .expect(0)
        .says("eager-copy")
        .says("other hardware (an abacus");
}

#[test]
fn ranks_with_different_profiles_agree_on_each_collective() {
    let settings = || {
        let rank: usize = std::env::var("SINEW_RANK").unwrap().parse().unwrap();
        let (path, first) = (shared_file(&format!("{rank}.toml")), usize::from(rank == 2));
        let entries =
            [("'@rndv-pipeline'", "'allreduce:p2p:inf:@ring'"), ("", "'allreduce:p2p:inf:@tree'")]
                [first];
        std::fs::write(&path, profile(3, entries.0, entries.1)).unwrap();
        Job::builder().set("PROFILE", path.display())
    };
    ranks(3).run_with(settings, |_, world| {
        assert_eq!(world.algorithm(Collective::Allreduce, 8)?, "shm direct");
        let mut sum = [0; 100];
        world.allreduce(&[world.rank() + 1; 100], &mut sum, sinew::Op::Sum)?;
        assert_eq!(sum, [6; 100]);
        // Those that have the same one use it.
        if let Some(pair) = world.subset(&[0, 1])? {
            assert_eq!(pair.algorithm(Collective::Allreduce, 8)?, "p2p ring");
        }
        Ok(())
    });
}

#[test]
#[ignore = "takes long"]
fn tune_adds_to_the_profile_and_keeps_what_was_there() {
    let other =
        profile(5, "'tcp:@eager-multi'", "").replace("hardware = \"", "hardware = \"an abacus, ");
    let home = home_with("profile.toml", other);
    let tuned = at(home.path(), "SINEW_NET_DEVICES=lo", "tune -n 2 --seconds 2").expect(0);
    ["shm:", "Buffer:", "tcp:", "udp:", "collectives:", "saved in"]
        .into_iter()
        .fold(tuned, Finished::says);
    at(home.path(), "SINEW_NET_DEVICES=lo", "tune -n 3 --nodes 2 --seconds 2").expect(0);
    let text = std::fs::read_to_string(home.path().join("sinew/profile.toml")).unwrap();
    assert!(text.contains("version = 1") && text.contains("\"tcp:@eager-multi\""), "{text}");
    let found = at(home.path(), "", "info profile --format tsv")
        .expect(0)
        .says("\n2\t1\t")
        .says("\n3\t2\t");
    assert!(found.err.is_empty(), "{}", found.err);
}

#[test]
#[ignore = "starts 32 ranks, and needs Open MPI"]
fn tune_and_the_audit_start_jobs_of_their_own_and_tune_runs_under_a_launcher() {
    let (home, settings) = (tempfile::tempdir().unwrap(), "SINEW_NET_DEVICES=lo");
    let saved = || std::fs::read_to_string(home.path().join("sinew/profile.toml")).unwrap();
    let mut mpirun = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/mpi/run"));
    mpirun.args(["openmpi", "3"]).arg(sinew_tests::program()).args(["tune", "--seconds", "2"]);
    mpirun.env_remove("SINEW_PROFILE").env("XDG_CONFIG_HOME", home.path());
    finish(mpirun.env("SINEW_NET_DEVICES", "lo")).expect(0).says("3 ranks: saved in");
    at(home.path(), settings, "tune --seconds 4").expect(0);
    assert!([2, 3, 8, 32].iter().all(|ranks| saved().contains(&format!("ranks = {ranks}\n"))));
    assert!(saved().contains("partial = true"));
    let rows = at(home.path(), settings, "bench --audit --format tsv --bound 1e9").expect(0);
    rows.says("messages\t2\t").says("alltoall\t8\t4096\t").says("alltoall\t32\t1\t");
}

#[test]
fn without_attach_a_pair_keeps_long_blocks_on_its_segment() {
    let home = tempfile::tempdir().unwrap();
    at(home.path(), "SINEW_TLS=^cma", "bench alltoall --sizes 1M").expect(0).says("shm direct");
}

#[test]
fn tune_refuses_at_once_if_it_could_not_save() {
    let home = home_with("profile.toml", "[[measured");
    at(home.path(), "", "tune").expect(2).says("line 1");
    at(home.path(), "SINEW_PROFILE=none", "tune").expect(2).says("nowhere to save");
    at(home.path(), "SINEW_PROFILE=sinew/profile.toml/under", "tune")
        .expect(1)
        .says("save the profile as");
    at(home.path(), "SINEW_PROFILE=new.toml", "tune -n 1").expect(2).says("two ranks");
}

/// A rendezvous takes three trips for one, so this does not depend on the machine's speed.
#[test]
fn the_audit_catches_a_bad_threshold_and_names_the_setting_that_mends_it() {
    let (home, audit) =
        (tempfile::tempdir().unwrap(), "bench --audit stream --sizes 8 --format tsv --bound 100");
    let caught = at(home.path(), "SINEW_RNDV_THRESH=1", audit).expect(1).says("1 of 1 rows");
    let row = Vec::from_iter(caught.out.lines().nth(1).unwrap().split('\t'));
    assert!(row[3].contains("rndv") && row[5].contains("eager") && row[8] == "OVER", "{row:?}");
    at(home.path(), &format!("SINEW_RNDV_THRESH=1 {}", row[9]), "bench stream --sizes 8")
        .expect(0)
        .says(row[5]);
}

#[test]
fn the_audit_covers_both_sides_of_each_threshold() {
    let home = tempfile::tempdir().unwrap();
    let settings = "SINEW_COLL_TUNE=alltoall:600-inf:@bruck";
    let rows = at(
        home.path(),
        settings,
        "bench --audit alltoall --oversubscribed --format tsv --bound 1e9",
    )
    .expect(0);
    rows.says("\t1\tshm ").says("\t299\tshm ").says("\t300\tp2p bruck").says("\t4096\tp2p bruck");
    at(home.path(), "", "bench --audit put").expect(2).says("no choice to audit");
}

#[test]
fn a_range_too_narrow_to_see_takes_no_shade_in_a_plot() {
    let home = tempfile::tempdir().unwrap();
    let settings = "SINEW_PROTO_TUNE=@rndv-pipeline#0-4K:@eager-copy#4097-4100:@eager-multi";
    at(home.path(), settings, "bench latency --sizes 64,256K --plot out.svg").expect(0);
    let svg = std::fs::read_to_string(home.path().join("out.svg")).unwrap();
    // Once in each panel.
    assert_eq!(["#E4ECF7", "#F8F4E8"].map(|shade| svg.matches(shade).count()), [2, 2]);
}

#[test]
fn a_plot_has_the_protocols_and_the_other_runs() {
    let plot = "bench latency --sizes 8,1K,256K --plot out.svg --against sinew/theirs.tsv";
    for bytes in saved("latency\t8\t0.5\tus\n\nlatency\t1024\t0,9\tus\n") {
        let home = home_with("theirs.tsv", bytes);
        at(home.path(), "", plot).expect(0);
        let svg = std::fs::read_to_string(home.path().join("out.svg")).unwrap();
        assert!(
            ["eager-short", "eager-copy", "rndv-", "theirs", "GB/s"]
                .iter()
                .all(|word| svg.contains(word))
        );
        // Three points of ours and two of theirs, in each panel.
        assert_eq!(svg.matches("<circle").count(), 10);
    }
    let home = home_with("theirs.tsv", "latency\t8\t0.5\tus\nlatency\t8\tslow\tus\n");
    assert!(at(home.path(), "", plot).expect(2).says("line 2").out.is_empty());
    assert!(
        at(home.path(), "", "bench --plot absent/out.svg")
            .expect(1)
            .says("cannot write")
            .out
            .is_empty()
    );
    at(home.path(), "", "bench barrier --plot out.svg").expect(2).says("two sizes");
}
