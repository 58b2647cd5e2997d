//! K-nomial trees: a rank's parent is its distance from the root with the lowest digit cleared.

use crate::coll::schedule::{Area, Shape, Span, Steps};

struct Tree {
    size: u64,
    root: u64,
    radix: u64,
    /// This rank's distance from the root.
    place: u64,
    /// How many digits this rank has children in.
    levels: u32,
}

impl Tree {
    fn new(shape: &Shape, radix: u64) -> Tree {
        let (size, place) = (u64::from(shape.size), u64::from(shape.behind(shape.root)));
        let (mut levels, mut weight) = (0, 1);
        while place + weight < size && place % (weight * radix) == 0 {
            (levels, weight) = (levels + 1, weight * radix);
        }
        Tree { size, root: shape.root.into(), radix, place, levels }
    }

    fn rank(&self, place: u64) -> u32 {
        let rank = place + self.root;
        (if rank < self.size { rank } else { rank - self.size }) as u32
    }

    fn parent(&self) -> u32 {
        let mut weight = self.radix;
        while self.place.is_multiple_of(weight) {
            weight *= self.radix;
        }
        self.rank(self.place - self.place % weight)
    }

    fn children(&self, level: u32) -> impl Iterator<Item = u32> {
        let weight = self.radix.pow(level);
        let places = (1..self.radix).map(move |digit| self.place + digit * weight);
        places.take_while(|&place| place < self.size).map(|place| self.rank(place))
    }

    fn fan_in(&self, steps: &mut Steps<'_>) {
        steps.phase(self.levels, |level, step| {
            self.children(level).for_each(|child| step.receive(child, Span::NOTHING));
        });
        steps.once_if(self.place != 0, |step| step.send(self.parent(), Span::NOTHING));
    }

    fn fan_out(&self, data: Span, steps: &mut Steps<'_>) {
        steps.once_if(self.place != 0, |step| step.receive(self.parent(), data));
        // The farthest children have the deepest subtrees, so they go first.
        steps.phase(self.levels, |done, step| {
            self.children(self.levels - 1 - done).for_each(|child| step.send(child, data));
        });
    }
}

pub(super) fn barrier(shape: &Shape, steps: &mut Steps<'_>) {
    let tree = Tree::new(shape, 32);
    tree.fan_in(steps);
    tree.fan_out(Span::NOTHING, steps);
}

pub(super) fn bcast(shape: &Shape, steps: &mut Steps<'_>) {
    Tree::new(shape, 4).fan_out(Area::Output.span(0, shape.bytes()), steps);
}
