use std::process::ExitCode;

fn main() -> ExitCode {
    toleration_propagator::cli::main()
}
