"""Strings in Python, YAML and JSON files: reading them, and writing any text in their place."""

import json
import random
from pathlib import Path

import pytest
import yaml

from promptvet.config.literals import expressions_in, literals_in, read_literal, with_literal, without_literals
from promptvet.errors import InputError

PY, YAML, JSON = Path("agent.py"), Path("bot.yaml"), Path("bot.json")
FRAGMENTS = [
    *(
        "'",
        '"',
        "'''",
        '"""',
        "\\",
        "\\n",
        "\\N{DASH}",
        "{",
        "}",
        "{{",
        "}}",
        "{other}",
        "{1/0}",
        "%s",
        "#",
        " #",
        ": ",
    ),
    *(
        "\n",
        "\n",
        "\n\n",
        "\r",
        "\r\n",
        "\t",
        " ",
        "  ",
        "\0",
        "\x0c",
        "\x1b",
        "\x7f",
        "\x85",
        "\xa0",
        "\u2028",
        "\ufeff",
    ),
    *(
        "你是客服。",
        "\u3000",
        "😀",
        "é",
        "no",
        "1.10",
        "~",
        "- ",
        "---",
        "|",
        "&a",
        "*a",
        ",",
        "]",
        "Be brief.",
        "word " * 20,
    ),
]
PRELUDE = """\
from typing import Annotated, Final
from pydantic import BaseModel, Field
InputField = Agent = dict
dedent = lambda text: text
today, row = 7, {"a": "A"}
"""
# Each is the code before the literal, the literal, the code after it, its key, and how Python gets its value.
PYTHON_PLACES = [
    ("A = ", '"old"', "  # 注释", "A", "A"),
    ("A: Final[str] = ", "'old'", "; B = '后'", "A", "A"),
    ("前 = '前'; A = ", "r'old\\d'", "", "A", "A"),
    ("if today:\n\tA = ", 'R"""old\nlines"""', "", "A", "A"),
    ("try:\n    A = dedent(", "'''\\\n    old\n'''", ")\nfinally:\n    pass", "A", "A"),
    ("A = (\n    ", '"old "\n    "lines"', "  # last\n)", "A", "A"),
    ("A = (\n    ", '"old "  # why\n    # more\n    "lines"', "\n)", "A", "A"),
    ("A = ", '"old " \\\n    "lines"', "", "A", "A"),
    ("class C:\n  class D:\n    A = ", 'u"old"', "", "C.D.A", "C.D.A"),
    ("@dedent\nasync def f():\n    ", '"""old\n\n    more\n    """', "\n    return 1", "f.__doc__", "f.__doc__"),
    ("class C:\n    def m(self): ", "'old'", "", "C.m.__doc__", "C.m.__doc__"),
    ("class C:\n    ", '"""old"""', "", "C.__doc__", "C.__doc__"),
    ("def make():\n    def f():\n        ", '"""old"""', "\n    return f", "make.f.__doc__", "make().__doc__"),
    ("class M(BaseModel):\n    x: int = Field(1, description=", '"old"', ")", "M.x", "M.model_fields['x'].description"),
    (
        "class M(BaseModel):\n    x: Annotated[str, Field(description=",
        '"old"',
        ")] = 'low'",
        "M.x",
        "M.model_fields['x'].description",
    ),
    ("class S:\n    x: str = InputField(desc=", '"old"', ")", "S.x", "S.x['desc']"),
    ("agent = Agent(\n    instructions=", '"old"', ",\n)", "agent.instructions", "agent['instructions']"),
]
F_STRINGS = [
    "f\"On {today:03d}, {{json}} {row['a']!r}\"",
    "rf'''\\d {today:03d}\n{row['a']!r}'''",
    "(\n    'plain {braces} '\n    f'{today:03d}'\n    f\"{row['a']!r}\"\n)",
]
# Each is the text before the value, the value, the text after it, and the steps to it.
YAML_PLACES = [
    ("# 说明\nbot:\n  say: ", "old", "\n  next: 1", ["bot", "say"]),
    ("bot:\n    say: ", "'old'", "\n\n      # deep\nnext: 1", ["bot", "say"]),
    ("say: ", '"old\n  folded"', "", ["say"]),
    ("bot:\n  say: ", "|\n      old\n      lines", "\n\n  # about next\n  next: 1", ["bot", "say"]),
    ("say: ", ">-\n  old\n  lines", "", ["say"]),
    ("say: ", "|+\n  old", "\n\n\nnext: 1", ["say"]),
    ("say: &unused !!str ", "old", "\nnext: 1", ["say"]),
    ("say:\n  ", "old\n  lines", "\nnext: 1", ["say"]),
    ("list:\n- first\n- ", "old", "\n- last", ["list", 1]),
    ("- role: system\n  content: ", "old", "\n- role: user", [0, "content"]),
    ("机器人: {gpt-4.1: [a, ", "old", "], b: 2}  # flow", ["机器人", "gpt-4.1", 1]),
]
JSON_PLACES = [
    ('{\n\t"a": [1, {"b": null}], "机器人": {"gpt-4.1": ["😀", ', '"old"', "]}\n}", ["机器人", "gpt-4.1", 1]),
    ('{"a":"\\u4f60\\"","say":', '"o\\/ld"', "}", ["say"]),
]


