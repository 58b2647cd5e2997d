//! `sinew tune`: finds where a choice beats the default, and saves that for later jobs.

use super::memory::{Kind, Memory};
use super::row::{MOST_ROUNDS, ROUNDS, Row};
use super::series::{self, OVERSUBSCRIBED, Series};
use crate::failure::{Result, refuse};
use crate::output::print;
use crate::ranks::{Ranks, bcast_text};
use indicatif::{ProgressBar, ProgressStyle};
use sinew::raw::trial;
use sinew::{Builder, Job, Team};
use sinew_base::settings::Settings;
use sinew_base::settings::profile::{self, Measured, Profile};
use sinew_core::config;
use sinew_core::select::Layout;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A smaller gain is taken for chance.
const MARGIN: f64 = 0.04;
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
    oversubscribed: bool,
}

/// The profile holds what differs from the defaults, so those are what it is measured against.
fn untuned() -> Builder {
    use config::*;
    let protocols = [&PROTO_TUNE, &BCOPY_THRESH, &ZCOPY_THRESH, &RNDV_THRESH];
    let algorithms = [&COLL_TUNE, &COLL_P2P_TUNE, &COLL_MLX5_TUNE, &COLL_LAYERS];
    let builder = Job::builder().set(PROFILE.name, "none");
    let choices = protocols.into_iter().chain(algorithms);
    choices.fold(builder, |builder, setting| builder.set(setting.name, setting.default))
}

pub fn main(mut options: Options) -> Result {
    options.ranks.builder = untuned();
    if options.ranks.to_start()?.is_some() {
        save(None)?;
    }
    if !options.ranks.is_unspecified()? {
        return options.ranks.each(|job| run(&options, job));
    }
    let processors = std::thread::available_parallelism().map_or(2, |count| count.get() as u32);
    options.ranks.start(2, &[if processors > 2 { "--share=35" } else { "--share=70" }])?;
    if processors > 2 {
        options.ranks.start(processors, &["--share=35"])?;
    }
    for ranks in OVERSUBSCRIBED.into_iter().filter(|&ranks| ranks != processors) {
        options.ranks.start(ranks, &["--oversubscribed", "--share=15"])?;
    }
    Ok(())
}

/// Adds to the profile, and returns its path. With nothing to add it only makes sure that it could.
fn save(measured: Option<Measured>) -> Result<PathBuf> {
    let (path, mut profile) = Profile::to_update(Settings::load(&[])?.entry(&config::PROFILE))?;
    let write = || {
        let target = path.canonicalize().or_else(|_| std::path::absolute(&path))?;
        if target.exists() && !target.is_file() {
            return Err(std::io::Error::other("it is not an ordinary file"));
        }
        let folder = target.parent().unwrap_or(Path::new("/"));
        std::fs::create_dir_all(folder)?;
        // Jobs that start meanwhile, and other nodes that save too, meet a whole file.
        let draft = tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(0o666))
            .tempfile_in(folder)?;
        let Some(measured) = measured else { return std::fs::write(&draft, profile.to_string()) };
        profile.add(measured);
        std::fs::write(&draft, profile.to_string())?;
        Ok(draft.into_temp_path().persist(target)?)
    };
    let action =
        format!("save the profile as {} (SINEW_PROFILE names another file)", path.display());
    write().map_err(|error| sinew::Error::system(action, error))?;
    Ok(path)
}

/// Shares a job's time among its stages, and shows how much has gone.
struct Budget {
    end: Instant,
    /// Of the stages that are left.
    weight: u32,
    bar: ProgressBar,
}

impl Budget {
    fn new(world: &Team, time: Duration, weight: u32) -> Budget {
        let length = time.as_millis() as u64;
        let bar = if world.rank() == 0 { ProgressBar::new(length) } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template("{msg:32} [{wide_bar}] {percent:>3}%");
        bar.set_style(style.expect("the template is valid").progress_chars("=> "));
        Budget { end: Instant::now() + time, weight, bar }
    }

