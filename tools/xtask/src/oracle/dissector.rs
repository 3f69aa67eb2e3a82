//! Our packets before Wireshark's dissector, as the kernel saw them on loopback.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::lab::Lab;
use super::{Check, process};
use crate::tool::{self, IP, TSHARK, UNSHARE};

const DSCP: u8 = 26;
const SOURCE_PORT: &str = "51234";

/// From SEND First to FETCH ADD: all of RC but the sends that invalidate.
const OPCODES: std::ops::RangeInclusive<u8> = 0..=20;
/// SEND Only, without and with an immediate.
const UD_OPCODES: [u8; 2] = [100, 101];
const QKEY: u64 = 0x0123_4567;
/// A NAK for a remote access error.
const ACCESS_NAK: &str = "98";

const FIELDS: [&str; 9] = [
    "infiniband.bth.opcode",
    "infiniband.aeth.syndrome",
    "ip.dsfield.dscp",
    "ipv6.tclass.dscp",
    "udp.srcport",
    "infiniband.deth.q_key",
    "infiniband.deth.srcqp",
    "_ws.expert",
    "_ws.malformed",
];

pub fn checks() -> Vec<Check> {
    // A bnxt cannot be given a source port.
    let cases = [
        ("soft", "127.0.0.1", Some(SOURCE_PORT)),
        ("soft", "::1", Some(SOURCE_PORT)),
        ("mlx5-model", "127.0.0.1", Some(SOURCE_PORT)),
        ("bnxt-p7-model", "127.0.0.1", None),
    ];
    let check = |(device, address, port)| {
        Check::new(format!("tshark {device} {address}"), move |lab| {
            dissect(lab, device, address, port)
        })
    };
    cases.map(check).into()
}

fn dissect(lab: &Lab, device: &str, address: &str, source_port: Option<&str>) -> Result<()> {
    let pcap = tempfile::NamedTempFile::new()?;
    let mut traffic = UNSHARE.command()?;
    traffic.args(["--net", "--map-root-user", "sh", "-c"]);
    traffic.arg(r#""$0" link set lo up gso_max_segs 1 && exec "$@""#).arg(IP.path()?);
    traffic.arg(lab.built.join("traffic")).args([device, address]).arg(pcap.path());
    traffic.arg(format!("--traffic-class={}", DSCP << 2));
    traffic.args(source_port.map(|port| format!("--udp-source-port={port}")));
    let sender: u64 = process::run(&mut traffic)?
        .lines()
        .find_map(|line| line.parse().ok())
        .context("no number was printed")?;

    let mut tshark = TSHARK.command()?;
    tshark.args(["-n", "-o", "ip.check_checksum:true", "-T", "fields"]);
    tshark.args(FIELDS.map(|field| format!("-e{field}")));
    let table = tool::text(tshark.arg("-r").arg(pcap.path()))?;

    let (mut opcodes, mut refused) = (BTreeSet::new(), false);
    for (frame, row) in (1..).zip(table.lines()) {
        let [opcode, syndrome, ipv4, ipv6, port, qkey, srcqp, "", ""] =
            row.split('\t').collect::<Vec<_>>()[..]
        else {
            bail!("tshark complains of frame {frame}: {row}");
        };
        let Ok(opcode) = opcode.parse::<u8>() else { bail!("frame {frame} is not RoCE: {row}") };
        ensure!([ipv4, ipv6].concat() == DSCP.to_string(), "frame {frame} has another DSCP: {row}");
        ensure!(
            source_port.is_none_or(|it| it == port),
            "frame {frame} is from another port: {row}"
        );
        let deth =
            [qkey, srcqp].map(|it| u64::from_str_radix(it.trim_start_matches("0x"), 16).ok());
        let expected = [QKEY, sender].map(|it| UD_OPCODES.contains(&opcode).then_some(it));
        ensure!(deth == expected, "frame {frame} has the wrong DETH: {row}");
        opcodes.insert(opcode);
        refused |= syndrome == ACCESS_NAK;
    }
    ensure!(
        opcodes == OPCODES.chain(UD_OPCODES).collect(),
        "the capture has the opcodes {opcodes:?}"
    );
    ensure!(refused, "the capture has no NAK");
    Ok(())
}
