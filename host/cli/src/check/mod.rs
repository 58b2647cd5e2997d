//! `sinew check`: runs collectives and compares every element with a result worked out locally.

mod cases;
mod values;

use crate::bench;
use crate::failure::{Result, say};
use crate::output::print;
use crate::ranks::Ranks;
use cases::Case;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use sinew::{Collective, Datatype, Job, Op, Team};
use std::process::ExitCode;

/// How many failures each rank describes.
const DESCRIBED: usize = 10;

/// Verify the collectives, for every type, operation and size
///
/// It ends with totals, and exits with 1 if any case failed on any rank.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    ranks: Ranks,
    /// Only these collectives
    #[arg(short, long = "colls", value_name = "COLL", value_delimiter = ',', ignore_case = true, value_parser = named(Collective::ALL, Collective::name))]
    collectives: Vec<Collective>,
    /// Only these types
    #[arg(short, long = "dtypes", value_name = "TYPE", value_delimiter = ',', ignore_case = true, value_parser = datatype())]
    datatypes: Vec<Datatype>,
    /// Only these reductions
    #[arg(short, long, value_name = "OP", value_delimiter = ',', ignore_case = true, value_parser = named(Op::ALL, Op::name))]
    ops: Vec<Op>,
    /// Bytes from each rank: MIN, MAX, and the powers of two between [default: a spread from 0 to 1M]
    #[arg(short, long = "msgsize", value_name = "MIN:MAX", value_parser = range)]
    message_sizes: Option<(usize, usize)>,
    /// The teams to run on
    #[arg(
        short,
        long,
        value_name = "TEAM",
        value_delimiter = ',',
        ignore_case = true,
        default_value = "world"
    )]
    teams: Vec<TeamKind>,
    /// Flip one bit of this rank's results, to see that the check notices
    #[arg(long, value_name = "RANK")]
    corrupt: Option<usize>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum TeamKind {
    /// All ranks
    World,
    /// The lower half, and the upper
    Half,
    /// The odd ranks, and the even
    OddEven,
    /// All ranks, numbered backwards
    Reverse,
}

impl TeamKind {
    fn make(self, world: &Team) -> sinew::Result<Team> {
        let (rank, size) = (world.rank(), world.size());
        match self {
            TeamKind::World => Ok(world.clone()),
            TeamKind::Half => world.split((rank < size / 2).into(), rank),
            TeamKind::OddEven => world.split(rank % 2, rank),
            TeamKind::Reverse => world.split(0, size - rank),
        }
    }
}

pub fn named<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let find = move |text: String| {
        all.iter()
            .copied()
            .find(|&value| name(value).eq_ignore_ascii_case(&text))
            .ok_or("unknown name")
    };
    PossibleValuesParser::new(all.iter().map(move |&value| name(value))).try_map(find)
}

/// UCC's names, and Rust's as well.
fn datatype() -> impl TypedValueParser<Value = Datatype> {
    let short = |datatype: &Datatype| {
        datatype.name().replace("float", "f").replace("uint", "u").replace("int", "i")
    };
    let names = Datatype::ALL
        .iter()
        .map(|datatype| PossibleValue::new(datatype.name()).alias(&*short(datatype).leak()));
    PossibleValuesParser::new(names).try_map(move |text| {
        let is = |name: &str| name.eq_ignore_ascii_case(&text);
        Datatype::ALL
            .iter()
            .copied()
            .find(|datatype| is(datatype.name()) || is(&short(datatype)))
            .ok_or("unknown name")
    })
}

fn range(text: &str) -> Result<(usize, usize), String> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    Some((bench::size(least)?, bench::size(most)?))
        .filter(|(least, most)| least <= most)
        .ok_or_else(|| "MIN is above MAX".into())
}

fn or_all<'a, T>(asked: &'a [T], all: &'a [T]) -> &'a [T] {
    if asked.is_empty() { all } else { asked }
}

