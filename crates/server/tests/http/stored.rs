//! Responses that the server keeps.

use serde_json::{Value, json};

use crate::harness::*;

fn path(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

#[test]
fn a_stored_conversation_goes_on_as_if_it_were_sent_whole() {
    let server = serve_reasoner();
    let first = server.ok(RESPONSES, &with(&say("<think>\nhmm\n</think>\nOne"), json!({"instructions": "Once."})));
    let events =
        server.stream(RESPONSES, &with(&say("Two"), json!({"previous_response_id": first["id"], "input": "B"})));
    let second = &events.last().unwrap()["response"];
    assert_eq!((&second["previous_response_id"], &second["store"]), (&first["id"], &json!(true)));
    assert_eq!(server.get(&path(second)).json(), *second);

    let user = |text| json!({"role": "user", "content": text});
    let turns = |item: fn(&Value) -> Value| {
        let outputs = [&first["output"][0], &first["output"][1], &second["output"][0]].map(item);
        json!({"input": [user("Hi"), outputs[0], outputs[1], user("B"), outputs[2], user("C")]})
    };
    let third = |changes| {
        let response = server.ok(RESPONSES, &with(&ramble(8), changes));
        (response["output"][0]["content"].clone(), response["usage"]["input_tokens"].clone())
    };
    let whole = third(turns(Value::clone));
    assert_eq!(third(turns(|item| json!({"type": "item_reference", "id": item["id"]}))), whole);
    assert_eq!(server.send("DELETE", &path(&first), &[], &[]).json()["deleted"], true);
    assert_eq!(third(json!({"previous_response_id": second["id"], "input": "C"})), whole);

    let unstored = server.ok(RESPONSES, &with(&ramble(1), json!({"store": false})));
    assert_eq!([server.get(&path(&first)).status, server.get(&path(&unstored)).status], [404; 2]);
}

#[test]
fn a_key_can_neither_reach_nor_push_out_anothers_responses() {
    let server = serve_with(|it| (it.server.api_keys, it.server.stored_bytes) = (vec!["a".into(), "b".into()], 10_000));
    let send = |key, method, path: &str, body: Value| {
        server.send(method, path, &[("x-api-key", key)], body.to_string().as_bytes())
    };
    let create = |key, changes| send(key, "POST", RESPONSES, with(&say("Yes"), changes));
    let (own, oldest) = (create("a", json!({})).json(), create("b", json!({})).json());
    let reference = json!({"input": [{"id": own["output"][0]["id"]}]});
    assert_eq!(["GET", "DELETE"].map(|method| send("b", method, &path(&own), Value::Null).status), [404; 2]);
    assert_eq!(create("b", json!({"previous_response_id": own["id"]})).status, 400);
    assert_eq!([create("b", reference.clone()).status, create("a", reference).status], [400, 200]);

    let newest = (0..5).map(|_| create("b", json!({})).json()).collect::<Vec<_>>().remove(4);
    let expired = create("b", json!({"previous_response_id": oldest["id"]}));
    assert!(expired.status == 400 && expired.text.contains("expired"), "{}", expired.text);
    assert_eq!(create("b", json!({"metadata": {"large": "x".repeat(5000)}})).json()["store"], false);
    assert_eq!(
        [("a", &own), ("b", &newest)].map(|(key, it)| send(key, "GET", &path(it), Value::Null).status),
        [200; 2]
    );
}
