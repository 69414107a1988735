//! A scratch folder with a model in it, and the binary run there.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;
use tokmill_models::testing::Tiny;

pub use crate::client::*;

/// Its model is the folder `tiny`.
pub struct Scratch(TempDir);

pub struct Outcome {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

/// It is killed when it is dropped.
pub struct Process(pub Child);

impl Scratch {
    pub fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        Tiny { layers: 1, ..Tiny::default() }.write(&scratch.path("tiny")).unwrap();
        tokmill_text::testing::write_tokenizer(&scratch.path("tiny")).unwrap();
        scratch.write("stdin", "");
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Its standard streams are the files `stdin`, `stdout` and `stderr`.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tokmill"));
        let create = |name| Stdio::from(File::create(self.path(name)).unwrap());
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command.env_remove("TOKMILL_API_KEY").env_remove("VLLM_API_KEY");
        command.env("TOKMILL_CPU_THREADS", "1").env("HF_HUB_OFFLINE", "1");
        command.stdin(File::open(self.path("stdin")).unwrap()).stdout(create("stdout")).stderr(create("stderr"));
        command
    }

    pub fn run(&self, line: &str) -> Outcome {
        let code = Process(self.command(line).spawn().unwrap()).exit_code();
        Outcome { code, out: self.read("stdout"), err: self.read("stderr") }
    }

    pub fn serve(&self, flags: &str) -> (Process, Client) {
        self.start(self.command(&format!("serve tiny --platform cpu --port 0 {flags}")))
    }

    pub fn start(&self, mut command: Command) -> (Process, Client) {
        let (mut process, mut address) = (Process(command.spawn().unwrap()), None);
        wait_until(|| {
            let log = self.read("stderr");
            assert_eq!(process.0.try_wait().unwrap(), None, "{log}");
            address = log.split_once("http://").and_then(|(_, rest)| rest.split_once([' ', '"'])?.0.parse().ok());
            address.is_some()
        });
        (process, Client(address.unwrap()))
    }
}

impl Process {
    pub fn terminate(&self) {
        assert!(Command::new("sh").args(["-c", &format!("kill {}", self.0.id())]).status().unwrap().success());
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        wait_until(|| self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