impl Options {
    fn sizes(&self, ranks: usize) -> Vec<usize> {
        let Some((least, most)) = self.message_sizes else {
            // Each protocol's range, lengths that divide by nothing, and less for large teams.
            return vec![
                0,
                1,
                48,
                1000,
                5000,
                40_000,
                ((2 << 20) / ranks).clamp(41_000, 1 << 20) + 16,
            ];
        };
        let between =
            (0..usize::BITS).map(|bits| 1 << bits).filter(|&size| least < size && size < most);
        [least].into_iter().chain(between).chain([most]).collect()
    }

    fn cases(&self, collective: Collective, ranks: usize) -> Vec<Case> {
        let reduces = collective == Collective::Allreduce;
        // Only a reduction looks inside its elements, so the others need few types.
        let usual = if reduces { Datatype::ALL } else { &[Datatype::Uint8, Datatype::Float64] };
        let ops = if reduces { or_all(&self.ops, Op::ALL) } else { &[Op::Sum] };
        let mut roots =
            if collective == Collective::Bcast { vec![0, ranks / 2, ranks - 1] } else { vec![0] };
        roots.dedup();
        let mut cases = Vec::new();
        for &datatype in or_all(&self.datatypes, usual) {
            let mut counts: Vec<_> =
                self.sizes(ranks).into_iter().map(|size| size.div_ceil(datatype.size())).collect();
            counts.dedup();
            for (&op, &root) in ops.iter().flat_map(|op| roots.iter().map(move |root| (op, root))) {
                cases.extend(counts.iter().map(|&count| Case {
                    collective,
                    datatype,
                    op,
                    count,
                    root,
                }));
            }
        }
        if collective == Collective::Barrier {
            cases.truncate(1);
        }
        cases
    }
}

pub fn main(options: &Options) -> Result<ExitCode> {
    if let (Some(ranks), Some((_, most))) = (options.ranks.to_start()?, options.message_sizes) {
        let blocks = or_all(&options.collectives, Collective::ALL)
            .iter()
            .any(|&collective| cases::has_blocks(collective));
        bench::afford(
            most.saturating_mul(if blocks { 3 * ranks as usize } else { 4 }),
            ranks as usize,
            "-m",
        )?;
    }
    options.ranks.each(|job| run(options, job))
}

fn run(options: &Options, job: &Job) -> Result<ExitCode> {
    let world = job.world();
    let (mut total, mut failed, mut described) = (0, 0, 0);
    let teams = options
        .teams
        .iter()
        .map(|&kind| Ok((kind, kind.make(&world)?)))
        .collect::<Result<Vec<_>>>()?;
    let mut printed = Ok(());
    let mut tell = |line: String| {
        if world.rank() == 0 && printed.is_ok() {
            printed = print(line);
        }
    };
    for &collective in or_all(&options.collectives, Collective::ALL) {
        let mut wrong = Vec::new();
        // Every rank has the same list whatever its team's size, so that the verdicts line up.
        let cases = options.cases(collective, world.size());
        for ((kind, team), case) in
            teams.iter().flat_map(|team| cases.iter().map(move |case| (team, case)))
        {
            let case = Case { root: case.root % team.size(), ..*case };
            let fault = case.run(team, options.corrupt == Some(world.rank()))?;
            if let Some(fault) = fault.as_ref().filter(|_| described < DESCRIBED) {
                say(format_args!(
                    "FAILED on rank {}: {case}, team {kind:?}: {fault}",
                    world.rank()
                ));
                described += 1;
            }
            wrong.push(u8::from(fault.is_some()));
        }
        // Plain messages carry the verdicts, as the collectives are what is in doubt.
        let bad = cases::merge(&world, &mut wrong)?;
        tell(format!(
            "{:<16}{:>6} passed{:>6} failed\n",
            collective.name(),
            wrong.len() - bad,
            bad
        ));
        (total, failed) = (total + wrong.len(), failed + bad);
    }
    tell(format!(
        "total: {total} cases on {} ranks, {} passed, {failed} failed\n",
        world.size(),
        total - failed
    ));
    if failed > 0 {
        return Ok(ExitCode::FAILURE);
    }
    Ok(printed.map(|()| ExitCode::SUCCESS)?)
}
