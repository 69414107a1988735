"""What a reply's text becomes, and what it cannot do."""

import re

from playwright.sync_api import expect

from .tab import text_of

RENDER = """async texts => {
    const { Markdown } = await import("./web/markdown/view.js");
    return texts.map(text => {
        const whole = new Markdown(), grown = new Markdown();
        whole.show(text);
        for (let end = 0; end <= text.length; end++) grown.show(text.slice(0, end));
        return [whole.element.innerHTML, grown.element.innerHTML];
    });
}"""

CASES = {
    "a *b* **c** ***d*** ~~e~~ `*f*`": (
        "<p>a <em>b</em> <strong>c</strong> <em><strong>d</strong></em> <del>e</del> <code>*f*</code></p>"
    ),
    "**a *b* c** _d_ **e:**f": "<p><strong>a <em>b</em> c</strong> <em>d</em> <strong>e:</strong>f</p>",
    "snake_case_name 2 * 3 * 4 2*x*y x**2 + y**2 ~5": "<p>snake_case_name 2 * 3 * 4 2*x*y x**2 + y**2 ~5</p>",
    "\\*a\\* ``b ` c`` &amp; **open": "<p>*a* <code>b ` c</code> &amp; **open</p>",
    "$a_1 *b* c_2$ \\(_x_\\) $5 *or* $6": "<p>$a_1 *b* c_2$ \\(_x_\\) $5 <em>or</em> $6</p>",
    "\\[\n- a_1 \\\\\n\\]": "<p>\\[\n- a_1 \\\\\n\\]</p>",
    "# A #\nb\r\nc\n\nD\n===\n***": "<h3>A</h3><p>b\nc</p><h3>D</h3><hr>",
    " if a:\n    b": "<p>if a:\n    b</p>",
    "#hash C#": "<p>#hash C#</p>",
    "> a\n> > b\n\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "3. a\n  - b\nc\n\n4. d\n\ne": (
        '<ol start="3"><li><p>a</p><ul><li><p>b\nc</p></li></ul></li><li><p>d</p></li></ol><p>e</p>'
    ),
    "a:\n- [x] b\n- [ ] c\n\t- d": "<p>a:</p><ul><li><p>☑ b</p></li><li><p>☐ c</p><ul><li><p>d</p></li></ul></li></ul>",
    "````\n```\n\t*a*\n\n```\n````\nb": "<pre>```\n\t*a*\n\n```</pre><p>b</p>",
    "```md\n# a\n    b": "<pre># a\n    b</pre>",
    "a\n\n    b\n      c": "<p>a</p><pre>b\n  c</pre>",
    "1. a\n   ```\n   if b:\n       c\n   ```\n2. d": (
        '<ol start="1"><li><p>a</p><pre>if b:\n    c</pre></li><li><p>d</p></li></ol>'
    ),
    "x\n| a | b |\n|---|--:|\n| `c\\|d` | e<br>f | g |\nh": (
        "<p>x</p><div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
        "<tbody><tr><td><code>c|d</code></td><td>e\nf | g</td></tr></tbody></table></div><p>h</p>"
    ),
    '[*a* https://b.test](https://c.test/d_(e) "t") (https://f.test/g_h_i). a[0](x)': (
        '<p><a href="https://c.test/d_(e)"><em>a</em> https://b.test</a> '
        '(<a href="https://f.test/g_h_i">https://f.test/g_h_i</a>). a[0](x)</p>'
    ),
    "![a](https://b.test/c.png)": '<p><a href="https://b.test/c.png">Picture: a</a></p>',
    "[a][B] [1][b] c[0][2]\n\n[b]: https://d.test\n[1]: <https://e.test>\n[2]: /f": (
        '<p><a href="https://d.test/">a</a> <a href="https://e.test/">[1]</a><a href="https://d.test/">[b]</a> '
        'c[0][2]</p><p>[b]: <a href="https://d.test/">https://d.test</a>\n'
        '[1]: <a href="https://e.test/">https://e.test</a>\n[2]: /f</p>'
    ),
    "__init__.py 见https://a.test/b。然后": '<p>__init__.py 见<a href="https://a.test/b">https://a.test/b</a>。然后</p>',
    r"\[ \{a\} *b* \] $2\,*c*$ $ d_1 *e* $": r"<p>\[ \{a\} *b* \] $2\,*c*$ $ d_1 *e* $</p>",
    "$$ \\sum a \\\\\n- b $$\n*c*": "<p>$$ \\sum a \\\\\n- b $$</p><p><em>c</em></p>",
    "\\begin{cases}\na \\\\\n- b\n\\end{cases}\nc": "<p>\\begin{cases}\na \\\\\n- b\n\\end{cases}</p><p>c</p>",
    "1. a\n  - b\n    - c": '<ol start="1"><li><p>a</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li></ul></li></ol>',
    "- a\n      - b": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li></ul>",
    "- a\n\n      b": "<ul><li><p>a</p><pre>b</pre></li></ul>",
    "- ```\n  a\n  ```\n- b": "<ul><li><pre>a</pre></li><li><p>b</p></li></ul>",
    "- a\n    ```\nif b:\n    c\n    ```\n- d": "<ul><li><p>a</p><pre>if b:\n    c</pre></li><li><p>d</p></li></ul>",
    "a:\n    ```\n    b\n    ```\nc": "<p>a:</p><pre>b</pre><p>c</p>",
    "```markdown\n```sh\na\n```\n# b\n```\nc": "<pre>```sh\na\n```\n# b</pre><p>c</p>",
    "| a | b |\n|-|-|\n| `c|d` | $|e|$ |\n| f |": (
        "<div><table><thead><tr><th>a</th><th>b</th></tr></thead><tbody>"
        "<tr><td><code>c|d</code></td><td>$|e|$</td></tr><tr><td>f</td><td></td></tr></tbody></table></div>"
    ),
}

