//! Seeded runs in which a rank is killed, or stopped and resumed, at a random moment.
//!
//! `TEST_SEEDS=FIRST..END` runs those in place of the usual few.

use sinew_tests::{Model, example};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

const SOCKETS: [&str; 4] = ["shm", "shm", "tcp", "udp"];
const CARDS: [&str; 5] = ["ud_verbs", "rc_verbs", "ud_mlx5", "rc_mlx5", "dc_mlx5"];
/// Each steers to other protocols or providers.
const VARIANTS: [(&str, &str); 5] = [
    ("SINEW_COLL_PROVIDERS", "all"),
    ("SINEW_COLL_PROVIDERS", "p2p"),
    ("SINEW_RNDV_THRESH", "inf"),
    ("SINEW_RNDV_THRESH", "1"),
    ("SINEW_ZCOPY_THRESH", "inf"),
];

fn signal(rank: &Child, signal: i32) {
    // SAFETY: it takes no pointers, and the child has not been waited for.
    unsafe { libc::killpg(rank.id() as i32, signal) };
}

/// Returns what happened, for the tally.
fn trial(seed: u64, lanes: &[&str], most: usize) -> &'static str {
    let mut random = fastrand::Rng::with_seed(seed);
    let (size, lane) = (random.usize(2..=most), lanes[random.usize(..lanes.len())]);
    let (variant, is_early, kills) = (
        VARIANTS[random.usize(..VARIANTS.len())],
        random.u8(..8) == 0,
        random.usize(..=2).min(size - 1),
    );
    let (model, folder) =
        (CARDS.contains(&lane).then(|| Model::new("")), tempfile::tempdir().unwrap());
    // The first command makes the cards.
    model.iter().for_each(|model| _ = sinew_tests::finish(&mut model.command("", "true")));
    // A card tells of a death only by silence, and so does a rank that never came.
    let timeout = if is_early || model.is_some() { "3s" } else { "20s" };
    let start = |rank: usize| {
        let mut command = model.as_ref().map_or(Command::new(example("survivor")), |model| {
            model.command("", example("survivor"))
        });
        command
            .arg(seed.to_string())
            .envs([
                ("SINEW_LOG_LEVEL", "info"),
                ("SINEW_TLS", lane),
                ("SINEW_TIMEOUT", timeout),
                variant,
            ])
            .envs(model.is_none().then_some(("TMPDIR", folder.path())));
        command
            .env("SINEW_RANK", rank.to_string())
            .env("SINEW_SIZE", size.to_string())
            .env("SINEW_ROOT", format!("@chaos-{}", folder.path().display()));
        command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut ranks = Vec::from_iter((0..size).map(start));
    let mut outputs =
        Vec::from_iter(ranks.iter_mut().map(|rank| BufReader::new(rank.stdout.take().unwrap())));
    if !is_early {
        outputs.iter_mut().for_each(|output| _ = output.read_line(&mut String::new()));
    }
    let mut order = Vec::from_iter(0..size);
    random.shuffle(&mut order);
    let mut pause = |most: u64| std::thread::sleep(Duration::from_micros(random.u64(..most)));
    pause(if is_early { 6_000 } else { 20_000 });
    if kills == 0 || seed.is_multiple_of(3) {
        signal(&ranks[order[0]], libc::SIGSTOP);
        pause(100_000);
        (kills == 0).then(|| signal(&ranks[order[0]], libc::SIGCONT));
    }
    // A second death falls within the shrink that the first has caused.
    for &victim in &order[..kills] {
        signal(&ranks[victim], libc::SIGKILL);
        ranks[victim].wait().unwrap();
        pause(3_000);
    }
    pause(20_000);
    ranks.iter_mut().for_each(|rank| drop(rank.stdin.take()));
    let deadline = Instant::now() + Duration::from_secs(60);
    while ranks.iter_mut().any(|rank| rank.try_wait().unwrap().is_none())
        && Instant::now() < deadline
    {
        std::thread::sleep(Duration::from_millis(2));
    }
    let ends = Vec::from_iter(order[kills..].iter().map(|&rank| {
        let (mut text, _) = (String::new(), ranks[rank].kill());
        outputs[rank]
            .read_to_string(&mut text)
            .and(ranks[rank].stderr.take().unwrap().read_to_string(&mut text))
            .unwrap();
        (rank, ranks[rank].wait().unwrap().code(), text)
    }));
    let story = format!(
        "seed {seed}: {size} ranks on {lane}, {variant:?}, {:?} killed: {ends:?}",
        &order[..kills]
    );
    let all =
        |said: &str| ends.iter().all(|(_, code, text)| *code == Some(0) && text.contains(said));
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0, "{story}");
    let teams = Vec::from_iter(
        ends.iter().filter_map(|end| end.2.lines().find(|line| line.starts_with("finished"))),
    );
    match kills {
        _ if all(&format!("finished among {}\n", size - kills)) => {
            ["stopped and resumed", "one killed", "two killed"][kills]
        }
        // One that has joined may find that another has given up joining.
        1.. if is_early
            && all("")
            && teams.windows(2).all(|pair| pair[0] == pair[1])
            && ends.iter().all(|end| end.2.contains("rank ") || end.2.contains("finished")) =>
        {
            "killed while joining"
        }
        _ => panic!("{story}"),
    }
}

fn trials(usual: std::ops::Range<u64>, lanes: &[&str], most: usize, at_once: usize) {
    let given = std::env::var("TEST_SEEDS").ok();
    let given = given
        .as_ref()
        .and_then(|range| range.split_once(".."))
        .map(|(first, end)| first.parse().unwrap()..end.parse().unwrap());
    let (seeds, tally) =
        (given.unwrap_or(usual), std::sync::Mutex::new(std::collections::BTreeMap::new()));
    let next = AtomicU64::new(seeds.start);
    std::thread::scope(|scope| {
        for _ in 0..at_once {
            scope.spawn(|| {
                for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                    .take_while(|seed| seeds.contains(seed))
                {
                    let outcome = trial(seed, lanes, most);
                    *tally.lock().unwrap().entry(outcome).or_insert(0) += 1;
                }
            });
        }
    });
    println!("{seeds:?} on {lanes:?}: {:?}", tally.lock().unwrap());
}

#[test]
fn survivors_carry_on_over_shared_memory_and_sockets() {
    trials(0..69, &SOCKETS, 5, 3);
}

#[test]
fn a_death_within_a_split_or_a_shrink_hangs_nobody() {
    // The seeds that are 19 modulo 23 split, and those that are 22 do nothing but shrink.
    let laps = if sinew_tests::is_whole() { 200 } else { 16 };
    for seed in (0..laps).flat_map(|lap| [19, 22].map(|kind| 23 * lap + kind)) {
        // In the larger jobs, not every rank is a neighbour of every other.
        trial(seed, &["udp", "shm", "tcp"], if seed / 23 % 2 == 0 { 5 } else { 14 });
    }
}

#[test]
#[ignore = "needs libibverbs and libmlx5"]
fn survivors_carry_on_over_the_model() {
    trials(1000..1023, &CARDS, 5, 4);
}
