//! One call of one collective.

use super::expect::Expected;
use super::signals;
use super::values::{self, Reducer};
use sinew::{Collective, Complex32, Complex64, Datatype, Element, Located, Plain, Plan};
use sinew::{Reduction, Result, Team, bf16, f16};
use std::fmt;
use zerocopy::IntoBytes;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// Call it and wait
    Blocking,
    /// Start it in a scope, between two others
    Nonblocking,
    /// Prepare it once and start it twice
    Persistent,
}

impl Mode {
    /// With `rehearse`, other calls come first or run alongside.
    pub fn call<T: Plain>(
        self,
        team: &Team,
        plan: &Plan<'_, T>,
        input: Option<&[T]>,
        output: &mut [T],
        rehearse: bool,
    ) -> Result<()> {
        match (self, input) {
            (Mode::Blocking, Some(input)) => team.collective(plan, input, output),
            (Mode::Blocking, None) => team.collective_in_place(plan, output),
            (Mode::Nonblocking, _) => {
                let (mut before, mut after) = (output.to_vec(), output.to_vec());
                let mut all = [&mut before[..], output, &mut after[..]];
                let all = if rehearse { &mut all[..] } else { &mut all[1..2] };
                team.scope(|scope| {
                    all.iter_mut().try_for_each(|output| match input {
                        Some(input) => scope.collective(team, plan, input, output).map(drop),
                        None => scope.collective_in_place(team, plan, output).map(drop),
                    })
                })
            }
            (Mode::Persistent, _) => {
                let zeros = |like: &[T]| vec![T::new_zeroed(); like.len()];
                let mut prepared = match input {
                    Some(input) => team.persistent(plan, zeros(input), zeros(output)),
                    None => team.persistent_in_place(plan, zeros(output)),
                };
                if rehearse {
                    prepared.start().and_then(|()| prepared.wait())?;
                }
                prepared.output_mut()?.copy_from_slice(output);
                prepared.input_mut()?.copy_from_slice(input.unwrap_or(output));
                prepared.start().and_then(|()| prepared.wait())?;
                prepared.output().map(|result| output.copy_from_slice(result))
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Case {
    pub collective: Collective,
    pub datatype: Datatype,
    pub reducer: Option<Reducer>,
    /// Elements in the vector or in a block. Listed blocks have up to this many.
    pub count: usize,
    pub root: usize,
    pub mode: Mode,
    pub in_place: bool,
    /// Varies the data, and the lengths and places of listed blocks.
    pub seed: usize,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.collective.name())?;
        if let Some(reducer) = self.reducer {
            write!(f, " {}", reducer.name())?;
        }
        if self.collective.has_data() {
            write!(f, " of {} {}", self.count, self.datatype.name())?;
        }
        if self.collective.has_root() {
            write!(f, ", root {}", self.root)?;
        }
        let place = if self.in_place { ", in place" } else { "" };
        write!(f, ", {}{place}", format!("{:?}", self.mode).to_lowercase())
    }
}

/// What was wrong on this rank, if anything was.
type Verdict = Result<Option<String>>;

impl Case {
    pub fn run(&self, team: &Team, corrupt: bool) -> Verdict {
        let op = match self.reducer {
            _ if !self.collective.has_data() => return signals::check(self, team),
            Some(Reducer::Commutative) => {
                return self.typed(team, Reduction::commutative(values::offset_sum), corrupt);
            }
            Some(Reducer::Ordered) => {
                return self.typed(team, Reduction::new(values::compose), corrupt);
            }
            Some(Reducer::Builtin(op)) => op,
            None => sinew::Op::Sum,
        };
        macro_rules! dispatch {
            ($($type:ty),*) => {
                match self.datatype {
                    $(<$type>::DATATYPE => self.typed::<$type>(team, op.into(), corrupt),)*
                    _ => Ok(Some("this command does not know the type".into())),
                }
            };
        }
        dispatch! {
            i8, i16, i32, i64, i128, u8, u16, u32, u64, u128, f16, bf16, f32, f64, Complex32, Complex64,
            Located<i32>, Located<i64>, Located<u32>, Located<u64>, Located<f32>, Located<f64>
        }
    }

    /// Only the call is compiled for each type. The expected result is worked out on bytes.
    fn typed<T>(&self, team: &Team, op: Reduction<T>, corrupt: bool) -> Verdict
    where
        T: Plain + PartialEq + fmt::Debug,
    {
        let Expected { input, before, after, sends, receives } =
            Expected::new(self, team.rank(), team.size());
        let plan = match self.collective {
            Collective::Bcast => Plan::bcast(self.root),
            Collective::Reduce => Plan::reduce(self.root, op),
            Collective::Allreduce => Plan::allreduce(op),
            Collective::Gather => Plan::gather(self.root),
            Collective::Gatherv => Plan::gatherv(self.root, &receives),
            Collective::Scatter => Plan::scatter(self.root),
            Collective::Scatterv => Plan::scatterv(self.root, &sends),
            Collective::Allgather => Plan::allgather(),
            Collective::Allgatherv => Plan::allgatherv(&receives),
            Collective::Alltoall => Plan::alltoall(),
            Collective::Alltoallv => Plan::alltoallv(&sends, &receives),
            Collective::ReduceScatter => Plan::reduce_scatter(op),
            Collective::ReduceScatterv => Plan::reduce_scatterv(&sends, op),
            Collective::Scan => Plan::scan(op),
            Collective::Exscan => Plan::exscan(op),
            _ => return Ok(Some("this command does not know the collective".into())),
        };
        let elements = |bytes: Vec<u8>| {
            let mut elements = vec![T::new_zeroed(); bytes.len() / size_of::<T>()];
            elements.as_mut_bytes().copy_from_slice(&bytes);
            elements
        };
        // One more element at each end shows a write out of bounds.
        let guard = vec![0x11; size_of::<T>()];
        let mut padded = elements([&guard[..], &before, &guard].concat());
        let (input, after) = (input.map(elements), elements(after));
        let output = &mut padded[1..=after.len()];
        self.mode.call(team, &plan, input.as_deref(), output, true)?;
        if let Some(byte) = output.as_mut_bytes().last_mut().filter(|_| corrupt) {
            *byte ^= 1;
        }
        // Zeros of either sign are equal though their bytes are not, and a NaN is the reverse.
        let differs =
            |&at: &usize| output[at] != after[at] && output[at].as_bytes() != after[at].as_bytes();
        if output.as_bytes() != after.as_bytes()
            && let Some(at) = (0..after.len()).find(differs)
        {
            return Ok(Some(format!("element {at} is {:?}, not {:?}", output[at], after[at])));
        }
        let is_intact =
            padded.as_bytes().starts_with(&guard) && padded.as_bytes().ends_with(&guard);
        Ok((!is_intact).then(|| "it wrote outside the output".into()))
    }
}
