//! Blocking collectives.

use super::Team;
use crate::Result;
use crate::coll::{Order, Plan, Reduction, TaskId};
use crate::memory::Plain;
use sinew_core::coll::{Collective, Shape};
use sinew_core::select::Query;
use std::ops::Range;

/// Every rank of the team must call each of these, and all in the same order. A call whose
/// arguments do not fit together is refused before anything is sent. `blocks` has a range of
/// elements for each rank, in any order and with any gaps; only those that are written to must not
/// overlap. What only the root uses is ignored on other ranks, and may be empty there.
impl Team {
    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.collective(&Plan::barrier(), &[], &mut [])
    }

    /// Returns on the root once every rank has called it.
    pub fn fanin(&self, root: usize) -> Result<()> {
        self.collective(&Plan::fanin(root), &[], &mut [])
    }

    /// Returns once the root has called it.
    pub fn fanout(&self, root: usize) -> Result<()> {
        self.collective(&Plan::fanout(root), &[], &mut [])
    }

    /// Copies the root's `data` to every other rank's.
    pub fn bcast<T: Plain>(&self, root: usize, data: &mut [T]) -> Result<()> {
        self.collective_in_place(&Plan::bcast(root), data)
    }

    /// Combines all ranks' `input`, element by element, into the root's `output`.
    pub fn reduce<T: Plain>(
        &self,
        root: usize,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.collective(&Plan::reduce(root, op), input, output)
    }

    /// Combines all ranks' `input`, element by element, into every rank's `output`. All ranks get
    /// the same bits, and so does every run with the same team and settings.
    ///
    /// ```
    /// let world = sinew::Job::join()?.world();
    /// let mut ranks = [0u32];
    /// world.allreduce(&[1], &mut ranks, sinew::Op::Sum)?;
    /// assert_eq!(ranks[0] as usize, world.size());
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn allreduce<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.collective(&Plan::allreduce(op), input, output)
    }

    /// Puts all ranks' `input` into the root's `output`, in rank order.
    pub fn gather<T: Plain>(&self, root: usize, input: &[T], output: &mut [T]) -> Result<()> {
        self.collective(&Plan::gather(root), input, output)
    }

    /// Puts each rank's `input` into its block of the root's `output`. Only the root uses `blocks`.
    pub fn gatherv<T: Plain>(
        &self,
        root: usize,
        input: &[T],
        output: &mut [T],
        blocks: &[Range<usize>],
    ) -> Result<()> {
        self.collective(&Plan::gatherv(root, blocks), input, output)
    }

    /// Cuts the root's `input` into equal blocks, one for each rank's `output`.
    pub fn scatter<T: Plain>(&self, root: usize, input: &[T], output: &mut [T]) -> Result<()> {
        self.collective(&Plan::scatter(root), input, output)
    }

    /// Fills each rank's `output` with its block of the root's `input`. Only the root uses `blocks`.
    pub fn scatterv<T: Plain>(
        &self,
        root: usize,
        input: &[T],
        blocks: &[Range<usize>],
        output: &mut [T],
    ) -> Result<()> {
        self.collective(&Plan::scatterv(root, blocks), input, output)
    }

    /// Puts all ranks' `input` into every rank's `output`, in rank order.
    pub fn allgather<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.collective(&Plan::allgather(), input, output)
    }

    /// Puts each rank's `input` into its block of every rank's `output`.
    ///
    /// ```
    /// let world = sinew::Job::join()?.world();
    /// // Rank r has r + 1 elements, and its block starts at 100 * r.
    /// let blocks: Vec<_> = (0..world.size()).map(|rank| 100 * rank..101 * rank + 1).collect();
    /// let mut all = vec![0u8; 101 * world.size()];
    /// world.allgatherv(&vec![7; world.rank() + 1], &mut all, &blocks)?;
    /// assert_eq!(all[..2], [7, 0]);
    /// # Ok::<(), sinew::Error>(())
    /// ```
    pub fn allgatherv<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        blocks: &[Range<usize>],
    ) -> Result<()> {
        self.collective(&Plan::allgatherv(blocks), input, output)
    }

    /// Cuts `input` into one equal block for each rank, and fills `output` with the block that
    /// each rank has for this one.
    pub fn alltoall<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.collective(&Plan::alltoall(), input, output)
    }

    /// Sends each rank its block of `input`, and receives each rank's into its block of `output`.
    pub fn alltoallv<T: Plain>(
        &self,
        input: &[T],
        sends: &[Range<usize>],
        output: &mut [T],
        receives: &[Range<usize>],
    ) -> Result<()> {
        self.collective(&Plan::alltoallv(sends, receives), input, output)
    }

    /// Combines all ranks' `input`, and gives each rank one equal block of the result.
    pub fn reduce_scatter<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.collective(&Plan::reduce_scatter(op), input, output)
    }

    /// Combines the blocks that all ranks have in their `input` for this one, into its `output`.
    pub fn reduce_scatterv<T: Plain>(
        &self,
        input: &[T],
        blocks: &[Range<usize>],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.collective(&Plan::reduce_scatterv(blocks, op), input, output)
    }

    /// Combines the `input` of the ranks up to and including this one.
    pub fn scan<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.collective(&Plan::scan(op), input, output)
    }

    /// Combines the `input` of the ranks before this one. Rank 0's `output` is left as it is.
    pub fn exscan<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.collective(&Plan::exscan(op), input, output)
    }

    /// Runs any collective.
    #[inline]
    pub fn collective<T: Plain>(
        &self,
        plan: &Plan<'_, T>,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        // SAFETY: both are borrowed until it has ended.
        unsafe { self.run(Order::new(&plan.0, Some(input), output)) }
    }

    /// Runs any collective on one buffer, as [`Plan`] describes.
    ///
    /// ```
    /// let world = sinew::Job::join()?.world();
    /// let mut mean = [world.rank() as f32];
    /// world.collective_in_place(&sinew::Plan::allreduce(sinew::Op::Average), &mut mean)?;
    /// assert_eq!(mean[0], (world.size() - 1) as f32 / 2.0);
    /// # Ok::<(), sinew::Error>(())
    /// ```
    #[inline]
    pub fn collective_in_place<T: Plain>(&self, plan: &Plan<'_, T>, data: &mut [T]) -> Result<()> {
        // SAFETY: it is borrowed until the collective has ended.
        unsafe { self.run(Order::new(&plan.0, None, data)) }
    }

    /// The provider and the algorithm that a collective would use, such as `p2p knomial`, if each
    /// rank's vector or block had `bytes` bytes. On one node it follows what has been
    /// [measured](crate::Topic::Measured).
    pub fn algorithm(&self, collective: Collective, bytes: usize) -> Result<String> {
        let bytes = bytes.min(usize::MAX / self.size());
        let shape = Shape::new(collective, self.0.rank, self.size() as u32, bytes, 1);
        let algorithm = self.0.group.kept(&self.driver().context, &Query::of(&shape))?.algorithm;
        Ok(format!("{} {}", algorithm.provider().name(), algorithm.name()))
    }

    /// # Safety
    /// The order's buffers must be valid until this returns.
    #[inline(never)]
    unsafe fn run(&self, order: Order<'_>) -> Result<()> {
        let driver = &mut *self.driver();
        // SAFETY: the caller's contract, and it has ended when this returns.
        let id = unsafe { driver.tasks.start(&mut driver.engine, &self.0.group, &order)? };
        driver.finish_collective(id)
    }

    /// # Safety
    /// As [`Tasks::start`](crate::coll::Tasks::start).
    #[inline]
    pub(crate) unsafe fn start(&self, order: Order<'_>) -> Result<TaskId> {
        let driver = &mut *self.driver();
        driver.disarm();
        // SAFETY: the caller's contract.
        unsafe { driver.tasks.start(&mut driver.engine, &self.0.group, &order) }
    }
}
