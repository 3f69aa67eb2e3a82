//! `bellpull decode`: explains ring entries.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bellpull::ErrorKind;
use bellpull::decode::{self, Field, Format, Found};
use bellpull::verbs::Status;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::{Value, json};

use crate::output;

const NOTES: &str = "\
Without --format it finds the mlx5 error CQEs that libmlx5, Linux and DPDK log. Paste the log as it
is: prefixes, quoting, wrapped lines and other output do no harm.

The exit status is 0 if every entry was explained, even one that reports an error, and 1 if there
was none or one was incomplete.

Examples:
  dmesg | bellpull decode
  bellpull decode job.log --json
  xxd ring.bin | bellpull decode --format bnxt-wqe";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub struct Arguments {
    /// A log or a hex dump; standard input if left out or -
    file: Option<PathBuf>,

    /// Read all hex as entries of this kind, in memory order
    #[arg(short, long, ignore_case = true, value_parser = format())]
    format: Option<Format>,

    /// Print a line of JSON for each entry
    #[arg(long)]
    json: bool,
}

fn format() -> impl TypedValueParser<Value = Format> {
    let names = ["mlx5-cqe", "mlx5-wqe", "mlx5-datagram", "mlx5-receive", "bnxt-cqe", "bnxt-wqe"];
    PossibleValuesParser::new(names).try_map(|name| name.parse::<Format>())
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (name, input): (_, Box<dyn Read>) = match &arguments.file {
        Some(path) if path.as_os_str() != "-" => {
            let name = path.display().to_string();
            let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
            (name, Box::new(file))
        }
        _ => {
            if io::stdin().is_terminal() {
                output::note("Paste the log, then press Ctrl-D.");
            }
            ("standard input".into(), Box::new(io::stdin()))
        }
    };

    // Each complaint waits for the next, so that the last can be the command's own.
    let (mut explained, mut complaint) = (0u64, None);
    for found in decode::find(input, arguments.format) {
        match found {
            Ok(found) if arguments.json => output::line(to_json(&found))?,
            Ok(Found { line, entry, .. }) => {
                let gap = if explained == 0 { "" } else { "\n" };
                output::line(format_args!("{gap}line {line}: {entry:#}"))?;
            }
            Err(error) => {
                if arguments.json && error.kind() == ErrorKind::Malformed {
                    output::line(json!({ "error": error.to_string() }))?;
                }
                if let Some(earlier) = complaint.replace(error) {
                    output::note(format_args!("bellpull: {name}: {earlier}"));
                }
                continue;
            }
        }
        explained += 1;
    }
    match (complaint, explained, arguments.format) {
        (Some(error), ..) => bail!("{name}: {error}"),
        (None, 0, Some(format)) => bail!("{name} holds no hex for a {format}"),
        (None, 0, None) => bail!(
            "{name} holds no mlx5 error CQE, which is 64 bytes of hex in four rows, the last \
             ending in dX or eX; for another kind of entry, give --format"
        ),
        _ => Ok(()),
    }
}

fn to_json(Found { line, entry, .. }: &Found) -> Value {
    // Many readers of JSON round a number beyond 53 bits, so each comes as text too.
    let field = |Field { name, value, meaning, .. }: &Field| {
        let hex = format!("{value:#x}");
        json!({ "name": name, "value": value, "value_hex": hex, "meaning": meaning })
    };
    json!({
        "line": line,
        "format": entry.format.to_string(),
        "summary": entry.summary,
        "status": entry.status.map(identifier),
        "fields": entry.fields.iter().map(field).collect::<Vec<_>>(),
        "causes": entry.causes,
    })
}

/// `RemoteAccess` as `remote-access`. Unlike its text, a variant's name is never reworded.
fn identifier(status: Status) -> String {
    let mut name = String::new();
    for letter in format!("{status:?}").chars() {
        name.extend((letter.is_uppercase() && !name.is_empty()).then_some('-'));
        name.push(letter.to_ascii_lowercase());
    }
    name
}
