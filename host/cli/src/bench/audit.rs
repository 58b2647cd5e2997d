//! `sinew bench --audit`: how much slower the automatic choices are than the best that can be forced.

use super::Options;
use super::contest::{self, CROWD_LONGEST, CROWD_TESTS, MESSAGES, OVERSUBSCRIBED, Series};
use super::memory::Memory;
use super::rows::figure;
use super::test::Test;
use crate::failure::{Failure, Result};
use crate::output::{Format, print, render};
use sinew::raw::trial;
use sinew::{Collective, Job, Report};
use sinew_core::Bytes;
use std::process::ExitCode;

const ROUNDS: usize = 9;
/// For a row that is over the bound, or near it, so that chance does not decide.
const MOST_ROUNDS: usize = 101;

pub fn percent(text: &str) -> Result<f64, String> {
    let number = text
        .trim()
        .trim_end_matches('%')
        .parse()
        .ok()
        .filter(|number| (0.0..f64::INFINITY).contains(number));
    number.ok_or_else(|| "expected a percentage such as 10".into())
}

pub fn main(options: &Options) -> Result<ExitCode> {
    if let Some(test) =
        options.tests.iter().find(|test| !test.is_messages() && test.collective().is_none())
    {
        return Err(Failure::Usage(format!(
            "{} has no choice to audit; name latency, echo, stream, exchange or a collective",
            test.name()
        )));
    }
    if options.ranks.to_start()? == Some(1) {
        return Err(Failure::Usage("an audit needs two ranks; use -n 2 or more".into()));
    }
    let mut code = options.ranks.each(|job| run(options, job))?;
    let has_oversubscribed =
        options.tests.is_empty() && options.sizes.is_empty() && options.ranks.is_open()?;
    if has_oversubscribed && options.format == Format::Json {
        crate::failure::say(
            "JSON has one job's rows; for the others use `-n 8` and `-n 32`, or another format",
        );
    } else if has_oversubscribed {
        let arguments =
            Vec::from_iter(CROWD_TESTS.map(Test::name).into_iter().chain(["--crowd".into()]));
        for ranks in OVERSUBSCRIBED {
            if ![ExitCode::SUCCESS, ExitCode::FAILURE].contains(&code) {
                break;
            }
            let next = options.ranks.start(ranks, &arguments)?;
            code = if next == ExitCode::SUCCESS { code } else { next };
        }
    }
    Ok(code)
}

fn run(options: &Options, job: &Job) -> Result<ExitCode> {
    let world = job.world();
    if world.size() < 2 {
        return Err(Failure::Usage("an audit needs two ranks; start more".into()));
    }
    let collectives = Collective::ALL.iter().map(|&collective| vec![Test::Team(collective)]);
    let groups: Vec<_> = match &options.tests[..] {
        [] => [MESSAGES.to_vec()].into_iter().chain(collectives).collect(),
        named => named.iter().map(|&test| vec![test]).collect(),
    };
    let longest = if options.crowd { CROWD_LONGEST } else { usize::MAX };
    let sizes = |tests: &[Test]| match &options.sizes[..] {
        [] => contest::ladder(&world, tests, 4, longest),
        named => named.to_vec(),
    };
    let room = |tests: &Vec<Test>| {
        tests[tests.len() - 1].room(sizes(tests).into_iter().max().unwrap_or(0), world.size())
    };
    let mut memory = Memory::new(job, options.memory, groups.iter().map(room).max().unwrap_or(0))?;
    let series = |tests: &Vec<Test>| {
        Series::new(&world, tests, &sizes(tests), options.sizes.is_empty(), &mut memory)
    };
    let mut all = groups.iter().map(series).collect::<Result<Vec<_>>>()?;

    let mut tuned = [u8::from(trial::is_tuned(&world, options.crowd))];
    world.bcast(0, &mut tuned)?;
    let bound = options.bound.unwrap_or(if tuned == [1] { 10.0 } else { 25.0 }) / 100.0;
    let is_open = |row: &contest::Row| {
        row.rounds() < if row.regret() > 0.75 * bound { MOST_ROUNDS } else { ROUNDS }
    };
    contest::race(&world, &mut all, &mut memory, None, is_open)?;
    if world.rank() > 0 {
        return Ok(ExitCode::SUCCESS);
    }

    let mut rows = Vec::new();
    for series in &all {
        for (row, remedy) in series.rows.iter().zip(series.remedies(&world, 0.0)) {
            let size = if options.format == Format::Table {
                Bytes(row.size as u64).to_string()
            } else {
                row.size.to_string()
            };
            let mut cells = vec![series.name.clone(), world.size().to_string(), size];
            for entrant in [0, row.winner(0.0)] {
                cells.extend([row.name(entrant).into(), figure(row.seconds(entrant) * 1e6)]);
            }
            cells.push(format!("{:.1}%", row.regret() * 100.0));
            cells.push(if row.regret() > bound { "OVER" } else { "ok" }.into());
            cells.push(
                remedy.map(|entry| format!("{}={entry}", series.setting())).unwrap_or_default(),
            );
            rows.push(cells);
        }
    }
    let columns = [
        "test",
        "ranks",
        "size",
        "chosen",
        "chosen_us",
        "best",
        "best_us",
        "regret",
        "verdict",
        "setting",
    ];
    print(render(Report::new(&columns, rows), options.format))?;
    let regrets =
        Vec::from_iter(all.iter().flat_map(|series| &series.rows).map(contest::Row::regret));
    let (over, worst) = (
        regrets.iter().filter(|&&regret| regret > bound).count(),
        regrets.iter().copied().fold(0.0, f64::max),
    );
    let summary = format!(
        "{over} of {} rows on {} ranks have a regret over {}%; the worst is {:.1}%",
        regrets.len(),
        world.size(),
        figure_of(bound),
        worst * 100.0
    );
    if over > 0 {
        return Err(Failure::Failed(format!(
            "{summary}. Give their settings, with # between entries, or run `sinew tune` and leave out settings that fix a choice"
        )));
    }
    crate::failure::say(summary);
    Ok(ExitCode::SUCCESS)
}

/// A share as a percentage, without the noise of its last bits.
fn figure_of(share: f64) -> f32 {
    (share * 100.0) as f32
}
