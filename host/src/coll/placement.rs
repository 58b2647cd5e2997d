//! Where a team's ranks are. Teams that share their list of members share these tables too.

use crate::transport::WorkerContext;
use sinew_core::Peer;
use sinew_core::coll::{Hierarchy, Nodes};
use sinew_core::select::Layout;
use std::collections::HashMap;
use std::rc::{Rc, Weak};

#[derive(Default)]
pub(super) struct Placement {
    /// Without the providers that have to be set up.
    pub layout: Layout,
    pub nodes: Vec<u32>,
    pub hierarchy: Vec<u32>,
    /// Whether every rank's profile chooses alike. If not, all do without.
    pub shares_profile: bool,
    /// It keeps their address, by which this is looked up, from being used again.
    _members: Rc<[Peer]>,
}

/// Those of a worker's teams.
#[derive(Default)]
pub(crate) struct Placements(HashMap<*const Peer, Weak<Placement>>);

impl Placements {
    pub(super) fn of(
        &mut self,
        context: &WorkerContext,
        rank: u32,
        members: &Rc<[Peer]>,
    ) -> Rc<Placement> {
        if let Some(known) = self.0.get(&members.as_ptr()).and_then(Weak::upgrade) {
            return known;
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, known| known.strong_count() > 0);
        }
        let made = Rc::new(Placement::new(context, rank, members));
        self.0.insert(members.as_ptr(), Rc::downgrade(&made));
        made
    }
}

impl Placement {
    fn new(context: &WorkerContext, rank: u32, members: &Rc<[Peer]>) -> Placement {
        let headers = Vec::from_iter(members.iter().map(|&peer| context.contact(peer).header));
        let mut nodes = vec![0; Nodes::table_length(members.len() as u32)];
        let mut layout = Layout::of(&headers, &mut nodes);
        let neighbours = Nodes::new(&nodes).members(Nodes::new(&nodes).of(rank));
        let table = &mut vec![0; Hierarchy::table_length(neighbours.len() as u32)];
        let locality = |place: u32| headers[neighbours[place as usize] as usize].locality;
        let hierarchy = Hierarchy::arrange(table, neighbours.len() as u32, locality);
        layout.is_nested = layout.nodes == 1 && hierarchy.depth() > 1;
        let other = headers.iter().position(|header| header.profile != headers[0].profile);
        if let (Some(other), 0, size) = (other, rank, layout.ranks) {
            context.log.info(format_args!("ranks 0 and {other} of a team of {size} have different profiles, so its collectives use none"));
        }
        let (hierarchy, shares_profile) = (hierarchy.table().into(), other.is_none());
        Placement { layout, nodes, hierarchy, shares_profile, _members: members.clone() }
    }
}
