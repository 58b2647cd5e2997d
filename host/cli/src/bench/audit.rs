//! `sinew bench --audit`: how much slower the automatic choices are than the best that can be forced.

use super::Options;
use super::memory::Memory;
use super::row::{MOST_ROUNDS, ROUNDS, Row};
use super::series::{self, OVERSUBSCRIBED, Series};
use super::test::Test;
use crate::failure::{Failure, Result, refuse, say};
use crate::output::{Format, figure, print, render};
use crate::ranks::bcast_flag;
use sinew::{Job, Report, Team};
use sinew_base::settings::Settings;
use sinew_core::Bytes;

pub fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').parse().ok();
    let number = number.filter(|number| (0.0..f64::INFINITY).contains(number));
    number.ok_or("expected a percentage such as 10")
}

pub fn main(options: &Options) -> Result {
    if let Some(test) = options.tests.iter().find(|test| !test.has_choice()) {
        let test = test.name();
        refuse!(
            "{test} has no choice to audit; name latency, echo, stream, exchange or a collective"
        );
    }
    let mut outcome = options.ranks.each(|job| run(options, job));
    let is_whole =
        options.tests.is_empty() && options.sizes.is_empty() && options.ranks.is_unspecified()?;
    if is_whole && options.format == Format::Json {
        say("JSON has one job's rows; for the others use `-n 8` and `-n 32`, or another format");
    } else if is_whole {
        for ranks in OVERSUBSCRIBED {
            if matches!(outcome, Ok(()) | Err(Failure::Exit(1))) {
                outcome = options.ranks.start(ranks, &["--oversubscribed"]).and(outcome);
            }
        }
    }
    outcome
}

/// Whether the profile has measured a job like this one, wholly unless a part will do.
fn is_tuned(world: &Team, part_will_do: bool) -> Result<bool> {
    let mut settings = Settings::load(&[])?;
    settings.load_profile()?;
    let section = settings.profile.alike(&sinew::raw::trial::layout(world));
    bcast_flag(world, section.is_some_and(|section| part_will_do || !section.partial))
}

fn run(options: &Options, job: &Job) -> Result {
    let (world, ranks) = (job.world(), job.world().size());
    if ranks < 2 {
        refuse!("an audit needs two ranks; use -n 2 or more");
    }
    let (mut groups, longest) = series::workload(options.oversubscribed);
    if !options.tests.is_empty() {
        groups = options.tests.iter().map(|&test| vec![test]).collect();
    }
    let sizes = |test: Test| match &options.sizes[..] {
        [] => series::powers(&world, test, 4, longest),
        named => named.to_vec(),
    };
    let room = |&test: &Test| test.room(sizes(test).into_iter().max().unwrap_or(0), ranks);
    let room = groups.iter().flatten().map(room).max().unwrap_or(0);
    let memory = &mut Memory::new(job, options.memory, room)?;
    let mut all = Vec::new();
    for tests in &groups {
        all.push(Series::new(&world, tests, &sizes(tests[0]), options.sizes.is_empty(), memory)?);
    }
    let usual = if is_tuned(&world, options.oversubscribed)? { 10.0 } else { 25.0 };
    let bound = options.bound.unwrap_or(usual);
    let regret = |row: &Row| row.regret() * 100.0;
    let rounds = |row: &Row| if regret(row) > 0.75 * bound { MOST_ROUNDS } else { ROUNDS };
    series::race(&mut all, memory, None, &rounds)?;
    if world.rank() > 0 {
        return Ok(());
    }

    let (mut rows, mut over, mut worst) = (Vec::new(), 0, 0f64);
    for (series, tests) in all.iter().zip(&groups) {
        let name = if tests.len() > 1 { "messages" } else { tests[0].name() };
        let setting = if tests[0].is_messages() { "SINEW_PROTO_TUNE" } else { "SINEW_COLL_TUNE" };
        for (row, remedy) in series.rows.iter().zip(series.remedies(0.0)) {
            let size = match options.format {
                Format::Table => Bytes(row.size as u64).to_string(),
                _ => row.size.to_string(),
            };
            let regret = regret(row);
            let mut cells = vec![name.into(), ranks.to_string(), size];
            for candidate in [0, row.winner(0.0)] {
                cells.extend([row.name(candidate).into(), figure(row.seconds(candidate) * 1e6)]);
            }
            let verdict = if regret > bound { "OVER" } else { "ok" };
            let remedy = remedy.map(|entry| format!("{setting}={entry}"));
            cells.extend([format!("{regret:.1}%"), verdict.into(), remedy.unwrap_or_default()]);
            rows.push(cells);
            (over, worst) = (over + usize::from(regret > bound), worst.max(regret));
        }
    }
    let count = rows.len();
    let columns = "test ranks size chosen chosen_us best best_us regret verdict setting".split(' ');
    print(render(Report::new(&Vec::from_iter(columns), rows), options.format))?;
    let summary = format!(
        "{over} of {count} rows on {ranks} ranks have a regret over {bound}%; the worst is {worst:.1}%"
    );
    if over > 0 {
        return Err(Failure::Failed(format!(
            "{summary}. Give their settings, with # between entries, or run `sinew tune` and leave out settings that fix a choice"
        )));
    }
    say(summary);
    Ok(())
}
