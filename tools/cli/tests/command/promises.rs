//! The names that scripts and saved results depend on. One may be added, but none may go.

use std::collections::BTreeSet;

use bellpull_tests::Outcome;
use serde_json::Value;

use crate::decode::LOG;
use crate::rig::{Server, bellpull, feed, run};

const COLUMNS: &str = "operation,size,latency_iterations,min_ns,p50_ns,p99_ns,p99_9_ns,max_ns,\
                       bandwidth_iterations,bytes_per_s,operations_per_s,device,peer,path,mtu,\
                       queue_pairs,tx_depth,version";

/// A command, and the fields of each object in its JSON, by the path to that.
const FIELDS: &[(&str, &[(&str, &str)])] = &[
    ("put ADDR -", &[("", "offset,len,path")]),
    ("get ADDR --len 1", &[("", "offset,len,path,hex")]),
    ("atomic ADDR cas 0 1", &[("", "offset,path,previous,previous_hex,swapped")]),
    ("serve --listen 0 --size 8 --tethered", &[("", "listening,size,devices")]),
    ("bench cas -n 1 --peer ADDR", &[("", "version,results"), ("/results/0", COLUMNS)]),
    (
        "doctor",
        &[("", "version,ok,findings"), ("/findings/0", "device,peer,check,level,text,remedy")],
    ),
    (
        "selftest",
        &[
            ("", "version,ok,results,untested,report"),
            (
                "/results/0",
                "device,peer,path,atomics_path,ok,passed,untested,p50_ns,failure,retries",
            ),
            ("/results/0/p50_ns", "put,get,signal,fetch-add,cas,accumulate,large-put,large-get"),
        ],
    ),
    (
        "info",
        &[
            ("", "version,devices,chosen,reason"),
            ("/devices/0", "name,kind,unusable,driver,board,firmware,pci,capabilities,ports"),
            (
                "/devices/0/capabilities",
                "atomics,udp_source_port,places_before_ack,max_queue_pairs,max_queue_depth,\
                 max_cq_depth,max_segments,max_inline,max_read_depth",
            ),
            ("/devices/0/ports/0", "number,state,link_layer,gbit_per_s,mtu,lid,gids"),
            ("/devices/0/ports/0/gids/0", "index,address,kind,interface"),
        ],
    ),
    (
        "decode",
        &[
            ("", "line,format,summary,status,fields,causes"),
            ("/fields/0", "name,value,value_hex,meaning"),
        ],
    ),
];

pub fn json_keeps_its_fields(_: &()) -> Outcome {
    let server = Server::from(&mut bellpull("serve --size 4k --listen 0 --device soft"), "")?;
    for (words, objects) in FIELDS {
        let mut command = server.client(&format!("{words} --json"));
        command.envs([("BELLPULL_DEVICE", "soft"), ("BELLPULL_TIMEOUT", "30s")]);
        let json = feed(&mut command, LOG.as_bytes())?.json();
        for (path, fields) in *objects {
            let object = json.pointer(path).and_then(Value::as_object).ok_or(path)?;
            let found: BTreeSet<_> = object.keys().map(String::as_str).collect();
            assert_eq!(found, fields.split(',').collect(), "{words}: {path}");
        }
    }
    Ok(())
}

pub fn csv_keeps_its_columns(_: &()) -> Outcome {
    let csv = run(&mut bellpull("bench cas -n 1 --device soft --csv"))?.text();
    assert_eq!(csv.lines().next(), Some(COLUMNS));
    Ok(())
}
