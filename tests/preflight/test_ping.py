import pytest

from support import Raw, calling, completion, tool_call

RUBRIC = {"kind": {"type": "llm-rubric", "value": "It is polite."}}


def ping(project, *arguments):
    return project.run("validate", "experiment.yaml", "--ping", *arguments)


def with_three_roles(project):
    models = {"main": project.model("main"), "writer": project.model("writer", params={"seed": 2})}
    project.configure(models=models, proposer="writer", judge=["writer", "main"], metrics=RUBRIC, params={"seed": 1})


def test_each_model_gets_one_call_in_each_role_with_that_roles_parameters(project, server):
    with_three_roles(project)
    pings = ping(project, "--json").json["pings"]
    roles = [("agent", "main"), ("proposer", "writer"), ("judge", "writer"), ("judge", "main")]
    assert [(each["role"], each["model"]) for each in pings] == roles
    assert [each.get("seed") for each in server.requests] == [1, 2, 2, None]


def test_it_is_never_answered_from_the_cache_and_records_no_run(project, server):
    assert "main answered as the agent" in ping(project).out
    assert (ping(project).code, len(server.requests)) == (0, 2)
    assert not (project.folder / ".promptvet").exists()


@pytest.mark.parametrize("fault", [Raw(401, "bad key"), Raw(400, "no"), Raw(503), completion("", "length")])
def test_a_failure_exits_3_and_names_the_model_in_each_role(project, server, fault):
    with_three_roles(project)
    server.script = lambda request: fault if request["model"] == "writer" else "OK"
    ran = ping(project)
    assert ran.code == 3
    assert all(f'Model "writer" failed as the {role}' in ran.err for role in ("proposer", "judge"))
    assert '"main"' not in ran.err


@pytest.mark.parametrize(("second", "code"), [("OK", 0), (Raw(400, "reasoning_content is missing"), 3)])
def test_tools_get_a_round_trip_and_are_not_run(project, server, second, code):
    project.write("tools.py", "def refund():\n    open('refunded', 'w')\n")
    project.configure(agent={"tools": [{"name": "refund", "python": "tools.py:refund"}]})
    project.configure(params={"tool_choice": "required"})
    server.script = lambda request: second if len(request["messages"]) > 2 else calling(tool_call("refund"))
    assert ping(project).code == code
    assert [(each["messages"][-1]["role"], each["tool_choice"]) for each in server.requests] == [
        ("user", "required"),
        ("tool", "auto"),
    ]
    assert not (project.folder / "refunded").exists()


def test_a_model_that_ignores_its_tools_gets_a_warning(project):
    project.configure(agent={"tools": [{"name": "refund"}]})
    assert "was asked to call a tool and did not" in ping(project).err


@pytest.mark.parametrize("model", ["main", None])
def test_an_agent_of_the_users_gets_one_train_case(project, server, model):
    project.configure(agent={"url": server.url}, model=model)
    server.script = lambda request: Raw(body={"output": "billing"})
    assert (ping(project).code, [each.number for each in server.requests]) == (0, [0])
