//! Tells which process printed a line of a log that many share.

/// A longer name is some other text.
const LONGEST: usize = 128;

/// The name that a launcher or a logger has put at the start of a line.
pub(super) fn of(line: &str) -> Option<&str> {
    let line = line.trim_start_matches([' ', '>']);
    let readers = [in_brackets, before_colon, before_bar, in_parentheses, with_process_id];
    readers.iter().find_map(|read| read(line)).filter(|name| name.len() <= LONGEST)
}

/// `[1,0]<stderr>:` from `mpirun --tag-output`, and `[rank3]:` from `torchrun`.
fn in_brackets(line: &str) -> Option<&str> {
    let (name, rest) = line.strip_prefix('[')?.split_once(']')?;
    (rest.starts_with("<std") || is_rank(name.trim_start_matches("rank"))).then_some(name)
}

/// `3:` from `srun -l`, and `node7:` from `pdsh` and `clush`.
fn before_colon(line: &str) -> Option<&str> {
    let (name, _) = line.split_once(": ")?;
    let is_host = is_name(name) && name.contains(|c: char| c.is_ascii_digit());
    // The drivers start their own lines with `mlx5:` and the like.
    (is_rank(name) || (is_host && !name.to_ascii_lowercase().contains("mlx"))).then_some(name)
}

/// `worker-1  |` from `docker compose`.
fn before_bar(line: &str) -> Option<&str> {
    Some(line.split_once(" | ")?.0.trim_end()).filter(|name| is_name(name))
}

/// `(Worker pid=77, ip=10.0.0.1)` from Ray.
fn in_parentheses(line: &str) -> Option<&str> {
    Some(line.strip_prefix('(')?.split_once(')')?.0).filter(|name| name.contains("pid="))
}

/// `app[77]:`, after the time and the host, from syslog and `journalctl`.
fn with_process_id(line: &str) -> Option<&str> {
    line.split_whitespace().take(5).find(|word| {
        let parts = word.strip_suffix("]:").and_then(|word| word.split_once('['));
        parts.is_some_and(|(program, id)| is_name(program) && id.parse::<u32>().is_ok())
    })
}

/// An offset is longer, or starts with two zeroes.
fn is_rank(text: &str) -> bool {
    text.len() <= 5 && !text.starts_with("00") && text.parse::<u32>().is_ok()
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}
