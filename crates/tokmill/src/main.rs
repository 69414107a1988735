fn main() -> std::process::ExitCode {
    tokmill::cli_main()
}
