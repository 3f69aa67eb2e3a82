//! What is downloaded or decompressed once, and kept.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::sweeper::Sweeper;

pub(crate) struct Cache(PathBuf);

impl Cache {
    /// `~/.cache/bellpull`, or what `XDG_CACHE_HOME` makes of that.
    pub fn of_user() -> Result<Self> {
        let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
        let base = base.or_else(|| Some(env::home_dir()?.join(".cache")));
        Ok(Self(base.context("no place for the cache: set XDG_CACHE_HOME")?.join("bellpull")))
    }

    /// The path of an entry, which appears whole or not at all.
    ///
    /// If it is missing, `fill` gets an empty directory, and returns the path in that to keep.
    pub fn entry(
        &self,
        name: &str,
        fill: impl FnOnce(&Path) -> Result<PathBuf>,
    ) -> Result<PathBuf> {
        let entry = self.0.join(name);
        if entry.exists() {
            return Ok(entry);
        }
        let parent = entry.parent().unwrap_or(&self.0);
        let staging = fs::create_dir_all(parent).and_then(|()| tempfile::tempdir_in(&self.0));
        let staging = staging.with_context(|| {
            format!("cannot write in {}; XDG_CACHE_HOME moves the cache", self.0.display())
        })?;
        let _sweeper = Sweeper::of_directory(staging.path())?;
        // Losing a race to fill it is no failure.
        if let Err(error) = fs::rename(fill(staging.path())?, &entry) {
            ensure!(entry.exists(), "cannot create {}: {error}", entry.display());
        }
        Ok(entry)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn an_entry_is_filled_once_and_a_failure_leaves_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache(directory.path().into());
        let fill = |staging: &Path| {
            fs::write(staging.join("file"), "whole")?;
            Ok(staging.join("file"))
        };
        cache.entry("it", |staging| fill(staging).and_then(|_| bail!("cut short"))).unwrap_err();
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);

        cache.entry("it", fill).unwrap();
        let entry = cache.entry("it", |_| bail!("filled twice")).unwrap();
        assert_eq!(fs::read_to_string(entry).unwrap(), "whole");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }
}
