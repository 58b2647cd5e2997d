//! What a wait says when it has lasted for `SINEW_STALL_WARN`.

use super::Driver;
use crate::coll::TaskId;
use crate::sys;
use sinew_core::engine::Waiting;
use sinew_core::table::Handle;
use sinew_core::tag::Pattern;
use sinew_core::{Context, Nanos, Peer, config};

/// How many near misses are listed.
const LISTED: usize = 5;

/// What a wait is for.
#[derive(Clone, Copy)]
pub(crate) enum Subject {
    /// Something that may rightly never come, such as a client.
    Nothing,
    Operation(Handle),
    Probe(Pattern),
    /// The reader of our stream.
    Reader(Peer),
    Collective(TaskId),
}

#[derive(Default)]
pub(crate) struct Stall {
    since: Option<Nanos>,
}

/// Where an MPI keeps the parts of its envelope in a 64-bit tag. Each is a mask.
#[derive(Clone, Copy, PartialEq)]
pub struct TagLayout {
    /// The sender's rank in the communicator.
    pub rank: u64,
    /// The communicator's id.
    pub communicator: u64,
    /// The program's tag.
    pub tag: u64,
    /// Bits that are set only in the MPI's own messages.
    pub internal: u64,
}

impl TagLayout {
    /// Of a message or a receive, which looks at the bits of `mask`.
    fn describe(self, tag: u64, mask: u64) -> String {
        let part = |bits: u64| (mask & bits != 0).then(|| (tag & bits) >> bits.trailing_zeros());
        let from = part(self.rank).map_or("any rank".into(), |rank| format!("rank {rank}"));
        let with = match part(self.tag) {
            _ if tag & self.internal != 0 => "inside a call of the MPI's".into(),
            Some(tag) => format!("with tag {tag}"),
            None => "with any tag".into(),
        };
        format!("from {from} of communicator {} {with}", part(self.communicator).unwrap_or(0))
    }
}

impl Stall {
    pub fn has_begun(&self) -> bool {
        self.since.is_some()
    }

    /// Whether the wait has now lasted for `limit`. That is said once.
    pub fn is_due(&mut self, limit: Nanos) -> bool {
        let now = sys::roughly_now();
        let is_due = now - *self.since.get_or_insert(now) >= limit;
        if is_due {
            self.since = Some(Nanos::NEVER);
        }
        is_due
    }

    /// As [`Stall::review`], for a wait that is not polled again unless the driver has news.
    pub fn review_and_remind(&mut self, driver: &mut Driver, subject: Subject) {
        self.review(driver, subject);
        if let Some(since) = self.since.filter(|_| !matches!(subject, Subject::Nothing)) {
            // The clock of `review` is coarse.
            let due =
                since + driver.context().settings.duration(&config::STALL_WARN) + Nanos::millis(20);
            driver.remind_at(due);
        }
    }

    #[cold]
    pub fn review(&mut self, driver: &mut Driver, subject: Subject) {
        if self.is_due(driver.context().settings.duration(&config::STALL_WARN))
            && let Some(story) = driver.describe(subject)
        {
            driver.report_stall(&story);
        }
    }
}

impl Driver {
    /// What is being waited for, if there is anything to say.
    pub fn describe(&self, subject: Subject) -> Option<String> {
        match subject {
            Subject::Nothing => None,
            Subject::Operation(handle) => {
                self.engine.waiting(handle).map(|waiting| describe(self, waiting))
            }
            Subject::Probe(pattern) => Some(describe(self, Waiting::Message(pattern))),
            Subject::Reader(peer) => {
                Some(format!("{} to read its stream", self.context().name(peer)))
            }
            Subject::Collective(id) => self.describe_collective(id),
        }
    }

    pub fn report_stall(&self, story: &str) {
        let (log, limit) =
            (&self.context().log, self.context().settings.entry(&config::STALL_WARN));
        log.warn(format_args!("after {limit} a wait is still for {story}"));
    }
}

fn kind(context: Context) -> &'static str {
    match context {
        Context::STREAM => "bytes of a stream",
        Context::PAYLOAD | Context::ACTIVE => "an active message",
        _ => "a message",
    }
}

fn describe(driver: &Driver, waiting: Waiting) -> String {
    let pattern = match waiting {
        Waiting::Message(pattern) => pattern,
        Waiting::Receive(peer, tag) => {
            let which = match driver.tag_layout {
                Some(layout) => layout.describe(tag, u64::MAX),
                None => format!("with tag {tag}"),
            };
            return format!("{} to receive the message {which}", driver.context().name(peer));
        }
        Waiting::Room(peer) => {
            return format!(
                "room on the lane to {}, which takes nothing in",
                driver.context().name(peer)
            );
        }
        Waiting::Answer(peer) => {
            return format!(
                "data or an answer from {}, which must be making progress",
                driver.context().name(peer)
            );
        }
        _ => return "an operation".into(),
    };
    if let Some(layout) = driver.tag_layout.filter(|_| pattern.context() == Context::ENDPOINT) {
        return describe_for_mpi(driver, layout, pattern);
    }
    let tag = match pattern.tag() {
        _ if pattern.context() > Context::ENDPOINT => String::new(),
        (_, 0) => " with any tag".into(),
        (tag, u64::MAX) => format!(" with tag {tag}"),
        (tag, mask) => format!(" with tag {tag:#x} under mask {mask:#x}"),
    };
    let from = pattern.source().map_or("anyone".into(), |peer| driver.context().name(peer));
    // The odd contexts are those of collectives.
    let is_users = |context: Context| context.0.is_multiple_of(2) && context <= Context::ENDPOINT;
    let near: Vec<_> =
        driver.engine.near_misses(pattern).filter(|miss| is_users(miss.0.context)).collect();
    let listed = near.iter().take(LISTED).map(|(envelope, length)| {
        let elsewhere = if envelope.context == pattern.context() {
            ""
        } else {
            ", on another team or an endpoint"
        };
        format!(
            "{length} bytes from {} with tag {}{elsewhere}",
            driver.context().name(envelope.source),
            envelope.tag
        )
    });
    format!("{} from {from}{tag}. {}", kind(pattern.context()), list(near.len(), listed))
}

/// To the engine, every message that the receive does not accept differs in its tag alone.
fn describe_for_mpi(driver: &Driver, layout: TagLayout, pattern: Pattern) -> String {
    let (tag, mask) = pattern.tag();
    let is_near = |other: u64| {
        let parts = [layout.rank, layout.communicator, layout.tag | layout.internal];
        parts.iter().filter(|&&bits| (other ^ tag) & mask & bits != 0).count() == 1
    };
    let near = driver.engine.near_misses(pattern);
    let near = Vec::from_iter(
        near.filter(|miss| miss.0.context == Context::ENDPOINT && is_near(miss.0.tag)),
    );
    let listed = near.iter().take(LISTED).map(|(envelope, length)| {
        format!("{length} bytes {}", layout.describe(envelope.tag, u64::MAX))
    });
    format!("a message {}. {}", layout.describe(tag, mask), list(near.len(), listed))
}

fn list(count: usize, near_misses: impl Iterator<Item = String>) -> String {
    match count {
        0 => "No unexpected message nearly matches".into(),
        _ => format!(
            "Unexpected messages that nearly match ({count}): {}",
            Vec::from_iter(near_misses).join("; ")
        ),
    }
}
