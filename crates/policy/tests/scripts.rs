//! What scripts compute, against values worked out by hand, and what their mistakes are called.

use half::bf16;
use tokmill_policy::{BUILT_IN, Script};
use tokmill_program::Attention;
use tokmill_program::sparse::Policy;

/// Two query heads of two channels for each KV head.
fn shape() -> Attention {
    Attention { scale: 0.5, ..Attention::new(4, 2, 2) }
}
const QUERIES: [f32; 4] = [1.0, -2.0, 3.0, 4.0];
const SUMMARIZE: &str = r#"fn summarize(keys, values) { #{ k: keys, c: keys.mean("token"), v: values.sum("dim") } }"#;

fn trace(text: &str) -> anyhow::Result<Policy> {
    Script { name: "test".into(), file: "test.rhai".into(), text: text.into() }.trace(&shape(), 160)
}

/// Token `t` of page `p` has the key `[p, t]` and the value `[3, 4]`, so a page's mean key is `[p, 7.5]`.
fn scores(policy: &Policy, pages: usize, states: &mut [Vec<f32>]) -> Vec<f32> {
    let summarize = |page: usize| {
        let keys: Vec<f32> = (0..16).flat_map(|token| [page as f32, token as f32]).collect();
        let mut fields = vec![bf16::ZERO; policy.field_values()];
        policy.summarize(&keys, &[3.0, 4.0].repeat(16), &mut fields);
        fields
    };
    let fields: Vec<_> = (0..pages).map(summarize).collect();
    policy.scores(&QUERIES, &fields.iter().map(Vec::as_slice).collect::<Vec<_>>(), states)
}

#[test]
fn values_may_be_narrower_than_keys() {
    let text = r#"fn summarize(keys, values) { #{ v: values.sum("dim").max("token") } } fn score(q, page) { page.v }"#;
    let script = Script { name: "test".into(), file: "test.rhai".into(), text: text.into() };
    let policy = script.trace(&Attention { head_dim: 4, value_dim: 2, ..shape() }, 160).unwrap();
    let mut fields = [bf16::ZERO];
    policy.summarize(&[0.0; 64], &[3.0, 4.0].repeat(16), &mut fields);
    assert_eq!(fields[0].to_f32(), 7.0);
}

