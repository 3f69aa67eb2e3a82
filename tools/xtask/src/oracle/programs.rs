//! rdma-core's own programs on the models.

use anyhow::{Result, ensure};

use super::lab::{Lab, Library};
use super::process::{self, expect};
use super::{Check, MODELS};

pub fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for model in MODELS {
        checks.push(Check::new(format!("devinfo {model}"), move |lab| devinfo(lab, model)));
        checks.push(Check::new(format!("pingpong {model}"), move |lab| {
            pingpong(lab, Library::CondaForge, [model; 2], "-n 20")
        }));
        checks.push(Check::new(format!("pingpong {model} events"), move |lab| {
            pingpong(lab, Library::CondaForge, [model; 2], "-n 100 -e")
        }));
    }
    checks.push(Check::new("pingpong mlx5 debian", |lab| {
        pingpong(lab, Library::Debian, ["mlx5"; 2], "-n 20")
    }));
    checks
}

fn devinfo(lab: &Lab, model: &str) -> Result<()> {
    let program = lab.program(Library::CondaForge, "ibv_devinfo");
    let printed = process::run(lab.emulate(model, program).arg("-v"))?;
    let (name, part) = match model {
        "mlx5" => ("mlx5_0", 0x1017),
        "bnxt-p5" => ("bnxt_re0", 0x1750),
        _ => ("bnxt_re0", 0x1760),
    };
    [name, &part.to_string(), "PORT_ACTIVE", "GID[  3]:\t\t::ffff:127.66.", "RoCE v2"]
        .into_iter()
        .try_for_each(|text| expect(&printed, text))
}

fn pingpong(lab: &Lab, library: Library, nics: [&str; 2], options: &str) -> Result<()> {
    let [mut server, mut client] = nics.map(|nic| {
        let mut command = lab.emulate(nic, lab.program(library, "ibv_rc_pingpong"));
        command.args(["-g", "3", "-c", "-s", "16384"]).args(options.split_whitespace());
        command
    });
    for printed in process::pair(&mut server, &mut client, "127.0.0.1")? {
        expect(&printed, " iters in ")?;
        ensure!(!printed.contains("invalid data"), "its data check failed:\n{printed}");
    }
    Ok(())
}
