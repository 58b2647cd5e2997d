//! The members of a team, which all teams of the same members share.

use sinew_core::Peer;
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::{Rc, Weak};

type Known = RefCell<HashMap<Rc<[Peer]>, Weak<Members>>>;

pub(crate) struct Members {
    /// The peer of each rank.
    pub peers: Rc<[Peer]>,
    /// The ranks that differ from their peers' numbers, in the order of those.
    ranks: Box<[(Peer, u32)]>,
    known: Rc<Known>,
}

/// The members of a worker's living teams.
#[derive(Default)]
pub(crate) struct MemberLists(Rc<Known>);

impl MemberLists {
    pub fn share(&self, peers: Rc<[Peer]>) -> Rc<Members> {
        if let Some(members) = self.0.borrow().get(&peers).and_then(Weak::upgrade) {
            return members;
        }
        let mut ranks = Box::from_iter(peers.iter().copied().zip(0..).filter(|it| it.0.0 != it.1));
        ranks.sort_unstable();
        let members = Rc::new(Members { peers: peers.clone(), ranks, known: self.0.clone() });
        self.0.borrow_mut().insert(peers, Rc::downgrade(&members));
        members
    }
}

impl Members {
    /// The rank of a peer that is a member.
    #[inline]
    pub fn rank_of(&self, peer: Peer) -> u32 {
        let place = self.ranks.binary_search_by_key(&peer, |entry| entry.0);
        place.map_or(peer.0, |place| self.ranks[place].1)
    }

    /// The rank of any peer, if it is a member.
    pub fn find(&self, peer: Peer) -> Option<u32> {
        Some(self.rank_of(peer)).filter(|&rank| self.peers.get(rank as usize) == Some(&peer))
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        self.known.borrow_mut().remove(&self.peers);
    }
}

#[test]
fn equal_lists_are_held_once_and_only_while_they_are_used() {
    let (lists, peers) = (MemberLists::default(), |numbers: [u32; 2]| numbers.map(Peer).into());
    let [first, other, second] = [[3, 1], [1, 3], [3, 1]].map(|it| lists.share(peers(it)));
    assert!(Rc::ptr_eq(&first.peers, &second.peers) && !Rc::ptr_eq(&first.peers, &other.peers));
    assert_eq!([0, 1, 3].map(|peer| first.find(Peer(peer))), [None, Some(1), Some(0)]);
    drop((first, other, second));
    assert!(lists.0.borrow().is_empty());
}