# BAIT is a route of the test's own server, which the page's policy alone would not keep a reply from calling.
HOSTILE = """<script>document.title = "ran"</script> <img src=BAIT onerror="document.title = 'ran'">
<svg onload="document.title = 'ran'"><image href="BAIT"/></svg> <iframe src="BAIT"></iframe>
<style>@import "BAIT";</style> <link rel=prefetch href=BAIT> <meta http-equiv=refresh content="0;url=BAIT">
<base href="BAIT"> <form action=BAIT><input autofocus onfocus="document.title = 'ran'"></form> <video poster=BAIT>

![picture](BAIT) ![relative](/bait) ![inline](data:image/png;base64,AAAA) [![nested](BAIT)](BAIT) ![by name][name]

[name]: BAIT

[a](javascript:document.title='ran') [b](JaVaScRiPt:alert(1)) [c](java&#115;cript:alert(1)) <javascript:alert(1)>
[d](data:text/html,x) [e](//localhost/bait) [f](/sleep) [g](BAIT"onclick="alert(1)) [h](blob:BAIT) [i](file:///x)
&lt;b&gt; &constructor; &#60;script&#62;

```"><img src=BAIT>
</code></pre><img src=BAIT>
```

```constructor
<b>
```

| <img src=BAIT> | ![cell](BAIT) |
|---|---|
| <a href="javascript:alert(1)">j</a> | <br onmouseover=alert(1)> |
"""
TAGS = {"p", "a", "figure", "figcaption", "span", "button", "pre", "code", "div"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td"}


def outline(html):
    html = re.sub(r' (dir|class|title|target|rel)="[^"]*"|</?span[^>]*>', "", html)
    return re.sub(r"<figure>.*?<pre><code>(.*?)</code></pre></figure>", r"<pre>\1</pre>", html, flags=re.DOTALL)


def test_markdown_is_drawn_the_same_whole_and_as_it_grows(tab):
    drawn = tab.page.evaluate(RENDER, list(CASES))
    assert dict(zip(CASES, [outline(whole) for whole, _ in drawn], strict=True)) == CASES
    assert [grown for _, grown in drawn] == [whole for whole, _ in drawn]


def test_code_is_coloured_and_copied_as_it_was_written(tab):
    code = 'def f():\n\treturn "a # b"  # c\n\n\nf(1)'
    reply = tab.ask("Code?", f"```python\n{code}\n```")
    kinds = {kind: reply.locator(f"pre .{kind}").all_inner_texts() for kind in ["keyword", "string", "comment"]}
    assert kinds == {"keyword": ["def", "return"], "string": ['"a # b"'], "comment": ["# c"]}
    assert tab.copy(reply) == code


def test_hostile_markdown_runs_nothing_and_fetches_nothing(tab, server):
    hostile = HOSTILE.replace("BAIT", f"{server.url}/bait")
    tab.ask(hostile, f"<think>{hostile}</think>{hostile}")
    for _ in ["as it streamed", "from the history"]:
        tab.replies.get_by_text("Reasoning").click()
        expect(tab.replies.locator("details table")).to_be_visible()
        expect(text_of(tab.replies)).to_contain_text('<script>document.title = "ran"</script>')
        assert tab.questions.locator(".plain").text_content() == hostile
        elements = tab.page.locator(".markdown *").evaluate_all(
            "all => all.map(it => [it.localName, it.getAttributeNames(), it.href])"
        )
        assert {tag for tag, _, _ in elements} <= TAGS
        attributes = {name for _, names, _ in elements for name in names}
        assert attributes <= {"class", "dir", "type", "href", "title", "target", "rel"}
        assert all(href.startswith(f"{server.url}/bait") for tag, _, href in elements if tag == "a")
        assert tab.page.title() == "Chat · tokmill"
        tab.reload()
    assert not [url for url in tab.requests if "bait" in url] and "bait" not in server.log.read_text()


def test_the_policy_stops_markup_and_fetches_that_the_renderer_might_let_through(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(server.url)
        stopped = page.evaluate(
            """async url => {
                const stopped = [];
                addEventListener("securitypolicyviolation", event => stopped.push(event.effectiveDirective));
                try { document.body.innerHTML = "<b>"; } catch {}
                await Object.assign(new Image(), { src: "version" }).decode().catch(() => {});
                await fetch(url).catch(() => {});
                for (let tries = 0; new Set(stopped).size < 3 && tries < 600; tries++) {
                    await new Promise(resolve => setTimeout(resolve, 50));
                }
                return stopped;
            }""",
            f"http://localhost:{server.port}/version",
        )
    assert set(stopped) == {"require-trusted-types-for", "img-src", "connect-src"}


def test_no_text_takes_long_or_exhausts_the_stack(tab):
    units = ["[", "![](", "[a](b", "*a ", "*", "> ", "- ", "`a``", "|", "$a ", "\\(", "<http:", "http://.", " ", "-"]
    units += ["\t", "#", "1. a\n", "|a|b|\n|-|-|\n", "[a](b(", '"', "\\", "\n"]
    units += ["\\[", "$1", "[a][", "[a]: b\n", "- ```\n", "\\begin{"]
    texts = [f"{start}{unit * (50_000 // len(unit))}x" for unit in units for start in ["", "```js\n"]]
    texts += ["*a " * 8000 + "a* " * 8000, "[" * 8000 + "](http://a.test)" * 2000]
    texts += ["|a|b|\n|-|-|\n" + unit * 15_000 for unit in ["`|", "$a|", "\\(|"]]
    devtools = tab.context.new_cdp_session(tab.page)
    devtools.send("Performance.enable")

    def cpu_seconds():
        return next(
            it["value"] for it in devtools.send("Performance.getMetrics")["metrics"] if it["name"] == "ThreadTime"
        )

    for text in texts:
        start = cpu_seconds()
        tab.page.evaluate("async text => new (await import('./web/markdown/view.js')).Markdown().show(text)", text)
        assert cpu_seconds() - start < 2, text[:16]
