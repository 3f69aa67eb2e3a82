//! When a message is whole in its receiver's memory.

use std::time::Duration;

use bellpull::{MessageOptions, PeerId, Signal, Worker};
use bellpull_tests::{Outcome, PATIENCE, assert_same, pattern};

use crate::rig::{READ_WRITE, Setting, join, poll_until, rounds};

/// A sender, its name for the receiver, and the receiver.
fn pair(setting: &Setting) -> Outcome<(Worker, PeerId, Worker)> {
    let mut options = setting.worker_options();
    (options.messages, options.max_peers) = (Some(MessageOptions::default()), 1);
    let (mut sender, mut receiver) =
        (setting.open()?.worker_with(&options)?, setting.open_target()?.worker_with(&options)?);
    let [id, _] = join(setting, &mut sender, &mut receiver)?;
    Ok((sender, id, receiver))
}

/// Its receiver reads at most 4 MiB at a time.
pub fn a_message_of_several_bursts_comes_whole(setting: &Setting) -> Outcome {
    let (mut sender, id, mut receiver) = pair(setting)?;
    let long = pattern(1, (9 << 20) + 3);
    let messages = [&long[..], b"next"];
    let sends = messages.map(|message| sender.peer(id)?.send(message).queue());
    for (message, send) in messages.into_iter().zip(sends) {
        let send = send?;
        poll_until(&mut receiver, |_| sender.test(&send));
        sender.wait(send)?;
        assert_same(&receiver.receive(PATIENCE)?.expect("it is complete"), message, "a message");
    }
    Ok(())
}

/// Once the signal shows, the messages need nothing more of their sender, which is no longer driven.
pub fn a_signal_covers_earlier_messages(setting: &Setting) -> Outcome {
    let (mut sender, id, mut receiver) = pair(setting)?;
    let flag = receiver.engine().allocate_with(8, &setting.memory)?;
    let grant = flag.grant(.., READ_WRITE)?;
    let key = sender.peer(id)?.unpack(&grant.pack())?;
    for round in 1..=rounds(30) as u64 {
        let lens = [[8, 3000], [3000, 20_000], [20_000, 8]][round as usize % 3];
        let (messages, mut peer) = (lens.map(|len| pattern(round, len)), sender.peer(id)?);
        let sends = [peer.send(&messages[0]).queue()?, peer.send(&messages[1]).queue()?];
        let signal = peer.signal(Signal::set(&key, 0, round)).queue()?;
        if lens[0].max(lens[1]) > MessageOptions::default().short as usize {
            // A long message waits for its receiver, and so must the signal.
            let early = sender.within(Duration::from_millis(1), |it| it.peer(id)?.flush());
            assert!(early.is_err() && flag.load(0)? < round, "the signal has gone ahead");
        }
        poll_until(&mut sender, |_| {
            receiver.progress();
            flag.load(0).unwrap() == round
        });
        for message in &messages {
            assert_same(&receiver.receive(PATIENCE)?.expect("it is covered"), message, round);
        }
        sends.into_iter().chain([signal]).try_for_each(|request| sender.wait(request))?;
    }
    Ok(())
}
