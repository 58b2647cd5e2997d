//! Operations that every rank of a team calls.

use super::Team;
use crate::data::{self, Element, Plain};
use crate::{Error, Result};
use sinew_core::Context;
use sinew_core::coll::{self, Buffers, Call, Collective, Failure, Kernel, Op, Run, Shape};
use sinew_core::memory::{ReceiveBuffer, SendBuffer};

impl Team {
    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.collective::<u8>(Collective::Barrier, self.shape::<u8>(0), &[], &mut [], None)
    }

    /// Copies the root's `data` to every other rank's.
    pub fn bcast<T: Plain>(&self, root: usize, data: &mut [T]) -> Result<()> {
        self.peer(root)?;
        let mut shape = self.shape::<T>(data.len());
        shape.root = root as u32;
        self.collective(Collective::Bcast, shape, &[], data, None)
    }

    /// Combines all ranks' `input`, element by element, into every rank's `output`. All ranks get
    /// the same bits.
    ///
    /// ```
    /// let world = sinew::Job::join()?.world();
    /// let mut ranks = [0u32];
    /// world.allreduce(&[1], &mut ranks, sinew::Op::Sum)?;
    /// assert_eq!(ranks[0] as usize, world.size());
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn allreduce<T: Element>(&self, input: &[T], output: &mut [T], op: Op) -> Result<()> {
        require("allreduce", "output", output.len(), Some(input.len()), "as many as the input")?;
        self.collective(
            Collective::Allreduce,
            self.shape::<T>(input.len()),
            input,
            output,
            Some(T::DATATYPE.kernel(op)),
        )
    }

    /// Puts all ranks' `input` into every rank's `output`, in rank order.
    pub fn allgather<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        require(
            "allgather",
            "output",
            output.len(),
            input.len().checked_mul(self.size()),
            "one input for each rank",
        )?;
        self.collective(Collective::Allgather, self.shape::<T>(input.len()), input, output, None)
    }

    /// Cuts `input` into one equal block for each rank, and fills `output` with the block that
    /// each rank has for this one.
    pub fn alltoall<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        require(
            "alltoall",
            "input",
            input.len(),
            input.len().checked_next_multiple_of(self.size()),
            "an equal block for each rank",
        )?;
        require("alltoall", "output", output.len(), Some(input.len()), "as many as the input")?;
        self.collective(
            Collective::Alltoall,
            self.shape::<T>(input.len() / self.size()),
            input,
            output,
            None,
        )
    }

    /// The provider and the algorithm that a collective of `bytes` bytes from each rank would use,
    /// such as `p2p knomial`.
    pub fn algorithm(&self, collective: Collective, bytes: usize) -> Result<String> {
        Ok(format!(
            "p2p {}",
            coll::choose(collective, &self.shape::<u8>(bytes), self.0.crowded).name()
        ))
    }

    #[inline]
    fn shape<T>(&self, count: usize) -> Shape {
        Shape::new(self.0.rank, self.0.size, count, size_of::<T>())
    }

    #[inline]
    fn collective<T: Plain>(
        &self,
        collective: Collective,
        shape: Shape,
        input: &[T],
        output: &mut [T],
        kernel: Option<Kernel>,
    ) -> Result<()> {
        // SAFETY: both are borrowed until the run has ended.
        let (input, output) = unsafe { (data::source(input), data::sink(output)) };
        self.run(collective, shape, input, output, kernel)
    }

    fn run(
        &self,
        collective: Collective,
        shape: Shape,
        input: SendBuffer,
        output: ReceiveBuffer,
        kernel: Option<Kernel>,
    ) -> Result<()> {
        let mut worker = self.worker();
        let algorithm = coll::choose(collective, &shape, self.0.crowded);
        // Without room the run fails, and tells the other ranks so.
        let _ = worker.scratch.try_reserve(algorithm.scratch(&shape));
        // SAFETY: nothing else uses the worker's scratch during the run, and a schedule writes
        // each byte of it before reading it.
        let scratch =
            unsafe { ReceiveBuffer::new(worker.scratch.as_mut_ptr(), worker.scratch.capacity()) };
        let sequence = self.0.sequence.replace(self.0.sequence.get().wrapping_add(1));
        let context = Context(self.0.context.0 + 1);
        let mut call =
            Call::new(algorithm, shape, Buffers { input, output, scratch }, context, sequence)
                .reducing(kernel);
        call.members = &self.0.members;
        let mut run = Run::default();
        worker.wait(|engine| run.advance(engine, &call), |_| None).map_err(|failure| match failure {
            Failure::Lost(peer, fault) => worker.lost(peer, fault),
            Failure::NoRoom(peer) => Error::system(format!("finish {} on rank {peer}", collective.name()), rustix::io::Errno::NOMEM),
            Failure::Mismatch(peer) => Error::Mismatch(format!(
                "{}: rank {peer} sent a length that another rank did not expect; every rank must make the same call with the same count",
                collective.name()
            )),
            other => Error::Mismatch(other.to_string()),
        })
    }
}

#[inline]
fn require(call: &str, buffer: &str, has: usize, needs: Option<usize>, why: &str) -> Result<()> {
    if needs == Some(has) {
        return Ok(());
    }
    let needs = needs.unwrap_or(usize::MAX);
    Err(Error::Argument(format!(
        "{call}: the {buffer} has {has} elements, but needs {needs}: {why}"
    )))
}
