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

impl Stall {
    /// As [`Stall::review`], for a wait that is not polled again unless the driver has news.
    pub fn review_and_remind(&mut self, driver: &mut Driver, subject: Subject) {
        self.review(driver, subject);
        if let Some(since) = self.since.filter(|_| !matches!(subject, Subject::Nothing)) {
            // The clock of `review` is coarse.
            let due =
                since + driver.site().settings.duration(&config::STALL_WARN) + Nanos::millis(20);
            driver.remind_at(due);
        }
    }

    #[cold]
    pub fn review(&mut self, driver: &mut Driver, subject: Subject) {
        let (now, site) = (sys::roughly_now(), driver.site());
        if now - *self.since.get_or_insert(now) < site.settings.duration(&config::STALL_WARN) {
            return;
        }
        self.since = Some(Nanos::NEVER);
        let story = match subject {
            Subject::Nothing => None,
            Subject::Operation(handle) => {
                driver.engine.waiting(handle).map(|waiting| describe(driver, waiting))
            }
            Subject::Probe(pattern) => Some(describe(driver, Waiting::Message(pattern))),
            Subject::Reader(peer) => Some(format!("{} to read its stream", site.name(peer))),
            Subject::Collective(id) => driver.describe_collective(id),
        };
        story.inspect(|story| {
            site.log.warn(format_args!(
                "after {} a wait is still for {story}",
                site.settings.entry(&config::STALL_WARN)
            ))
        });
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
    let site = driver.site();
    let pattern = match waiting {
        Waiting::Message(pattern) => pattern,
        Waiting::Receive(peer, tag) => {
            return format!("{} to receive the message with tag {tag}", site.name(peer));
        }
        Waiting::Room(peer) => {
            return format!("room on the lane to {}, which takes nothing in", site.name(peer));
        }
        Waiting::Answer(peer) => {
            return format!(
                "data or an answer from {}, which must be making progress",
                site.name(peer)
            );
        }
        _ => return "an operation".into(),
    };
    let tag = match pattern.tag() {
        _ if pattern.context() > Context::ENDPOINT => String::new(),
        (_, 0) => " with any tag".into(),
        (tag, u64::MAX) => format!(" with tag {tag}"),
        (tag, mask) => format!(" with tag {tag:#x} under mask {mask:#x}"),
    };
    let from = pattern.source().map_or("anyone".into(), |peer| site.name(peer));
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
            site.name(envelope.source),
            envelope.tag
        )
    });
    let near = match near.len() {
        0 => "No unexpected message nearly matches".into(),
        count => format!(
            "Unexpected messages that nearly match ({count}): {}",
            Vec::from_iter(listed).join("; ")
        ),
    };
    format!("{} from {from}{tag}. {near}", kind(pattern.context()))
}