def texts(seed, extra=(), count=25):
    rng = random.Random(seed)
    yield ""
    for _ in range(count):
        yield "".join(rng.choices([*FRAGMENTS, *extra], k=rng.randint(1, 7)))


def saved(rng, before, old, after):
    """Returns the three stretches of a file as bytes, in one of the ways that editors save it."""
    newline = rng.choice(["\n", "\r\n"])
    stretches = [rng.choice(["", "\ufeff"]) + before, old, after + rng.choice(["", "\n"])]
    return [stretch.replace("\n", newline).encode() for stretch in stretches]


def written_between(head, old, tail, path, key, text):
    source = head + old + tail
    written = with_literal(source, path, key, text)
    assert written.startswith(head) and written.endswith(tail)
    assert read_literal(written, path, key) == text
    assert without_literals(written, path, [key]) == without_literals(source, path, [key])
    assert with_literal(source, path, key, read_literal(source, path, key)) == source
    return written


def run(source, expression):
    names = {}
    exec(PRELUDE, names)
    exec(compile(source, "agent.py", "exec"), names)
    return eval(expression, names)


@pytest.mark.parametrize(
    ("before", "old", "after", "key", "value"), [*PYTHON_PLACES, ("", "'old'", "", "__doc__", "__doc__")]
)
def test_python_runs_with_any_text_in_any_place(before, old, after, key, value):
    rng = random.Random(key)
    for text in texts(before + old):
        assert run(written_between(*saved(rng, before, old, after), PY, key, text), value) == text


@pytest.mark.parametrize("old", F_STRINGS)
def test_only_an_f_strings_own_expressions_are_ever_code(old):
    source = f"A = {old}\n".encode()
    values = {"{today:03d}": "007", "{row['a']!r}": "'A'"}
    assert expressions_in(source, PY, "A") == list(values)
    for text in texts(old, extra=list(values) * 6, count=100):
        written = with_literal(source, PY, "A", text)
        assert read_literal(written, PY, "A") == text
        assert run(written, "A") == text.replace("{today:03d}", "007").replace("{row['a']!r}", "'A'")
        keeps_all = all(expression in text for expression in values)
        assert (without_literals(written, PY, ["A"]) == without_literals(source, PY, ["A"])) == keeps_all


@pytest.mark.parametrize(
    ("path", "before", "old", "after", "steps"),
    [*((YAML, *place) for place in YAML_PLACES), *((JSON, *place) for place in JSON_PLACES)],
)
def test_a_config_loads_with_any_text_in_any_place(path, before, old, after, steps):
    rng = random.Random(before)
    loaders = [json.loads] if path == JSON else [yaml.safe_load, lambda data: yaml.load(data, yaml.CSafeLoader)]
    for text in texts(before + old, count=60):
        stretches = saved(rng, before, old, after)
        written = written_between(*stretches, path, ".".join(map(str, steps)), text)
        expected = parent = loaders[0](b"".join(stretches))
        for step in steps[:-1]:
            parent = parent[step]
        parent[steps[-1]] = text
        assert all(load(written) == expected for load in loaders)


