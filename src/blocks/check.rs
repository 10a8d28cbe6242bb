//! The blocks' invariants, checked by walking all of them.

use super::node::NIL;
use super::regions::Region;
use super::{ALIGNMENT, Blocks, SPACES, State};
use crate::fence::NOBODY;

impl Blocks {
    pub fn check(&self) {
        let (mut nodes, mut holes, mut free, mut free_bytes, mut end) = (0, 0, 0, 0, 0);
        for (&start, &Region { first, end: region_end, .. }) in &self.regions {
            assert!(start >= end, "regions overlap");
            let (mut before, mut id) = (NIL, first);
            end = start;
            while id != NIL {
                let (node, lower) = (&self[id], &self[before]);
                assert_eq!(
                    (node.address, node.before, node.space),
                    (end, before, self[first].space)
                );
                assert!(node.size > 0 && (node.address | node.size).is_multiple_of(ALIGNMENT));
                assert_eq!(self.find(node.address) == Some(id), node.state == State::Live);
                match node.state {
                    State::Hole => {
                        assert_ne!(lower.state, State::Hole, "holes left unmerged");
                        assert_eq!(self.holes[node.space as usize].get(&node.address), Some(&id));
                        holes += 1;
                    }
                    State::Free => {
                        let twins = lower.state == State::Free && lower.fence() == node.fence();
                        assert!(
                            !(twins && node.timeline == NOBODY),
                            "ownerless blocks left unmerged"
                        );
                        assert!(node.timeline != NOBODY || node.number == 0);
                        assert!(self.newest(node.timeline).is_some_and(|f| f >= node.fence()));
                        (free, free_bytes) = (free + 1, free_bytes + node.size);
                    }
                    state => assert_ne!(state, State::Unused),
                }
                (nodes, end, before, id) = (nodes + 1, node.end(), id, node.after);
            }
            assert_eq!(end, region_end);
        }
        assert_eq!(nodes + self.check_views(), self.nodes.count(), "nodes outside every region");
        self.check_asleep();
        assert_eq!(holes, self.holes.iter().map(|holes| holes.len()).sum::<usize>());
        assert_eq!((free, free_bytes), (self.free_blocks(), self.free_bytes()));

        let mut binned = 0;
        for owner in self.free_lists.all_owners().chain([NOBODY]) {
            for space in 0..SPACES as u8 {
                self.free_lists.bins(owner, space).inspect(|bins| bins.check(&self.nodes));
                for node in self.largest_first(owner, space).map(|id| &self[id]) {
                    assert_eq!(
                        (node.state, node.timeline, node.space),
                        (State::Free, owner, space)
                    );
                    binned += 1;
                }
            }
        }
        assert_eq!(binned, free, "free blocks outside the bins");
    }
}
