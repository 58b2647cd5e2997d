//! `sinew check`: runs collectives and compares every element with a result worked out locally.

mod cases;
mod expect;
mod signals;
mod values;

use crate::arguments::{collective, named, or_all, size};
use crate::failure::{Result, exit, refuse, say};
use crate::output::print;
use crate::ranks::{Ranks, require_memory};
use cases::{Case, Mode};
use clap::ValueEnum;
use clap::builder::PossibleValue;
use sinew::{Collective, Datatype, Job, Team};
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
    #[arg(short, long = "colls", value_name = "COLL", value_delimiter = ',', ignore_case = true, value_parser = collective())]
    collectives: Vec<Collective>,
    /// Only these types
    #[arg(short, long = "dtypes", value_name = "TYPE", value_delimiter = ',', ignore_case = true, value_parser = named(Datatype::ALL, type_names))]
    datatypes: Vec<Datatype>,
    /// Only these reductions; `commutative` and `ordered` are functions of the caller's, on uint64
    #[arg(short, long, value_name = "OP", value_delimiter = ',', ignore_case = true, value_parser = named(&Reducer::all(), Reducer::name))]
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
    #[arg(short, long, value_name = "TEAM", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "world")]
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

/// UCC's name, and Rust's as well.
fn type_names(datatype: Datatype) -> PossibleValue {
    let short = datatype.name().replace("float", "f").replace("uint", "u").replace("int", "i");
    PossibleValue::new(datatype.name()).alias(&*short.leak())
}

fn range(text: &str) -> Result<(usize, usize, Option<usize>), &'static str> {
    let (least, rest) = text.split_once(':').unwrap_or((text, text));
    let (most, step) = rest.split_once(':').map_or((rest, None), |(most, step)| (most, Some(step)));
    match (size(least)?, size(most)?, step.map(size).transpose()?) {
        (least, most, _) if least > most => Err("MIN is above MAX"),
        (_, _, Some(..2)) => Err("STEP must be at least 2"),
        range => Ok(range),
    }
}

impl Options {
    fn sizes(&self, ranks: usize) -> Vec<usize> {
        let Some((least, most, step)) = self.message_sizes else {
            // Each protocol's range, lengths that divide by nothing, and less for large teams.
            let longest = ((2 << 20) / ranks).clamp(41_000, 1 << 20) + 16;
            return vec![0, 1, 48, 1000, 5000, 40_000, longest];
        };
        let first = step.map_or(1, |_| least.max(1));
        let powers = std::iter::successors(Some(first), |size| size.checked_mul(step.unwrap_or(2)));
        let between = powers.filter(|&size| least < size && size < most);
        [least].into_iter().chain(between).chain([most]).collect()
    }

    /// Each type, with each of its operations if the collective reduces.
    fn kinds(&self, collective: Collective) -> Vec<(Datatype, Option<Reducer>)> {
        if !collective.reduces() {
            // Only a reduction looks inside its elements, so the others need few types.
            let types = or_all(&self.datatypes, &[Datatype::Uint8, Datatype::LocatedFloat32]);
            let types = if collective.has_data() { types } else { &types[..1] };
            return types.iter().map(|&datatype| (datatype, None)).collect();
        }
        let mut kinds = Vec::new();
        for &op in or_all(&self.ops, &Reducer::all()) {
            let types = or_all(&self.datatypes, Datatype::ALL).iter().copied();
            kinds.extend(types.filter(|&kind| op.suits(kind)).map(|kind| (kind, Some(op))));
        }
        kinds
    }

    fn cases(&self, collective: Collective, ranks: usize) -> Vec<Case> {
        let (places, sizes) = match self.inplace {
            _ if !collective.has_data() => (&[false][..], vec![0]),
            2 => (&[false, true][..], self.sizes(ranks)),
            one => (&[one == 1][..], self.sizes(ranks)),
        };
        let modes = or_all(&self.modes, Mode::value_variants()).iter();
        let ways = Vec::from_iter(modes.flat_map(|&mode| places.iter().map(move |&at| (mode, at))));
        // Five is prime to the number of ways, so each way meets each root.
        let roots = [0, ranks - 1, ranks / 2, 1 % ranks, ranks / 3];
        let mut cases = Vec::new();
        for (turn, (datatype, reducer)) in self.kinds(collective).into_iter().enumerate() {
            let runs_every_way = turn == 0 || !matches!(reducer, Some(Reducer::Builtin(_)));
            let mut counts =
                Vec::from_iter(sizes.iter().map(|size| size.div_ceil(datatype.size())));
            counts.dedup();
            for (place, &count) in counts.iter().enumerate() {
                let ways = match runs_every_way {
                    true => &ways[..],
                    false if self.message_sizes.is_none() && (turn + place) % 3 != 0 => continue,
                    false => &ways[(turn / 3 + place) % ways.len()..][..1],
                };
                cases.extend(ways.iter().zip(cases.len()..).map(|(&(mode, in_place), seed)| {
                    let root = if collective.has_root() { roots[seed % roots.len()] } else { 0 };
                    Case { collective, datatype, reducer, count, root, mode, in_place, seed }
                }));
            }
        }
        cases
    }
}

pub fn main(options: &Options) -> Result {
    let collectives = or_all(&options.collectives, Collective::ALL);
    if collectives.iter().all(|&collective| options.kinds(collective).is_empty()) {
        refuse!("none of the types in -d has an operation in -o, so there is nothing to check");
    }
    if let (Some(ranks), Some((_, most, _))) = (options.ranks.to_start()?, options.message_sizes) {
        let has_blocks = collectives.iter().any(|each| each.gathers() || each.scatters());
        let blocks = if has_blocks { ranks as usize } else { 1 };
        require_memory(most.saturating_mul(6 * blocks), ranks as usize, "-m")?;
    }
    options.ranks.each(|job| run(options, collectives, job))
}

fn run(options: &Options, collectives: &[Collective], job: &Job) -> Result {
    let world = job.world();
    let (rank, ranks) = (world.rank(), world.size());
    let teams = options.teams.iter().map(|kind| kind.make(&world));
    let teams = teams.collect::<sinew::Result<Vec<_>>>()?;
    let (mut total, mut failed, mut described) = (0, 0, 0);
    // Rank 0 stays in step with the others even if its output is closed.
    let mut printed = Ok(());
    let mut tell = |line: String| {
        if rank == 0 && printed.is_ok() {
            printed = print(line);
        }
    };
    for &collective in collectives {
        let mut wrong = Vec::new();
        for (kind, team) in options.teams.iter().zip(&teams) {
            // Every rank has the same list whatever its team's size, so that the verdicts line up.
            for mut case in options.cases(collective, ranks) {
                case.root %= team.size();
                let fault = case.run(team, options.corrupt == Some(rank))?;
                wrong.push(u8::from(fault.is_some()));
                if let Some(fault) = fault.filter(|_| described < DESCRIBED) {
                    say(format!("FAILED on rank {rank}: {case}, team {kind:?}: {fault}"));
                    described += 1;
                }
            }
        }
        let bad = signals::merge(&world, &mut wrong)?;
        tell(format!("{:<16}{:>6} passed{bad:>6} failed\n", collective.name(), wrong.len() - bad));
        (total, failed) = (total + wrong.len(), failed + bad);
    }
    let passed = total - failed;
    tell(format!("total: {total} cases on {ranks} ranks, {passed} passed, {failed} failed\n"));
    if failed > 0 { exit(1) } else { Ok(printed?) }
}