@pytest.mark.parametrize(
    ("path", "source", "load"),
    [
        (PY, b'a = "1"; b = "2"  # end\n', lambda data: run(data, "dict(a=a, b=b)")),
        (YAML, b"a: |  # one\n  x\nb: two  # end\n", yaml.safe_load),
        (JSON, b'{"a": "1", "b": "2"}', json.loads),
    ],
)
def test_two_places_in_one_file_are_independent(path, source, load):
    rest = without_literals(source, path, ["a", "b"])
    for first, second in zip(texts("a"), texts("b"), strict=True):
        source = with_literal(with_literal(source, path, "a", first), path, "b", second)
        assert load(source) == {"a": first, "b": second}
        assert without_literals(source, path, ["b", "a"]) == rest


@pytest.mark.parametrize(
    ("path", "old", "text", "new"),
    [
        (PY, "A = 'x'", "你好", "A = '你好'"),
        (PY, 'A = "x"', 'Say "hi"', "A = 'Say \"hi\"'"),
        (PY, 'A = "x"', "One.\nTwo.", 'A = """One.\nTwo."""'),
        (PY, 'A = """\\\nx\n"""', "One.\n", 'A = """\\\nOne.\n"""'),
        (PY, 'A = r"x"', "\\d+", 'A = r"\\d+"'),
        (PY, 'A = r"x"', "end\\", 'A = "end\\\\"'),
        (PY, 'A = f"{a}"', "{a} {b}", 'A = f"{a} {{b}}"'),
        (PY, 'A = (\n  "x"\n  f"{a}"\n)', "{b}\n\n{a}", 'A = (\n  "{b}\\n\\n"\n  f"{a}"\n)'),
        (PY, 'A = (\n  "x"  # why\n  "y"\n)', "a\nb", 'A = (\n  "a\\n"  # why\n  "b"\n)'),
        (PY, 'type T = int\nA = f"{d["k"]}"', '{d["k"]}!', "type T = int\nA = f'{d[\"k\"]}!'"),
        (YAML, "A: x  # why\n", "你好", "A: 你好  # why\n"),
        (YAML, "A: x  # why\n", "One.\nTwo.\n", "A: |  # why\n  One.\n  Two.\n"),
        (YAML, "A: | # why\n    x\n", " One.\nTwo.", "A: |4- # why\n     One.\n    Two.\n"),
        (YAML, "A: >\n  x\n", "One.\n", "A: >\n  One.\n"),
        (YAML, "A: 'x'", "it's", "A: 'it''s'"),
        *((YAML, "A: x", text, f'A: "{text}"') for text in ("no", "N", "1.10", "1e3", "0o7", "a: b", "2024-01-01")),
        (JSON, '{"A": "x"}', "你", '{"A": "你"}'),
        (JSON, '{"A": "\\u597d"}', "你", '{"A": "\\u4f60"}'),
    ],
)
def test_the_new_text_is_written_as_a_person_would(path, old, text, new):
    assert with_literal(old.encode(), path, "A", text).decode() == new


@pytest.mark.parametrize("count", [150, 2000])
def test_a_string_in_pieces_takes_a_text_of_many_lines(count):
    written = with_literal(b'A = (\n    "a"  # why\n    "b"\n)\n', PY, "A", "A rule.\n" * count)

    assert run(written, "A") == "A rule.\n" * count and b"# why" in written


def test_a_declared_encoding_is_kept_and_what_it_lacks_is_escaped():
    source = "# coding: gbk\nA = r'旧'  # 注释\n".encode("gbk")

    assert with_literal(source, PY, "A", "新😀") == "# coding: gbk\nA = '新\\U0001f600'  # 注释\n".encode("gbk")


def test_reading_gives_the_exact_value_and_its_line():
    source = b'import x\n\ndef f():\n    """One.\n\n    Two \\d.\n    """\nA = inspect.cleandoc(" a ").strip()\n'

    assert read_literal(source, PY, "f.__doc__") == "One.\n\n    Two \\d.\n    "
    assert (read_literal(source, PY, "A"), literals_in(source, PY)["A"].line) == (" a ", 8)
    assert read_literal(b"a:\n- b: c\n", YAML, "a[0].b") == "c"


