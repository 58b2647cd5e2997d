//! Keeps the tasks that cannot move out of the polls, so that a poll costs the same however many wait.
//!
//! A task of messages is parked until the engine reports that its transfers have ended. One in a
//! provider's queue is parked until the task before it ends.

use super::{Task, TaskId, Tasks};
use crate::runtime::Engine;
use sinew_core::table::Handle;
use std::collections::HashMap;
use std::rc::Rc;

/// Up to this many tasks are all polled, which is quicker than parking them.
pub(super) const MOST_POLLED: usize = 8;

/// A place in the queue of one provider of one team.
#[derive(PartialEq, Eq, Hash)]
struct Place {
    /// The address of the group, which the queue's tasks keep alive.
    team: usize,
    provider: u8,
    ticket: u64,
}

#[derive(Default)]
pub(super) struct Parked {
    /// The owner of each transfer that the engine will report.
    by_transfer: HashMap<Handle, TaskId>,
    by_place: HashMap<Place, u32>,
}

impl Parked {
    #[inline]
    pub fn expects_reports(&self) -> bool {
        !self.by_transfer.is_empty()
    }
}

impl Task {
    fn place(&self) -> Option<Place> {
        Some(Place {
            team: Rc::as_ptr(self.group.as_ref()?).addr(),
            provider: self.call.algorithm.provider() as u8,
            ticket: self.ticket?,
        })
    }

    /// Whether its provider is serving its ticket.
    fn has_turn(&self) -> bool {
        match self.group.as_ref().and_then(|group| group.shared_segment()) {
            Some(shared) => self.ticket == Some(shared.borrow().turns.serving),
            None => self.offload().is_some(),
        }
    }
}

impl Tasks {
    /// Returns `false` if the task must be polled.
    #[inline(never)]
    pub(super) fn park(&mut self, engine: &mut Engine, index: u32) -> bool {
        let task = &mut self.all[index as usize];
        if task.agreement.is_some() {
            return false;
        }
        if let Some(place) = task.place() {
            if task.has_turn() {
                return false;
            }
            self.parked.by_place.insert(place, index);
            return true;
        }
        if !task.on_messages.pending().all(|transfer| engine.is_pending(transfer)) {
            return false;
        }
        for transfer in task.on_messages.pending() {
            engine.track(transfer);
            self.parked.by_transfer.insert(transfer, TaskId { index, serial: task.serial });
            task.awaits_report = true;
        }
        task.awaits_report
    }

    /// Polls a task of messages again, if it is parked.
    pub(super) fn unpark(&mut self, index: u32) {
        if std::mem::take(&mut self.task(index).awaits_report) {
            self.polled.push(index);
        }
    }

    /// Hands the transfers that have ended to their tasks.
    #[inline(never)]
    pub(super) fn take_reports(&mut self, engine: &mut Engine) {
        while let Some((transfer, completion)) = engine.next_tracked() {
            // A task that has failed does not wait for its receives, and may be gone.
            if let Some(id) = self.parked.by_transfer.remove(&transfer)
                && let Some(task) = self.find(id)
                && task.on_messages.deliver(engine, &task.call, transfer, completion)
            {
                self.unpark(id.index);
            }
        }
    }

    /// Polls the task that was queued behind one that has ended.
    #[inline]
    pub(super) fn pass_turn(&mut self, index: u32) {
        if !self.parked.by_place.is_empty()
            && let Some(place) = self.task(index).place()
        {
            let next = Place { ticket: place.ticket + 1, ..place };
            self.polled.extend(self.parked.by_place.remove(&next));
        }
    }
}
