import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import promptvet

STORED = Path(__file__).parent


def test_a_manifest_of_format_2_is_checked(project):
    shutil.copytree(STORED / "exports/format-2", project.folder, dirs_exist_ok=True)
    assert promptvet.export(check=True).changed == []
    project.write("app/texts.py", 'SYSTEM = "Edited."\n')
    project.write("skills/refunds/extra.md", "Extra.")
    assert promptvet.export(check=True).changed == ["app/texts.py::SYSTEM", "skills/refunds/extra.md"]


def test_a_run_of_an_earlier_release_exports_in_place_while_the_experiment_has_its_parts(project):
    shutil.copytree(STORED / "format-2", project.folder, dirs_exist_ok=True)
    Path(".promptvet").mkdir()
    with closing(sqlite3.connect(".promptvet/journal.db")) as journal:
        journal.executescript(Path("journal.sql").read_text("utf-8").replace("PROJECT", str(project.folder.resolve())))
    assert project.run("export").code == project.run("export", "--check").code == 0
    for name in ("prompt.md", "promptvet.json"):
        assert Path(name).read_bytes() == Path("exported", name).read_bytes()
    project.write("experiment.yaml", Path("experiment.yaml").read_text("utf-8").replace("prompt.md", "better.md"))
    assert project.run("export").code == 2
