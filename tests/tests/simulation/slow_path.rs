//! Transfers that take many timeouts, because their target seldom gets to work.

use std::cell::Cell;
use std::time::Duration;

use bellpull::verbs::{DeviceOptions, Progress};
use bellpull::{
    Access, Buffer, Engine, EngineOptions, Memory, Path, Peer, PeerOptions, RemoteKey, Result,
    WorkerOptions,
};
use bellpull_base::simulation::Simulation;

/// Between the target's turns.
const PAUSE: Duration = Duration::from_millis(50);
const FOR_EVER: Duration = Duration::from_secs(600);
const LEN: usize = 8 << 20;

type Transfer = fn(&mut Peer<'_>, &RemoteKey, Buffer, &Memory) -> Result<()>;

fn boot(host: u8, timeout: Duration) -> Result<Engine> {
    let (mut device, mut options) = (DeviceOptions::named("soft"), EngineOptions::default());
    (device.address, device.progress) = (Some(([192, 0, 2, host], 4791).into()), Progress::Manual);
    device.loss = Some(0.0);
    options.devices.push(device);
    (options.timeout, options.path) = (Some(timeout), Some(Path::Rdma));
    Engine::open(&options)
}

/// Gives how a transfer ended, and how long it took.
fn time(pause: Duration, timeout: Duration, transfer: Transfer) -> Result<(Result<()>, Duration)> {
    Simulation::run(0, |world| {
        let (origin, target) = (boot(1, timeout)?, boot(2, timeout)?);
        let (mut spinning, mut patient) = (WorkerOptions::default(), PeerOptions::default());
        spinning.spin = Duration::MAX;
        // The transport never gives up, so only the engine can.
        patient.path_settings.ack_timeout = Some(FOR_EVER);
        patient.path_settings.set("mtu", "1024")?;
        let (mut near, mut far) = (origin.worker_with(&spinning)?, target.worker()?);
        let ((id, ours), (far_id, theirs)) = (near.offer(&patient)?, far.offer(&patient)?);
        near.join(id, &theirs)?;
        far.join(far_id, &ours)?;
        let grant = target.allocate(LEN)?.grant(.., Access::READ | Access::WRITE)?;
        let mut peer = near.peer(id)?;
        let key = peer.unpack(&grant.pack())?;
        let (buffer, local) =
            (origin.create_buffers(1, LEN)?.take().unwrap(), origin.allocate(LEN)?);

        let (clock, device) = (world.clone(), target.devices().next().unwrap().clone());
        let (start, last_turn) = (world.age(), Cell::new(world.age()));
        world.meanwhile(move || {
            if clock.age() - last_turn.get() >= pause {
                last_turn.set(clock.age());
                device.progress();
            }
        });
        let result = transfer(&mut peer, &key, buffer, &local);
        world.meanwhile(|| ());
        Ok((result, world.age() - start))
    })
}

fn put_buffer(peer: &mut Peer<'_>, key: &RemoteKey, buffer: Buffer, _: &Memory) -> Result<()> {
    Ok(peer.put(key, 0, buffer).wait().map(drop)?)
}

#[test]
fn a_slow_path_is_not_taken_for_dead() -> Result<()> {
    let transfers: [(_, Transfer); 4] = [
        ("a put of a buffer", put_buffer),
        ("a get into a buffer", |peer, key, buffer, _| {
            Ok(peer.get(key, 0, buffer).wait().map(drop)?)
        }),
        ("a put of a span", |peer, key, _, local| peer.put(key, 0, local.span(..)?).wait()),
        ("puts that nobody waits for", |peer, key, _, local| {
            (0..32).try_for_each(|_| peer.put(key, 0, local.span(..LEN / 32)?).post())?;
            peer.flush()
        }),
    ];
    for (name, transfer) in transfers {
        // A MiB then takes well under the timeout, and the whole well over.
        let timeout = time(PAUSE, FOR_EVER, transfer)?.1 / 3;
        let (result, took) = time(PAUSE, timeout, transfer)?;
        result.unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(took > 2 * timeout, "{name} took {took:?}, which proves nothing");
    }
    Ok(())
}

#[test]
fn a_long_request_may_go_unanswered_for_a_timeout_for_each_mib() -> Result<()> {
    let (result, took) = time(FOR_EVER, Duration::from_secs(1), put_buffer)?;
    let error = result.unwrap_err();
    assert!(error.to_string().contains("has not answered for 8s"), "{error}");
    assert_eq!(took.as_secs(), 8);
    Ok(())
}
