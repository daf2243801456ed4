//! Reads input files from disk or standard input, up to [`MAX_INPUT_BYTES`].

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use walkdir::{DirEntry, WalkDir};

use super::{SourceFile, has_manifest_extension};
use crate::error::{ErrorLocation, InputError, reject};

pub const MAX_INPUT_BYTES: u64 = 64 << 20;
/// Bounds the traversal: two symlinks to the next directory on each of 24 levels produce 16 million paths.
const MAX_LINKED_DIRECTORIES: usize = 1000;

/// Reads each of `paths`: a directory, a file, or `-` for standard input. Directories are read recursively, in name
/// order.
pub fn read_manifest_files(paths: &[PathBuf]) -> Result<Vec<SourceFile>, InputError> {
    read_matching_files(paths, true)
}

/// Reads the files in the directories among `paths` that [`read_manifest_files`] skips because of their extension,
/// such as `deploy.sh`.
pub fn read_skipped_files(paths: &[PathBuf]) -> Result<Vec<SourceFile>, InputError> {
    read_matching_files(&paths.iter().filter(|path| path.is_dir()).cloned().collect::<Vec<_>>(), false)
}

fn read_matching_files(paths: &[PathBuf], selects_manifests: bool) -> Result<Vec<SourceFile>, InputError> {
    let mut files = Vec::new();
    let mut remaining_bytes = MAX_INPUT_BYTES;
    for path in paths {
        if !path.is_dir() {
            files.push(read_file_with_limit(path, &mut remaining_bytes)?);
            continue;
        }
        // Dot entries include a ConfigMap mount's `..data`, which contains a duplicate of every file.
        for entry in walk_directory(path, is_dot_entry) {
            let entry = entry?;
            if entry.file_type().is_file() && has_manifest_extension(entry.path()) == selects_manifests {
                files.push(read_file_with_limit(entry.path(), &mut remaining_bytes)?);
            }
        }
    }
    Ok(files)
}

/// Iterates recursively over the entries of `directory` in name order, following symlinks.
pub fn walk_directory(
    directory: &Path,
    is_skipped: fn(&Path) -> bool,
) -> impl Iterator<Item = Result<DirEntry, InputError>> {
    let entries = WalkDir::new(directory).follow_links(true).sort_by_file_name().min_depth(1).into_iter();
    let mut symlink_count = 0;
    entries.filter_entry(move |entry| !is_skipped(entry.path())).filter_map(move |entry| match entry {
        Ok(entry) => {
            if entry.path_is_symlink() && entry.file_type().is_dir() {
                symlink_count += 1;
            }
            if symlink_count > MAX_LINKED_DIRECTORIES {
                let message = "more than the limit of 1,000 symlinks to directories";
                return Some(Err(InputError::from_location(directory.display(), message)));
            }
            Some(Ok(entry))
        }
        // Ignore errors for skipped entries: an editor's lock file is a dot entry and a dangling symlink.
        Err(error) if error.path().is_some_and(|path| path != directory && is_skipped(path)) => None,
        Err(error) => Some(Err(InputError::new(error))),
    })
}

pub fn read_file(path: &Path) -> Result<SourceFile, InputError> {
    read_file_with_limit(path, &mut MAX_INPUT_BYTES.clone())
}

/// The names of the blank `files`, and of the directories in `paths` from which none of `files` was read.
pub fn find_empty_inputs(paths: &[PathBuf], files: &[SourceFile]) -> Vec<String> {
    let mut names: Vec<String> = files.iter().filter(|file| file.is_blank()).map(|file| file.name.clone()).collect();
    for path in paths {
        if path.is_dir() && !files.iter().any(|file| Path::new(&file.name).starts_with(path)) {
            names.push(path.display().to_string());
        }
    }
    names
}

pub fn is_dot_entry(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

pub fn read_file_with_limit(path: &Path, remaining_bytes: &mut u64) -> Result<SourceFile, InputError> {
    let (name, reader): (String, Box<dyn Read>) = if path == Path::new("-") {
        ("standard input".to_owned(), Box::new(io::stdin()))
    } else {
        (path.display().to_string(), Box::new(File::open(path).with_location(path.display())?))
    };
    let mut bytes = Vec::new();
    reader.take(*remaining_bytes + 1).read_to_end(&mut bytes).with_location(&name)?;
    let Some(new_remaining_bytes) = remaining_bytes.checked_sub(bytes.len() as u64) else {
        reject!("{name}: the input is larger than the limit of 64 MiB in total");
    };
    *remaining_bytes = new_remaining_bytes;
    Ok(SourceFile { name, bytes })
}