    /// Races some series for their share of the time, and returns the entries that beat the defaults.
    fn stage(
        &mut self,
        title: &str,
        weight: u32,
        all: &mut [Series],
        memory: &mut Memory,
    ) -> Result<Vec<String>> {
        let team = all[0].team;
        let title = format!("{} ranks, {title}", team.size());
        self.bar.set_message(title.clone());
        let left = self.end.saturating_duration_since(Instant::now());
        let end = Instant::now() + left * weight / self.weight.max(weight);
        self.weight = self.weight.saturating_sub(weight);
        for (pass, most) in PASSES.into_iter().enumerate() {
            let in_time = series::race(all, memory, Some(end), &|row| {
                self.bar.set_position(self.bar.elapsed().as_millis() as u64);
                if row.is_close() { most } else { ROUNDS }
            })?;
            for series in &mut *all {
                if in_time && most < MOST_ROUNDS {
                    series.bisect(MARGIN, memory)?;
                } else if !in_time && pass > 0 {
                    // A row that was added too late would count as a win for the default.
                    series.rows.retain(Row::is_known);
                }
            }
            if !in_time {
                break;
            }
        }
        let rows = Vec::from_iter(all.iter().flat_map(|series| &series.rows));
        let better = rows.iter().filter(|row| row.winner(MARGIN) > 0).count();
        let mut line =
            format!("{title}: faster than the default at {better} of {} sizes", rows.len());
        if let unsure @ 1.. = rows.iter().filter(|row| !row.is_known()).count() {
            line += &format!("; {unsure} need more --seconds");
        }
        if team.rank() == 0 {
            self.bar.suspend(|| print(line + "\n"))?;
        }
        let mut entries = Vec::from_iter(all.iter().flat_map(|one| one.remedies(MARGIN)).flatten());
        entries.dedup();
        Ok(entries)
    }
}

fn run(options: &Options, job: &Job) -> Result {
    let (world, partial) = (job.world(), options.oversubscribed);
    if world.size() < 2 {
        refuse!("tuning needs two ranks; use -n 2 or more");
    }
    let saves = trial::is_first_here(&world);
    if saves {
        save(None)?;
    }
    let (groups, longest) = series::workload(partial);
    let room = (8 << 20).min(longest.saturating_mul(world.size())).max(4 * world.size());
    let heap = &mut Memory::new(job, Kind::Heap, room)?;

    // Each stage of messages: its title, team, memory, weight, factor between sizes and longest size.
    let (lanes, mut stages) = (trial::lanes(&world, &untuned(), !partial)?, Vec::new());
    for (name, team) in &lanes {
        let (weight, factor, longest) =
            if *name == "shm" { (2, 2, longest) } else { (1, 4, 1 << 20) };
        stages.push((*name, team, Kind::Heap, weight, factor, longest));
        if *name == "shm" && !partial {
            stages.push(("shm from a Buffer", team, Kind::Buffer, 1, 4, longest));
        }
    }
    let time = Duration::from_secs(options.seconds.into()) * options.share / 100;
    let last = if partial { 2 } else { 6 };
    let mut budget =
        Budget::new(&world, time, stages.iter().map(|stage| stage.3).sum::<u32>() + last);
    let mut protocols = Vec::new();
    for (title, team, kind, weight, factor, longest) in stages {
        if let Some(team) = team {
            let memory = match kind {
                Kind::Heap => &mut *heap,
                Kind::Buffer => &mut Memory::new(job, kind, room)?,
            };
            let sizes = series::powers(team, groups[0][0], factor, longest);
            let series = Series::new(team, &groups[0], &sizes, true, memory)?;
            protocols.extend(budget.stage(title, weight, &mut [series], memory)?);
        }
        world.barrier()?;
    }
    let protocols = bcast_text(&world, protocols.join("#"))?;
    trial::force_protocols(&world, &protocols);

    let mut all = Vec::new();
    for tests in &groups[1..] {
        let sizes = series::powers(&world, tests[0], 4, longest);
        all.push(Series::new(&world, tests, &sizes, true, heap)?);
    }
    let collectives = budget.stage("collectives", last, &mut all, heap)?.join("#");
    budget.bar.finish_and_clear();
    if saves {
        let (Layout { ranks, nodes, oversubscribed, .. }, hardware) =
            (trial::layout(&world), profile::hardware());
        let found =
            Measured { hardware, ranks, nodes, oversubscribed, partial, protocols, collectives };
        let path = save(Some(found))?;
        if world.rank() == 0 {
            print(format!("{ranks} ranks: saved in {}\n", path.display()))?;
        }
    }
    Ok(())
}
