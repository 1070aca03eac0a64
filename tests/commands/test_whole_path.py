"""One pass from a prompt to an export."""

from support import right_when


def test_a_winner_is_found_confirmed_and_exported_and_a_hand_edit_is_vetted(project, server):
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    project.variants("MAGIC")
    assert project.optimize().json["verdict"] == "confirmed"
    assert project.run("export", "--to", "out").code == 0
    assert (project.folder / "out" / "prompt.md").read_text() == "MAGIC"
    assert project.run("vet", "experiment.yaml", "--prompt", project.write("edit.md", "No better.")).code == 1
