//! `sinew tune`: finds where a choice beats the default, and saves that for later jobs.

use crate::bench::contest::{self, CROWD_LONGEST, CROWD_TESTS, MESSAGES, OVERSUBSCRIBED, Series};
use crate::bench::memory::{Kind, Memory};
use crate::bench::test::Test;
use crate::failure::{Failure, Result};
use crate::output::print;
use crate::ranks::Ranks;
use indicatif::{ProgressBar, ProgressStyle};
use sinew::raw::trial;
use sinew::{Builder, Collective, Job, Team};
use sinew_core::config;
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// A smaller gain is taken for chance.
const MARGIN: f64 = 0.04;
const ROUNDS: usize = 9;
const MOST_ROUNDS: usize = 101;
/// The rounds that a close row has had by the end of each pass. Between two, sizes are added.
const PASSES: [usize; 5] = [12, 12, 12, 12, MOST_ROUNDS];

/// Measure every protocol and algorithm here, and save the fastest for later jobs
///
/// By itself it measures jobs of two ranks and of one rank for each processor, and all-to-all traffic
/// among 8 and 32. With -n, or under a launcher, it measures that one job. Each adds a section to
/// the profile: sinew/profile.toml in the XDG folder, or the file that SINEW_PROFILE names.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    ranks: Ranks,
    /// How long to measure for, in all
    #[arg(long, default_value = "50", value_parser = clap::value_parser!(u32).range(1..=86_400))]
    seconds: u32,
    /// This job's share of that time, in percent
    #[arg(long, default_value = "100", hide = true)]
    share: u32,
    /// This is one of the command's own jobs of many ranks
    #[arg(long, hide = true)]
    crowd: bool,
}

