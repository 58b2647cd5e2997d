//! Finds the RDMA ports, and opens the best lanes on them. That is done before addresses are exchanged, so
//! that a lane which cannot be had is one that no peer chooses.

use super::connected::Connected;
use super::datagrams::Queues;
use super::{Rail, explain};
use sinew_base::settings::Settings;
pub use sinew_base::sys::cards::{cards, interfaces, ports};
use sinew_base::sys::machine;
use sinew_core::config::{self, Lanes, List, Setting};
use sinew_core::rc::RAILS;
use sinew_core::route::Lane;
use sinew_core::wire::CardAddress;
use sinew_hw::verbs::{Device, Library, Mode};
use std::sync::{Arc, OnceLock};

const INSTALL: &str =
    "install libibverbs and its providers (libibverbs1 and ibverbs-providers, or rdma-core)";

/// What was found, and what became of each lane.
#[derive(Clone, Default)]
pub struct Survey {
    /// The first carries all but the stripes of large messages.
    pub rails: Vec<Arc<Rail>>,
    /// Each port, card or library that is not used, and why.
    pub passed_over: Vec<(String, String)>,
    /// Each lane that was considered, and why it is not open, if it is not.
    pub lanes: Vec<(Lane, Result<(), String>)>,
    /// Why a card that is here and allowed is not used as it should be.
    pub trouble: Option<String>,
    pub address: CardAddress,
}

/// The queues of the lanes that are open.
pub struct Hardware {
    pub(super) datagrams: Queues,
    pub(super) connected: Option<Connected>,
}

pub fn library() -> Result<&'static Library, String> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    let load = || {
        let library = Library::load().map_err(|why| format!("{why}; {INSTALL}"))?;
        // An older kernel could leave a forked child with a pinned page, and us with a copy.
        if machine::kernel_version() < [5, 12] && !library.withhold_from_children() {
            return Err(
                "before Linux 5.12 a fork would corrupt transfers, and another library has \
                        registered memory too early to prevent that; set RDMAV_FORK_SAFE=1"
                    .into(),
            );
        }
        Ok(library)
    };
    LIBRARY.get_or_init(load).as_ref().map_err(String::clone)
}

fn open_device(name: &str) -> Result<Arc<Device>, String> {
    let device = Device::open(library()?, name).map_err(|error| match error.code {
        libc::ENODEV => format!("libibverbs does not list it; {INSTALL}, load ib_uverbs, and in a container pass /dev/infiniband through"),
        // The library tries a second way to the file, and reports how that went.
        _ if error.step == "open the device" && error.code != libc::ENOMEM => {
            format!("{}; let this user read and write /dev/infiniband/uverbs*", explain(error))
        }
        _ => explain(error),
    })?;
    device
        .limits()
        .is_infiniband
        .then_some(device)
        .ok_or_else(|| "it is neither InfiniBand nor RoCE; use it as a network interface".into())
}

