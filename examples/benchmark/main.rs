//! `cargo benchmark [SECTION…]` prints the result tables. docs/performance.md describes the method.

#[path = "../../tests/harness/mod.rs"]
mod harness;

mod benchmark_cluster;
mod charts;
mod commands;
mod helm_operator;
mod impact;
mod settings;
mod startup;
mod status;
mod steady_state;
mod table;

use benchmark_cluster::{BenchmarkCluster, find_binary_path};
use harness::{control_plane::ADMISSION_POLICY_FLAGS, program};
use table::ResultTable;

type BenchmarkSection = fn(&BenchmarkCluster<'_>, &mut ResultTable);

const SECTIONS: [(&str, BenchmarkSection); 12] = [
    ("start", startup::benchmark_startup),
    ("latency", steady_state::benchmark_latency),
    ("impact", impact::benchmark_impact),
    ("scale", startup::benchmark_scale),
    ("endurance", steady_state::benchmark_endurance),
    ("commands", commands::benchmark_commands),
    ("policies", commands::benchmark_policies),
    ("charts", charts::benchmark_charts),
    ("settings", settings::benchmark_settings),
    ("helm-operator", helm_operator::benchmark_helm_operator),
    ("status", status::benchmark_status),
    ("namespaces", status::benchmark_namespaces),
];

fn main() {
    let selected_names: Vec<String> = std::env::args().skip(1).collect();
    let section_names = SECTIONS.map(|(name, _)| name);
    if let Some(name) = selected_names.iter().find(|name| !section_names.contains(&name.as_str())) {
        eprintln!("unknown section {name}; expected one of: {}", section_names.join(", "));
        std::process::exit(2);
    }
    let is_selected = |name: &str| selected_names.is_empty() || selected_names.iter().any(|selected| selected == name);
    let mut packager_binary = find_binary_path("PROPAGATOR_BENCH_PACKAGER");
    if packager_binary.is_none() && ["charts", "settings", "helm-operator"].into_iter().any(is_selected) {
        // Both builds write to the same path, so copy the binary with the `package` feature before the second build.
        let binary = program::build_binary(&["build-static", "--features=package"]);
        let copy = binary.with_extension("package");
        std::fs::copy(&binary, &copy).unwrap();
        packager_binary = Some(copy);
    }
    if std::env::var_os("PROPAGATOR_TEST_BINARY").is_none() {
        program::set_binary_path(program::build_binary(&["build-static"]));
    }
    let mut table = ResultTable::default();
    for (name, run_section) in SECTIONS.into_iter().filter(|(name, _)| is_selected(name)) {
        eprintln!("Measuring: {name}");
        // Each section starts a new control plane, so that objects from previous sections do not affect its results.
        let control_plane =
            BenchmarkCluster::start_control_plane(if name == "policies" { &ADMISSION_POLICY_FLAGS } else { &[] });
        run_section(&BenchmarkCluster::new(&control_plane, packager_binary.clone()), &mut table);
    }
    print!("{table}");
}
