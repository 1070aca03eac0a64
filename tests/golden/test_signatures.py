"""The public names, their parameters, the results' fields, the command line and the experiment file's schema."""

import inspect
import re

import pydantic

import promptvet
import promptvet.testing
import promptvet_metrics
from golden.recorder import assert_recorded, short_hash
from promptvet_metrics import Case, Judges, Metric, Transcript, build_metric, grade
from support import form

MODULES = (promptvet, promptvet.testing, promptvet_metrics)
# Users make these. The other classes of the metrics are only handed to them.
CONSTRUCTED = ("Case", "Judges", "Score", "Transcript")


def signature(function):
    """Without the annotations, which name internal types."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def resolved(schema, definitions, within=()):
    """The schema with each reference replaced by its target, and without class names and docstrings."""
    if isinstance(schema, list):
        return [resolved(item, definitions, within) for item in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {}
    for key, value in schema.items():
        if key == "$ref":
            name = value.rpartition("/")[2]
            is_cycle = name in within
            plain |= {"recursive": True} if is_cycle else resolved(definitions[name], definitions, (*within, name))
        elif key == "properties":
            plain[key] = {name: resolved(field, definitions, within) for name, field in value.items()}
        elif key == "discriminator":
            plain[key] = value["propertyName"]
        elif key in ("default", "const", "enum"):
            plain[key] = value
        elif key not in ("title", "description", "$defs"):
            plain[key] = resolved(value, definitions, within)
    return dict(sorted(plain.items()))


def field_lines(path, schema):
    """A line for each object in a resolved schema, with its keys in order."""
    if "properties" in schema:
        yield f"{path}: {', '.join(schema['properties'])}"
        for name, field in schema["properties"].items():
            yield from field_lines(f"{path}.{name}", field)
    for key, suffix in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(schema.get(key), dict):
            yield from field_lines(path + suffix, schema[key])
    for choice in schema.get("anyOf", []):
        yield from field_lines(path, choice)


def test_public_names_and_their_parameters():
    lines = []
    for module in MODULES:
        for name in sorted(module.__all__):
            value, line = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value) or name in CONSTRUCTED:
                line += signature(value)
            elif issubclass(value, promptvet.PromptvetError):
                line += " is a PromptvetError"
            lines.append(line)
    for name, method in inspect.getmembers(promptvet.Watcher, inspect.isfunction):
        lines.append(f"promptvet.Watcher.{name}{signature(method)}")
    assert_recorded("signatures", lines)


def test_fields_of_the_results():
    lines = []
    for name in sorted(promptvet.__all__):
        value = getattr(promptvet, name)
        if inspect.isclass(value) and issubclass(value, pydantic.BaseModel):
            schema = value.model_json_schema(mode="serialization")
            lines += field_lines(name, resolved(schema, schema.get("$defs", {})))
    assert_recorded("result_fields", lines)


def test_what_a_watcher_is_told(small, golden):
    calls = []

    class Listener(promptvet.Watcher):
        def progress(self, phase, done, total, spent):
            if done == total:
                calls.append(f"progress {phase} {done} of {total}, after {spent.calls} calls")

        def trial(self, trial):
            fields = trial.model_dump(mode="json")
            calls.append(f"trial {fields | {key: short_hash(fields[key]) for key in ('summary', 'cases')}}")

    small.server.script = lambda request: request.label if "MAGIC" in request.prompt else "unsure"
    promptvet.evaluate("experiment.yaml", watcher=Listener())
    promptvet.optimize("experiment.yaml", watcher=Listener())
    promptvet.vet("experiment.yaml", prompts=["edit.md"], watcher=Listener())
    golden.note("calls", map(golden.normalise, calls))
    golden.check()


def test_what_the_metrics_hand_back():
    questions = []

    def ask(question):
        questions.append(question)
        return form("It is rude.", verdict="fail")

    metrics = {
        "facts": build_metric({"type": "contains-all"}),
        "polite": build_metric({"type": "llm-rubric", "value": "It is polite.", "veto": True}),
    }
    result = grade(
        Case("1", "怎么退货？", expected=["七天", "运费"]), Transcript("七天内可退。"), metrics, judges=Judges(ask)
    )
    marks = {name: (mark.score, mark.passed, mark.reason, dict(mark.judges)) for name, mark in result.marks.items()}
    assert isinstance(metrics["facts"], Metric)
    assert (result.score, result.passed, result.vetoes) == (0, False, ("polite",))
    assert marks == {"facts": (0.5, False, "missing: 运费", {}), "polite": (0, False, "It is rude.", {"judge": 0})}
    assert [(question.model, question.attempt) for question in questions] == [("judge", n) for n in range(3)]
    assert [message["role"] for message in questions[0].messages] == ["system", "user"]


def test_commands_and_their_flags(project):
    def command_lines(*command):
        help_text = project.run(*command, "--help").out
        usage, flags = help_text.splitlines()[0], re.findall(r"^  (--\S+(?: \S+)*)", help_text, re.MULTILINE)
        yield usage
        yield from (f"  {flag}" for flag in sorted(flags))
        subcommands = re.findall(r"^  (\S+)", help_text.partition("\nCommands:\n")[2], re.MULTILINE)
        for name in sorted(subcommands):
            yield from command_lines(*command, name)

    assert_recorded("command_line", list(command_lines()))


def test_schema_of_the_experiment_file(project):
    schema = project.run("schema").json
    assert schema == promptvet.schema()
    plain = resolved(schema, schema["$defs"])
    lines = [f"{key}: {short_hash(value)}" for key, value in plain["properties"].items()]
    assert_recorded("schema", [f"all: {short_hash(plain)}", *lines, *dict.fromkeys(field_lines("keys", plain))])