impl Survey {
    /// The best port that the first of `lists` which is set allows, opened anew so that the lanes'
    /// thread never posts on the same device. Fails with what this rank lacks.
    pub fn rail(settings: &Settings, lists: &[&'static Setting]) -> Result<Arc<Rail>, String> {
        let (mut survey, list) =
            (Survey::default(), lists.iter().find(|list| settings.text(list).is_some()));
        survey.find_rails(settings, list.unwrap_or(&&config::NET_DEVICES));
        survey
            .rails
            .first()
            .cloned()
            .ok_or_else(|| format!("has no RDMA port to use: {}", survey.why_unused()))
    }

    fn find_rails(&mut self, settings: &Settings, list: &'static Setting) {
        let entry = settings.entry(list);
        let list = List::new(&entry.text);
        // A card's name stands for all its ports.
        let allows = |card: &str, port: &str| {
            if list.excludes {
                list.allows(card) && list.allows(port)
            } else {
                list.allows(card) || list.allows(port)
            }
        };
        let mut troubles = Vec::new();
        for card in cards() {
            let is_wanted = ports(&card).any(|number| allows(&card, &format!("{card}:{number}")));
            let device = match is_wanted.then(|| open_device(&card)) {
                Some(Ok(device)) => device,
                Some(Err(why)) => {
                    troubles.push((card, why));
                    continue;
                }
                None => {
                    self.passed_over.push((card, format!("excluded by {entry}")));
                    continue;
                }
            };
            for (number, name) in
                (1..=device.limits().ports).map(|number| (number, format!("{card}:{number}")))
            {
                match allows(&card, &name)
                    .then(|| Rail::new(name.clone(), &device, number, settings))
                {
                    Some(Ok(rail)) => self.rails.push(Arc::new(rail)),
                    Some(Err(why)) => troubles.push((name, why)),
                    None => self.passed_over.push((name, format!("excluded by {entry}"))),
                }
            }
        }
        self.trouble = troubles
            .first()
            .filter(|_| self.rails.is_empty())
            .map(|(name, why)| format!("{name}: {why}"));
        self.passed_over.extend(troubles);

        self.rails
            .sort_by_key(|rail| (std::cmp::Reverse(rail.port.bandwidth), rail.port.is_ethernet));
        let (most, mut kept) =
            (settings.count(&config::IB_RAILS).unwrap_or(2) as usize, Vec::<Arc<Rail>>::new());
        for rail in std::mem::take(&mut self.rails) {
            let why = match kept.first() {
                Some(_) if kept.len() == most.min(RAILS) => {
                    format!("faster or earlier ports fill {}", settings.entry(&config::IB_RAILS))
                }
                Some(first) if first.port.is_ethernet != rail.port.is_ethernet => {
                    format!("it is on another kind of network than {}", first.name)
                }
                _ => {
                    kept.push(rail);
                    continue;
                }
            };
            self.passed_over.push((rail.name.clone(), why));
        }
        self.rails = kept;
    }

    /// Opens a UD queue pair, which all lanes need, and the best lane above it for a job of `ranks`.
    pub fn open(settings: &Settings, ranks: usize) -> (Survey, Option<Hardware>) {
        let (mut survey, allowed) = (Survey::default(), settings.lanes());
        if allowed.intersects(Lanes::CARD) {
            survey.find_rails(settings, &config::NET_DEVICES);
        }
        let Some(first) = survey.rails.first().cloned() else { return (survey, None) };
        let (direct, depth) = (
            first.device.allows_direct(),
            settings.count(&config::IB_QUEUE_LEN).unwrap_or(256) as u16,
        );
        // Where UD is only for setting up, it posts as the lane above it does.
        let wanted =
            if allowed.intersects(Lanes::UD) { Lanes::UD_MLX5 } else { Lanes::RC_MLX5 | Lanes::DC };
        let mode =
            if allowed.intersects(wanted) && direct.is_ok() { Mode::Direct } else { Mode::Verbs };
        let mut hardware = Queues::new(&first, mode, depth)
            .map(|datagrams| Hardware { datagrams, connected: None })
            .map_err(explain);
        let (mut opened, mut failure) = (Lanes::empty(), hardware.as_ref().err().cloned());
        let mut best = None::<Lane>;
        for lane in Lane::by_preference(ranks).into_iter().filter(|lane| lane.is_card()) {
            let verdict = match (&mut hardware, &direct, best) {
                _ if !allowed.contains(lane.flags()) => {
                    Err(format!("excluded by {}", settings.entry(&config::TLS)))
                }
                (_, Err(why), _) if crate::mode(lane) == Mode::Direct => {
                    Err(format!("the mlx5 lanes cannot be used: {why}"))
                }
                (Err(why), ..) => Err(why.clone()),
                _ if !lane.is_connected() && crate::mode(lane) == mode => Ok(()),
                _ if !lane.is_connected() => Err("ud_mlx5 does the same with less work".into()),
                (_, _, Some(best)) => Err(format!(
                    "{} ranks higher in a job of {ranks}; name this lane in SINEW_TLS to use it",
                    best.name()
                )),
                (Ok(hardware), ..) => {
                    let connected = Connected::new(lane, &survey.rails, depth);
                    // Not every card has DC, and that is nobody's fault.
                    let fault =
                        connected.as_ref().err().filter(|error| error.code != libc::EOPNOTSUPP);
                    failure = failure.or(fault.map(|&error| explain(error)));
                    connected.map(|connected| hardware.connected = Some(connected)).map_err(explain)
                }
            };
            if verdict.is_ok() {
                (opened, best) = (opened | lane.flags(), best.or(Some(lane)));
            }
            survey.lanes.push((lane, verdict));
        }
        let hardware = hardware.ok().filter(|_| best.is_some());
        let striped = hardware
            .as_ref()
            .and_then(|hardware| hardware.connected.as_ref())
            .map_or(1, Connected::rails);
        let why = if best.is_some_and(Lane::is_connected) {
            "its queues could not be made"
        } else {
            "only RC and DC use more than one port"
        };
        survey
            .passed_over
            .extend(survey.rails.drain(striped..).map(|rail| (rail.name.clone(), why.into())));
        let refusal = || {
            survey
                .lanes
                .iter()
                .find(|(lane, _)| allowed.contains(lane.flags()))
                .and_then(|(_, verdict)| verdict.clone().err())
        };
        survey.trouble = failure
            .or_else(|| refusal().filter(|_| best.is_none()))
            .map(|why| format!("{}: {why}", first.name));
        if let Some(hardware) = &hardware {
            let (qp, lanes) = (hardware.datagrams.number().into(), opened.bits().into());
            survey.address = CardAddress { port: first.address, rails: striped as u8, lanes, qp };
        }
        (survey, hardware)
    }

    /// Why `lane` is not open.
    pub fn why_not(&self, lane: Lane) -> String {
        let considered = self
            .lanes
            .iter()
            .find(|considered| considered.0 == lane)
            .and_then(|considered| considered.1.clone().err());
        considered.unwrap_or_else(|| self.why_unused())
    }

    fn why_unused(&self) -> String {
        let passed = || self.passed_over.first().map(|(name, why)| format!("{name}: {why}"));
        self.trouble
            .clone()
            .or_else(passed)
            .unwrap_or_else(|| "this machine has no RDMA device".into())
    }
}
