"""Users' locks and baseline files hold these hashes, so reading a case better must not change them."""

import pytest

from promptvet.runs.preflight.loading import open_experiment

PARTS = '[{""role"": ""user"", ""content"": [{""type"": ""text"", ""text"": ""Hi""}]}]'
PRINTED = "[{'role': 'user', 'content': 'Hi'}]"
SIMULATED = {"simulated_user": {"goal": "goal"}}


@pytest.mark.parametrize(
    ("text", "settings", "hashes"),
    [
        ("input,expected,expected_tags\nHi,a,['a']", {}, "7592867f1603... 6fe1bafa8190"),
        (f'input,expected\n"{PRINTED}",a', {}, "0949076d37b9... 6a070bd87f50"),
        (f'input,expected\n"{PARTS}",a', {}, "7749354362c0... 31913fac11b8"),
        (f'input,expected,turns\n"{PRINTED}",a,"[""And?""]"', {}, "16419e768696... 8acd280e29b9"),
        (f'input,expected,goal\n"{PARTS}",a,Get help', SIMULATED, "3f2a3069e6a8... 3c04c03adc03"),
        (f'log,expected\n"{PARTS}",a', {"agent": {"recorded": "log"}}, "b391fe14df0a... 072f55a7717c"),
    ],
)
def test_a_case_keeps_the_hashes_of_earlier_releases(project, text, settings, hashes):
    project.write("cases.csv", text)
    project.configure(cases={"path": "cases.csv", "holdout": 0}, **settings)
    (result,) = project.eval().json["cases"]
    cases = open_experiment("experiment.yaml", searching=False).cases
    wording = cases.identity.wording(cases.train[0])
    assert " ".join([result["id"], result["group"], result["content"], wording]) == hashes
