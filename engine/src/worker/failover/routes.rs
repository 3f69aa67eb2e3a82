//! Which of a link's ways to its peer are worth a queue pair.

/// A pair of NICs, by the numbers that their queue pairs had in the two connection records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub ours: u8,
    pub theirs: u8,
}

pub(super) struct Routes {
    all: Vec<Route>,
    /// That of each of the link's lanes, in their order.
    in_use: Vec<Route>,
    /// Those that have failed with no word from a NIC, oldest first. They are tried last.
    suspects: Vec<Route>,
    /// How many times the link has moved since a WR was last acknowledged.
    fruitless_moves: usize,
}

impl Routes {
    /// `pairs` are the numbers of the lanes that the link starts with.
    pub fn new(pairs: &[(usize, usize)]) -> Self {
        let route =
            |&(ours, theirs): &(usize, usize)| Route { ours: ours as u8, theirs: theirs as u8 };
        let all = Vec::from_iter(pairs.iter().map(route));
        Self { in_use: all.clone(), all, suspects: Vec::new(), fruitless_moves: 0 }
    }

    pub fn in_use(&self) -> &[Route] {
        &self.in_use
    }

    /// Whether any is left, once those `blamed` and those that `is_up` rules out are not counted.
    pub fn has_other_than(&self, blamed: Option<Route>, is_up: impl Fn(Route) -> bool) -> bool {
        // Each end may try each route before both know that none works.
        self.fruitless_moves <= 2 * self.all.len()
            && self.all.iter().any(|&route| Some(route) != blamed && is_up(route))
    }

    /// Whether a move could gain a route.
    pub fn has_unused(&self, is_up: impl Fn(Route) -> bool) -> bool {
        self.all.iter().any(|&route| is_up(route) && !self.in_use.contains(&route))
    }

    /// Notes that the link gives up its lanes. If one is `blamed`, its route becomes the latest suspect.
    pub fn on_move(&mut self, blamed: Option<Route>, has_worked: bool) {
        self.fruitless_moves = if has_worked { 0 } else { self.fruitless_moves + 1 };
        self.suspects.retain(|&route| Some(route) != blamed);
        self.suspects.extend(blamed);
    }

    /// Tells whether there were any.
    pub fn clear_suspects(&mut self) -> bool {
        !std::mem::take(&mut self.suspects).is_empty()
    }

    /// The routes to make queue pairs for. An end that only answers its peer leaves the choice to that
    /// peer, and offers the suspects too.
    pub fn to_offer(&self, is_answer: bool, is_up: impl Fn(Route) -> bool) -> Vec<Route> {
        let mut usable = Vec::from_iter(self.all.iter().copied().filter(|&route| is_up(route)));
        for suspect in self.suspects.iter().rev().filter(|_| !is_answer) {
            if usable.len() > 1 {
                usable.retain(|route| route != suspect);
            }
        }
        usable.sort_by_key(|route| route.ours);
        usable
    }

    /// Finds the routes that both ends have offered. Returns their places in the two offers, with the
    /// route to the peer's first NIC of those leading.
    pub fn agree(ours: &[Route], theirs: &[u8]) -> Vec<(usize, usize)> {
        let find = |route: &Route| theirs.iter().position(|&number| number == route.theirs);
        let mut pairs = Vec::from_iter(
            ours.iter().enumerate().filter_map(|(place, it)| Some((place, find(it)?))),
        );
        pairs.sort_by_key(|&(place, _)| ours[place].theirs);
        pairs
    }

    /// Notes the routes of the link's new lanes.
    pub fn on_connected(&mut self, routes: impl Iterator<Item = Route>) {
        self.in_use = routes.collect();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_latest_suspect_is_the_last_resort() {
        let mut routes = Routes::new(&[(0, 0), (1, 1), (2, 2)]);
        let offered = |routes: &Routes, is_answer, down| {
            Vec::from_iter(
                routes.to_offer(is_answer, |it| it.ours != down).iter().map(|it| it.ours),
            )
        };
        for (blamed, left) in [(0, &[1, 2][..]), (1, &[2]), (2, &[0]), (0, &[1])] {
            routes.on_move(Some(Route { ours: blamed, theirs: blamed }), true);
            assert_eq!(offered(&routes, false, 9), left);
        }
        assert_eq!([offered(&routes, false, 1), offered(&routes, true, 1)], [vec![2], vec![0, 2]]);
    }

    #[test]
    fn a_link_that_never_works_stops_moving() {
        let mut routes = Routes::new(&[(0, 0), (1, 1)]);
        let moves = (0..100).take_while(|_| {
            routes.on_move(None, false);
            routes.has_other_than(None, |_| true)
        });
        assert_eq!(moves.count(), 4);
        routes.on_move(None, true);
        assert!(routes.has_other_than(None, |_| true));
    }

    proptest! {
        #[test]
        fn both_ends_agree_whatever_order_they_list_their_nics_in(
            partners in Just(vec![0, 1, 2, 3]).prop_shuffle(),
            is_up: [[bool; 4]; 2],
        ) {
            let pairs = Vec::from_iter(partners.into_iter().enumerate());
            let mirrored = Vec::from_iter(pairs.iter().map(|&(a, b)| (b, a)));
            let ends = [Routes::new(&pairs), Routes::new(&mirrored)];
            let offers = [0, 1].map(|end| ends[end].to_offer(false, |it| is_up[end][usize::from(it.ours)]));
            let [here, there] = [0, 1].map(|end| {
                let theirs = Vec::from_iter(offers[1 - end].iter().map(|it| it.ours));
                Routes::agree(&offers[end], &theirs)
            });
            let both_up = pairs.iter().filter(|&&(a, b)| is_up[0][a] && is_up[1][b]).count();
            prop_assert_eq!([here.len(), there.len()], [both_up; 2]);
            prop_assert!(here.iter().all(|&(a, b)| there.contains(&(b, a))));
            // Wakes and messages leave on the first lane, and arrive on the peer's lowest.
            prop_assert_eq!(here.first().map(|it| it.1), there.iter().map(|it| it.0).min());
        }
    }
}
