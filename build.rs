//! Sets the `test_data` cfg, and verifies that `cargo build-static` links statically.

use std::env;

fn main() {
    // Tests that need third-party files are ignored unless this variable names their directory.
    println!("cargo::rerun-if-env-changed=PROPAGATOR_TEST_DATA");
    println!("cargo::rustc-check-cfg=cfg(test_data)");
    if env::var_os("PROPAGATOR_TEST_DATA").is_some_and(|directory| !directory.is_empty()) {
        println!("cargo::rustc-cfg=test_data");
    }
    let is_static = env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    if env::var_os("PROPAGATOR_STATIC").is_some() && !is_static {
        println!("cargo::error=your rustflags override .cargo/static.toml; add -Ctarget-feature=+crt-static to them");
    }
}
