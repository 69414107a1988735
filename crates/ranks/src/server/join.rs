//! Starts this node's ranks, and waits until those of all nodes have called.

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use tokmill_fleet::connection::Secret;
use tokmill_runtime::Platform;

use super::replica::{Member, Replica};
use super::watch::Watch;
use crate::greeter::Greeter;
use crate::layout::{JOIN_TIMEOUT, Layout};
use crate::messages::{Answer, Hello, Order, Terms};
use crate::processes::{Launch, Processes};
use crate::weights::{OtherNode, folder_of};

pub fn start(
    platform: &dyn Platform,
    layout: &Layout,
    launch: &Launch,
    checkpoints: &[PathBuf],
) -> Result<Vec<Replica>> {
    let mut layout = layout.clone();
    let (host, port) = if layout.nodes.count == 1 { ("127.0.0.1".into(), 0) } else { layout.nodes.master.clone() };
    let listener = TcpListener::bind((host.as_str(), port)).with_context(|| {
        format!("cannot wait for the other nodes at {host}:{port}; choose another --master-addr or --master-port")
    })?;
    layout.nodes.master = (host, listener.local_addr()?.port());
    if layout.nodes.count > 1 {
        tracing::info!("waiting for the other nodes at {}", listener.local_addr()?);
    }
    let secret = layout.secret()?;
    let watch = Arc::new(Watch::new(Processes::start(launch, &layout, platform.name(), &secret, checkpoints)?));
    let folders = checkpoints.iter().map(|path| folder_of(path)).collect::<Result<_>>()?;
    let joining = Joining { platform, layout, secret, folders, watch };
    joining.replicas(&listener).map_err(|error| joining.watch.fail(format!("{error:#}")))
}

struct Joining<'a> {
    platform: &'a dyn Platform,
    layout: Layout,
    secret: Secret,
    folders: Vec<PathBuf>,
    watch: Arc<Watch>,
}

impl Joining<'_> {
    fn replicas(&self, listener: &TcpListener) -> Result<Vec<Replica>> {
        let Self { layout, watch, .. } = self;
        let (posts, inboxes): (Vec<_>, Vec<_>) = (0..layout.replicas).map(|_| channel()).unzip();
        let mut joined: Vec<_> = (0..layout.total()).map(|_| None).collect();
        let terms = Terms::new(layout, self.platform.name());
        let mut greeter = Greeter::new(listener, self.secret.clone(), layout.timeout, move |connection| {
            connection.sender.send_message(&terms)?;
            connection.receiver.receive_message::<Hello>()
        })?;
        let began = Instant::now();
        while let Some(missing) = joined.iter().position(Option::is_none) {
            let Some((hello, connection, stream)) = greeter.poll() else {
                watch.check_processes()?;
                let limit = if layout.local().contains(&missing) { layout.timeout } else { JOIN_TIMEOUT };
                ensure!(began.elapsed() < limit, "{} has not called within {limit:?}", layout.name(missing));
                continue;
            };
            let Hello { terms, number, address, folders } = hello;
            let name = layout.name(number);
            Terms::new(layout, self.platform.name()).check(&terms, &name)?;
            ensure!(joined[number].is_none(), "{name} has called twice; give each node its own --node-rank");
            let folders = self.folders.iter().cloned().zip(folders).collect();
            let node = (!layout.local().contains(&number)).then_some(OtherNode(folders));
            let answers = (number % layout.ranks, posts[number / layout.ranks].clone());
            watch.add(stream);
            joined[number] = Some((Arc::new(Member::new(name, node, connection, answers, watch)?), address));
        }

        let joined: Vec<_> = joined.into_iter().flatten().collect();
        let mut replicas = Vec::new();
        for (ranks, answers) in joined.chunks(layout.ranks).zip(inboxes) {
            let (members, addresses) = ranks.iter().cloned().unzip();
            let replica = Replica { members, watch: watch.clone(), answers, timeout: layout.timeout };
            replica.send(&Order::Meet(addresses))?;
            replicas.push(replica);
        }
        let checked = replicas.iter_mut().try_for_each(|replica| self.check_kernels(replica));
        // Before the replicas are dropped, which would pass for an orderly stop.
        checked.map_err(|error| watch.fail(format!("{error:#}")))?;
        Ok(replicas)
    }

    /// Other kernels would give other bits.
    fn check_kernels(&self, replica: &mut Replica) -> Result<()> {
        let own = self.platform.probe().map_err(|why| anyhow!("{}; {}", why.reason, why.remedy))?.kernels;
        for (answer, member) in replica.answers(&replica.all(), false)?.into_iter().zip(&replica.members) {
            let Answer::Kernels(theirs) = answer else { unreachable!("it is the answer to `Meet`") };
            ensure!(
                theirs == own,
                "the server's kernel path is {own:?}, but that of {} is {theirs:?}; use devices of one kind",
                member.name
            );
        }
        Ok(())
    }
}
