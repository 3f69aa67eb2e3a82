//! A process's rank and job, from the variables that launchers set.

use bellpull_base::{ErrorExt, error, text};

use super::venue::Venue;
use super::{MAX_SIZE, TeamOptions};
use crate::Result;

/// Gives a variable's value, trimmed, unless it is unset or blank.
pub(super) type Variables<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct RankInfo {
    pub rank: usize,
    pub size: usize,
    pub venue: Venue,
    /// Equal on all of a job's ranks, and different for jobs that run at once.
    pub job: String,
}

struct Launcher {
    /// It has started this process if this is set.
    mark: &'static str,
    rank: &'static str,
    size: &'static str,
    /// Those that together tell its jobs apart.
    job: &'static [&'static str],
    /// Where rank 0 of a job of that size runs.
    venue: fn(Variables<'_>, usize) -> Result<Option<Venue>>,
}

/// `MASTER_PORT` is taken by PyTorch's own store, so it only names the job. The count of restarts
/// does not, since each node keeps its own.
const TORCHRUN: Launcher = Launcher {
    mark: "TORCHELASTIC_RUN_ID",
    rank: "RANK",
    size: "WORLD_SIZE",
    job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
    venue: torchrun_venue,
};

/// Innermost first: `srun` can start either of the others, and their ranks inherit its variables.
const LAUNCHERS: [Launcher; 4] = [
    TORCHRUN,
    Launcher {
        mark: "OMPI_COMM_WORLD_RANK",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        // In Open MPI 4 the first has only 16 bits of the job, and the second is random.
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
        venue: mpirun_venue,
    },
    Launcher {
        // A batch script has SLURM_PROCID too, and is no step.
        mark: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        venue: srun_venue,
    },
    // Other programs imitate torchrun.
    Launcher { mark: "MASTER_ADDR", ..TORCHRUN },
];

impl RankInfo {
    /// Takes each part from the options, or else Bellpull's variable, or else the launcher's.
    pub fn find(options: &TeamOptions, variables: Variables<'_>) -> Result<Self> {
        let is_set = |name| !matches!(variables(name), Ok(None));
        let launcher = LAUNCHERS.iter().find(|launcher| is_set(launcher.mark));
        let part = |given: Option<usize>, own: &str, launchers: Option<&str>| {
            let mut found = given;
            for name in [own].into_iter().chain(launchers) {
                found = found.map_or_else(|| number(variables, name), |n| Ok(Some(n)))?;
            }
            found.ok_or_else(|| {
                error!(InvalidInput, "{} is not set", launchers.unwrap_or(own))
                    .remedy("start the job with mpirun, srun or torchrun")
                    .remedy("or set BELLPULL_RANK, BELLPULL_SIZE and BELLPULL_RENDEZVOUS")
            })
        };
        let rank = part(options.rank, "BELLPULL_RANK", launcher.map(|launcher| launcher.rank))?;
        let size = part(options.size, "BELLPULL_SIZE", launcher.map(|launcher| launcher.size))?;
        if !(1..=MAX_SIZE).contains(&size) {
            return Err(error!(InvalidInput, "a team of {size} ranks; use 1 to {MAX_SIZE}"));
        }
        if rank >= size {
            return Err(error!(InvalidInput, "no rank {rank} in a team of {size}; count from 0"));
        }

        let mut venue = match &options.rendezvous {
            Some(text) => Some(Venue::parse(text)?),
            None => parsed(variables, "BELLPULL_RENDEZVOUS", Venue::parse)?,
        };
        if let (None, Some(launcher)) = (&venue, launcher) {
            venue = (launcher.venue)(variables, size)?;
        }
        let venue = venue.or_else(|| (size == 1).then(Venue::this_host)).ok_or_else(|| {
            error!(InvalidInput, "nothing tells on which host rank 0 runs")
                .remedy("set BELLPULL_RENDEZVOUS to its name, for every rank")
        })?;

        let job = match options.job.clone().or(variables("BELLPULL_JOB")?) {
            Some(job) => job,
            None => {
                let names = launcher.iter().flat_map(|launcher| launcher.job);
                let values = names.filter_map(|name| variables(name).transpose());
                values.collect::<Result<Vec<_>>>()?.join("/")
            }
        };
        Ok(Self { rank, size, venue, job })
    }
}

fn parsed<T>(
    variables: Variables<'_>,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T>,
) -> Result<Option<T>> {
    variables(name)?.map(|value| parse(&value).map_err(|error| error.about(name))).transpose()
}

fn number(variables: Variables<'_>, name: &str) -> Result<Option<usize>> {
    parsed(variables, name, text::integer)
}

fn torchrun_venue(variables: Variables<'_>, size: usize) -> Result<Option<Venue>> {
    if number(variables, "LOCAL_WORLD_SIZE")? == Some(size) {
        return Ok(Some(Venue::this_host()));
    }
    parsed(variables, "MASTER_ADDR", |host| Ok(Venue { port: None, ..Venue::parse(host)? }))
}

/// Open MPI does not say where rank 0 is. By default it is beside `mpirun`, whose addresses version
/// 4 gives as `JOB;tcp://10.0.0.1,10.1.0.1:PORT;tcp6://[fd00::1]:PORT`.
fn mpirun_venue(variables: Variables<'_>, size: usize) -> Result<Option<Venue>> {
    if number(variables, "OMPI_COMM_WORLD_LOCAL_SIZE")? == Some(size) {
        return Ok(Some(Venue::this_host()));
    }
    let uri = variables("OMPI_MCA_orte_hnp_uri")?.unwrap_or_default();
    let lists =
        uri.split(';').filter_map(|part| Some(part.split_once("://")?.1.rsplit_once(':')?.0));
    let addresses = lists.flat_map(|list| list.split(',')).flat_map(text::ip_address);
    Ok(Venue::guess(addresses.filter(|ip| !ip.is_loopback()).map(|ip| ip.to_string()).collect()))
}

