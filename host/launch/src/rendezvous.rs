//! Where a rank looks for its parent, so that the job's ranks come to be one [tree](sinew_core::join) under rank 0.

use crate::key::Key;
use crate::parent::{Call, Parent};
use crate::root;
use crate::round::Round;
use crate::socket::{listen, resolve};
use crate::torch::TorchStore;
use sinew_base::settings::Settings;
use sinew_base::sys::accept;
use sinew_base::{AddressTable, Error, Result};
use sinew_core::{Nanos, config, join};
use socket2::Socket;
use std::io::{self, ErrorKind};
use std::time::Duration;

pub struct Rendezvous {
    /// Where rank 0 listens, as `host:port` or `@name`: the same for all ranks, or else its addresses, the best first.
    pub roots: Vec<String>,
    pub key: Key,
    /// If there is one, rank 0 posts its address there, and so may take any port.
    store: Option<TorchStore>,
    /// Where the leaders of this node and of its ancestors listen, if the launcher has listed the hosts.
    pub branch: Option<Branch>,
}

/// One place in a tree whose listeners are known in advance.
pub struct Branch {
    /// `None` if it has no children.
    own: Option<String>,
    /// From its parent up, without the root.
    ancestors: Vec<String>,
}

impl Branch {
    /// `listener` names those of all `count` places.
    pub fn new(place: u32, count: u32, listener: impl Fn(u32) -> Option<String>) -> Branch {
        let own = Some(place).filter(|_| place > 0 && join::has_children(place, count));
        let ancestors = join::ancestors(place).filter(|&above| above > 0);
        Branch { own: own.and_then(&listener), ancestors: ancestors.filter_map(listener).collect() }
    }
}

/// How a rank's calls have gone so far.
struct Search<'a> {
    call: Call<'a>,
    /// Those at which callers wait for it to find a parent.
    listeners: Vec<Socket>,
    failure: io::Error,
}

impl Search<'_> {
    /// Tries each address that `name` stands for. `Ok(None)` if one of them has another key.
    fn try_at(&mut self, name: &str) -> Result<Option<Parent>, ErrorKind> {
        let mut has_other_key = false;
        for address in resolve(name).map_err(|error| self.failure = error).unwrap_or_default() {
            match self.call.attach(&address) {
                Ok(None) => has_other_key = true,
                Ok(parent) => return Ok(parent),
                Err(error) => self.failure = error,
            }
            if !has_other_key && self.failure.kind() == ErrorKind::TimedOut {
                self.call.patience = self.call.patience.saturating_mul(2);
            }
        }
        if has_other_key { Ok(None) } else { Err(self.failure.kind()) }
    }
}

impl Rendezvous {
    /// At `root`, unless `SINEW_ROOT` gives another. `job` tells this job from the user's others.
    pub fn new(
        root: &str,
        job: &str,
        store: Option<TorchStore>,
        settings: &Settings,
    ) -> Result<Self> {
        let root = settings.text(&config::ROOT).unwrap_or(root);
        // A host's name may come into being after we do, but a missing port will not.
        if root.rsplit_once(':').is_none_or(|parts| parts.1.parse::<u16>().is_err()) {
            let refuse = |error| format!("{error}; expected host:port or @name");
            resolve(root).map_err(|error| settings.entry(&config::ROOT).refuse(refuse(error)))?;
        }
        let key = Key::find(settings, job, root.starts_with('@'))?;
        Ok(Rendezvous { store, ..Rendezvous::at(vec![root.into()], key) })
    }

    pub fn at(roots: Vec<String>, key: Key) -> Rendezvous {
        Rendezvous { roots, key, store: None, branch: None }
    }

    pub fn exchange(&mut self, round: &Round<'_>) -> Result<AddressTable> {
        if round.rank != 0 {
            return self.attend(round);
        }
        let mut root = self.roots[0].clone();
        let mut listeners = Vec::from_iter(self.listen_on_node(round));
        let listener = listen(&root)
            .map_err(|error| Error::system(format!("listen on SINEW_ROOT={root}"), error))?;
        if let (Some(host), Some(bound)) =
            (root.strip_suffix(":0"), accept::local_address(&listener))
        {
            root = format!("{host}:{}", bound.port());
        }
        if let Some(store) = &mut self.store {
            store.post_root(&self.key, &root)?;
        }
        listeners.push(listener);
        root::host(listeners, &root, &self.key, round)
    }

    /// Whether all ranks are on this machine.
    fn is_local(&self) -> bool {
        self.roots.first().is_some_and(|root| root.starts_with('@'))
    }

    /// A name on this machine that only this job's ranks can work out.
    fn name(&self, role: &str) -> String {
        let job = match &self.store {
            Some(store) => &store.address,
            None if self.key.is_for_one_job => "",
            None => &self.roots[0],
        };
        format!("@sinew-{}", self.key.name(&format!("{job}\0{role}")))
    }

