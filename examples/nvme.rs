//! An NVMe over Fabrics host: identifies a controller, then writes a block and reads it back.
//!
//! ```text
//! cargo run -p bellpull-examples --example nvme -- 192.0.2.1:4420 nqn.2014-08.org.example:disk 7
//! ```
//!
//! **It overwrites that block of namespace 1.**
//!
//! Each NVMe queue is one RC connection. The host sends a 64-byte command that names its memory by
//! address and rkey. The target reads or writes that memory, and sends a 16-byte response.

use std::error::Error;
use std::time::{Duration, Instant};

use bellpull::verbs::cm::{self, Link};
use bellpull::verbs::{Access, BufferPool, CompletionQueue, CqOptions, DeviceOptions};
use bellpull::verbs::{ProtectionDomain, QpId, QpOptions, Region, Request};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "usage: nvme ADDRESS:PORT SUBSYSTEM_NQN BLOCK_TO_OVERWRITE";
const HOST_NQN: &str = "nqn.2014-08.org.example:bellpull";
const PATIENCE: Duration = Duration::from_secs(30);
/// The least that an admin queue may have. This host has one command in flight.
const QUEUE_DEPTH: u16 = 32;
const NAMESPACE: u32 = 1;
/// Asks the target to create a controller.
const ANY_CONTROLLER: u16 = 0xFFFF;

/// A submission queue entry. Its fields are little-endian, and most depend on the opcode.
#[derive(Clone, Copy)]
struct Command([u8; 64]);

impl Command {
    fn new(opcode: u8) -> Self {
        const USES_SGLS: u8 = 0x40;
        const KEYED_DATA_BLOCK: u8 = 0x40;
        Self([0; 64]).with(0, &[opcode, USES_SGLS]).with(39, &[KEYED_DATA_BLOCK])
    }

    fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn fabrics(kind: u8) -> Self {
        Self::new(0x7F).with(4, &[kind])
    }

    fn set_property(offset: u32, value: u32) -> Self {
        Self::fabrics(0).with(44, &offset.to_le_bytes()).with(48, &value.to_le_bytes())
    }

    fn connect(queue: u16) -> Self {
        Self::fabrics(1).with(42, &queue.to_le_bytes()).with(44, &(QUEUE_DEPTH - 1).to_le_bytes())
    }

    fn get_property(offset: u32) -> Self {
        Self::fabrics(4).with(44, &offset.to_le_bytes())
    }

    /// With namespace 0, it identifies the controller.
    fn identify(namespace: u32) -> Self {
        Self::new(0x06).with(4, &namespace.to_le_bytes()).with(40, &[(namespace == 0).into()])
    }

    fn ask_for_one_io_queue() -> Self {
        Self::new(0x09).with(40, &[0x07])
    }

    fn write(block: u64) -> Self {
        const FORCE_UNIT_ACCESS: u8 = 0x40;
        Self::read(block).with(0, &[0x01]).with(51, &[FORCE_UNIT_ACCESS])
    }

    fn read(block: u64) -> Self {
        Self::new(0x02).with(4, &NAMESPACE.to_le_bytes()).with(40, &block.to_le_bytes())
    }

    /// The low bits of the opcode, or of a fabrics command's kind, say which way its data go.
    fn access(&self) -> Access {
        let code = if self.0[0] == 0x7F { self.0[4] } else { self.0[0] };
        if code & 1 == 1 { Access::READ } else { Access::WRITE }
    }
}

struct Queue {
    /// Dropping it disconnects.
    _link: Link,
    cq: CompletionQueue,
    qp: QpId,
    domain: ProtectionDomain,
    responses: BufferPool,
}

impl Queue {
    /// Connects queue `number`, of which 0 is the admin queue. Returns its controller too.
    fn connect(
        domain: &ProtectionDomain,
        (address, subsystem): (&str, &str),
        number: u16,
        controller: u16,
    ) -> Result<(Self, u16)> {
        let mut cq = domain.device().create_cq(&CqOptions::default())?;
        let qp = cq.create_qp(domain, &QpOptions::default())?;
        // The format, the queue, the sizes of its two halves, and for an I/O queue its controller.
        let fields = [0, number, QUEUE_DEPTH, QUEUE_DEPTH - 1, controller * u16::from(number != 0)];
        let mut request = fields.map(u16::to_le_bytes).concat();
        request.resize(32, 0);
        let mut link = Link::connect(&mut cq, qp, address, &request)?;
        link.wait_established(&mut cq, PATIENCE)?;

        let (domain, responses) = (domain.clone(), domain.create_buffers(1, 16)?);
        let mut queue = Self { _link: link, cq, qp, domain, responses };
        let mut data = [0; 1024];
        data[..16].copy_from_slice(b"bellpull-example");
        data[16..18].copy_from_slice(&controller.to_le_bytes());
        for (field, name) in data[256..].chunks_mut(256).zip([subsystem, HOST_NQN]) {
            field
                .get_mut(..name.len())
                .ok_or("the NQN is too long")?
                .copy_from_slice(name.as_bytes());
        }
        let controller = queue.transfer(Command::connect(number), &mut data)?;
        Ok((queue, controller as u16))
    }

