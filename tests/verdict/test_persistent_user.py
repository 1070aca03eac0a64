import contextlib
import tempfile
from collections import defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from persistent_user import EDITS, ScriptedModel, User

ALPHA = 0.05


@pytest.mark.parametrize("breaks_veto", [False, True])
@pytest.mark.slow
def test_no_sequence_of_commands_buys_more_alpha_or_erases_evidence(project, server, breaks_veto):
    class Play(RuleBasedStateMachine):
        @initialize(seed=st.integers(0, 99))
        def start(self, seed):
            self.folder = contextlib.chdir(tempfile.mkdtemp(dir=project.folder))
            self.folder.__enter__()
            model = ScriptedModel(seed, breaks_veto)
            server.script = lambda request: model.answer(request.prompt, request.question)
            self.user = User(project.model("main"))
            self.user.optimize()

        @rule(edits=st.lists(st.sampled_from(EDITS), max_size=3))
        def edit_and_rerun(self, edits):
            for edit in edits:
                edit(self.user)
            self.user.optimize()

        @rule(command=st.sampled_from([User.confirm, User.confirm_on_copies]))
        def confirm(self, command):
            command(self.user)

        @invariant()
        def each_alpha_is_spent_on_one_body_of_evidence(self):
            evidence = defaultdict(set)
            for result in self.user.results:
                if gain := result.gain:
                    evidence[gain.alpha].add((result.winner.holdout.cases, gain.better, gain.worse))
            assert sum(alpha * len(bodies) for alpha, bodies in evidence.items()) < 2 * ALPHA

        @invariant()
        def a_broken_veto_is_never_forgotten(self):
            self.user.export()
            assert not (breaks_veto and self.user.succeeded)

        def teardown(self):
            if hasattr(self, "folder"):
                self.folder.__exit__()

    run_state_machine_as_test(Play, settings=settings(max_examples=3, stateful_step_count=4))


def test_the_user_reads_how_many_fresh_cases_an_inconclusive_result_asks_for(project, server):
    server.script = lambda request: "yes" if "MAGIC" in request.prompt or request.question != "question 0" else "no"
    user = User(project.model("main"))
    user.optimize()
    assert user.results[-1].verdict == "inconclusive"
    assert user.advised_cases > 0
