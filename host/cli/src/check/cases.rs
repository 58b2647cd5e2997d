//! One call of one collective.

use super::expect::Expected;
use super::signals;
use super::values::{Reducer, Value};
use sinew::{
    Collective, Complex32, Complex64, Datatype, Located, Plain, Plan, Result, Team, bf16, f16,
};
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
                team.scope(|scope| {
                    let mut all = [&mut before[..], output, &mut after[..]]
                        .into_iter()
                        .skip((!rehearse).into())
                        .take(if rehearse { 3 } else { 1 });
                    all.try_for_each(|output| match input {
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

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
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
        write!(
            f,
            ", {}{}",
            format!("{:?}", self.mode).to_lowercase(),
            if self.in_place { ", in place" } else { "" }
        )
    }
}

impl Case {
    /// Returns what was wrong on this rank, if anything was.
    pub fn run(&self, team: &Team, corrupt: bool) -> Result<Option<String>> {
        macro_rules! dispatch {
            ($($type:ty),*) => {
                match self.datatype {
                    _ if !self.collective.has_data() => signals::check(self, team),
                    $(<$type as sinew::Element>::DATATYPE => self.typed::<$type>(team, corrupt),)*
                    _ => Ok(Some("this command does not know the type".into())),
                }
            };
        }
        dispatch!(
            i8,
            i16,
            i32,
            i64,
            i128,
            u8,
            u16,
            u32,
            u64,
            u128,
            f16,
            bf16,
            f32,
            f64,
            Complex32,
            Complex64,
            Located<i32>,
            Located<i64>,
            Located<u32>,
            Located<u64>,
            Located<f32>,
            Located<f64>
        )
    }

    fn plan<'a, T: Value>(&self, expected: &'a Expected<T>) -> Option<Plan<'a, T>> {
        let (root, op) = (self.root, self.reducer.map(Reducer::reduction));
        Some(match self.collective {
            Collective::Bcast => Plan::bcast(root),
            Collective::Reduce => Plan::reduce(root, op?),
            Collective::Allreduce => Plan::allreduce(op?),
            Collective::Gather => Plan::gather(root),
            Collective::Gatherv => Plan::gatherv(root, &expected.receives),
            Collective::Scatter => Plan::scatter(root),
            Collective::Scatterv => Plan::scatterv(root, &expected.sends),
            Collective::Allgather => Plan::allgather(),
            Collective::Allgatherv => Plan::allgatherv(&expected.receives),
            Collective::Alltoall => Plan::alltoall(),
            Collective::Alltoallv => Plan::alltoallv(&expected.sends, &expected.receives),
            Collective::ReduceScatter => Plan::reduce_scatter(op?),
            Collective::ReduceScatterv => Plan::reduce_scatterv(&expected.sends, op?),
            Collective::Scan => Plan::scan(op?),
            Collective::Exscan => Plan::exscan(op?),
            _ => return None,
        })
    }

    fn typed<T: Value>(&self, team: &Team, corrupt: bool) -> Result<Option<String>> {
        let expected = Expected::<T>::new(self, team.rank(), team.size());
        let Some(plan) = self.plan(&expected) else {
            return Ok(Some("this command does not know the collective".into()));
        };
        // One more element at each end shows a write out of bounds.
        let guard = [T::of(1)];
        let mut padded = [&guard[..], &expected.before, &guard].concat();
        let output = &mut padded[1..=expected.before.len()];
        self.mode.call(team, &plan, expected.input.as_deref(), output, true)?;
        if let Some(byte) = output.as_mut_bytes().last_mut().filter(|_| corrupt) {
            *byte ^= 1;
        }
        // Zeros of either sign are equal, though their bytes are not.
        if output.as_bytes() != expected.after.as_bytes()
            && let Some(at) =
                output.iter().zip(&expected.after).position(|(got, wanted)| got != wanted)
        {
            return Ok(Some(format!(
                "element {at} is {:?}, not {:?}",
                output[at], expected.after[at]
            )));
        }
        Ok(([padded[0]] != guard || padded.last() != guard.last())
            .then(|| "it wrote outside the output".into()))
    }
}