    /// Runs a command that moves `data`. The target has an rkey for them only meanwhile.
    fn transfer(&mut self, command: Command, data: &mut [u8]) -> Result<u32> {
        let region = Region::from(data.to_vec());
        let memory = self.domain.register(&region, .., command.access())?;
        let command = command
            .with(24, &memory.remote().address.to_le_bytes())
            .with(32, &data.len().to_le_bytes()[..3])
            .with(35, &memory.remote().key.to_le_bytes());
        let result = self.run(command)?;
        memory.revoke()?;
        region.read(0, data)?;
        Ok(result)
    }

    /// Runs a command, and returns the first word of its response.
    fn run(&mut self, command: Command) -> Result<u32> {
        let mut qp = self.cq.qp(self.qp)?;
        qp.post_receive(0, self.responses.take().ok_or("a response is outstanding")?)?;
        qp.post(Request::send(&command.0))?;
        loop {
            let done = self.cq.wait(PATIENCE)?.ok_or("the target has gone quiet")?;
            if let Some(failure) = self.cq.qp(self.qp)?.failure() {
                return Err(failure.into());
            }
            let Some(buffer) = done.buffer else { continue };
            let response = u128::from_le_bytes(buffer[..].try_into()?);
            return match (response >> 113) & 0x7FF {
                0 => Ok(response as u32),
                status => Err(format!("opcode {:#x} got status {status:#x}", command.0[0]).into()),
            };
        }
    }
}

/// Sets CC to "enabled, with entries of 64 and 16 bytes", and waits until CSTS says "ready".
fn enable(admin: &mut Queue) -> Result<()> {
    admin.run(Command::set_property(0x14, 4 << 20 | 6 << 16 | 1))?;
    let start = Instant::now();
    while admin.run(Command::get_property(0x1C))? & 1 == 0 {
        if start.elapsed() > PATIENCE {
            return Err("the controller never became ready".into());
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let [_, address, subsystem, block] = &Vec::from_iter(std::env::args())[..] else {
        return Err(USAGE.into());
    };
    let (target, block) = ((&**address, &**subsystem), block.parse::<u64>()?);
    let domain = cm::open_for(address, &DeviceOptions::default())?.create_pd()?;
    let (mut admin, controller) = Queue::connect(&domain, target, 0, ANY_CONTROLLER)?;
    enable(&mut admin)?;

    let mut page = [0; 4096];
    admin.transfer(Command::identify(0), &mut page)?;
    let [serial, model] = [4..24, 24..64].map(|field| String::from_utf8_lossy(&page[field]));
    let (name, serial, model) = (domain.device().name(), serial.trim(), model.trim());
    println!("{name}: controller {controller} is model {model}, serial {serial}");

    admin.transfer(Command::identify(NAMESPACE), &mut page)?;
    let blocks = u64::from_le_bytes(page[..8].try_into()?);
    let format = 128 + 4 * usize::from(page[26] & 0xF);
    let log_size = Some(page[format + 2]).filter(|log| (9..=16).contains(log));
    let size = 1 << log_size.ok_or("the namespace is inactive, or its blocks are too large")?;
    println!("namespace {NAMESPACE} has {blocks} blocks of {size} bytes");

    admin.run(Command::ask_for_one_io_queue())?;
    let (mut io, _) = Queue::connect(&domain, target, 1, controller)?;
    let text = format!("block {block}, by {name}\n");
    let (mut written, mut read) = (Vec::from_iter(text.bytes().cycle().take(size)), vec![0; size]);
    io.transfer(Command::write(block), &mut written)?;
    io.transfer(Command::read(block), &mut read)?;
    if read != written {
        return Err(format!("block {block} reads back differently").into());
    }
    println!("block {block} was written, and reads back the same");
    Ok(())
}