    fn name_on_node(&self, role: &str, round: &Round<'_>) -> String {
        self.name(&format!("{role}\0{}", round.settings.text(&config::NODE).unwrap_or_default()))
    }

    /// Rank 0 leads its own node. Without this listener, another rank there does.
    pub fn listen_on_node(&self, round: &Round<'_>) -> Option<Socket> {
        if self.is_local() { None } else { listen(&self.name_on_node("root", round)).ok() }
    }

    /// Calls until rank 0's answer comes. Whoever has another key may be another process, which will go away.
    fn attend(&mut self, round: &Round<'_>) -> Result<AddressTable> {
        if self.is_local() {
            let listener = |rank: u32| Some(self.name(&rank.to_string()));
            self.branch = Some(Branch::new(round.rank, round.size, listener));
        }
        let (key, patience) = (&self.key.clone(), Duration::from_secs(2));
        let (call, failure) =
            (Call { key, round, patience, relays: false }, ErrorKind::TimedOut.into());
        let mut search = Search { call, listeners: Vec::new(), failure };
        let (mut pause, mut other_key) = (Duration::from_micros(200), None);
        while !round.time_left().is_zero() {
            match self.find_parent(&mut search)? {
                Ok(parent) => match parent.serve(std::mem::take(&mut search.listeners), key, round)
                {
                    Ok(outcome) => return outcome,
                    Err(error) => search.failure = error,
                },
                Err(Some(place)) if other_key.is_none() => round
                    .log
                    .warn(other_key.insert(format!(
                    "the rank 0 at {place} has another key than rank {}, or is of another job; {}",
                    round.rank,
                    key.advice()
                ))),
                Err(_) => {}
            }
            std::thread::sleep(pause);
            let longest = if other_key.is_some() || self.store.is_some() { 250 } else { 20 };
            pause = (pause * 2).min(Duration::from_millis(longest));
        }
        let what = match self.store {
            Some(_) => "reach torchrun's store, or answer at the address that it posted,".into(),
            None => format!("answer at {}", self.roots.join(" or ")),
        };
        let (timeout, failure) = (round.settings.entry(&config::TIMEOUT), search.failure);
        Err(Error::Join(other_key.unwrap_or(format!(
            "rank 0 did not {what} within {timeout} ({failure}); check that it started, or raise the time-out"
        ))))
    }

    /// Tries once. If it finds none, it gives the place of a rank 0 with another key, if there is one.
    fn find_parent(&mut self, search: &mut Search<'_>) -> Result<Result<Parent, Option<String>>> {
        let (round, was_listening) = (search.call.round, !search.listeners.is_empty());
        search.call.relays = join::needs_relays(round.size) && !self.is_local();
        if !self.is_local() {
            if let Ok(Some(parent)) = search.try_at(&self.name_on_node("root", round)) {
                return Ok(Ok(parent));
            }
            // The first to take this name leads the node. If a stranger has it, each rank leads itself.
            let leader = self.name_on_node("leader", round);
            match (!was_listening).then(|| listen(&leader)) {
                Some(Ok(listener)) => search.listeners.push(listener),
                Some(Err(error)) if error.kind() == ErrorKind::AddrInUse => match search
                    .try_at(&leader)
                {
                    Ok(Some(parent)) => return Ok(Ok(parent)),
                    Ok(None) | Err(ErrorKind::PermissionDenied | ErrorKind::InvalidData) => {}
                    Err(_) if round.start.elapsed() < round.patience / 4 => return Ok(Err(None)),
                    Err(_) => {}
                },
                _ => {}
            }
        }
        if let Some(Branch { own, ancestors }) = &self.branch {
            search.call.relays = false;
            if !was_listening {
                search.listeners.extend(own.as_deref().and_then(|own| listen(own).ok()));
            }
            let [waited, timeout] =
                [round.start.elapsed(), round.patience].map(|it| Nanos(it.as_nanos() as u64));
            let due = join::ancestors_due(waited, timeout);
            let parent = ancestors.iter().take(due).find_map(|it| search.try_at(it).ok()?);
            if parent.is_some() || due <= ancestors.len() {
                return Ok(parent.ok_or(None));
            }
        }
        let (roots, mut other_key) = match &mut self.store {
            Some(store) => {
                let (root, has_other_key) = store.find_root(&self.key)?;
                (Vec::from_iter(root), has_other_key.then(|| "torchrun's store".into()))
            }
            None => (self.roots.clone(), None),
        };
        for root in roots {
            match search.try_at(&root) {
                Ok(Some(parent)) => return Ok(Ok(parent)),
                Ok(None) => other_key = Some(root),
                Err(_) => {}
            }
        }
        Ok(Err(other_key))
    }
}