#[test]
fn each_function_gives_its_value() {
    let (e, sum) = (1f32.exp(), 1.0 + 1f32.exp() + 2f32.exp());
    for (body, expected) in [
        ("p", [0.0, 1.0, 2.0]),
        ("1 - p * 2 + 0.5", [1.5, -0.5, -2.5]),
        ("6.0 / (p + 1) - -p", [6.0, 4.0, 4.0]),
        ("max(p, 1) + min(1.5, p)", [1.0, 2.0, 3.5]),
        ("(p - 1).abs() + (p - 1).relu() * 10", [1.0, 0.0, 11.0]),
        ("p.exp() + (p + 1).log() + (p * p).sqrt()", [1.0, e + 2f32.ln() + 1.0, e * e + 3f32.ln() + 2.0]),
        ("(p - 1).sigmoid()", [1.0 / (1.0 + e), 0.5, e / (1.0 + e)]),
        ("(p < 1) + 2 * (p <= 1) + 4 * (p == 1) + 8 * (p != 1) + 16 * (p >= 1) + 32 * (p > 1)", [11.0, 22.0, 56.0]),
        ("((p > 0) & (p < 2)) + 2 * ((p == 0) | (p == 2))", [2.0, 1.0, 2.0]),
        ("max((p - 1).log(), -5) + max(-5, (p - 1).log())", [-10.0, -10.0, 0.0]),
        ("p * (1 / 2) + sqrt(4) + log(exp(1)) + log(1.0)", [3.0, 3.5, 4.0]),
        ("select(p > 0, p, -7)", [-7.0, 1.0, 2.0]),
        (r#"select(q > 0, page.c, 100).sum("dim").sum("head")"#, [107.5, 109.5, 111.5]),
        (r#"q.dot(page.c).min("head")"#, [-15.0, -14.0, -13.0]),
        (r#"q.dot(page.k).max("token").sum("head") * scale()"#, [30.0, 32.0, 34.0]),
        (r#"page.k.max("token", 4).sum("token").channels(1..=1).sum("dim") + p"#, [36.0, 37.0, 38.0]),
        (r#"page.k.mean("token", 8).min("token").sum("dim")"#, [3.5, 4.5, 5.5]),
        (r#"q.norm("dim").max("head") + page.v.norm("token") + q.size("head")"#, [35.0; 3]),
        (r#"p.softmax("page")"#, [1.0 / sum, e / sum, e * e / sum]),
        (r#"p - p.mean("page") + p.max("page") * p.sum("page") + p.min("page")"#, [5.0, 6.0, 7.0]),
        (r#"(page.c - page.c.mean("page")).dot(q).max("head")"#, [-1.0, 0.0, 3.0]),
        ("let x = p; for i in 0..3 { x += p; } x", [0.0, 4.0, 8.0]),
    ] {
        let text = format!(r#"{SUMMARIZE} fn score(q, page) {{ let p = page.c.channels(0..1).sum("dim"); {body} }}"#);
        let got = scores(&trace(&text).unwrap(), 3, &mut []);
        assert!(got.len() == 3 && got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{body} gave {got:?}");
    }
}

#[test]
fn a_state_carries_over_and_starts_anew_for_a_new_page() {
    let policy = Script::find("running-average").unwrap().trace(&shape(), 160).unwrap();
    // The mean query is [2, 1], so the centroid scores are 7.5 and 9.5.
    let mut states = [Vec::new()];
    assert_eq!(scores(&policy, 1, &mut states), [3.75]);
    assert_eq!(scores(&policy, 2, &mut states), [5.625, 4.75]);
}

#[test]
fn many_pages_are_scored_like_few() {
    let policy = Script::find("quest").unwrap().trace(&shape(), 160).unwrap();
    assert_eq!(scores(&policy, 50, &mut []), (0..50).map(|page| 3.0 * page as f32 + 60.0).collect::<Vec<_>>());
}

#[test]
fn a_budget_is_tabulated_for_every_page_count() {
    let budget = "fn budget(pages) { if pages < 5 { pages - 3 } else { pages * 0.7 } }";
    let policy = trace(&format!(r#"{SUMMARIZE} fn score(q, page) {{ page.c.sum("dim") }} {budget}"#)).unwrap();
    assert_eq!(policy.budget.unwrap()[1..=10], [0, 0, 0, 1, 3, 4, 4, 5, 6, 7]);
}

#[test]
fn every_built_in_traces_for_real_shapes() {
    for (name, _) in BUILT_IN {
        for (heads, head_dim) in [(3, 64), (8, 128), (1, 80)] {
            let shape = Attention { heads, kv_heads: 1, head_dim, ..shape() };
            let policy = Script::find(name).unwrap().trace(&shape, 4096).unwrap();
            assert_eq!((policy.name.as_str(), policy.measures().len()), (*name, 1));
        }
    }
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let fine = r#"fn score(q, page) { page.c.sum("dim") }"#;
    let score = |body: &str| format!("fn score(q, page) {{\n{body}\n}}");
    let stateful = |body: &str| format!("fn score(q, page, state) {{ {body} }}\nfn state() {{ #{{ a: 0 }} }}");
    for (text, message) in [
        (score("q * page.c.channels(0..1)"), "3: [head 2, dim 2] and [page, dim 1] differ in the dim axis"),
        (score(r#"q.sum("token")"#), "3: [head 2, dim 2] has no token axis"),
        (score(r#"q.sum("heads")"#), r#"3: there is no axis "heads""#),
        (score(r#"page.k.sum("token", 5)"#), "3: runs of 5 do not divide [page, token 16, dim 2]"),
        (score(r#"q.sum("dim", 2)"#), "3: runs are of tokens"),
        (score("q.channels(1..3)"), "3: [head 2, dim 2] has no channels 1..3"),
        (score("q.dot(page.v)"), "3: dot needs a dim axis in both [head 2, dim 2] and [page, token 16]"),
        (score("q.dot(page.c)"), "2: the score is [page, head 2]; it must be [page]"),
        (score("1.0"), "2: the score is a plain f64"),
        (score("page.centroid"), "3: Property not found: centroid"),
        (score("q.tanh()"), "3: Function not found: tanh (value)"),
        (score(r#"q + "one""#), r#"3: expected a value or a number, not "one""#),
        (score("if q > 0 { q } else { -q }"), "3: a value is not known while the script runs"),
        (score("q * LIMIT"), "3: Variable not found: LIMIT"),
        (score("q * LIMIT") + "const LIMIT = 1;", "3: a function reads the top-level const LIMIT as global::LIMIT"),
        (score("q.mean(0)"), "3: mean of [head 2, dim 2] needs an axis by name"),
        ("fn score(q, page, state) { q }".into(), "2: score takes a state, so the policy needs `fn state()`"),
        (format!("{fine}\nfn budgets(pages) {{ 9 }}"), "3: nothing calls budgets"),
        (score("let = 1;"), "3: Expecting name of a variable"),
        (score("let x = q; loop { x = x + 1; }"), "3: the policy has more than 512 operations"),
        (score("loop {}"), "the policy runs for too long"),
        (score("loop { try { loop {} } catch {} }"), "the policy runs for too long"),
        (score("score(q, page)"), "Stack overflow"),
        (score(r#"let s = "a"; loop { s += s; }"#), "too large"),
        (score("sleep(1000)"), "3: a policy cannot sleep"),
        (score(r#"import "test" as other;"#), "3: a policy cannot import"),
        ("fn score(q) { q }".into(), "2: the policy needs `fn score(q, page)`"),
        (String::new(), " the policy needs `fn score(q, page)`"),
        (stateful("state.a"), "2: score must return a map"),
        (stateful("#{ score: state.a }"), "2: the returned a is missing"),
        (stateful("#{ score: state.a, a: state.a, b: state.a }"), "2: score returns b, which state does not"),
        (format!("{fine}\nfn budget(pages) {{ 0.25 }}"), "3: budget(11) is 0.25; it must be a number of pages"),
    ] {
        let error = trace(&format!("{SUMMARIZE}\n{text}")).unwrap_err().to_string();
        assert!(error.starts_with("test.rhai:") && error.contains(message), "{text} gave {error}");
    }
    let error = trace("fn summarize(keys, values) { keys }").unwrap_err().to_string();
    assert!(error.starts_with("test.rhai:1: summarize must return a map"), "{error}");
}

#[test]
fn a_file_reads_alike_however_it_was_saved_or_says_why_not() {
    let (folder, text) = (tempfile::tempdir().unwrap(), Script::find("quest").unwrap().text);
    let load = |bytes: &[u8]| {
        let path = folder.path().join("mine.rhai");
        std::fs::write(&path, bytes).unwrap();
        Script::find(path.to_str().unwrap()).and_then(|script| script.trace(&shape(), 160))
    };
    let clean = load(text.as_bytes()).unwrap();
    assert_eq!(clean.name, "mine");
    for saved in [format!("\u{feff}{text}"), text.replace('\n', "\r\n"), text.replace("    ", "\t").trim_end().into()] {
        assert_eq!(load(saved.as_bytes()).unwrap().graph.nodes(), clean.graph.nodes());
    }
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(load(&utf16).unwrap_err().to_string().ends_with("must be saved as UTF-8"));
    assert!(load(&[b' '; 70_000]).unwrap_err().to_string().contains("limit of 65536 bytes"));
    assert!(Script::find("qest").unwrap_err().to_string().contains("not built in (centroid, "));
}
