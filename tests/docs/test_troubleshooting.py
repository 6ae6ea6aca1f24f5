"""Every message that docs/troubleshooting.md quotes is one that the source can give."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TABLE = re.compile(r"^\| The message says .*\n.*\n((?:\|.*\n)+)", re.MULTILINE)


def texts_in(source):
    """Its strings other than docstrings, with `{}` for each field of an f-string."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        match node:
            case ast.JoinedStr(values=parts):
                yield "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in parts)
            case ast.Constant(value=str(text)) if node not in docstrings:
                yield text


def occurs(quote, texts):
    pattern = re.compile(".*".join(map(re.escape, quote.split("..."))))
    return any(map(pattern.search, texts))


def test_each_quoted_message_is_in_the_source():
    texts = {text for file in (ROOT / "src").rglob("*.py") for text in texts_in(file.read_text())}
    tables = TABLE.findall((ROOT / "docs/troubleshooting.md").read_text())
    rows = [re.findall("`(.+?)`", row.split("|")[1]) for row in "".join(tables).splitlines()]
    assert rows
    assert all(rows), "a row quotes no message"
    assert [quote for row in rows for quote in row if not occurs(quote, texts)] == []


def test_a_quote_must_lie_in_order_within_one_message():
    texts = list(texts_in('"""no disk"""\nfail(f"no GPU {name} " "is free", "here")  # no port'))
    assert occurs("no GPU ... is free", texts)
    for quote in ("is free ... no GPU", "is free ... here", "no disk", "no port"):
        assert not occurs(quote, texts)
