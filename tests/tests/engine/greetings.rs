//! Greetings, refusals, and a server's hooks.

use std::sync::mpsc::{self, Receiver};

use bellpull::ErrorKind::{
    self, Closed, InvalidInput, Malformed, PeerFailed, PermissionDenied, Unreachable,
};
use bellpull::{Engine, ListenOptions, Peer, PeerOptions, Secret, Server, WorkerOptions};
use bellpull_tests::{Outcome, PATIENCE, pattern};

use crate::connecting::incoming;
use crate::rig::{Setting, refused};
use crate::tasks::with_messages;

const LONGEST: usize = 4096;

fn greeting(bytes: impl Into<Vec<u8>>) -> PeerOptions {
    let mut options = PeerOptions::default();
    options.greeting = bytes.into();
    options
}

pub fn cross_a_listener_both_ways(setting: &Setting) -> Outcome {
    let (engine, mut guarded) = (setting.open()?, ListenOptions::default());
    guarded.secret = Some(Secret::new("secret")?);
    let listener = engine.listen_with("127.0.0.1:0", &guarded)?;
    let (mut server, mut worker) = (engine.worker()?, setting.open()?.worker()?);
    for [hello, answer] in [[0, 1], [1, 0], [LONGEST; 2]] {
        let (mut hello, answer) = (greeting(pattern(1, hello)), greeting(pattern(2, answer)));
        hello.secret = guarded.secret.clone();
        let connect = worker.start_connect(listener.local_addr(), &hello)?;
        let client = incoming(&listener, &mut worker);
        assert_eq!(client.greeting(), hello.greeting);
        let client = server.accept_with(client, &answer)?;
        let id = worker.wait(connect)?;
        assert_eq!(server.peer(client)?.greeting(), hello.greeting);
        assert_eq!(worker.peer(id)?.greeting(), answer.greeting);
    }

    let too_long = greeting([0; LONGEST + 1]);
    refused(worker.connect_with(listener.local_addr(), &too_long), InvalidInput);
    refused(worker.start_connect(listener.local_addr(), &too_long), InvalidInput);
    refused(worker.offer(&too_long), InvalidInput);
    refused(listener.serve_with(&WorkerOptions::default(), &too_long), InvalidInput);
    Ok(())
}

pub fn cross_in_records(setting: &Setting) -> Outcome {
    let (mut here, mut there) = (setting.open()?.worker()?, setting.open()?.worker()?);
    let (ours, our_record) = here.offer(&greeting("hello"))?;
    assert_eq!(Peer::greeting_in(&our_record)?, b"hello");
    refused(Peer::greeting_in(&our_record[1..]), Malformed);
    let (theirs, their_record) = there.offer(&greeting("welcome"))?;
    here.join(ours, &their_record)?;
    there.join(theirs, &our_record)?;
    assert_eq!(here.peer(ours)?.greeting(), b"welcome");
    assert_eq!(there.peer(theirs)?.greeting(), b"hello");
    Ok(())
}

pub fn a_refusal_gives_its_reason(setting: &Setting) -> Outcome {
    let engine = setting.open()?;
    let (listener, mut worker) = (engine.listen("127.0.0.1:0")?, engine.worker()?);
    let endless = "é".repeat(1 << 20);
    for (reason, told) in [("no \x1b[2J", r"no \u{1b}[2J"), (&endless, &endless[..2000])] {
        let connect = worker.start_connect(listener.local_addr(), &setting.peer)?;
        incoming(&listener, &mut worker).refuse(reason);
        let error = refused(worker.wait(connect), PermissionDenied).to_string();
        assert!(error.ends_with(&format!("it refused: {told}")), "{error}");
    }
    assert_eq!(worker.peers().count(), 0);
    Ok(())
}

/// A server that treats each client as its greeting asks, and tells of each that leaves.
fn hooked(engine: &Engine) -> Outcome<(Server, Receiver<(String, ErrorKind)>)> {
    let (log, departures) = mpsc::channel();
    let server = engine.listen("127.0.0.1:0")?.serve_with_hooks(
        &WorkerOptions::default(),
        &PeerOptions::default(),
        |client| {
            assert!(client.peer_addr().ip().is_loopback());
            let name = String::from_utf8_lossy(client.greeting()).into_owned();
            match &*name {
                "stranger" => Err("who are you?".into()),
                "panic now" => std::panic::resume_unwind(Box::new(())),
                "ramble" => Ok((vec![0; LONGEST + 1], name)),
                _ => Ok((format!("hello, {name}").into(), name)),
            }
        },
        move |name, why| {
            log.send((name.clone(), why.kind())).unwrap();
            if name == "panic later" {
                std::panic::resume_unwind(Box::new(()));
            }
        },
    )?;
    Ok((server, departures))
}

pub fn hooks_see_each_client_come_and_go(setting: &Setting) -> Outcome {
    let (server, departures) = hooked(&setting.open()?)?;
    let mut worker = setting.open()?.worker()?;
    let mut connect = |name| worker.connect_with(server.local_addr(), &greeting(name));
    let error = refused(connect("stranger"), PermissionDenied);
    assert!(error.to_string().ends_with("who are you?"), "{error}");
    let [polite, rude, staying] = [connect("polite")?, connect("rude")?, connect("staying")?];
    assert_eq!(worker.peer(staying)?.greeting(), b"hello, staying");

    worker.close(polite)?;
    assert_eq!(departures.recv_timeout(PATIENCE)?, ("polite".into(), Closed));
    worker.abort(rude)?;
    assert_eq!(departures.recv_timeout(PATIENCE)?, ("rude".into(), PeerFailed));
    drop(server);
    assert_eq!(Vec::from_iter(departures), [("staying".into(), Closed)]);
    Ok(())
}

pub fn a_server_outlives_its_hooks_mistakes(setting: &Setting) -> Outcome {
    let (server, departures) = hooked(&setting.open()?)?;
    let (address, mut worker) = (server.local_addr(), setting.open()?.worker()?);
    refused(worker.connect_with(address, &greeting("panic now")), PermissionDenied);
    refused(worker.connect_with(address, &greeting("ramble")), Unreachable);
    assert_eq!(departures.recv_timeout(PATIENCE)?, ("ramble".into(), InvalidInput));
    for name in ["panic later", "after it"] {
        let id = worker.connect_with(address, &greeting(name))?;
        worker.close(id)?;
        assert_eq!(departures.recv_timeout(PATIENCE)?, (name.into(), Closed));
    }
    Ok(())
}

/// There are more of them than it has credits for, and its hook hears of their sender after them.
pub fn a_server_discards_messages(setting: &Setting) -> Outcome {
    let (log, departures) = mpsc::channel();
    let server = setting.open()?.listen("127.0.0.1:0")?.serve_with_hooks(
        &with_messages(),
        &setting.peer,
        |_| Ok((Vec::new(), ())),
        move |(), why| log.send(why.kind()).unwrap(),
    )?;
    let mut worker = setting.open()?.worker_with(&with_messages())?;
    let id = worker.connect(server.local_addr())?;
    (0..600u64).try_for_each(|number| worker.peer(id)?.send(number).post())?;
    worker.close(id)?;
    assert_eq!(departures.recv_timeout(PATIENCE)?, Closed);
    Ok(())
}