/// The profile holds what differs from the defaults, so those are what it is measured against.
fn untuned() -> Builder {
    use config::*;
    let choices = [
        &PROTO_TUNE,
        &BCOPY_THRESH,
        &ZCOPY_THRESH,
        &RNDV_THRESH,
        &COLL_TUNE,
        &COLL_P2P_TUNE,
        &COLL_MLX5_TUNE,
        &COLL_LAYERS,
    ];
    let builder = Job::builder().set(PROFILE.name, "none");
    choices.into_iter().fold(builder, |builder, setting| builder.set(setting.name, setting.default))
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let crew = options.ranks.with(untuned());
    if crew.to_start()?.is_some() {
        trial::save(None)?;
    }
    if !crew.is_open()? {
        return crew.each(|job| run(options, job));
    }
    let processors = std::thread::available_parallelism().map_or(2, |count| count.get() as u32);
    let mut jobs = if processors > 2 { vec![(2, 35), (processors, 35)] } else { vec![(2, 70)] };
    jobs.extend(
        OVERSUBSCRIBED.into_iter().filter(|&ranks| ranks != processors).map(|ranks| (ranks, 15)),
    );
    for (ranks, share) in jobs {
        let crowd = (ranks > 2 && ranks != processors).then(|| "--crowd".into());
        let code = crew
            .start(ranks, &Vec::from_iter(crowd.into_iter().chain([format!("--share={share}")])))?;
        if code != ExitCode::SUCCESS {
            return Ok(code);
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Shares a job's time among its stages, and shows how much has gone.
struct Schedule {
    end: Instant,
    /// Of the stages that are left.
    weight: u32,
    bar: ProgressBar,
}

impl Schedule {
    fn new(world: &Team, time: Duration, weight: u32) -> Schedule {
        let bar = if world.rank() == 0 {
            ProgressBar::new(time.as_millis() as u64)
        } else {
            ProgressBar::hidden()
        };
        let style = ProgressStyle::with_template("{msg:32} [{wide_bar}] {percent:>3}%");
        bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> "));
        Schedule { end: Instant::now() + time, weight, bar }
    }

    /// Races some series for their share of the time, and returns the entries that beat the defaults.
    fn stage(
        &mut self,
        team: &Team,
        title: &str,
        weight: u32,
        mut all: Vec<Series>,
        memory: &mut Memory,
    ) -> Result<Vec<String>> {
        let title = format!("{} ranks, {title}", team.size());
        self.bar.set_message(title.clone());
        let time =
            self.end.saturating_duration_since(Instant::now()) * weight / self.weight.max(weight);
        self.weight = self.weight.saturating_sub(weight);
        let end = Instant::now() + time;
        for (pass, most) in PASSES.into_iter().enumerate() {
            let in_time = contest::race(team, &mut all, memory, Some(end), |row| {
                self.bar.set_position(self.bar.elapsed().as_millis() as u64);
                row.rounds() < if row.is_close() { most } else { ROUNDS }
            })?;
            if !in_time && pass > 0 {
                // A row that was added too late would count as a win for the default.
                all.iter_mut().for_each(|series| series.rows.retain(contest::Row::is_known));
            }
            if !in_time || most == MOST_ROUNDS {
                break;
            }
            all.iter_mut().try_for_each(|series| series.bisect(team, MARGIN, memory))?;
        }
        let mut entries =
            Vec::from_iter(all.iter().flat_map(|series| series.remedies(team, MARGIN)).flatten());
        entries.dedup();
        let rows = || all.iter().flat_map(|series| &series.rows);
        let (better, unsure) = (
            rows().filter(|row| row.winner(MARGIN) > 0).count(),
            rows().filter(|row| !row.is_known()).count(),
        );
        let unsure =
            if unsure > 0 { format!("; {unsure} need more --seconds") } else { String::new() };
        if team.rank() == 0 {
            self.bar.suspend(|| {
                print(format_args!(
                    "{title}: faster than the default at {better} of {} sizes{unsure}\n",
                    rows().count()
                ))
            })?;
        }
        Ok(entries)
    }
}

fn run(options: &Options, job: &Job) -> Result<ExitCode> {
    let world = job.world();
    if world.size() < 2 {
        return Err(Failure::Usage("tuning needs two ranks; use -n 2 or more".into()));
    }
    let saves = trial::is_first_here(&world);
    saves.then(|| trial::save(None)).transpose()?;
    let time = Duration::from_secs(options.seconds.into()) * options.share / 100;
    let (messages, longest) =
        if options.crowd { (&CROWD_TESTS[..1], CROWD_LONGEST) } else { (MESSAGES, usize::MAX) };
    let collectives = if options.crowd {
        CROWD_TESTS[1..].to_vec()
    } else {
        Collective::ALL.iter().copied().map(Test::Team).collect()
    };
    let room = (8 << 20).min(longest.saturating_mul(world.size())).max(4 * world.size());
    let mut heap = Memory::new(job, Kind::Heap, room)?;

    let lanes = trial::lanes(&world, &untuned(), !options.crowd)?;
    let weight = |lanes: &str| if lanes == "shm" { 2 } else { 1 };
    let has_buffers = !options.crowd && lanes.iter().any(|lanes| lanes.0 == "shm");
    let last = if options.crowd { 2 } else { 6 };
    let mut schedule = Schedule::new(
        &world,
        time,
        lanes.iter().map(|lanes| weight(lanes.0)).sum::<u32>() + u32::from(has_buffers) + last,
    );
    let mut protocols = Vec::new();
    for (name, team) in lanes {
        if let Some(team) = team {
            let mut stage = |title: &str, weight, factor, memory: &mut Memory| {
                let sizes = contest::ladder(
                    &team,
                    messages,
                    factor,
                    if name == "shm" { longest } else { 1 << 20 },
                );
                let series = Series::new(&team, messages, &sizes, true, memory)?;
                schedule.stage(&team, title, weight, vec![series], memory)
            };
            protocols.extend(stage(
                name,
                weight(name),
                if name == "shm" { 2 } else { 4 },
                &mut heap,
            )?);
            if name == "shm" && has_buffers {
                protocols.extend(stage(
                    "shm from a Buffer",
                    1,
                    4,
                    &mut Memory::new(job, Kind::Buffer, room)?,
                )?);
            }
        }
        world.barrier()?;
    }

    let mut found = trial::describe(&world);
    found.partial = options.crowd;
    found.protocols = contest::from_first(&world, protocols.join("#"))?;
    trial::force_protocols(&world, &found.protocols);
    let series = |test: &Test| {
        Series::new(
            &world,
            &[*test],
            &contest::ladder(&world, &[*test], 4, longest),
            true,
            &mut heap,
        )
    };
    let all = collectives.iter().map(series).collect::<Result<_>>()?;
    found.collectives = schedule.stage(&world, "collectives", last, all, &mut heap)?.join("#");
    schedule.bar.finish_and_clear();
    let path = saves.then(|| trial::save(Some(found))).transpose()?;
    if let Some(path) = path.filter(|_| world.rank() == 0) {
        print(format_args!("{} ranks: saved in {}\n", world.size(), path.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}
