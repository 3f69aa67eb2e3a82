//! Ports as real hosts have them: GID tables with entries that cannot be used, partitions, and
//! peers that are slow to answer ARP.

use bellpull::verbs::{self, CqOptions, Device, DeviceOptions, Endpoint, Gid, QpOptions};
use bellpull::{Error, ErrorKind};
use bellpull_base::record::{Format, Reader, Writer};
use bellpull_tests::Outcome;

use crate::addresses::exchange;
use crate::rig::{End, Rig};

/// The rig's model as the variant that `words` name, with path settings such as `gid=3`.
fn open(rig: &Rig, words: &str, settings: &[(&str, &str)]) -> Outcome<Device> {
    let mut options = DeviceOptions::named(&rig.near.label);
    options.model = Some(words.into());
    options.address = Some(([127, 0, 0, 1], 0).into());
    for (name, value) in settings {
        options.path_settings.set(name, value)?;
    }
    Ok(verbs::open(&options)?)
}

pub fn end(rig: &Rig, words: &str, settings: &[(&str, &str)]) -> Outcome<End> {
    End::new(open(rig, words, settings)?, &QpOptions::default())
}

fn offered(end: &mut End) -> Vec<Gid> {
    end.qp().endpoint().addresses.iter().map(|address| address.gid).collect()
}

fn why_no_queue_pair(device: &Device) -> Outcome<Error> {
    let mut cq = device.create_cq(&CqOptions::default())?;
    Ok(cq.create_qp(&device.create_pd()?, &QpOptions::default()).unwrap_err())
}

fn why_no_connection(a: &mut End, b: &mut End) -> Error {
    let theirs = b.qp().endpoint().clone();
    a.qp().connect(&theirs).unwrap_err()
}

