use tokmill::{ErrorKind, Finish, InFlight, Message, Model, Options, Params, Sleep, State};

use crate::harness::Scratch;

fn load(scratch: &Scratch) -> Result<Model, tokmill::Error> {
    let mut options = Options::default();
    (options.platform, options.max_num_seqs) = (Some("cpu".into()), Some(4));
    options.enable_sleep_mode = true;
    Model::load(scratch.path("tiny").to_str().unwrap(), &options)
}

#[test]
fn replies_that_run_together_equal_one_that_runs_alone_and_outlive_the_model() {
    let model = load(&Scratch::new()).unwrap();
    let mut params = Params::default();
    (params.max_tokens, params.seed) = (Some(8), Some(3));
    let alone: Vec<_> = model.complete("Hi", &params).unwrap().map(Result::unwrap).collect();
    assert_eq!((alone.len(), alone[0].finish, alone[7].finish), (8, None, Some(Finish::Length)));
    let together: Vec<_> = (0..6).map(|_| model.complete("Hi", &params).unwrap()).collect();
    drop(model);
    let text: String = alone.into_iter().map(|piece| piece.text).collect();
    assert!(together.into_iter().all(|reply| reply.text().unwrap() == text));
}

#[test]
fn a_chat_follows_its_schema_and_stop_strings() {
    let (model, messages) = (load(&Scratch::new()).unwrap(), [Message::system("Be brief."), Message::user("Hi")]);
    let mut params = Params::default();
    params.json_schema = Some(r#"{"const": "one two"}"#.into());
    assert_eq!(model.chat(&messages, &params).unwrap().text().unwrap(), r#""one two""#);
    params.stop = vec![" tw".into()];
    assert_eq!(model.chat(&messages, &params).unwrap().text().unwrap(), r#""one"#);
}

#[test]
fn errors_say_whose_fault_they_are() {
    let scratch = Scratch::new();
    let (model, mut params) = (load(&scratch).unwrap(), Params::default());
    assert_eq!(model.chat(&[], &params).unwrap_err().kind(), ErrorKind::InvalidRequest);
    assert_eq!(model.complete(&"x".repeat(600), &params).unwrap_err().kind(), ErrorKind::InvalidRequest);
    params.json_schema = Some("{".into());
    assert_eq!(
        model.complete("Hi", &params).and_then(|reply| reply.text()).unwrap_err().kind(),
        ErrorKind::InvalidRequest
    );

    let broken = Scratch::new();
    broken.write("tiny/model.safetensors", "not weights");
    let error = load(&broken).unwrap_err();
    assert!(error.kind() == ErrorKind::Load && error.to_string().contains("model.safetensors"), "{error}");
}

#[test]
fn a_rollout_that_waits_out_a_sleep_and_an_update_has_the_new_weights_tokens_and_version() {
    let (old, new, mut params) = (Scratch::new(), Scratch::new(), Params::default());
    tokmill_models::testing::Tiny { seed: 9, layers: 1, ..Default::default() }.write(&new.path("tiny")).unwrap();
    tokmill_text::testing::write_tokenizer(&new.path("tiny")).unwrap();
    (params.max_tokens, params.seed, params.logprobs) = (Some(5), Some(3), true);
    let model = load(&old).unwrap();
    model.pause(InFlight::Keep).unwrap();
    let mut reply = model.complete_tokens(&[1, 2, 3], &params).unwrap();
    model.sleep(Sleep::DropWeights).unwrap();
    assert_eq!((model.state(), model.complete("Hi", &params).unwrap_err().kind()), (State::Asleep, ErrorKind::Asleep));
    assert_eq!(model.update_weights(new.path("absent"), None).unwrap_err().kind(), ErrorKind::InvalidRequest);
    model.update_weights(new.path("tiny"), Some("step 9")).unwrap();
    model.wake_up().and_then(|()| model.resume()).unwrap();

    let pieces: Vec<_> = reply.by_ref().map(Result::unwrap).collect();
    let fresh = load(&new).unwrap().complete_tokens(reply.prompt(), &params).unwrap();
    assert!(pieces[0].logprob.is_some() && fresh.map(Result::unwrap).eq(pieces));
    assert_eq!(reply.weight_versions().collect::<Vec<_>>(), [("step 9", 0..5)]);
}

#[test]
fn a_reply_can_be_read_on_another_thread_and_keeps_its_reasoning_in_the_text() {
    fn shareable<T: Send + Sync>(value: T) -> T {
        value
    }
    let scratch = Scratch::new();
    scratch.write("tiny/chat_template.jinja", "{{ messages[0].content }}<think>");
    let (model, mut params) = (shareable(load(&scratch).unwrap()), Params::default());
    (params.max_tokens, params.seed) = (Some(12), Some(3));
    let reply = shareable(model.chat(&[Message::user("Hi")], &params).unwrap());
    let plain = model.complete_tokens(reply.prompt(), &params).unwrap().text().unwrap();
    assert!(!plain.is_empty());
    assert_eq!(std::thread::spawn(|| reply.text()).join().unwrap().unwrap(), plain);
}
