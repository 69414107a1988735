//! `tokmill chat` in a pipe, with a server at `--url`. `tests/test_terminal.py` has it in a terminal.

use crate::harness::*;

const GREEDY: &str = "--temperature 0 --max-tokens 20";

fn say(input: impl AsRef<[u8]>, flags: &str) -> Outcome {
    let scratch = Scratch::new();
    scratch.write("stdin", input);
    scratch.run(&format!("chat {flags}"))
}

#[test]
fn a_server_gives_the_replies_of_the_model_in_process() {
    let scratch = Scratch::new();
    let (_process, Client(address)) = scratch.serve("");
    // In a pipe, a backslash and quotes are text.
    let input = "Hi \\\n\"\"\"\n/help\n/reset\nHi\n/exit\nUnread\n";
    let local = say(input, &format!("tiny --platform cpu {GREEDY} --system-prompt Brief"));
    assert_eq!(local.err.matches("cut off").count(), 3, "{}", local.err);
    assert!(local.err.contains("/reset") && !local.out.contains("/reset"));
    for ending in ["", "/v1/ tiny", "/v1/chat/completions", "/#/chat/1f"] {
        let remote = say(input, &format!("--url http://{address}{ending} {GREEDY} --system-prompt Brief"));
        assert_eq!((remote.code, &remote.out), (Some(0), &local.out), "{}", remote.err);
    }
}

#[test]
fn a_file_in_a_pipe_may_have_a_byte_order_mark_and_crlf_but_must_be_utf_8() {
    let flags = format!("tiny --platform cpu {GREEDY}");
    assert_eq!(say("\u{feff}Hi\r\nMore\r\n", &flags).out, say("Hi\nMore\n", &flags).out);
    let Outcome { code, err, .. } = say(b"\xff\xfeH\0i\0\n\0", &flags);
    assert!(code == Some(1) && err.contains("as UTF-8 text"), "{err}");
}

#[test]
fn reasoning_goes_to_standard_error_unless_it_is_not_parsed() {
    let scratch = Scratch::new();
    let thinks = r#"--reasoning-parser qwen3 --default-chat-template-kwargs {"enable_thinking":true}"#;
    let (_process, Client(address)) = scratch.serve(thinks);
    let local = say("Hi\n", &format!("tiny --platform cpu {thinks} {GREEDY}"));
    let remote = say("Hi\n", &format!("--url http://{address} {GREEDY}"));
    assert_eq!([&local.out, &remote.out], ["\n", "\n"]);
    assert!(!remote.err.starts_with(['\n', '(']) && local.err.ends_with(&remote.err), "{}", remote.err);
    let unparsed = say("Hi\n", &format!("tiny --platform cpu {} {GREEDY}", thinks.replace("qwen3", "none")));
    assert!(unparsed.out != "\n" && remote.err.starts_with(unparsed.out.trim()), "{}", unparsed.out);
}

#[test]
fn a_wrong_address_key_name_or_flag_is_named() {
    let scratch = Scratch::new();
    let (mut process, Client(address)) = scratch.serve("--api-key clé");
    let fails = |flags: &str, expected: &str| {
        let Outcome { code, out, err } = say("Hi\n", flags);
        assert!(code == Some(1) && out.is_empty() && err.contains(expected), "{flags}: {err}");
    };
    let url = format!("--url http://{address}");
    assert_eq!(say("Hi\n", &format!("{url} --api-key clé {GREEDY}")).code, Some(0));
    fails(&url, "TOKMILL_API_KEY");
    fails(&format!("--url {address}"), "must start with http://");
    fails(&format!("{url} --api-key clé --model other"), r#"no model "other"; it has ["tiny"]"#);
    fails(&format!("{url} --api-key clé --temperature=-1"), "temperature is -1");
    fails(&format!("{url} --sparse-policy quest"), "--sparse-policy cannot change the server");
    process.terminate();
    process.exit_code();
    fails(&url, "`tokmill serve` is running");
}
