//! An option takes effect, or is refused.

use bellpull::ErrorKind::InvalidInput;
use bellpull::{ListenOptions, MemoryOptions, PeerOptions, Pool, Secret, Signal, WorkerOptions};
use bellpull_tests::{Outcome, PATIENCE, assert_same, pattern};

use crate::rig::{Setting, refused};

pub fn a_secret_that_nothing_would_check(setting: &Setting) -> Outcome {
    let (engine, mut peer) = (setting.open()?, PeerOptions::default());
    peer.secret = Some(Secret::new("right")?);
    let serve = |secret: Option<&str>| {
        let mut options = ListenOptions::default();
        options.secret = secret.map(Secret::new).transpose()?;
        engine.listen_with("127.0.0.1:0", &options)?.serve_with(&WorkerOptions::default(), &peer)
    };
    refused(serve(None), InvalidInput);
    refused(serve(Some("other")), InvalidInput);
    drop(serve(Some("right"))?);
    refused(engine.worker()?.offer(&peer), InvalidInput);

    let (listener, mut client) = (engine.listen("127.0.0.1:0")?, engine.worker()?);
    std::thread::scope(|scope| {
        let connecting = scope.spawn(|| client.connect(listener.local_addr()));
        let incoming = listener.next(PATIENCE)?.expect("the client");
        refused(engine.worker()?.accept_with(incoming, &peer), InvalidInput);
        assert!(connecting.join().unwrap().is_err());
        Ok(())
    })
}

pub fn huge_pages_for_memory_that_exists(setting: &Setting) -> Outcome {
    let (engine, mut options) = (setting.open()?, MemoryOptions::default());
    options.huge_pages = true;
    refused(engine.register_with(vec![0; 8], &options), InvalidInput);
    refused(engine.register_allocation(&Pool::new(4096)?.allocate(8)?, &options), InvalidInput);
    Ok(())
}

/// The queue pairs refuse more inline data than this, so each put must find another way.
pub fn any_inline_limit(setting: &Setting) -> Outcome {
    for inline in [0, 7, 200, u32::MAX] {
        let (target, mut origin) = setting.with(|it| it.peer.inline = inline).pair(4096)?;
        let (mut peer, key) = origin.peer()?;
        for (round, len) in (1..).zip([1, 7, 8, 64, 65, 200, 201, 2000]) {
            let data = pattern(round, len);
            peer.put(key, 8, &data).post()?;
            peer.signal(Signal::set(key, 0, round)).wait()?;
            assert_eq!(target.word(0), round);
            assert_same(&target.bytes()[8..][..len], &data, format_args!("inline {inline}"));
        }
    }
    Ok(())
}
