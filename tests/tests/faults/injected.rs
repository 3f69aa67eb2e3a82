//! Faults in a model, as an engine on it meets them.

use std::num::NonZeroU32;
use std::thread;
use std::time::{Duration, Instant};

use bellpull::verbs::{
    self, CqOptions, Device, DeviceEvent, DeviceOptions, Fault, PortState, QpOptions,
};
use bellpull::{Engine, ErrorKind, PeerOptions, Reduce, Signal, Worker};
use bellpull_models::{Model, ModelOptions, boot};
use bellpull_tests::{Outcome, PATIENCE, cases};
use nix::sys::resource::{Resource, setrlimit};

use crate::Cases;
use crate::rig::{Setting, Visit, assert_error, disconnection, failure, is_readable, until};
use crate::usage::leaks_nothing;

pub const CASES: Cases = cases![
    each_fault_ends_every_operation_and_leaks_nothing,
    a_server_outlives_each_fault_but_a_removal,
    a_port_that_comes_back_loses_nothing,
    a_port_that_stays_down_is_named,
    any_one_command_may_fail,
    a_queue_that_cannot_be_pinned_names_the_limit,
    operations_end_although_the_kernel_refuses_to_destroy,
    hundreds_of_peers_fail_together_on_a_small_stack,
    faults_come_from_the_environment,
];

/// Each fault that ends connections, and the error that it gives them.
const FATAL: [(Fault, ErrorKind, &str); 4] = [
    (Fault::CompletionQueueOverrun, ErrorKind::DeviceFailed, "lost completions"),
    (Fault::MalformedCompletion, ErrorKind::DeviceFailed, "unreadable completion"),
    (Fault::QueuePairFatal, ErrorKind::PeerFailed, "queue pair"),
    (Fault::Removal, ErrorKind::DeviceFailed, "removed"),
];

fn inject(engine: &Engine, fault: Fault) -> bellpull::Result<()> {
    engine.devices().try_for_each(|device| device.inject(fault))
}

fn nth_command(number: u32) -> Fault {
    Fault::FailCommand(NonZeroU32::new(number).unwrap())
}

fn each_fault_ends_every_operation_and_leaks_nothing(setting: &Setting) -> Outcome {
    FATAL.into_iter().try_for_each(|(fault, kind, words)| {
        leaks_nothing(fault, || {
            let (site, mut worker) = (setting.site()?, setting.worker()?);
            let (visit, counter) = (Visit::new(&mut worker, site.address())?, worker.counter());
            let pool = worker.engine().create_buffers(8, 4096)?;
            // Nothing can complete from here on.
            inject(&site.engine, Fault::PortDown)?;
            let mut peer = worker.peer(visit.id)?;
            let mut requests = Vec::new();
            while let (Some(source), Some(sink)) = (pool.take(), pool.take()) {
                requests.push(peer.put(&visit.key, 0, source).start()?);
                requests.push(peer.get(&visit.key, 0, sink).start()?);
                peer.fetch_add(&visit.key, 0, 1).count(&counter)?;
            }

            inject(worker.engine(), fault)?;
            for request in requests {
                let failed = worker.wait(request).unwrap_err();
                assert_error(&failed.error, kind, &[words, &site.address().to_string()]);
                assert!(failed.error.may_have_applied() && failed.buffer.is_some(), "{fault}");
            }
            assert_eq!(pool.available(), 8);
            assert_error(&worker.count(&counter).unwrap_err(), kind, &[words]);
            assert_error(&disconnection(&mut worker, visit.id)?, kind, &[words]);
            assert_error(&worker.flush().unwrap_err(), kind, &[words]);
            worker.abort(visit.id)?;
            until("the worker can sleep", || {
                worker.arm();
                !is_readable(&worker, Duration::ZERO)
            });

            inject(&site.engine, Fault::PortUp)?;
            if fault == Fault::Removal {
                let error = worker.connect(site.address()).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::DeviceFailed, "{error}");
                return Ok(());
            }
            site.assert_serves(&mut worker)
        })
    })
}

fn a_server_outlives_each_fault_but_a_removal(setting: &Setting) -> Outcome {
    FATAL.into_iter().try_for_each(|(fault, _, words)| {
        leaks_nothing(fault, || {
            let (site, mut worker) = (setting.site()?, setting.worker()?);
            let visit = Visit::new(&mut worker, site.address())?;
            inject(&site.engine, fault)?;
            let why = disconnection(&mut worker, visit.id)?;
            assert_error(&why, ErrorKind::PeerFailed, &["it has given up", words]);
            until("the server has let it go", || site.server.clients() == 0);
            if fault == Fault::Removal {
                assert!(is_readable(&site.server, bellpull_tests::PATIENCE));
                assert_error(&site.server.failure().unwrap(), ErrorKind::DeviceFailed, &[words]);
                let error = worker.connect(site.address()).unwrap_err();
                assert_error(&error, ErrorKind::Unreachable, &["Connection refused"]);
                return Ok(());
            }
            assert!(site.server.failure().is_none() && !is_readable(&site.server, Duration::ZERO));
            site.assert_serves(&mut worker)
        })
    })
}

