//! The decoder, on bytes from real cards and on logs as people paste them.

use bellpull_providers::decode::{Entry, Format, find};
use bellpull_providers::{ErrorKind, Status};
use proptest::collection::vec;
use proptest::prelude::*;

const LIBMLX5: &str = include_str!("logs/libmlx5.txt");
const KERNEL: &str = include_str!("logs/kernel.txt");
const DPDK: &str = include_str!("logs/dpdk.txt");

fn entries(text: impl AsRef<[u8]>, format: Option<Format>) -> Vec<Entry> {
    find(text.as_ref(), format).map(|found| found.unwrap().entry).collect()
}

fn outcomes(text: &str, format: Option<Format>) -> Vec<String> {
    let all = find(text.as_bytes(), format);
    all.map(|found| found.map_or_else(|error| error.to_string(), |it| it.entry.summary)).collect()
}

fn each_line(text: &str, change: impl Fn(usize, &str) -> String) -> String {
    text.lines().enumerate().map(|(index, line)| change(index, line) + "\n").collect()
}

fn without(text: &str, lost: &[usize]) -> String {
    each_line(text, |index, line| if lost.contains(&index) { String::new() } else { line.into() })
}

#[test]
fn real_cqes_say_what_their_reports_do() {
    let found: Vec<_> = find([LIBMLX5, KERNEL, DPDK].concat().as_bytes(), None)
        .map(|found| found.unwrap())
        .map(|found| {
            let names = ["wqe_opcode", "qpn", "wqe_counter", "vendor_err_synd", "srqn_uidx"];
            assert!(!found.entry.causes.is_empty());
            (
                found.line,
                found.entry.status.unwrap(),
                names.map(|it| found.entry.value(it).unwrap()),
            )
        })
        .collect();
    let expected = [
        (2, Status::RemoteAccess, [0x10, 0x12abe, 0xdd0, 0x88, 2]),
        (8, Status::LocalProtection, [0x0a, 0x19a1, 0xc092, 0x52, 0xb3]),
        (14, Status::Fatal, [0x25, 0x11b9, 0xe, 0x78, 0]),
        (25, Status::LocalProtection, [0x0a, 0x1542, 0x19, 0x53, 0x13]),
    ];
    assert_eq!(found, expected);
    assert_eq!(
        outcomes(KERNEL, None),
        ["memory registration (UMR) on QP 0x11b9: memory bind error"]
    );
}