#[track_caller]
fn assert_error(error: &Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

pub fn empty_gids_are_not_used(rig: &Rig) -> Outcome {
    for words in [["infiniband,grh"; 2], ["infiniband", "infiniband,grh"]] {
        let (mut a, mut b) = (end(rig, words[0], &[])?, end(rig, words[1], &[])?);
        a.connect(&mut b)?;
        exchange(&mut a, &b)?;
        let listed: Vec<_> = a.device.gids(1)?.iter().map(|entry| entry.gid).collect();
        assert_eq!(listed, [a.qp().connection().unwrap().local]);
        assert_eq!(offered(&mut a), listed);
    }
    let error = why_no_queue_pair(&open(rig, "infiniband", &[("gid", "1")])?)?;
    assert_error(&error, ErrorKind::NotFound, "no usable GID at index 1");
    Ok(())
}

/// The first release finds a path to another container on its port only if that container's record
/// hides its host. The record can, unless it was packed before the queue pair connected.
pub fn first_release_in_another_container(rig: &Rig) -> Outcome {
    const FORMAT: Format = Format { kind: 1, version: 1, name: "queue pair endpoint" };
    let host_in = |record: &[u8]| -> Outcome<u64> {
        Ok(u64::from_le_bytes(Reader::new(FORMAT, record)?.take()?))
    };
    let device = open(rig, "infiniband", &[])?;
    let end = || End::new(device.clone(), &QpOptions::default());
    let (mut early, mut late, mut old) = (end()?, end()?, end()?);
    let sent_early = early.qp().endpoint().to_bytes();
    let host = host_in(&sent_early)?;
    assert_ne!(host, 0);

    // What that release packs: another host, no extension, and the port's GID.
    let Endpoint { number, psn, lid, addresses, .. } = old.qp().endpoint().clone();
    let mut record = Writer::new(FORMAT, 1);
    record.put((!host).to_le_bytes()).put(number.to_le_bytes()).put(psn.to_le_bytes());
    let (infiniband, read_depth, flags, address_count, mtu_256) = (1, 1, 0, 1, 1);
    record.put(lid.to_le_bytes()).put([infiniband, read_depth, flags, address_count]);
    record.put(addresses[0].gid.octets()).put([128, mtu_256]);
    let old = Endpoint::from_bytes(&record.finish())?;

    assert_error(&early.qp().connect(&old).unwrap_err(), ErrorKind::Unreachable, "upgrade it");
    assert_eq!(early.qp().endpoint().to_bytes(), sent_early);

    let cloned_before = late.qp().endpoint().clone();
    let connection = late.qp().connect(&old)?;
    assert_eq!([connection.local, connection.remote], [addresses[0].gid; 2]);
    assert_eq!(host_in(&cloned_before.to_bytes())?, 0);
    assert_eq!(cloned_before.to_bytes(), late.qp().endpoint().to_bytes());
    Ok(())
}

pub fn partition_has_a_full_member(rig: &Rig) -> Outcome {
    let with = |keys: &str, settings| end(rig, &format!("infiniband,pkeys={keys}"), settings);
    for (ours, theirs) in [
        ("0x7fff+0x8012", "0x7fff+0x8012"),
        ("0x7fff+0x8012", "0+0x8000+0x0012"),
        // A full member of the default partition, such as a storage server, has no other.
        ("0x7fff+0x8012", "0xffff"),
        ("0x7fff+0xffff", "0x7fff+0xffff"),
    ] {
        let (mut a, mut b) = (with(ours, &[])?, with(theirs, &[])?);
        a.connect(&mut b)?;
        exchange(&mut a, &b)?;
    }
    let mut named = with("0xffff+0x8012", &[("partition-key", "0x12")])?;
    let mut other = with("0x7fff+0x8012", &[])?;
    named.connect(&mut other)?;
    exchange(&mut named, &other)?;

    let error = why_no_connection(&mut with("0x7fff+0x8012", &[])?, &mut with("0x7fff", &[])?);
    assert_error(&error, ErrorKind::Unreachable, "(0x7fff, 0x8012) and the peer's (0x7fff)");
    Ok(())
}

pub fn gids_of_other_namespaces_are_not_used(rig: &Rig) -> Outcome {
    let (mut a, mut b) = (end(rig, "other-namespaces", &[])?, end(rig, "other-namespaces", &[])?);
    a.connect(&mut b)?;
    exchange(&mut a, &b)?;
    assert_eq!(offered(&mut a), [a.qp().connection().unwrap().local]);
    assert_eq!(Vec::from_iter(a.device.gids(1)?.iter().map(|entry| entry.index)), [6, 7]);

    // One that is named is the user's own choice, as in a bridged container.
    for gid in ["198.51.100.7", "3"] {
        let mut borrower = end(rig, "other-namespaces", &[("gid", gid)])?;
        assert_eq!(offered(&mut borrower)[0].to_string(), "198.51.100.7");
    }
    let error = why_no_queue_pair(&open(rig, "no-own-gid", &[])?)?;
    assert_error(&error, ErrorKind::Unreachable, "give the container an interface");
    Ok(())
}

pub fn gid_is_named_by_its_interface(rig: &Rig) -> Outcome {
    let (mut a, mut b) = (end(rig, "", &[("gid", "lo")])?, end(rig, "", &[])?);
    a.connect(&mut b)?;
    exchange(&mut a, &b)?;
    let error = why_no_queue_pair(&open(rig, "", &[("gid", "nowhere0")])?)?;
    assert_error(&error, ErrorKind::NotFound, "\"nowhere0\"; it has 127.0.0.1 (index 3, on lo)");
    Ok(())
}

/// Each look-up stands for a second, and `connect` allows five.
pub fn mac_is_looked_up_until_the_timeout(rig: &Rig) -> Outcome {
    let (mut a, mut b) = (end(rig, "arp-timeouts=4", &[])?, end(rig, "", &[])?);
    a.connect(&mut b)?;
    exchange(&mut a, &b)?;

    let error = why_no_connection(&mut end(rig, "arp-timeouts=5", &[])?, &mut b);
    assert_error(&error, ErrorKind::Unreachable, "no MAC address for the peer in 5 s");

    let (mut hasty, limit) = (end(rig, "arp-timeouts=4", &[])?, std::time::Duration::from_secs(2));
    let error = hasty.qp().connect_within(b.qp().endpoint(), limit).unwrap_err();
    assert_error(&error, ErrorKind::Unreachable, "no MAC address for the peer in 2 s");
    Ok(())
}
