//! `sinew check`: runs collectives and compares every element with a result worked out locally.

mod cases;
mod expect;
mod signals;
mod values;

use crate::bench;
use crate::failure::{Failure, Result, say};
use crate::output::print;
use crate::ranks::Ranks;
use cases::{Case, Mode};
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use sinew::{Collective, Datatype, Job, Team};
use std::process::ExitCode;
use values::Reducer;

/// How many failures each rank describes.
const DESCRIBED: usize = 10;

/// Verify the collectives, for every type, operation and size
///
/// Each collective runs in every mode, in place and not, from several roots. Its other types and
/// operations take turns at those, and by default at the sizes. It ends with totals, and exits with 1 if any case failed on any rank.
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
    /// Only these reductions; `commutative` and `ordered` are functions of the caller's, on uint64
    #[arg(short, long, value_name = "OP", value_delimiter = ',', ignore_case = true, value_parser = named(Reducer::all(), Reducer::name))]
    ops: Vec<Reducer>,
    /// Only these ways of calling
    #[arg(long, value_name = "MODE", value_delimiter = ',', ignore_case = true)]
    modes: Vec<Mode>,
    /// 0 for separate buffers, 1 for in place, 2 for both
    #[arg(short = 'I', long, default_value = "2", value_parser = clap::value_parser!(u8).range(..=2))]
    inplace: u8,
    /// Bytes from each rank: MIN, MAX, and the powers of two between, or MIN times each power of STEP [default: a spread from 0 to 1M]
    #[arg(short, long = "msgsize", value_name = "MIN:MAX[:STEP]", value_parser = range)]
    message_sizes: Option<(usize, usize, Option<usize>)>,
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

fn range(text: &str) -> Result<(usize, usize, Option<usize>), String> {
    let (least, rest) = text.split_once(':').unwrap_or((text, text));
    let (most, step) = rest.split_once(':').map_or((rest, None), |(most, step)| (most, Some(step)));
    match (bench::size(least)?, bench::size(most)?, step.map(bench::size).transpose()?) {
        (least, most, _) if least > most => Err("MIN is above MAX".into()),
        (_, _, Some(..2)) => Err("STEP must be at least 2".into()),
        range => Ok(range),
    }
}

fn or_all<'a, T>(asked: &'a [T], all: &'a [T]) -> &'a [T] {
    if asked.is_empty() { all } else { asked }
}

impl Options {
    fn sizes(&self, ranks: usize) -> Vec<usize> {
        let Some((least, most, step)) = self.message_sizes else {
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
        let first = step.map_or(1, |_| least.max(1));
        let powers =
            std::iter::successors(Some(first), |size: &usize| size.checked_mul(step.unwrap_or(2)));
        let between = powers.filter(|&size| least < size && size < most);
        [least].into_iter().chain(between).chain([most]).collect()
    }

    /// Each type, with each of its operations if the collective reduces.
    fn kinds(&self, collective: Collective) -> Vec<(Datatype, Option<Reducer>)> {
        if !collective.reduces() {
            // Only a reduction looks inside its elements, so the others need few types.
            let types = or_all(&self.datatypes, &[Datatype::Uint8, Datatype::LocatedFloat32]);
            return types
                .iter()
                .take(if collective.has_data() { usize::MAX } else { 1 })
                .map(|&datatype| (datatype, None))
                .collect();
        }
        let pairs = or_all(&self.ops, Reducer::all()).iter().flat_map(|&op| {
            or_all(&self.datatypes, Datatype::ALL).iter().map(move |&datatype| (datatype, op))
        });
        pairs
            .filter(|&(datatype, op)| op.suits(datatype))
            .map(|(datatype, op)| (datatype, Some(op)))
            .collect()
    }

    fn cases(&self, collective: Collective, ranks: usize) -> Vec<Case> {
        let places = match self.inplace {
            _ if !collective.has_data() => &[false][..],
            2 => &[false, true],
            1 => &[true],
            _ => &[false],
        };
        let modes = or_all(&self.modes, Mode::value_variants());
        let ways: Vec<_> = modes
            .iter()
            .flat_map(|&mode| places.iter().map(move |&in_place| (mode, in_place)))
            .collect();
        let sizes = if collective.has_data() { self.sizes(ranks) } else { vec![0] };
        let mut cases = Vec::new();
        for (turn, (datatype, reducer)) in self.kinds(collective).into_iter().enumerate() {
            let leads = turn == 0 || !matches!(reducer, Some(Reducer::Builtin(_)));
            let mut counts: Vec<_> =
                sizes.iter().map(|size| size.div_ceil(datatype.size())).collect();
            counts.dedup();
            for (place, &count) in counts.iter().enumerate() {
                let ways = match leads {
                    true => &ways[..],
                    false if self.message_sizes.is_none() && (turn + place) % 3 != 0 => continue,
                    false => &ways[(turn / 3 + place) % ways.len()..][..1],
                };
                for &(mode, in_place) in ways {
                    // Five is prime to the number of ways, so each way meets each root.
                    let (seed, roots) =
                        (cases.len(), [0, ranks - 1, ranks / 2, 1 % ranks, ranks / 3]);
                    let root = if collective.has_root() { roots[seed % roots.len()] } else { 0 };
                    cases.push(Case {
                        collective,
                        datatype,
                        reducer,
                        count,
                        root,
                        mode,
                        in_place,
                        seed,
                    });
                }
            }
        }
        cases
    }
}

pub fn main(options: &Options) -> Result<ExitCode> {
    if or_all(&options.collectives, Collective::ALL)
        .iter()
        .all(|&collective| options.kinds(collective).is_empty())
    {
        return Err(Failure::Usage(
            "none of the types in -d has an operation in -o, so there is nothing to check".into(),
        ));
    }
    if let (Some(ranks), Some((_, most, _))) = (options.ranks.to_start()?, options.message_sizes) {
        let blocks = or_all(&options.collectives, Collective::ALL)
            .iter()
            .any(|&collective| collective.gathers() || collective.scatters());
        bench::afford(
            most.saturating_mul(if blocks { 6 * ranks as usize } else { 6 }),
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
        let bad = signals::merge(&world, &mut wrong)?;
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