fn a_port_that_comes_back_loses_nothing(setting: &Setting) -> Outcome {
    let device = verbs::open(&DeviceOptions::named(&setting.device))?;
    for (fault, event, state) in [
        (Fault::PortDown, DeviceEvent::PortDown(1), PortState::Down),
        (Fault::PortUp, DeviceEvent::PortUp(1), PortState::Active),
    ] {
        device.inject(fault)?;
        assert_eq!((device.next_event()?, device.port(1)?.state), (Some(event), state));
    }

    // The default retries outlast a short break, and come soon enough to be waited for.
    let setting = Setting { timeout: Duration::from_secs(5), ..setting.clone() };
    let (site, mut worker) = (setting.site()?, setting.worker()?);
    let visit = Visit::new(&mut worker, site.address())?;
    inject(&site.engine, Fault::PortDown)?;
    let request = worker.peer(visit.id)?.fetch_add(&visit.key, 0, 1).start()?;
    assert_eq!(worker.next_event(Duration::from_millis(50)), None);
    assert_eq!((worker.test(&request), site.memory.load(0)?), (false, 0));
    inject(&site.engine, Fault::PortUp)?;
    assert_eq!((worker.wait(request)?, site.memory.load(0)?), (0, 1));
    Ok(())
}

fn a_port_that_stays_down_is_named(setting: &Setting) -> Outcome {
    leaks_nothing(Fault::PortDown, || {
        let (site, mut worker) = (setting.site()?, setting.worker()?);
        let mut hasty = PeerOptions::default();
        hasty.path_settings.ack_timeout = Some(Duration::from_millis(1));
        let id = worker.connect_with(site.address(), &hasty)?;
        let key = worker.peer(id)?.look_up("memory")?;
        let path = worker.peer(id)?.connections()[0];
        inject(worker.engine(), Fault::PortDown)?;
        let error = worker.peer(id)?.put(&key, 0, 1u64).wait().unwrap_err();
        let down = format!("the port of {} is down", setting.device);
        assert_error(&error, ErrorKind::PeerFailed, &["retries exceeded", &down]);
        let (from, to) =
            (format!("from {} to", path.local), format!("at {}, MTU {}", path.remote, path.mtu));
        let name = format!("peer {}: Write failed", site.address());
        assert_error(&error, ErrorKind::PeerFailed, &[&name, &from, &to, "worked"]);
        let error = worker.connect(site.address()).unwrap_err();
        assert_error(&error, ErrorKind::Unreachable, &["port 1 is down"]);
        inject(worker.engine(), Fault::PortUp)?;
        site.assert_serves(&mut worker)
    })
}

/// One engine is both ends, so every command of each is among these.
fn live(setting: &Setting, device: Device) -> bellpull::Result<()> {
    let site = setting.site_on(Engine::with_devices(vec![device], &setting.options())?)?;
    let (mut worker, mut options) = (site.engine.worker()?, PeerOptions::default());
    options.queue_pairs = 2;
    let id = worker.connect_with(site.address(), &options)?;
    let (pool, local) = (site.engine.create_buffers(1, 4096)?, site.engine.allocate(4096)?);
    let mut peer = worker.peer(id)?;
    let key = peer.look_up("memory")?;
    peer.put_with_signal(&key, 8, &[1u8; 5000], Signal::set(&key, 0, 1)).wait()?;
    peer.get(&key, 0, local.span(..)?).wait()?;
    peer.accumulate(&key, 0, Reduce::Sum, &[1u64; 4]).wait()?;
    let buffer = peer.get(&key, 0, pool.take().unwrap()).wait()?;
    assert_eq!((local.load(0)?, buffer[0]), (1, 2));
    worker.close(id)?;
    site.grant.revoke()
}

fn any_one_command_may_fail(setting: &Setting) -> Outcome {
    let model = Model::named(&setting.device).expect("a model");
    let mut errors = 0;
    for number in 1.. {
        let (lived, outlived) = leaks_nothing(nth_command(number), || {
            let mut options = ModelOptions::default();
            options.faults.push((Duration::ZERO, nth_command(number)));
            let (node, name) =
                (boot(model, &options, false).unwrap().open().unwrap(), model.name());
            let options = DeviceOptions::default();
            match bellpull_providers::open_model(
                name,
                model.driver(),
                Model::ABI_VERSION,
                node,
                &options,
            ) {
                Ok(device) => (live(setting, device.clone()), device.port(1).is_err()),
                Err(error) => (Err(error), false),
            }
        });
        if let Err(error) = lived {
            assert_eq!(error.kind(), ErrorKind::Exhausted, "command {number}: {error}");
            errors += 1;
        }
        if outlived {
            println!("{errors} of {} commands gave an error", number - 1);
            assert!(errors > number / 3);
            break;
        }
        assert!(number < 200, "a life has no end");
    }
    Ok(())
}

