//! Picks the hex out of the lines of a log, whatever surrounds it.

/// Neighbouring groups of hex digits, all of one width.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Run {
    /// The `00000030:` before them, if there is one.
    pub offset: Option<usize>,
    /// In the order in which they are written.
    pub bytes: Vec<u8>,
    /// The digits in each group.
    pub width: usize,
    /// Whether it is a dump beyond doubt. If not, it ends its line and may be a wrapped row's tail.
    pub certain: bool,
}

/// Reads lines in turn, since `hexdump`, `od` and `xxd` write some that depend on the one before.
#[derive(Debug, Default)]
pub(super) struct Rows {
    /// The row on the latest line that was not a `*`.
    latest: Option<Run>,
    /// Whether a `*` has said that it repeats until the next offset.
    repeats: bool,
}

impl Rows {
    /// A whole number of any entry. The repeats beyond it are left out.
    const MOST_REPEATED: usize = 4096;

    pub fn read(&mut self, line: &str) -> Vec<Run> {
        let word = line.trim();
        if word == "*" {
            self.repeats = true;
            return Vec::new();
        }
        let (latest, repeats) = (self.latest.take(), std::mem::take(&mut self.repeats));
        let mut runs = runs(line);
        let mut next = runs.first().and_then(|run| run.offset);
        match &latest {
            // The length, which ends a dump by `hexdump -C` or `od`.
            Some(Run { offset: Some(_), width: 2, .. }) if word.len() >= 6 && is_hex(word) => {
                (runs, next) = (Vec::new(), usize::from_str_radix(word, 16).ok());
            }
            // The last row of `xxd -p`, which is narrower.
            Some(row @ Run { width: 32.., .. }) if digits(word) == Some(word) => {
                runs = vec![Run { bytes: parse(word).collect(), ..row.clone() }];
            }
            _ => {}
        }
        self.latest = runs.last().filter(|run| run.certain).cloned();

        let gap = latest.filter(|_| repeats).and_then(|row| Some((row.offset?, next?, row)));
        let Some((start, end, row)) = gap else { return runs };
        let gap = end.saturating_sub(start);
        let kept = if gap > Self::MOST_REPEATED {
            Self::MOST_REPEATED + gap % Self::MOST_REPEATED
        } else {
            gap
        };
        let offsets = (start..start + kept).step_by(row.bytes.len()).skip(1);
        offsets.map(|at| Run { offset: Some(at), ..row.clone() }).chain(runs).collect()
    }
}

fn runs(line: &str) -> Vec<Run> {
    let is_separator = |c: char| c.is_whitespace() || ",;\"'`*{}".contains(c);
    let words: Vec<_> = line.split(is_separator).filter(|word| !word.is_empty()).collect();
    let is_blank = |words: &[&str]| !words.iter().any(|word| word.contains(char::is_alphanumeric));
    let (first, last) = (
        words.iter().position(|word| !is_blank(&[word])),
        words.iter().rposition(|word| !is_blank(&[word])),
    );
    let (mut runs, mut at) = (Vec::new(), 0);
    while at < words.len() {
        let Some(width) = digits(words[at]).map(str::len) else {
            at += 1;
            continue;
        };
        let groups = words[at..].iter().map_while(|word| digits(word).filter(|d| d.len() == width));
        let mut bytes: Vec<u8> = groups.flat_map(parse).collect();
        let end = at + bytes.len() * 2 / width;
        let mut offset = at.checked_sub(1).and_then(|before| offset(words[before]));
        let (starts_line, ends_line) = (Some(at) == first, Some(end - 1) == last);

        // `hexdump -C` puts no colon after its offset, which then looks like a word.
        if offset.is_none() && width == 2 && Some(at) == first.map(|first| first + 1) {
            offset = self::offset(&format!("{}:", words[at - 1]));
        }
        // A rank or a line number of two digits looks like a byte.
        if offset.is_none() && width == 2 && starts_line && bytes.len() == 17 {
            bytes.remove(0);
        }
        let certain = match width {
            2 | 4 | 8 if offset.is_some() => true,
            2 | 8 => bytes.len() >= 16,
            _ => bytes.len() >= 16 && starts_line && ends_line,
        };
        if certain || (ends_line && (width == 8 || (starts_line && width <= 4))) {
            runs.push(Run { offset, bytes, width, certain });
        }
        at = end;
    }
    runs
}

/// The digits of a group. A prefix may be glued on, as in `[1,0]<stderr>:00000000`.
fn digits(word: &str) -> Option<&str> {
    let word =
        word.trim_start_matches(['>', '+', '(', '[']).trim_end_matches(['.', ')', ']', '\\']);
    let word = word.split_once("</").map_or(word, |(word, _)| word);
    let word = match word.rsplit_once([':', '>', ']', '|', '=']) {
        Some((_, glued)) if glued.len() == 8 => glued,
        _ => word.strip_prefix("0x").unwrap_or(word),
    };
    (!word.is_empty() && word.len().is_multiple_of(2) && is_hex(word)).then_some(word)
}

fn offset(word: &str) -> Option<usize> {
    let word = word.strip_suffix(':')?.rsplit([':', '>', ']', '+']).next()?;
    let word = word.strip_prefix("0x").unwrap_or(word);
    // A process id has no leading zero.
    let is_offset = word.len() >= 4 && word.starts_with('0') && word.ends_with('0');
    usize::from_str_radix(word, 16).ok().filter(|_| is_offset && is_hex(word))
}

fn is_hex(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn parse(digits: &str) -> impl Iterator<Item = u8> {
    (0..digits.len() / 2).filter_map(|at| u8::from_str_radix(&digits[2 * at..][..2], 16).ok())
}
