//! Reads and writes bundle directories. A failed write is rolled back.

use std::{
    fs,
    io::Write,
    path::{Component, Path, PathBuf},
};

use super::{Bundle, BundleFiles, LABEL_PREFIX, MANIFESTS_DIRECTORY, METADATA_PATH};
use crate::{
    error::{ErrorLocation, InputError, reject},
    manifest::{
        files::{MAX_INPUT_BYTES, is_dot_entry, read_file_with_limit, walk_directory},
        has_manifest_extension,
    },
};

const MAX_ENTRIES: usize = 20_000;

pub fn read_bundle(directory: &Path) -> Result<Bundle, InputError> {
    if !directory.is_dir() {
        reject!("{}: no such directory", directory.display());
    }
    if !directory.join(METADATA_PATH).is_file() {
        reject!("{}: not a registry+v1 bundle: {METADATA_PATH} is missing", directory.display());
    }
    Bundle::new(read_directory_files(directory, directory, |_| true)?).with_location(directory.display())
}

/// Recursively reads the files in `directory` that match `predicate`, keyed by their paths relative to `root`.
fn read_directory_files(
    root: &Path,
    directory: &Path,
    predicate: impl Fn(&Path) -> bool,
) -> Result<BundleFiles, InputError> {
    let mut files = BundleFiles::new();
    let mut remaining_bytes = MAX_INPUT_BYTES;
    for (index, entry) in walk_directory(directory, |path| path.ends_with(".git")).enumerate() {
        let entry = entry?;
        if index == MAX_ENTRIES {
            reject!("{}: the directory exceeds the limit of 20,000 files and directories", root.display());
        }
        if entry.file_type().is_file() && predicate(entry.path()) {
            let Some(name) = entry.path().strip_prefix(root).ok().and_then(Path::to_str) else {
                reject!("{}: the file name is not valid UTF-8", entry.path().display());
            };
            files.insert(name.to_owned(), read_file_with_limit(entry.path(), &mut remaining_bytes)?.bytes);
        }
    }
    Ok(files)
}

/// Canonicalizes `path`, which does not have to exist.
fn resolve_path(path: &Path) -> Result<PathBuf, InputError> {
    let mut resolved_path = PathBuf::new();
    for component in std::path::absolute(path).with_location(path.display())?.components() {
        if component == Component::ParentDir {
            resolved_path.pop();
        } else {
            resolved_path.push(component);
            resolved_path = resolved_path.canonicalize().unwrap_or(resolved_path);
        }
    }
    Ok(resolved_path)
}

/// Fails if `output`, a file or directory, contains or is inside any of `inputs` or the target of a symlink in them.
/// `flag` is the flag that specified `output`, for the error message.
pub fn reject_overlap(output: &Path, flag: &str, inputs: &[&Path]) -> Result<(), InputError> {
    let resolved_output = resolve_path(output)?;
    for input in inputs {
        let mut input_paths = Vec::new();
        if input.is_dir() {
            // Ignore traversal errors such as broken symlinks: the code that reads `input` reports the relevant errors.
            let entries = walk_directory(input, is_dot_entry).take(MAX_ENTRIES).flatten();
            input_paths.extend(entries.filter(walkdir::DirEntry::path_is_symlink).map(walkdir::DirEntry::into_path));
        }
        input_paths.push(input.to_path_buf());
        for input_path in input_paths {
            let resolved_input = resolve_path(&input_path)?;
            if resolved_input.starts_with(&resolved_output) || resolved_output.starts_with(&resolved_input) {
                reject!(
                    "{}: {flag} overlaps the input {}, and inputs are never changed; use a different path",
                    output.display(),
                    input_path.display()
                );
            }
        }
    }
    Ok(())
}

/// Reads the files in `directory` that belong to a bundle. All other files are user data and must not be modified.
fn read_bundle_files(directory: &Path) -> Result<BundleFiles, InputError> {
    let mut files = BundleFiles::new();
    for name in [MANIFESTS_DIRECTORY, "metadata", "tests/scorecard"] {
        let subdirectory = directory.join(name);
        if subdirectory.is_dir() {
            let is_bundle_file = |path: &Path| has_manifest_extension(path) && path.parent() == Some(&subdirectory);
            files.extend(read_directory_files(directory, &subdirectory, is_bundle_file)?);
        }
    }
    for name in ["Dockerfile", "bundle.Dockerfile", "Containerfile"] {
        if let Ok(text) = fs::read_to_string(directory.join(name))
            && text.contains(LABEL_PREFIX)
        {
            files.insert(name.to_owned(), text.into_bytes());
        }
    }
    Ok(files)
}

/// The changes to a directory that already contains a bundle. A modified file is in both lists.
struct FileChanges<'a> {
    removed: Vec<&'a String>,
    added: Vec<&'a String>,
}