#[test]
fn pasting_changes_nothing() {
    let prefixes = [
        "> > ",
        ">",
        "+",
        "    ",
        "# ",
        "[1,12]<stderr>:",
        "12: ",
        "[ 1234.567890] ",
        "Dec 10 10:20:30 node01 kernel: ",
        "2024-05-06T07:08:09.1234567Z ",
        "worker-1  | ",
        "job.log:",
        "\x1b[31m",
    ];
    for log in [LIBMLX5, DPDK, &KERNEL.replace("\n>                    ", "")] {
        let mut forms = Vec::from(prefixes.map(|it| each_line(log, |_, line| [it, line].concat())));
        forms.extend(["\r\n", "\r", "\n\n", "<br>", "\\n", "#012"].map(|it| log.replace('\n', it)));
        forms.extend(["\t", "\u{a0}", "  "].map(|space| log.replace(' ', space)));
        forms.extend([
            log.to_uppercase(),
            format!("\u{feff}```\n{}```", log.trim_end()),
            each_line(log, |index, line| format!("{:6}\t{line}", index + 8)),
            each_line(log, |_, line| format!(r#"{{"log":"{line}\n","stream":"stderr"}}"#)),
            each_line(log, |_, line| format!("{line}\nlink 2 is up")),
        ]);
        let expected = entries(log, None);
        for form in forms {
            assert_eq!(entries(&form, None), expected, "{form}");
        }
        let utf16: Vec<_> = log.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(entries([&[0xff, 0xfe], &utf16[..]].concat(), None), expected);
    }
}

#[test]
fn headings_and_line_breaks_are_optional() {
    let expected = entries(LIBMLX5, None);
    assert_eq!(entries(without(LIBMLX5, &[0, 1, 6, 7]), None), expected);
    assert_eq!(entries(LIBMLX5.replace("\n0", " 0"), None), expected);
    assert_eq!(entries(LIBMLX5.replace(" 0", "\n0"), None), expected);
}

#[test]
fn ranks_that_print_at_once_are_kept_apart() {
    let lines: Vec<_> = LIBMLX5.lines().collect();
    for form in [
        "[1,N]<stderr>:",
        "[rankN]: ",
        "N: ",
        "gpu-0N: ",
        "worker-N  | ",
        "(Worker pid=7N, ip=10.0.0.1) ",
        "Dec 10 10:20:30 node01 app[7N]: ",
    ] {
        let [first, second] = ["1", "2"].map(|rank| form.replace('N', rank));
        let both = |row: usize| format!("{first}{}\n{second}{}\n", lines[row], lines[row + 6]);
        let expected = entries(LIBMLX5, None);
        assert_eq!(entries((1..6).map(both).collect::<String>(), None), expected, "{form}");
        let only_on_headings = LIBMLX5.replace("mlx5: ", &format!("{first}mlx5: "));
        assert_eq!(entries(only_on_headings, None), expected, "{form}");
    }
}

#[test]
fn dumps_of_a_file_may_leave_rows_out_or_end_short() {
    const HEXDUMP: &str = "\
        00000000  00 00 00 00 00 00 00 00  00 00 00 00 00 00 00 00  |................|\n*\n\
        00000030  00 00 00 00 00 00 88 13  10 01 2a be 0d d0 c1 d3  |..........*.....|\n\
        00000040\n";
    let plain = format!("{0:060}\n{0:048}881310012abe\n0dd0c1d3\n", 0);
    for text in [HEXDUMP, &plain] {
        let found = outcomes(text, Some(Format::Mlx5Cqe));
        assert_eq!(found, ["RDMA read on QP 0x12abe: remote access error"], "{text}");
    }
    let far_on = HEXDUMP.replace("00000030", "0fffff30").replace("00000040", "0fffff40");
    assert_eq!(outcomes(&far_on, None), ["RDMA read on QP 0x12abe: remote access error"]);

    let no_op = "00000000  00 00 05 00 00 01 23 01  00 00 00 08 00 00 00 00  |......#.........|\n\
                 00000010  00 00 00 00 00 00 00 00  00 00 00 00 00 00 00 00  |................|\n\
                 *\n00000080\n";
    assert_eq!(outcomes(no_op, Some(Format::Mlx5Wqe)), ["no-op on QP 0x123"]);
}

#[test]
fn a_dpdk_ring_gives_only_its_errors() {
    let rows = without(DPDK, &[0]);
    let (good, later) = (rows.replace("B0 D2", "B0 00"), rows.replace("\n0000000", "\n0000010"));
    let log = format!(
        "Unexpected CQE error syndrome 0x04 CQN = 256 SQN = 5442\n\
         MLX5 Error CQ: at [0x1000], len=128\n{good}{later}MLX5 Error SQ: at [0x2000], len=64\n{rows}"
    );
    assert_eq!(entries(log, None), entries(DPDK, None));
}

#[test]
fn a_syndrome_alone_is_explained_once() {
    let line = "mlx5_core: Error cqe on cqn 0x4, opcode 0xd, syndrome 0x4, vendor syndrome 0x53\n";
    assert_eq!(outcomes(line, None), ["local protection error (the log has only the syndrome)"]);
    assert_eq!(entries([line, &without(DPDK, &[0])].concat(), None), entries(DPDK, None));
}

#[test]
fn what_is_missing_is_named_and_the_rest_still_decoded() {
    let second = "send on QP 0x19a1: local protection error";
    for (lost, complaint) in [
        (&[5][..], "line 2: the CQE has 48 of its 64 bytes; 16 are missing, and the error is"),
        (&[2, 3, 4, 5], "line 2: an error CQE is announced, and its four rows"),
        (&[3], "its last row says: RDMA read on QP 0x12abe: remote access error"),
        (&[1, 2, 3, 7], "has 32 of its 64 bytes; 32 are missing, before its last row"),
    ] {
        let found = outcomes(&without(LIBMLX5, lost), None);
        assert!(found[0].contains(complaint) && found[1..] == [second], "{found:?}");
    }
    let found = outcomes(&without(DPDK, &[1, 3]), None);
    assert!(found.len() == 1 && found[0].contains("row 00000000, 00000020"), "{found:?}");
    assert!(outcomes(&LIBMLX5.replace("c1d3", "c103"), None)[0].contains("unlike an error CQE"));
}

#[test]
fn other_hex_is_passed_over() {
    let log = "RSP: 0018:ffffb2c3 EFLAGS: 00010246\nd41d8cd98f00b204e9800998ecf8427e\n";
    assert_eq!(outcomes(&[log, &without(LIBMLX5, &[1, 5, 7, 11])].concat(), None), [""; 0]);
}

#[test]
fn wqes_are_read_in_series() {
    let write = "00000508 00012303 00000008 00000000\n00007f00 00001000 0000abcd 00000000\n\
                 80000005 68656c6c 6f000000 00000000\ndeadbeef deadbeef deadbeef deadbeef\n";
    let add = "00000612 00012304 00000000 00000000\n00007f00 00002000 0000abcd 00000000\n\
               00000000 00000007 00000000 00000000\n00000008 00000042 00005500 00000040\n";
    let found = entries([write, add].concat(), Some(Format::Mlx5Wqe));
    let expected = [
        "mlx5-wqe: RDMA write on QP 0x123: opcode=0x8 wqe_index=0x5 qpn=0x123 ds=0x3 fm_ce_se=0x8 \
         raddr=0x7f0000001000 rkey=0xabcd inline=0x5",
        "mlx5-wqe: fetch-and-add on QP 0x123: opcode=0x12 wqe_index=0x6 qpn=0x123 ds=0x4 \
         fm_ce_se=0x0 raddr=0x7f0000002000 rkey=0xabcd swap_add=0x7 compare=0x0 byte_count=0x8 \
         lkey=0x42 addr=0x550000000040",
    ];
    assert_eq!(found.iter().map(Entry::to_string).collect::<Vec<_>>(), expected);
    assert!(format!("{:#}", found[0]).contains("5 bytes: 68 65 6c 6c 6f"));
    let cut = outcomes(&without(add, &[3]), Some(Format::Mlx5Wqe));
    assert_eq!(cut, ["line 1: the mlx5-wqe has 48 of its 64 bytes; 16 are missing"]);
}

#[test]
fn bnxt_entries_are_little_endian() {
    let read = "06 01 03 00 00 00 00 00 00 01 00 00 00 00 00 00\n\
                00 10 00 00 00 7f 00 00 cd ab 00 00 00 00 00 00\n\
                40 00 00 00 00 55 00 00 42 00 00 00 00 01 00 00\n";
    assert_eq!(
        entries(read, Some(Format::BnxtWqe))[0].to_string(),
        "bnxt-wqe: RDMA read: wqe_type=0x6 flags=0x1 wqe_size=0x3 length=0x100 \
         remote_va=0x7f0000001000 remote_key=0xabcd size=0x100 l_key=0x42 va=0x550000000040"
    );
    let failed = "00000000: 0900 0000 0000 0000 0201 0000 0000 0000  ................\n\
                  00000010: 0000 0000 0000 0000 0107 0000 0000 0000  ................\n";
    assert_eq!(
        entries(failed, Some(Format::BnxtCqe))[0].to_string(),
        "bnxt-cqe: send queue: remote access error: cqe_type=0x0 status=0x7 qp_handle=0x9 \
         sq_cons_idx=0x102 toggle=0x1"
    );
}

#[test]
fn datagrams_name_their_peers() {
    let send = "0000050a 00012305 00000008 00000000\n11111111 00000000 80000456 0000c001\n\
                00000000 02be0000 80016840 00300001\n00000000 00000000 0000ffff c0000201\n\
                00000008 00000042 00005500 00000040\n";
    assert_eq!(
        entries(send, Some(Format::Mlx5Datagram))[0].to_string(),
        "mlx5-datagram: send on QP 0x123: opcode=0xa wqe_index=0x5 qpn=0x123 ds=0x5 fm_ce_se=0x8 \
         qkey=0x11111111 dqp=0x456 rlid=0xc001 rmac=0x2be00008001 tclass=0x68 rgid=0xffffc0000201 \
         byte_count=0x8 lkey=0x42 addr=0x550000000040"
    );
    let compact = "0000050a 00012303 00000008 00000000\n11111111 00000000 00000456 00000007\n\
                   00000008 00000042 00005500 00000040\n00000000 00000000 00000000 00000000\n";
    assert_eq!(
        entries(compact, Some(Format::Mlx5Datagram))[0].to_string(),
        "mlx5-datagram: send on QP 0x123: opcode=0xa wqe_index=0x5 qpn=0x123 ds=0x3 fm_ce_se=0x8 \
         qkey=0x11111111 dqp=0x456 rlid=0x7 byte_count=0x8 lkey=0x42 addr=0x550000000040"
    );
    let received = "30 00 ff ff 00 00 00 00 09 00 00 00 00 00 00 00\n\
                    02 be 00 00 80 01 56 34 05 00 20 00 07 00 00 12\n";
    assert_eq!(
        entries(received, Some(Format::BnxtCqe))[0].to_string(),
        "bnxt-cqe: datagram receive: success: cqe_type=0x2 status=0x0 qp_handle=0x9 wr_id=0x7 \
         length=0x30 flags=0x0 src_qp=0x123456 toggle=0x1"
    );
}

const FORMATS: [Format; 6] = [
    Format::Mlx5Cqe,
    Format::Mlx5Wqe,
    Format::Mlx5Datagram,
    Format::Mlx5Receive,
    Format::BnxtCqe,
    Format::BnxtWqe,
];

proptest! {
    #[test]
    fn any_bytes_are_explained_or_too_few(
        bytes in vec(prop_oneof![0..20u8, Just(0x80), any::<u8>()], 0..400),
    ) {
        for format in FORMATS {
            match format.decode(&bytes) {
                Ok(entry) => prop_assert_eq!(format.decode(&bytes[..entry.len]).unwrap(), entry),
                Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Malformed),
            }
        }
    }

    #[test]
    fn an_error_cqe_is_found_after_any_text(
        noise in "([0-9a-f]{2} |[0-9a-f]{8} |000000[0-7]0: |dump error cqe|\\PC|\n){0,80}",
        mut cqe in vec(any::<u8>(), 64),
    ) {
        cqe[63] = cqe[63] & 0xf | 0xd0;
        let words = cqe.as_chunks().0.iter().map(|&word| format!("{:08x}", u32::from_be_bytes(word)));
        let rows: Vec<_> = words.collect::<Vec<_>>().chunks(4).map(|row| row.join(" ")).collect();
        let log = format!("{noise}\nmlx5: a: got completion with error:\n{}", rows.join("\n"));
        let expected = Format::Mlx5Cqe.decode(&cqe).unwrap();
        prop_assert!(find(log.as_bytes(), None).flatten().any(|found| found.entry == expected));
        for format in FORMATS {
            prop_assert!(find(log.as_bytes(), Some(format)).count() <= log.len() / 2);
        }
    }
}
