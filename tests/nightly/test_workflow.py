"""The shell steps of the GitHub example, with real git."""

import os
import subprocess

import yaml

from support.projects import CHECKOUT

WORKFLOW = yaml.safe_load((CHECKOUT / "examples/github/nightly.yml").read_text())
STEPS = {step.get("name"): step for step in WORKFLOW["jobs"]["nightly"]["steps"]}


def test_the_store_is_made_fetched_and_merged_with_an_accept_that_overtook_it(project, tmp_path):
    def step(job, name):
        environment = (
            os.environ | STEPS[name].get("env", {}) | {"STORE": str(tmp_path / f"{job}-store")}
        )
        subprocess.run(
            ["bash", "-e", "-c", STEPS[name]["run"]],
            cwd=tmp_path / job,
            env=environment,
            check=True,
        )

    def start(job):
        project.git("clone", "../origin.git", f"../{job}")
        step(job, "Fetch the store")
        with (tmp_path / f"{job}-store/alerts.jsonl").open("a") as file:
            file.write(f"{job}\n")
        (tmp_path / f"{job}-store/.gitattributes").write_text("alerts.jsonl merge=union\n")

    project.commit()
    project.git("clone", "--bare", ".", "../origin.git")
    start("first")
    step("first", "Keep the store")
    start("night")
    start("accept")
    step("accept", "Keep the store")
    step("night", "Keep the store")
    stored = ("--git-dir=../origin.git", "ls-tree", "--name-only", "gradmark-results")
    assert project.git(*stored).split() == [".gitattributes", ".gitignore", "alerts.jsonl"]
    lines = project.git(stored[0], "show", "gradmark-results:alerts.jsonl").split()
    assert sorted(lines) == ["accept", "first", "night"]
