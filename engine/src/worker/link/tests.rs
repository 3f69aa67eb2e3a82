use super::*;
use crate::transport::LaneIx;
use crate::transport::rig::Rig;
use crate::verbs::{Access, Remote};
use crate::wire::Key;

const OWNER: u64 = 9;
const SHUT: [bool; 3] = [false; 3];
/// The gates of an open link on each path, as [`gates`] lists them.
const OPEN: [(Path, [bool; 3]); 3] = [
    (Path::Auto, [true, true, false]),
    (Path::P2p, [true, false, false]),
    (Path::Rdma, [false, true, true]),
];

/// Whether a key of `owner`'s may use a mapping, RDMA if it is not mapped, and RDMA if it is.
fn gates(link: &Link, owner: u64) -> [bool; 3] {
    let key = Key {
        owner,
        grant: 1,
        len: 8,
        access: Access::WRITE,
        device_memory: false,
        shared: false,
        multiplexed: false,
        cpu_atomics: false,
        locked: false,
        avoided: 0,
        lock: None,
        entries: vec![Remote::default()],
    };
    let key = Import::new(key, Err(error!(Unreachable, "it is not shared")), Arc::default());
    [link.admits_mapping(&key), link.admits_rdma(&key, false), link.admits_rdma(&key, true)]
}

fn opened(path: Path) -> Link {
    let mut link = Link::offered(PeerId::new(1, 0), path);
    let theirs = Offer::new(OWNER, 1, vec![]);
    link.open(&theirs, Protocol::default());
    link
}

#[test]
fn an_open_link_admits_only_its_peers_keys_and_only_by_its_path() {
    for (first, expected) in OPEN {
        let mut link = opened(first);
        assert_eq!(gates(&link, OWNER), expected, "{first}");
        for (path, expected) in OPEN {
            link.set_path(path);
            assert_eq!([OWNER, OWNER + 1].map(|it| gates(&link, it)), [expected, SHUT], "{path}");
        }
    }
}

#[test]
fn a_link_that_is_not_open_admits_nothing_on_any_path() {
    let (mut answered, mut failed) = (opened(Path::Auto), opened(Path::Auto));
    answered.set_state(State::Answered);
    let _no_lanes = failed.stop(&mut Rails::default(), error!(PeerFailed, "planted"));
    let offered = Link::offered(PeerId::new(1, 0), Path::Auto);
    for mut link in [Link::vacant(), offered, answered, failed] {
        assert_eq!(gates(&link, OWNER), SHUT);
        for (path, _) in OPEN {
            link.set_path(path);
            assert!(link.try_fence());
            assert_eq!(gates(&link, OWNER), SHUT, "{path}");
        }
    }
}

#[test]
fn a_fence_shuts_only_the_mapping_and_only_until_its_work_is_placed() {
    for (path, open @ [_, unmapped, mapped]) in OPEN {
        let (mut link, mut rig) = (opened(path), Rig::with_lanes(1));
        rig.write(LaneIx::PRIMARY);
        std::mem::swap(&mut link.rdma, &mut rig.connection);
        assert!(link.try_fence());
        assert_eq!(gates(&link, OWNER), [false, unmapped, mapped], "{path}");
        link.lift_fence();
        link.set_path(path);
        assert_eq!(gates(&link, OWNER), [false, unmapped, mapped], "{path}");

        std::mem::swap(&mut link.rdma, &mut rig.connection);
        rig.flush();
        std::mem::swap(&mut link.rdma, &mut rig.connection);
        link.lift_fence();
        assert_eq!(gates(&link, OWNER), open, "{path}");
    }
}
