//! Starts the ranks of one node, each a copy of this program that sees one device.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use tokmill_fleet::connection::Secret;

use crate::layout::{Assignment, Layout};
use crate::messages::encode;
use crate::pulse::Pulse;
use crate::weights::folder_of;

/// How often a parent asks whether a child has ended.
pub const POLL: Duration = Duration::from_millis(10);

/// Starts a rank. One that is a thread, as in tests, has no child.
pub type Launch = Box<dyn Fn(Assignment) -> Result<Option<Child>> + Send + Sync>;

/// With these arguments, the program must call [`read_assignment`], and then [`run_rank`](crate::run_rank) inside
/// [`with_pulse`](crate::with_pulse).
/// Under an interpreter, `launcher` is the command line that starts the program. Otherwise it is empty.
pub fn launch_copies(launcher: Vec<OsString>, arguments: Vec<String>) -> Launch {
    Box::new(move |assignment| {
        let program = launcher.first().map_or_else(env::current_exe, |program| Ok(program.into()))?;
        let mut command = Command::new(program);
        command.args(launcher.iter().skip(1));
        command.args(&arguments).envs(device_variables(&assignment)?).stdin(Stdio::piped());
        command.stdout(Stdio::piped());
        if !assignment.number.is_multiple_of(assignment.layout.ranks) {
            // It makes the same drafts as the first rank, which records them.
            command.env_remove("TOKMILL_DRAFTS_FILE");
        }
        // Ctrl-C is for the server, which needs its ranks to finish the open requests.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut child = command.spawn()?;
        // Other users can read a command line, but not a pipe. If the child has ended already, its status tells.
        child.stdin.as_mut().expect("it is piped").write_all(&encode(&assignment)).ok();
        Ok(Some(child))
    })
}

/// From then on, this process ends when its parent does, however that comes about.
pub fn read_assignment() -> Result<Assignment> {
    let assignment =
        rmp_serde::from_read(io::stdin()).context("a rank is started by `tokmill serve`, and not by hand")?;
    thread::Builder::new().name("parent".into()).spawn(|| {
        io::copy(&mut io::stdin(), &mut io::sink()).ok();
        // `exit` would run the driver's handlers, which wait for any kernel that waits for a lost rank.
        #[allow(unsafe_code)]
        // SAFETY: it takes no pointer, and nothing of a rank has to be written out.
        unsafe {
            libc::_exit(1)
        }
    })?;
    Ok(assignment)
}

/// The variables that leave a rank its own device, or its own share of the cores.
fn device_variables(assignment: &Assignment) -> Result<Vec<(&'static str, String)>> {
    const CUDA_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
    const CPU_THREADS: &str = "TOKMILL_CPU_THREADS";
    let local = assignment.layout.local();
    let index = assignment.number - local.start;
    let mut variables = vec![("TOKMILL_DEVICE", index.to_string())];
    if assignment.platform == "cuda" {
        // NCCL would tie a graph to the memory behind its buffers, which a sleep replaces.
        variables.push(("NCCL_GRAPH_REGISTER", "0".into()));
        // It would also take memory for each algorithm at its first use, which is after the KV pool has taken the rest.
        variables.push(("NCCL_RUNTIME_CONNECT", "0".into()));
    }
    match (assignment.platform.as_str(), env::var(CUDA_DEVICES)) {
        ("cuda", Ok(listed)) => {
            let too_few = || format!("this node has {} ranks, but {CUDA_DEVICES} is {listed:?}", local.len());
            variables.push((CUDA_DEVICES, listed.split(',').nth(index).with_context(too_few)?.trim().into()));
        }
        ("cuda", Err(_)) => variables.push((CUDA_DEVICES, index.to_string())),
        ("cpu", _) if env::var_os(CPU_THREADS).is_none_or(|threads| threads.is_empty()) => {
            let cores = thread::available_parallelism().map_or(1, usize::from);
            variables.push((CPU_THREADS, (cores / local.len()).max(1).to_string()));
        }
        _ => {}
    }
    Ok(variables)
}

/// The processes of a node's ranks, by name. They are killed when this is dropped.
#[derive(Default)]
pub struct Processes(Vec<(String, Child, Pulse)>);

impl Processes {
    /// `checkpoints` are those of the model and of any drafter.
    pub fn start(
        launch: &Launch,
        layout: &Layout,
        platform: &str,
        secret: &Secret,
        checkpoints: &[PathBuf],
    ) -> Result<Self> {
        let folders: Vec<_> = checkpoints.iter().map(|path| folder_of(path)).collect::<Result<_>>()?;
        let mut processes = Self::default();
        for number in layout.local() {
            let name = layout.name(number);
            let assignment = Assignment {
                number,
                layout: layout.clone(),
                platform: platform.into(),
                secret: secret.clone(),
                folders: folders.clone(),
            };
            if let Some(mut child) = launch(assignment).with_context(|| format!("cannot start {name}"))? {
                tracing::info!(pid = child.id(), "started {name}");
                let pulse = child.stdout.take().map(|output| Pulse::watch(output, layout.timeout)).transpose()?;
                processes.0.push((name, child, pulse.unwrap_or_default()));
            }
        }
        Ok(processes)
    }

    /// Whether any is running. It is an error if one has failed.
    pub fn are_running(&mut self) -> Result<bool> {
        let mut is_any_running = false;
        for (name, child, pulse) in &mut self.0 {
            match child.try_wait()? {
                Some(status) if !status.success() => bail!("{name} has ended with {status}"),
                None if pulse.is_overdue() => bail!("{name} hangs"),
                status => is_any_running |= status.is_none(),
            }
        }
        Ok(is_any_running)
    }

    pub fn kill(&mut self) {
        // It fails only for one that has ended.
        self.0.iter_mut().for_each(|(_, child, _)| drop(child.kill()));
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.kill();
        self.0.iter_mut().for_each(|(_, child, _)| drop(child.wait()));
    }
}

/// All that a node without the server does. It returns when the server stops, or with an error when any rank fails.
pub fn run_node(launch: &Launch, layout: &Layout, platform: &str, checkpoints: &[PathBuf]) -> Result<()> {
    let mut processes = Processes::start(launch, layout, platform, &layout.secret()?, checkpoints)?;
    while processes.are_running()? {
        thread::sleep(10 * POLL);
    }
    Ok(())
}
