//! The whole `tokmill` command, with one more platform.

fn main() -> std::process::ExitCode {
    tokmill::platform::register(&tokmill_example_platform::Example);
    tokmill::cli_main()
}
