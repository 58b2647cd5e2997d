//! What the transports say of themselves, for `sinew info`.

use super::WorkerContext;
use super::devices::Device;
use sinew_core::config;
use sinew_core::memory::Kind;
use sinew_core::proto::Table;
use sinew_core::route::{Lane, MOST_ON_TCP};
use std::sync::Arc;

/// What a device is used for, or why it is not.
type Verdict = Result<String, String>;

pub struct Description<'a> {
    pub context: &'a Arc<WorkerContext>,
    /// Each lane and device.
    pub rows: Vec<(&'static str, String, Verdict)>,
    /// Each lane and kind of memory.
    pub tables: Vec<(&'static str, &'static str, Table)>,
}

impl Description<'_> {
    pub fn row(&mut self, lane: &'static str, device: &str, verdict: Verdict) {
        self.rows.push((lane, device.into(), verdict));
    }

    /// A row for a lane. If `SINEW_TLS` excludes the lane, the row says that instead.
    pub fn lane(&mut self, lane: Lane, device: &str, verdict: Verdict) {
        self.row(lane.name(), device, self.if_allowed(lane, verdict));
    }

    fn if_allowed(&self, lane: Lane, verdict: Verdict) -> Verdict {
        let (allowed, tls) =
            (self.context.settings.lanes(), self.context.settings.entry(&config::TLS));
        if allowed.intersects(lane.flags()) { verdict } else { Err(format!("excluded by {tls}")) }
    }

    /// A row for each IP address. The lane is preferred in jobs of `up to` or `over` a certain size.
    pub fn interfaces(&mut self, lane: Lane, size: &str) {
        let usual =
            format!("without RDMA, preferred between nodes in jobs of {size} {MOST_ON_TCP} ranks");
        for Device { found, last_resort, ruled_out, .. } in &self.context.devices {
            let role = match last_resort {
                _ if found.is_loopback => "only for peers on this host",
                true => "a bridge or tunnel, tried only if nothing else answers",
                false => &usual,
            };
            let verdict = self.if_allowed(lane, ruled_out.clone().map_or(Ok(role.into()), Err));
            let at = |text| format!("{}/{}, MTU {}: {text}", found.ip, found.prefix, found.mtu);
            self.row(lane.name(), &found.name, verdict.map(at).map_err(at));
        }
    }

    /// The lane's protocols, once if they cost the same for each kind of memory.
    pub fn protocols(&mut self, lane: Lane, table: impl Fn(Kind) -> Table) {
        let (name, [ordinary, shared]) = (lane.name(), Kind::ALL.map(table));
        match ordinary.profile() == shared.profile() {
            true => self.tables.push((name, "any", ordinary)),
            false => self.tables.extend([(name, "ordinary", ordinary), (name, "Buffer", shared)]),
        }
    }
}
