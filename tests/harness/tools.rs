//! Finding the programs that tests run, or installing them on first use.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

/// Each set of conda-forge packages, with the programs that it provides. A set is installed when a test first needs it.
const PACKAGE_SETS: [(&[&str], &[&str]); 5] = [
    (
        &["kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16"],
        &["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"],
    ),
    (&["kubernetes-helm=4.2.0"], &["helm"]),
    (&["openshift-cli=4.20.2"], &["oc"]),
    (&["prometheus=2.34.0"], &["prometheus"]),
    (&["yamllint=1.37.1"], &["yamllint"]),
];

pub fn ensure_tool(name: &str) -> PathBuf {
    let override_path = env::var_os("PROPAGATOR_TEST_BIN").map(|directory| PathBuf::from(directory).join(name));
    override_path.filter(|program| program.is_file()).unwrap_or_else(|| {
        let (packages, _) = PACKAGE_SETS
            .iter()
            .find(|(_, programs)| programs.contains(&name))
            .unwrap_or_else(|| panic!("program {name} is not in PACKAGE_SETS"));
        install_packages(packages).join(name)
    })
}

pub fn get_cache_directory() -> PathBuf {
    let cache_directory =
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    cache_directory.expect("neither XDG_CACHE_HOME nor HOME is set").join("toleration-propagator")
}

fn install_packages(packages: &[&str]) -> PathBuf {
    let cache_directory = get_cache_directory();
    fs::create_dir_all(&cache_directory).unwrap();
    let name = packages.join("_").replace('=', "-");
    let lock = File::create(cache_directory.join(format!("{name}.lock"))).unwrap();
    lock.lock().unwrap();
    let prefix = cache_directory.join(name);
    let completion_marker = prefix.join(".complete");
    if !completion_marker.exists() {
        eprintln!("Installing {} into {}", packages.join(", "), prefix.display());
        let _ = fs::remove_dir_all(&prefix);
        let output = ["micromamba", "mamba", "conda"]
            .iter()
            .find_map(|installer| create_conda_environment(installer, &prefix, packages).ok());
        let output = output.unwrap_or_else(|| panic!("cannot install {packages:?}: add micromamba, mamba or conda to PATH, or set PROPAGATOR_TEST_BIN to a directory with the programs"));
        assert!(output.status.success(), "cannot install {packages:?}: {}", String::from_utf8_lossy(&output.stderr));
        File::create(completion_marker).unwrap();
    }
    prefix.join("bin")
}

fn create_conda_environment(
    installer: &str,
    prefix: &Path,
    packages: &[&str],
) -> std::io::Result<std::process::Output> {
    let channel = ["--override-channels", "--channel", "conda-forge"];
    Command::new(installer)
        .args(["create", "--yes", "--quiet", "--prefix"])
        .arg(prefix)
        .args(channel)
        .args(packages)
        .output()
}