/// Writes `files` to `output_directory`, and returns whether the directory changed. Replacing a different bundle
/// requires `force`.
pub fn write_bundle(
    files: &BundleFiles,
    output_directory: &Path,
    inputs: &[&Path],
    force: bool,
) -> Result<bool, InputError> {
    let display_path = output_directory.display();
    let resolved_directory = resolve_path(output_directory)?;
    if resolved_directory.exists() && !resolved_directory.is_dir() {
        reject!("{display_path}: --out is not a directory");
    }
    let existing_files = read_bundle_files(&resolved_directory)?;
    let is_up_to_date = |name: &str, bytes: &Vec<u8>| {
        let path = resolved_directory.join(name);
        path.metadata().is_ok_and(|metadata| metadata.len() == bytes.len() as u64)
            && fs::read(path).is_ok_and(|existing_bytes| existing_bytes == *bytes)
    };
    let changes = FileChanges {
        removed: existing_files
            .iter()
            .filter(|(name, bytes)| files.get(*name) != Some(bytes))
            .map(|(name, _)| name)
            .collect(),
        added: files.iter().filter(|(name, bytes)| !is_up_to_date(name, bytes)).map(|(name, _)| name).collect(),
    };
    if changes.added.is_empty() && changes.removed.is_empty() {
        return Ok(false);
    }
    reject_overlap(output_directory, "--out", inputs)?;
    let has_entries = fs::read_dir(&resolved_directory).is_ok_and(|mut entries| entries.next().is_some());
    let has_csv = existing_files.values().any(|bytes| String::from_utf8_lossy(bytes).contains("ClusterServiceVersion"));
    if has_entries && !(has_csv && existing_files.contains_key(METADATA_PATH)) {
        reject!("{display_path}: --out is not empty and is not a bundle; use a new or empty directory");
    }
    if has_entries && !force {
        reject!("{display_path}: --out contains a different bundle; add --force to replace it");
    }
    for name in changes.added.iter().chain(&changes.removed) {
        let path = resolved_directory.join(name);
        if !existing_files.contains_key(*name) && path.symlink_metadata().is_ok() {
            reject!(
                "{display_path}: the existing {name} is not a bundle file and cannot be overwritten; move or delete it"
            );
        }
        if !resolve_path(path.parent().unwrap_or(&resolved_directory))?.starts_with(&resolved_directory) {
            reject!(
                "{display_path}: {name} resolves through a symlink to a path outside --out; use a different directory"
            );
        }
    }
    commit_files(files, &resolved_directory, has_entries.then_some(&changes)).with_location(&display_path)?;
    Ok(true)
}

fn create_parent_directory(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Stages `files` in a temporary directory. If `changes` is `None`, renames the staging directory to
/// `output_directory`. Otherwise renames each file in `changes`, and rolls back if a rename fails.
fn commit_files(
    files: &BundleFiles,
    output_directory: &Path,
    changes: Option<&FileChanges<'_>>,
) -> std::io::Result<()> {
    create_parent_directory(output_directory)?;
    let temporary_parent = match output_directory.parent() {
        Some(parent) if changes.is_none() => parent,
        _ => output_directory,
    };
    let temporary_directory = tempfile::tempdir_in(temporary_parent)?;
    let staging_directory = temporary_directory.path().join("new");
    let backup_directory = temporary_directory.path().join("old");
    for (name, bytes) in files {
        let path = staging_directory.join(name);
        create_parent_directory(&path)?;
        fs::write(path, bytes)?;
    }
    let Some(changes) = changes else { return fs::rename(&staging_directory, output_directory) };
    let removals = changes.removed.iter().map(|name| (output_directory.join(name), backup_directory.join(name)));
    let additions = changes.added.iter().map(|name| (staging_directory.join(name), output_directory.join(name)));
    let renames: Vec<_> = removals.chain(additions).collect();
    for (completed_count, (source, destination)) in renames.iter().enumerate() {
        if let Err(error) = create_parent_directory(destination).and_then(|()| fs::rename(source, destination)) {
            for (source, destination) in renames.iter().take(completed_count).rev() {
                // The rollback is best-effort, and the caller receives the original error.
                let _ = fs::rename(destination, source);
            }
            return Err(error);
        }
    }
    Ok(())
}

/// Atomically replaces the content of the file at `path` with `text`.
pub fn replace_file(path: &Path, text: &str) -> Result<(), InputError> {
    let resolved_path = resolve_path(path)?;
    let directory = resolved_path.parent().unwrap_or(&resolved_path);
    let write_file = || {
        fs::create_dir_all(directory)?;
        let mut temporary_file = tempfile::Builder::new().make_in(directory, |path| fs::File::create_new(path))?;
        temporary_file.write_all(text.as_bytes())?;
        temporary_file.persist(&resolved_path).map(drop).map_err(|error| error.error)
    };
    write_file().with_location(path.display())
}