fn srun_venue(variables: Variables<'_>, _: usize) -> Result<Option<Venue>> {
    if number(variables, "SLURM_STEP_NUM_NODES")? == Some(1) {
        return Ok(Some(Venue::this_host()));
    }
    let host = parsed(variables, "SLURM_STEP_NODELIST", first_host)?;
    Ok(Venue::guess(host.into_iter().collect()))
}

/// The first name in a list such as `rack[1-2]n[07,09-12],login`.
fn first_host(list: &str) -> Result<String> {
    let bad = || error!(InvalidInput, "{list:?} is not a list of hosts such as node[1-4,7]");
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (plain, after) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        host.push_str(plain);
        let Some(after) = after.strip_prefix('[') else { break };
        let (ranges, after) = after.split_once(']').ok_or_else(bad)?;
        let is_number = |text: &&str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
        host.push_str(ranges.split([',', '-']).next().filter(is_number).ok_or_else(bad)?);
        rest = after;
    }
    Venue::is_name(&host).then_some(host).ok_or_else(bad)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SRUN: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_NTASKS=64 SLURM_JOB_ID=77 \
        SLURM_STEP_ID=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[07-08] ";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=1022296065 \
        OMPI_COMM_WORLD_LOCAL_SIZE=2 \
        OMPI_MCA_orte_hnp_uri=1.0;tcp://127.0.0.1,10.0.0.1,10.1.0.1:4948;tcp6://[fd00::1]:3375 ";
    const TORCH: &str = "RANK=1 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8 MASTER_ADDR=head.example \
        MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none ";

    /// Of two settings of one variable, the later counts.
    fn find(settings: &[&str]) -> Result<String> {
        let pairs =
            || settings.iter().flat_map(|text| text.split(' ')).flat_map(|s| s.split_once('='));
        let variables = |name: &str| {
            let value = pairs().rfind(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
            Ok(value.filter(|value| !value.is_empty()))
        };
        let RankInfo { rank, size, venue, job } =
            RankInfo::find(&TeamOptions::default(), &variables)?;
        Ok(format!("{rank}/{size} at {venue} as {job}"))
    }

    #[test]
    fn each_launcher_is_understood_and_the_innermost_wins() {
        let srun = "5/8 at gpu07 as 77/2";
        let mpirun = "3/4 at 10.0.0.1 or 10.1.0.1 or fd00::1 as 1022296065";
        let torch = "1/16 at head.example as none/29500";
        for (settings, info) in [
            (&[SRUN][..], srun),
            (&[SRUN, MPIRUN], mpirun),
            (&[SRUN, MPIRUN, TORCH], torch),
            (&[SRUN, "RANK=0 WORLD_SIZE=8 MASTER_ADDR=gpu07"], srun),
            (&[TORCH, "TORCHELASTIC_RUN_ID="], "1/16 at head.example as 29500"),
            (&[SRUN, "SLURM_STEP_NUM_NODES=1"], "5/8 at 127.0.0.1 as 77/2"),
            (&[MPIRUN, "OMPI_COMM_WORLD_LOCAL_SIZE=4"], "3/4 at 127.0.0.1 as 1022296065"),
            (&[TORCH, "WORLD_SIZE=8"], "1/8 at 127.0.0.1 as none/29500"),
            (&[SRUN, "BELLPULL_RENDEZVOUS=ib0:7000 BELLPULL_JOB=x"], "5/8 at ib0:7000 as x"),
            (&["BELLPULL_RANK=0 BELLPULL_SIZE=1"], "0/1 at 127.0.0.1 as "),
        ] {
            assert_eq!(find(settings).unwrap(), info);
        }
    }

    #[test]
    fn a_wrong_setting_is_named() {
        for (settings, complaint) in [
            (&[][..], "BELLPULL_RANK is not set"),
            (&["SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7"], "BELLPULL_RANK is not set"),
            (&[TORCH, "WORLD_SIZE="], "WORLD_SIZE is not set"),
            (&[TORCH, "RANK=-1"], "RANK: \"-1\" is not a whole number"),
            (&[TORCH, "RANK=16"], "no rank 16 in a team of 16"),
            (&[TORCH, "WORLD_SIZE=99999999999"], "use 1 to 65536"),
            (&[SRUN, "SLURM_STEP_NODELIST=gpu[07"], "SLURM_STEP_NODELIST: "),
            (&[MPIRUN, "OMPI_MCA_orte_hnp_uri="], "set BELLPULL_RENDEZVOUS"),
        ] {
            let error = find(settings).unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
    }

    #[test]
    fn the_first_host_of_a_list() {
        for (list, host) in [
            ("a", "a"),
            ("a-1,b[2-3]", "a-1"),
            ("n[007,009-012],m", "n007"),
            ("rack[1-2]n[07-09].ib", "rack1n07.ib"),
        ] {
            assert_eq!(first_host(list).unwrap(), host);
        }
    }

    proptest! {
        #[test]
        fn a_list_gives_a_name_or_an_error(list in "[a-b0-2é\\[\\], -]{0,12}") {
            if let Ok(host) = first_host(&list) {
                prop_assert!(!host.is_empty() && !host.contains(['[', ']', ',', ' ']));
            }
        }
    }
}