/// rxe's queues are the kernel's own memory, so only a model shows this.
fn a_queue_that_cannot_be_pinned_names_the_limit(setting: &Setting) -> Outcome {
    let device = verbs::open(&DeviceOptions::named(&setting.device))?;
    let (domain, mut cq) = (device.create_pd()?, device.create_cq(&CqOptions::default())?);
    setrlimit(Resource::RLIMIT_MEMLOCK, 4096, 4096)?;
    let check = |action: &str, create: &mut dyn FnMut() -> bellpull::Result<()>| {
        // Each of its commands fails in turn, up to the one that pins.
        let mut errors = (1..20)
            .filter_map(|number| device.inject(nth_command(number)).and_then(|()| create()).err());
        let error = errors.find(|error| error.to_string().contains(action)).expect(action);
        let words = ["it pins", "has pinned", "limit is 4096", "ulimit -l"];
        assert_error(&error, ErrorKind::Exhausted, &words);
    };
    check("create a completion queue", &mut || device.create_cq(&CqOptions::default()).map(drop));
    check("create a queue pair", &mut || cq.create_qp(&domain, &QpOptions::default()).map(drop));
    Ok(())
}

fn operations_end_although_the_kernel_refuses_to_destroy(setting: &Setting) -> Outcome {
    let (site, mut worker) = (setting.site()?, setting.worker()?);
    let (visit, pool) =
        (Visit::new(&mut worker, site.address())?, worker.engine().create_buffers(1, 99)?);
    inject(&site.engine, Fault::PortDown)?;
    let request = worker.peer(visit.id)?.get(&visit.key, 0, pool.take().unwrap()).start()?;
    // Both attempts to destroy the queue pair, and the one to stop it.
    (1..=3).try_for_each(|number| inject(worker.engine(), nth_command(number)))?;
    worker.abort(visit.id)?;
    let failed = worker.wait(request).unwrap_err();
    assert_eq!(failed.error.kind(), ErrorKind::Closed);
    assert!(failed.buffer.is_none() && pool.available() == 0, "the device may still write it");

    // The queue pair that is left over belongs to no peer.
    inject(worker.engine(), Fault::QueuePairFatal)?;
    until("the buffer is back", || {
        worker.next_event(Duration::from_millis(1));
        pool.available() == 1
    });
    inject(&site.engine, Fault::PortUp)?;
    site.assert_serves(&mut worker)
}

fn hundreds_of_peers_fail_together_on_a_small_stack(setting: &Setting) -> Outcome {
    let site = setting.site()?;
    let (mut worker, mut absent) = (setting.worker()?, site.engine.worker()?);
    let mut options = PeerOptions::default();
    options.depth = 4;
    let (_, record) = absent.offer(&options)?;
    for _ in 0..500 {
        let (id, _) = worker.offer(&options)?;
        worker.join(id, &record)?;
        let mut peer = worker.peer(id)?;
        let key = peer.unpack(&site.grant.pack())?;
        peer.fetch_add(&key, 0, 1).post()?;
    }
    inject(worker.engine(), Fault::QueuePairFatal)?;
    let flush = |mut worker: Worker| (worker.flush(), worker);
    let small = thread::Builder::new().stack_size(64 << 10).spawn(move || flush(worker))?;
    let (flushed, mut worker) = small.join().expect("no panic");
    assert_eq!(flushed.unwrap_err().kind(), ErrorKind::PeerFailed);
    for id in Vec::from_iter(worker.peers()) {
        assert_eq!(failure(&worker.peer(id)?).kind(), ErrorKind::PeerFailed);
    }
    Ok(())
}

fn faults_come_from_the_environment(setting: &Setting) -> Outcome {
    let open = |faults: &str| {
        // SAFETY: this case has its process to itself, and no model's thread reads a variable.
        unsafe { std::env::set_var("BELLPULL_FAULTS", faults) };
        verbs::open(&DeviceOptions::named(&setting.device))
    };
    assert_error(&open("flood").unwrap_err(), ErrorKind::InvalidInput, &["BELLPULL_FAULTS"]);
    assert_eq!(open("fail-command=1").unwrap_err().raw_os_error(), Some(libc::ENOMEM));
    let state = leaks_nothing("a fault to come", || open("port-down,port-up@60min")?.port(1));
    assert_eq!(state?.state, PortState::Down);

    let (start, device) = (Instant::now(), open("remove@1s")?);
    assert!(is_readable(&device, PATIENCE) && start.elapsed() >= Duration::from_secs(1));
    assert_eq!(device.next_event()?, Some(DeviceEvent::DeviceFailed));
    let soft = verbs::open(&DeviceOptions::named("soft"))?;
    assert_error(&soft.inject(Fault::Removal).unwrap_err(), ErrorKind::Unsupported, &["model"]);
    Ok(())
}
