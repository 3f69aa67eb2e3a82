//! The shell scripts that differ from one run to the next.

use std::env;
use std::ffi::OsStr;
use std::net::Ipv6Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use shlex::bytes::{try_join, try_quote};

use crate::Options;
use crate::kernel::Kernel;
use crate::nic::{Nic, Station};
use crate::relay::EndMark;
use crate::tool::RDMA;

/// The guest has these of its own, so it does not see the host's.
const OWN_DIRECTORIES: [&str; 4] = ["/dev", "/proc", "/run", "/sys"];

/// The variables that session.sh reads.
pub(crate) fn settings(
    options: &Options,
    kernel: &Kernel,
    nic: &Nic,
    station: Station,
    end: &EndMark,
) -> Result<Vec<u8>> {
    let mut script = Script::default();
    script.set("version", &kernel.version)?;
    script.set("modules", kernel.module_directory())?;
    script.set("device", nic.device())?;
    script.set("interface", options.interface.as_ref().map_or("eth0", |it| it.name))?;
    script.set("mtu", if nic.card().is_none_or(|it| it.jumbo_frames) { "9000" } else { "1500" })?;
    script.set("ipv4", station.ipv4().to_string())?;
    script.set("ipv6", station.ipv6().to_string())?;
    script.set("gids", [station.ipv4().to_ipv6_mapped(), station.ipv6()].map(gid).join(" "))?;
    script.set("end_mark", end.for_printf())?;
    if let Nic::Rxe = nic {
        script.set("rdma", RDMA.path()?)?;
    }
    Ok(script.0)
}

/// As sysfs spells it.
fn gid(address: Ipv6Addr) -> String {
    address.segments().map(|segment| format!("{segment:04x}")).join(":")
}

/// Runs the command in the current directory, starting from an empty environment.
pub(crate) fn job(options: &Options, nic: &Nic, station: Station) -> Result<Vec<u8>> {
    let directory = env::current_dir().context("cannot find the current directory")?;
    let shown = directory.display();
    ensure!(!is_hidden(&directory), "the guest cannot see {shown}: start from another directory");

    let mut script = Script::default();
    script.run(["cd".as_ref(), directory.as_os_str()])?;
    for (name, value) in &options.environment {
        // A shell takes no other names. A `TMPDIR` that the guest cannot see would do only harm.
        let is_lost = name == "TMPDIR" && is_hidden(value.as_ref());
        if let Some(name) = name.to_str().filter(|name| is_identifier(name) && !is_lost) {
            script.export(name, value)?;
        }
    }
    script.export("BELLPULL_VM_GUEST", station.index.to_string())?;
    script.export("BELLPULL_VM_DEVICE", nic.device())?;
    script.export("BELLPULL_VM_ADDRESS", station.ipv4().to_string())?;
    let peer = station.peer().map(|peer| peer.ipv4().to_string());
    script.export("BELLPULL_VM_PEER", peer.unwrap_or_default())?;
    script.run(["exec".as_ref()].into_iter().chain(options.command.iter().map(AsRef::as_ref)))?;
    Ok(script.0)
}

fn is_hidden(path: &Path) -> bool {
    OWN_DIRECTORIES.iter().any(|own| path.starts_with(own))
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Lines of shell, in which any byte but NUL survives.
#[derive(Default)]
struct Script(Vec<u8>);

impl Script {
    fn set(&mut self, name: &str, value: impl AsRef<OsStr>) -> Result<()> {
        let value = try_quote(value.as_ref().as_bytes())?;
        self.0.extend([name.as_bytes(), b"=", &value, b"\n"].concat());
        Ok(())
    }

    /// `command` keeps the shell going if the variable is read-only, as bash's `UID` is.
    fn export(&mut self, name: &str, value: impl AsRef<OsStr>) -> Result<()> {
        self.0.extend(b"command export ");
        self.set(name, value)
    }

    /// The script goes no further if this fails.
    fn run<'a>(&mut self, words: impl IntoIterator<Item = &'a OsStr>) -> Result<()> {
        self.0.extend(try_join(words.into_iter().map(OsStr::as_bytes))?);
        self.0.extend(b" || exit 125\n");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;
    use std::process::Command;

    use proptest::collection::vec;

    use super::*;
    use crate::tool;

    fn printed(options: &Options, station: Station) -> Vec<u8> {
        let script = OsString::from_vec(job(options, &Nic::Rxe, station).unwrap());
        tool::output(Command::new("/bin/sh").env_clear().arg("-c").arg(script)).unwrap()
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config::with_cases(32))]

        #[test]
        fn words_and_variables_arrive_unchanged(word in vec(1..=255_u8, 0..40)) {
            let given = OsString::from_vec(word.clone());
            let command = ["/bin/sh", "-c", r#"printf %s "$0$WORD""#].map(OsString::from);
            let options = Options {
                command: command.into_iter().chain([given.clone()]).collect(),
                environment: vec![("WORD".into(), given), ("f%%".into(), "() { :; }".into())],
                ..Options::default()
            };
            assert_eq!(printed(&options, Station::ALONE), word.repeat(2));
        }
    }

    #[test]
    fn a_guest_learns_its_place() {
        let echo = "echo $BELLPULL_VM_GUEST $BELLPULL_VM_ADDRESS $BELLPULL_VM_PEER $TMPDIR";
        let options = Options {
            command: ["/bin/sh", "-c", echo].map(OsString::from).into(),
            environment: vec![("TMPDIR".into(), "/run/user/1000".into())],
            ..Options::default()
        };
        assert_eq!(printed(&options, Station::ALONE), b"0 192.0.2.1\n");
        let second = Station { index: 1, has_peer: true };
        assert_eq!(printed(&options, second), b"1 192.0.2.2 192.0.2.1\n");
    }
}
