//! A guest that sends nearly what it should, or anything at all.

use bellpull_hw_specs::mlx5::ifc::op;
use bellpull_hw_specs::mlx5::{UAR_SIZE, cqe_opcode, opcode};

use super::driver::{Driver, MAC, PAGE, Reply};
use super::queues::{Queues, registration};
use super::traffic::{large_send, packet, straddling_write};

/// Makes an object of each kind and uses it. Returns how many entries succeeded.
fn session(queues: &mut Queues) -> Reply<usize> {
    queues.open()?;
    let buffer = queues.driver.page();
    let (qp, key) = (&mut queues.connection(buffer, &[])?, queues.fast_key()?);
    let mut done = queues.post(qp, opcode::UMR, key, &registration(&[buffer; 2]));
    done.extend(queues.post(qp, opcode::RDMA_WRITE, 0, &straddling_write(queues, buffer, key)));
    done.extend(queues.post(qp, opcode::SEND_INVAL, key, &queues.data(buffer, 8)));
    queues.listen(buffer)?;
    let (sq, body) = (&mut queues.sq()?, large_send(queues, buffer, &packet(MAC)));
    done.extend(queues.post(sq, opcode::TSO, 0, &body));
    Ok(done.iter().filter(|entry| entry.op_own >> 4 < cqe_opcode::REQ_ERR).count())
}

/// Two sends and their three receives, a registration and a write.
const WHOLE_SESSION: Reply<usize> = Ok(7);

fn assert_a_new_driver_can_start(mut queues: Queues, seed: u64) {
    queues.driver.gremlin = None;
    // Whatever is still on its way lands before the next driver has any queue.
    queues.driver.boot().unwrap();
    queues.driver.settle();
    assert_eq!(session(&mut queues), WHOLE_SESSION, "seed {seed}");
}

#[test]
fn a_damaged_session_harms_only_itself() {
    let mut outcomes = Vec::new();
    for seed in 0..60 {
        let mut queues = Queues::before_boot(Driver::new(""));
        queues.driver.gremlin = Some(fastrand::Rng::with_seed(seed));
        outcomes.push(session(&mut queues));
        assert_a_new_driver_can_start(queues, seed);
    }
    assert!(outcomes.iter().any(Result::is_err), "no damage reached a command");
    assert!(outcomes.iter().any(|it| it.is_ok() && *it != WHOLE_SESSION), "none reached an entry");
}

#[test]
fn random_commands_stores_and_frames_harm_only_their_session() {
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut queues = Queues::before_boot(Driver::new(""));
        assert_eq!(session(&mut queues), WHOLE_SESSION);
        let opcodes = op::ALL.iter().map(|it| it.0).filter(|&it| it > op::DISABLE_HCA);
        for opcode in opcodes.cycle().take(300) {
            // Mostly zeroes, and the small numbers that objects have.
            let mut bytes = vec![0; random.choice([16, 64, 280, 1100]).unwrap()];
            for _ in 0..random.usize(..bytes.len() / 2) {
                let at = random.usize(..bytes.len());
                bytes[at] = random.choice([1, 0x10, 0xff, random.clone().u8(..)]).unwrap();
            }
            if random.bool() {
                bytes[6..12].copy_from_slice(&[0, random.u8(..2), 0, 0, 0, 0x10]);
            }
            let _ = queues.driver.command(opcode, &bytes);
            let register = random.choice([0x20, 0x40, 0x800, random.clone().usize(..UAR_SIZE)]);
            queues.ring(register.unwrap(), &bytes[8..][..random.usize(1..=8)]);
            queues.driver.load(random.u64(..2 * PAGE));
            let _ =
                queues.driver.cable.send(&[&MAC, &bytes[..random.usize(..bytes.len())]].concat());
            queues.driver.settle();
        }
        assert_a_new_driver_can_start(queues, seed);
    }
}
