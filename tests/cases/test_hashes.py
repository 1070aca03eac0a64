"""Users' locks and baseline files hold these hashes, so reading a case better must not change them."""

import pytest

from promptvet.runs.preflight.loading import open_experiment

PARTS = '[{""role"": ""user"", ""content"": [{""type"": ""text"", ""text"": ""Hi""}]}]'
PRINTED = "[{'role': 'user', 'content': 'Hi'}]"
SIMULATED = {"simulated_user": {"goal": "goal"}}


@pytest.mark.parametrize(
    ("text", "settings", "hashes"),
    [
        ("input,expected,expected_tags\nHi,a,['a']", {}, "7592867f1603 b179f9e2493d e68546a2 6fe1bafa8190"),
        (f'input,expected\n"{PRINTED}",a', {}, "0949076d37b9 ab2d2d3e00e1 59742fd9 6a070bd87f50"),
        (f'input,expected\n"{PARTS}",a', {}, "7749354362c0 fca37acf0ef8 df71b5e2 31913fac11b8"),
        (f'input,expected,turns\n"{PRINTED}",a,"[""And?""]"', {}, "16419e768696 b766ee9d4972 1c800003 8acd280e29b9"),
        (f'input,expected,goal\n"{PARTS}",a,Get help', SIMULATED, "3f2a3069e6a8 e3ccf565b5c8 62d9ef20 3c04c03adc03"),
        (
            f'log,expected\n"{PARTS}",a',
            {"agent": {"recorded": "log"}},
            "b391fe14df0a b21ff1d053da 2df6df18 072f55a7717c",
        ),
    ],
)
def test_a_case_keeps_the_hashes_of_earlier_releases(project, text, settings, hashes):
    project.write("cases.csv", text)
    project.configure(cases={"path": "cases.csv", "holdout": 0}, **settings)
    (result,) = project.eval().json["cases"]
    cases = open_experiment("experiment.yaml", searching=False).cases
    wording = cases.identity.wording(cases.train[0])
    assert " ".join([result["id"], result["group"], result["content"], wording]) == hashes