def test_the_rest_ignores_a_strings_layout_and_nothing_else():
    rest = without_literals(b"A = 'a'\nB = 1\n", PY, ["A"])

    assert without_literals(b'A = (\n  "b"\n  """c"""\n)\nB = 1\n', PY, ["A"]) == rest
    assert without_literals(b"A = 'a'\nB = 2\n", PY, ["A"]) != rest
    assert without_literals(b"A = 'a'.strip()\nB = 1\n", PY, ["A"]) != rest


@pytest.mark.parametrize(
    ("path", "source", "key", "said"),
    [
        (PY, "\nA = load()", "A", "agent.py:2: A is the result of a call"),
        (PY, "A = 'a' + b", "A", "agent.py:1: A is built with an operator"),
        (PY, "A = '%s' % b", "A", "operator"),
        (PY, "A = '{}'.format(b)", "A", ".format()"),
        (PY, "a = Agent(instructions=B)", "a.instructions", "Name B"),
        (PY, "A = b'a'", "A", "bytes"),
        (PY, "try: pass\nexcept E : A = 'a'", "A", "a line of its own"),
        (PY, "A = 'a'\nA += 'b'", "A", "agent.py:2: A is set on line 1 and again"),
        (PY, "if x:\n  A = 'a'\nelse:\n  A = 'b'", "A", "agent.py:4"),
        (PY, "A = 'a'\ndef f():\n  global A\n  A = 'b'", "A", "agent.py:4"),
        (PY, "A = 'a'\nfrom local import A", "A", "agent.py:2"),
        (PY, "A = 'a'\nA, B = x", "A", "agent.py:2"),
        (PY, "class C:\n  A = 'a'\nC.A = 'b'", "C.A", "agent.py:3"),
        (PY, "a = Agent(instructions='a')\na = Agent()", "a.instructions", "agent.py:2"),
        (PY, "def f():\n  f'{x}'", "f.__doc__", "no docstring"),
        (PY, "def f():\n  'doc'", "f", "write f.__doc__"),
        (PY, "class M:\n  x: int = Field(gt=0)", "M.x", "agent.py:2: M.x has no description"),
        (PY, "class M:\n  x: int", "M.x", "no description"),
        (PY, "A = f'{{x}} is {x}'", "A", "look alike"),
        (PY, "A = 'a'\ndef f(:", "A", "agent.py:2: is not valid Python"),
        (PY, "SYSTEM_PROMPT = 'a'", "SYSTEM_PROMT", 'Did you mean "SYSTEM_PROMPT"?'),
        (YAML, "a: 1\nb: no", "b", "bot.yaml:2: b is not a string"),
        (YAML, "a:", "a", "not a string"),
        (YAML, 'a: "\\UFFFFFFFF"', "a", "not valid YAML"),
        (YAML, "a: !env NAME", "a", "not a string"),
        (YAML, "a: {b: c}", "a", "several values"),
        (YAML, "a: &x hi\nb: *x", "b", "bot.yaml:2: b comes from an alias"),
        (YAML, "a: &x hi\nb: *x", "a", "alias on line 2"),
        (YAML, "a: &x {c: hi}\nb:\n  <<: *x", "a.c", "alias on line 3"),
        (YAML, "a: &x {c: hi}\nb:\n  <<: *x", "b.c", "comes from an alias"),
        (YAML, "a: x\na: z", "a", "again"),
        (YAML, "a: x\n b: [", "a", "bot.yaml:2: is not valid YAML"),
        (YAML, "bot: {greeting: hi}", "bot.greting", 'Did you mean "bot.greeting"?'),
        (JSON, '{\n"a": 1}', "a", "bot.json:2: a is not a string"),
        (JSON, '{"a": "x",\n}', "a", "is not valid JSON"),
        (Path("agent.ts"), "const A = 'a'", "A", "Python, YAML or JSON"),
    ],
)
def test_what_is_no_literal_is_refused_with_its_place_and_cause(path, source, key, said):
    with pytest.raises(InputError) as error:
        read_literal(source.encode(), path, key)

    assert said in str(error.value)
