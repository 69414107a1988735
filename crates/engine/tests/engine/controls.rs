//! Pause, sleep and new weights, and what they do to open requests.

use std::path::Path;
use std::thread;

use tokmill_engine::{Config, Control, Engine, Error, Finish, Generation, InFlight, Parts, Request, Weights};
use tokmill_models::testing::Tiny;

use crate::harness::*;

const WAKE: Control = Control::Wake(Parts { weights: true, kv: true });

fn pause(in_flight: InFlight) -> Control {
    Control::Pause { in_flight, clear_cache: false }
}

fn sleep(park_weights: bool) -> Control {
    Control::Sleep { in_flight: None, park_weights }
}

fn update(folder: &Path) -> Control {
    Control::Update {
        source: tokmill_engine::WeightSource::Path(folder.into()),
        version: None,
        in_flight: InFlight::Keep,
    }
}

fn weights(seed: u64) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    Tiny { layers: 1, seed, ..Tiny::default() }.write(folder.path()).unwrap();
    folder
}

fn serve(folder: &Path) -> (Engine, Rig) {
    let rig = Rig::default();
    (Engine::start(folder, &rig, &Config { sleep_mode: true, ..Config::default() }).unwrap(), rig)
}

fn long() -> Request {
    Request { logprobs: Some(1), ..ask("a prompt that fills more than one page", 300) }
}

/// Starts a request, and has `control` reach the step loop while its first steps are held up.
fn interrupt(engine: &Engine, rig: &Rig, request: Request, control: Control) -> Generation {
    rig.set(Mode::Hang);
    let (steps, generation) = (rig.steps().len(), engine.submit(request).unwrap());
    eventually("it runs", || rig.steps().len() > steps);
    thread::scope(|scope| {
        scope.spawn(|| engine.control(control).unwrap());
        thread::sleep(std::time::Duration::from_millis(100));
        rig.set(Mode::Work);
    });
    generation
}

#[test]
fn a_pause_aborts_drains_or_keeps_and_new_requests_wait_for_its_end() {
    let (engine, rig) = serve(weights(0).path());
    let expected = first(&engine, long());
    for in_flight in [InFlight::Abort, InFlight::Wait, InFlight::Keep] {
        let open = interrupt(&engine, &rig, long(), pause(in_flight));
        assert_eq!(engine.stats().running, usize::from(in_flight == InFlight::Keep));
        let (steps, late) = (rig.steps().len(), engine.submit(long()).unwrap());
        assert_eq!(engine.control(pause(InFlight::Abort)).unwrap().name(), "paused");
        assert_eq!(rig.steps().len(), steps);
        (0..2).for_each(|_| assert_eq!(engine.control(Control::Resume).unwrap().name(), "running"));

        let [open, late] = [open, late].map(|generation| read(generation).unwrap().choices.remove(0));
        assert_eq!(late, expected);
        if in_flight == InFlight::Abort {
            assert!(open.finish == Some(Finish::Aborted) && expected.tokens[..299].starts_with(&open.tokens));
        } else {
            assert_eq!(open, expected);
        }
    }
    assert!(is_empty(&engine) && engine.stats().finished_abort == 1);
}

#[test]
fn a_kept_request_sleeps_through_either_level_and_a_failed_wake_with_the_same_bits() {
    let folder = weights(0);
    let (engine, rig) = serve(folder.path());
    let expected = first(&engine, long());
    for park in [true, false] {
        let open = interrupt(&engine, &rig, long(), pause(InFlight::Keep));
        (0..2).for_each(|_| assert_eq!(engine.control(sleep(park)).unwrap().name(), "asleep"));
        assert_eq!((engine.submit(long()).err(), engine.health()), (Some(Error::Asleep), Ok(())));
        rig.set(Mode::Fail);
        assert!(matches!(engine.control(WAKE), Err(Error::Conflict(why)) if why.contains("still asleep")));
        rig.set(Mode::Work);
        assert!(engine.control(Control::Wake(Parts { weights: true, kv: false })).unwrap().is_asleep());
        (0..2).for_each(|_| assert_eq!(engine.control(WAKE).unwrap().name(), "paused"));
        assert_eq!(&*engine.control(Control::Resume).unwrap().weight_version, "0");
        assert_eq!(read(open).unwrap().choices[0], expected);
    }
    let open = interrupt(&engine, &rig, long(), sleep(true));
    assert_eq!(read(open).unwrap().choices[0].finish, Some(Finish::Aborted));
}

