//! What the command does not reach: the scenes of `tests/examples/release_peer.rs`, with each of
//! their two roles played by a different build, and those of `feature_peer.rs` beside it.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use anyhow::{Result, bail};

use super::{Build, Check, DEVICES};
use crate::oracle::process::Process;

/// The scenes in which the kind of device plays no part.
const HOST_SCENES: [&str; 7] = [
    "revocation",
    "mapped-key",
    "pooled-key",
    "two-mapped-keys",
    "pool",
    "importer-dies",
    "creator-dies",
];

pub fn checks<'a>(owner: &'a Build, client: &'a Build) -> Vec<Check<'a>> {
    let on_soft = HOST_SCENES.map(|scene| (scene, "soft"));
    let on_each = DEVICES.into_iter().flat_map(|device| [("records", device), ("stripes", device)]);
    let scenes = on_each.chain(on_soft);
    scenes.map(|(scene, device)| check(scene, device, owner, client)).collect()
}

/// This one runs only one way round, since it is the owner that keeps a stale key out.
pub fn stale_key_check<'a>(current: &'a Build, release: &'a Build) -> Check<'a> {
    check("stale-key", "mlx5-model", current, release)
}

/// What the `first` release lacks must fall back or be refused, whichever end listens, and with neither.
pub fn feature_checks<'a>(current: &'a Build, first: &'a Build) -> Vec<Check<'a>> {
    let mut scenes = vec![("hook", None, "soft")];
    for scene in ["listener", "record"] {
        for feature in ["messages", "pages", "cancellation"] {
            scenes.extend(["soft", "mlx5-model"].map(|device| (scene, Some(feature), device)));
        }
        // Only a model can be unplugged.
        scenes.push((scene, Some("failover"), "mlx5-model"));
    }
    let check = |(scene, feature, device): (_, Option<&'a str>, _), [ours, theirs]: [_; 2]| {
        let (release, what) = (first.name, feature.unwrap_or("greetings"));
        let name = format!("{what} towards {release} as the {theirs}: {device}, {scene}");
        let play = move || {
            let mut current = current.feature_peer(device);
            play(
                current.args([scene, ours]).args(feature),
                first.peer(device).args([scene, theirs]),
            )
        };
        (name, Box::new(play) as _)
    };
    let both_ways = |scene| [["owner", "client"], ["client", "owner"]].map(|it| check(scene, it));
    scenes.into_iter().flat_map(both_ways).collect()
}

fn check<'a>(scene: &'a str, device: &'a str, owner: &'a Build, client: &'a Build) -> Check<'a> {
    let name = format!("{} serves {}: {device}, {scene}", owner.name, client.name);
    let play = move || {
        play(owner.peer(device).args([scene, "owner"]), client.peer(device).args([scene, "client"]))
    };
    (name, Box::new(play))
}

/// Runs two roles, each with its standard input connected to the other's.
fn play(one: &mut Command, other: &mut Command) -> Result<()> {
    let start = |role: &mut Command, socket: UnixStream| {
        let process = Process::start_with_input(role, OwnedFd::from(socket));
        // The command keeps its socket open otherwise, and the other role would never read its end.
        role.stdin(Stdio::null());
        process
    };
    let (near, far) = UnixStream::pair()?;
    let (one, other) = (start(one, near)?, start(other, far)?);
    // When one fails, the other reads the end of its socket and fails too. Either may be first.
    let failures = [one.succeed(), other.succeed()].into_iter().filter_map(Result::err);
    match failures.map(|error| format!("{error:#}\n")).collect::<String>() {
        report if report.is_empty() => Ok(()),
        report => bail!(report),
    }
}
