//! A copy of a cluster's data.

use std::path::PathBuf;
use std::{fmt, fs, io};

/// A point-in-time copy of a cluster's transaction logs and snapshots.
///
/// See [`Cluster::back_up`](crate::Cluster::back_up).
pub struct Backup {
    directories: Vec<PathBuf>,
    files: Vec<(PathBuf, Vec<u8>)>,
}

impl Backup {
    pub(crate) fn from_directories(directories: impl Iterator<Item = PathBuf>) -> io::Result<Self> {
        let mut backup = Self { directories: directories.collect(), files: Vec::new() };
        for directory in &backup.directories {
            for entry in fs::read_dir(directory)? {
                let path = entry?.path();
                let content = fs::read(&path)?;
                backup.files.push((path, content));
            }
        }
        Ok(backup)
    }

    pub(crate) fn restore_files(&self) -> io::Result<()> {
        for directory in &self.directories {
            fs::remove_dir_all(directory)?;
            fs::create_dir(directory)?;
        }
        for (path, content) in &self.files {
            fs::write(path, content)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Backup").field(&self.directories).finish()
    }
}
