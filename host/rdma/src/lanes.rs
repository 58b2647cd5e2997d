//! Opens the best lanes on the rails. That is done before addresses are exchanged, so no peer chooses a lane that
//! cannot be had.

use crate::connected::Connected;
use crate::costs;
use crate::devices::{Ports, library};
use crate::queues::SLAB;
use crate::rail::{Health, Rail, explain, mode};
use crate::registration::Method;
use crate::ud::UdLink;
use sinew_base::sys::cards::cards;
use sinew_base::transport::{Description, WorkerContext};
use sinew_core::config::{self, Lanes};
use sinew_core::rc::{self, Skipped};
use sinew_core::route::{Lane, MOST_ON_RC};
use std::sync::Arc;

/// What was found, and what became of each lane.
pub struct CardLanes {
    pub ports: Ports,
    pub health: Arc<Health>,
    /// Every lane of a card, the best first, and why it is not open if it is not.
    pub verdicts: Vec<(Lane, Result<(), String>)>,
}

impl CardLanes {
    /// Opens the UD queue pairs, which all lanes need, and the best lane above it. It gives them if any lane is open.
    pub fn open(context: &Arc<WorkerContext>) -> (CardLanes, Option<(UdLink, Option<Connected>)>) {
        let (settings, ranks) = (&context.settings, context.size.ranks);
        let (allowed, mut ports) = (settings.lanes(), Ports::default());
        if allowed.intersects(Lanes::CARD) {
            ports = Ports::find(settings, &config::NET_DEVICES);
        }
        let health = Health::new(context);
        let lanes = Lane::by_preference(ranks).into_iter().filter(|lane| lane.is_card());
        let Some(first) = ports.rails.first().cloned() else {
            let verdicts = lanes.map(|lane| (lane, Err(ports.why_none()))).collect();
            return (CardLanes { ports, health, verdicts }, None);
        };
        let depth = settings.count(&config::IB_QUEUE_LEN).map_or(SLAB, |depth| depth as u16);
        let direct = first.device.allows_direct();
        let ud_mode = mode(rc::is_ud_direct(allowed, direct.is_ok()));
        let mut ud = UdLink::new(context, &health, &ports.rails, ud_mode, depth).map_err(explain);
        let mut used = ud.as_ref().map_or(1, |ud| ud.rails.len());
        let mut failure = ud.as_ref().err().cloned();
        let (mut best, mut connected, mut verdicts) = (None, None, Vec::new());
        for lane in lanes {
            let verdict = match (rc::skip(lane, allowed, direct.is_ok(), best), &ud) {
                (Some(Skipped::Excluded), _) => {
                    Err(format!("excluded by {}", settings.entry(&config::TLS)))
                }
                (Some(Skipped::NotDirect), _) => {
                    direct.clone().map_err(|why| format!("the mlx5 lanes cannot be used: {why}"))
                }
                (_, Err(why)) => Err(why.clone()),
                (Some(Skipped::Twin), _) => Err("ud_mlx5 does the same with less work".into()),
                (Some(Skipped::Outranked(best)), _) => Err(format!(
                    "{} ranks higher in a job of {ranks}; name this lane in SINEW_TLS to use it",
                    best.name()
                )),
                (None, _) if !lane.is_connected() => Ok(()),
                (None, _) => {
                    let opened =
                        Connected::new(context, &health, lane, &ports.rails[..used], depth);
                    // Not every card has DC, and that needs no health.
                    let fault = opened.as_ref().err().filter(|it| it.code != libc::EOPNOTSUPP);
                    failure = failure.or(fault.copied().map(explain));
                    opened.map(|opened| connected = Some(opened)).map_err(explain)
                }
            };
            best = best.or(verdict.is_ok().then_some(lane));
            verdicts.push((lane, verdict));
        }
        if let (Some(connected), Ok(ud)) = (&connected, &mut ud) {
            used = connected.rails.len();
            ud.rails.truncate(used);
        }
        let left_out = |rail: Arc<Rail>| (rail.name.clone(), "its queues could not be made".into());
        ports.unused.extend(ports.rails.drain(used..).map(left_out));
        let wanted = verdicts.iter().find(|(lane, _)| allowed.contains(lane.flags()));
        let refusal = wanted.and_then(|wanted| wanted.1.clone().err()).filter(|_| best.is_none());
        ports.problem = failure.or(refusal).map(|why| format!("{}: {why}", first.name));
        (CardLanes { ports, health, verdicts }, best.and(ud.ok()).map(|ud| (ud, connected)))
    }

    /// The lanes that are open, the best first.
    pub fn opened(&self) -> impl Iterator<Item = Lane> + Clone {
        self.verdicts.iter().filter(|(_, verdict)| verdict.is_ok()).map(|(lane, _)| *lane)
    }

    pub fn describe(&self, description: &mut Description<'_>) {
        let Ports { rails, unused, .. } = &self.ports;
        let names = Vec::from_iter(rails.iter().map(|rail| rail.name.as_str())).join(", ");
        for &(lane, ref verdict) in &self.verdicts {
            let jobs =
                |size| format!("preferred between nodes in jobs of {size} {MOST_ON_RC} ranks");
            let role = match lane {
                Lane::DcMlx5 => jobs("over"),
                _ if lane.is_connected() => jobs("up to"),
                _ => "used where neither RC nor DC is".into(),
            };
            let device = if verdict.is_ok() { &names } else { "-" };
            description.lane(lane, device, verdict.clone().and(Ok(role)));
        }
        for lane in self.opened() {
            let context = description.context;
            description.protocols(lane, |kind| costs::table(context, rails, lane, kind));
        }
        for rail in rails {
            description.row("rdma", &rail.name, Ok(rail.describe()));
        }
        if let Some(lane) = self.opened().find(|lane| lane.is_connected()) {
            let context = description.context;
            let method = Method::choose(context, rails, lane).describe(context, rails.len());
            description.row("rdma", "registration", Ok(method));
        }
        for (name, why) in unused {
            description.row("rdma", name, Err(why.clone()));
        }
        if cards().is_empty() {
            let fix = "no device is in /sys/class/infiniband; if there is a card, load its driver and ib_uverbs";
            description.row("rdma", "-", Err(fix.into()));
            if let Err(why) = library() {
                description.row("rdma", "libibverbs", Err(why));
            }
        }
    }
}