#[test]
fn a_request_that_spans_an_update_uses_no_old_kv_and_tells_which_weights_drew_what() {
    let (new, (engine, rig)) = (weights(1), serve(weights(0).path()));
    let (old, fresh) = (first(&engine, long()), serve(new.path()).0);
    let mut open = interrupt(&engine, &rig, long(), update(new.path()));
    let tokens: Vec<_> = std::iter::from_fn(|| open.blocking_next()).filter_map(|delta| delta.unwrap().token).collect();
    let versions = &open.record(0).versions;
    let cut = versions[0].1.end;
    assert_eq!(versions[..], [("0".into(), 0..cut), ("1".into(), cut..300)]);
    assert_eq!(tokens[..cut], old.tokens[..cut]);
    assert_eq!(tokens, first(&fresh, Request { forced: tokens[..cut].into(), ..long() }).tokens);
    assert_eq!(first(&engine, long()), first(&fresh, long()));
}

#[test]
fn a_prompt_that_is_being_scored_at_an_update_is_scored_by_the_new_weights_alone() {
    let (new, (engine, rig)) = (weights(1), serve(weights(0).path()));
    let scoring = || Request { prompt_logprobs: Some(0), ..ask(&"scored ".repeat(50), 1) };
    let open = interrupt(&engine, &rig, scoring(), update(new.path()));
    assert_eq!(read(open).unwrap().prompt_logprobs, run(&serve(new.path()).0, scoring()).prompt_logprobs);
}

#[test]
fn cached_scores_do_not_outlive_their_weights() {
    let (new, (engine, _)) = (weights(1), serve(weights(0).path()));
    let scores =
        |engine| run(engine, Request { prompt_logprobs: Some(1), ..ask(&"scored ".repeat(9), 1) }).prompt_logprobs;
    let old = scores(&engine);
    engine.control(update(new.path())).unwrap();
    let fresh = serve(new.path()).0;
    assert_ne!(scores(&fresh), old);
    assert_eq!(scores(&engine), scores(&fresh));
}

#[test]
fn dropped_weights_are_never_served_as_garbage_or_under_a_stale_version() {
    let (folder, new) = (weights(0), weights(1));
    let ((engine, _), expected) = (serve(folder.path()), first(&serve(new.path()).0, long()));
    engine.control(sleep(false)).unwrap();
    std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    assert!(matches!(engine.control(WAKE), Err(Error::Conflict(why)) if why.contains("update them")));
    assert_eq!((engine.status().weights, engine.submit(long()).err()), (Weights::Blank, Some(Error::Asleep)));
    std::fs::copy(new.path().join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    assert_eq!(&*engine.control(WAKE).unwrap().weight_version, "1");
    assert_eq!(first(&engine, long()), expected);
}

#[test]
fn another_models_weights_are_refused_with_or_without_their_config() {
    let (engine, _) = serve(weights(0).path());
    let before = first(&engine, long());
    for (tiny, with_config, without) in [
        (Tiny { layers: 2, ..Tiny::default() }, "2 layers", "model.layers.1.input_layernorm.weight is no part"),
        (Tiny { layers: 1, vocab: 300, ..Tiny::default() }, "embed [[300, 128]]", "has shape [300, 128]"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        tiny.write(folder.path()).unwrap();
        let refusal = || engine.control(update(folder.path())).unwrap_err().to_string();
        assert!(refusal().contains(with_config), "{}", refusal());
        std::fs::remove_file(folder.path().join("config.json")).unwrap();
        assert!(refusal().contains(without), "{}", refusal());
    }
    assert_eq!((first(&engine, long()), engine.status().updates), (before, 0));
    assert_eq!(blamed(crate::harness::engine().control(Control::Resume)), "enable_sleep_mode");
}
