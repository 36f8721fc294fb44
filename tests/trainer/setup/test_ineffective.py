"""Settings that have no effect are warned of, and those that keepstep ships are not."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import LlamaConfig

from keepstep.launch import cli
from keepstep.launch.config.schema import key_of
from keepstep.launch.submit import compose
from keepstep.trainer.config import Config, length
from keepstep.trainer.setup import ineffective, pretrained, resolve
from tests.harness import REPO, SMALL, TEXT

SGD = "optim.custom._target_=torch.optim.SGD"
TWO_PATHS = f"data.path=[{TEXT},{TEXT}]"


@pytest.fixture(scope="module")
def prepared():
    return resolve.resolve(compose.compose(list(SMALL))[0][0]).resolved


@pytest.fixture
def warnings(prepared):
    """Of a command line, as if its data were the tests' text."""

    def of(*args):
        lines = []
        for config, _ in compose.compose(list(args)):
            procs = config.launcher.procs_per_node or (config.launcher.kind != "local" and config.launcher.gpus) or 1
            resolved = replace(prepared, procs_per_node=procs, data=",".join([prepared.data] * len(config.data.paths)))
            other = {path: prepared.data for stage in config.data.stages for path in stage.path}
            resolved = replace(resolved, other_data=other, budget=config.train.tokens)
            train = replace(config.train, steps=config.train.steps or 200)
            if train.tokens:
                train = replace(train, steps=length.advance(config, length.Point(), to_tokens=train.tokens).step)
            lines += ineffective.warnings(replace(config, resolved=resolved, train=train))
        return lines

    return of


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        assert cli.dispatch(list(args)) == 0
        return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]

    return run


@pytest.mark.parametrize(
    ("setting", "idle", "effective", "needs"),
    [
        ("run.init_optimizer=false", "", "run.init_from=x", "run.init_from"),
        ("model.revision=main", "", "model.source=x", "model.source"),
        ("model.max_positions=512", "", "model.family=gpt2", "family=gpt2"),
        ("model.rope_theta=5e5", "model.family=gpt2", "", "other than gpt2"),
        ("model.rope_type=linear", "", "model.rope_scaling=2", "model.rope_scaling"),
        ("model.rope_low=2", "model.rope_scaling=2 model.rope_type=linear", "model.rope_scaling=2", "llama3"),
        ("data.weights=[2]", "", f"{TWO_PATHS} data.weights=[2,1]", "several paths"),
        ("data.columns.text=body", f"data.path={TEXT}", "data.path=rows.jsonl", "JSON"),
        ("data.val_fraction=0.1", "data.val_path=x", "", "data.val_path=null"),
        ("data.prepare_jobs=2", "", "launcher=slurm", "launcher=slurm"),
        ("eval.every=5", "data.val_fraction=0", "", "held-out data"),
        ("eval.max_samples=5", "data.val_fraction=0 eval.every=0", "", "held-out data"),
        ("train.deterministic=true", "train.device=cpu", "", "a GPU"),
        ("optim.decay_fraction=0.5", "", "optim.schedule=wsd", "optim.schedule=wsd"),
        ("optim.min_lr_fraction=0", "optim.schedule=wsd optim.decay_fraction=0", "", "decay_fraction"),
        ("optim.beta2=0.99", SGD, "", "AdamW"),
        ("parallel.schedule=interleaved", "", "parallel.pp=2", "parallel.pp"),
        ("parallel.stages_per_rank=4", "parallel.pp=2", "parallel.pp=2 parallel.schedule=interleaved", "interleaved"),
        ("precision.scaling=rowwise", "precision=bf16", "precision=fp8", "precision=fp8"),
        ("precision.min_width=64", "", "precision=fp8", "precision=fp8"),
        ("plan.tokens=1e9", "", None, "keepstep plan"),
        ("plan.price_per_kwh=0.3", "", None, "keepstep plan"),
        ("launcher.cpus_per_node=8", "launcher=slurm launcher.sbatch.cpus-per-task=4", "launcher=slurm", "per-task"),
        ("launcher.account=lab", "launcher=manual", "launcher=slurm", "launcher=slurm"),
        ("launcher.sbatch.exclusive=true", "", "launcher=slurm", "launcher=slurm"),
        ("launcher.time=1h", "", "launcher=manual", "launcher=slurm"),
        ("launcher.gpus_per_node=2", "", "launcher=manual", "launcher=slurm"),
        ("launcher.min_nodes=2", "launcher.nodes=2", "launcher.nodes=3", "launcher.nodes"),
        ("launcher.qos=high", "launcher=slurm launcher.sbatch.qos=low", "launcher=slurm", "launcher.sbatch.qos"),
        ("checkpoint.local.dir=/disk", "checkpoint.local.every=never", "", "other than never"),
        ("checkpoint.local.drive_writes_per_day=1", "checkpoint.local.every=5", "", "every=auto"),
        ("checkpoint.shared.keep_every=201", "", "train.steps=201", "201 steps"),
        ("recovery.slow_after=1m", "", "launcher.nodes=2", "launcher.nodes"),
        ("recovery.skip_spikes=true", "recovery.spike=0", "", "recovery.spike"),
        ("monitor.profile_ranks=[1]", "", "monitor.profile_steps=[3] launcher.nodes=2", "monitor.profile_steps"),
        (
            "monitor.profile_ranks=[0,1]",
            "monitor.profile_steps=[3]",
            "monitor.profile_steps=[3] launcher.nodes=2",
            "[1]",
        ),
        ("monitor.profile_steps=[3]", "monitor.profile_ranks=[]", "", "monitor.profile_ranks"),
        ("monitor.profile_steps=[3,201]", "", "train.steps=201", "[201]"),
    ],
)
def test_a_setting_is_warned_of_only_where_it_has_no_effect(warnings, setting, idle, effective, needs):
    (line,) = warnings(setting, *idle.split())
    key, _, reason = line.partition(" has no effect ")
    assert setting.startswith(key) and needs in reason
    if effective is not None:
        assert warnings(setting, *effective.split()) == []


def test_keys_with_the_same_need_share_a_line_and_each_is_named_once(warnings):
    assert warnings("parallel.schedule=interleaved", "parallel.stages_per_rank=4") == [
        "parallel.schedule, parallel.stages_per_rank have no effect without parallel.pp above 1."
    ]


@pytest.mark.slow
def test_no_preset_or_recipe_is_warned_of(warnings):
    for file in (REPO / "conf").glob("*/*.yaml"):
        group = file.parent.name.replace("recipe", "+recipe")
        assert warnings(f"{group}={file.stem}") == [], file


@pytest.mark.slow
def test_no_documented_command_is_warned_of(warnings, monkeypatch):
    commands = 0
    for page in (REPO / "README.md", *REPO.glob("docs/**/*.md"), *REPO.glob("examples/*/README.md")):
        script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
        common = "".join(re.findall(r'ARGS="(.*?)"', script, re.DOTALL))
        monkeypatch.chdir(page.parent)
        for line in re.findall(r"^keepstep run (.*)", script, re.MULTILINE):
            if "mine model=wide" not in line:  # the reader's own file
                overrides = line.partition(" -- ")[0].removesuffix("&").replace("$ARGS", common)
                if " -- " in line:  # the keys are checked as if there were no script
                    overrides = re.sub(r"'?script\.\S+", "", overrides)
                if "run.init_from" in line:  # stands in for the parent's sources
                    overrides += " data.path=[a,b]"
                assert warnings(*shlex.split(overrides, comments=True)) == [], line
                commands += 1
    assert commands > 15


def test_run_and_resume_warn_and_go_on(call):
    assert call("run", *SMALL, "launcher=manual", "run.dir=r") == []
    warning = "Warning: parallel.schedule has no effect without parallel.pp above 1."
    assert call("resume", "r", "parallel.schedule=interleaved") == [warning]
    assert call("run", *SMALL, "launcher=manual", "run.dir=s", "parallel.schedule=interleaved") == [warning]


def test_a_profile_of_a_step_that_is_past_is_warned_of_when_it_is_asked_for(call):
    call("run", *SMALL, "launcher=manual", "run.dir=r")
    Path("r/state.json").write_text(json.dumps({"state": "stopped", "checkpoints": {"shared": 10}}))
    (line,) = call("resume", "r", "monitor.profile_steps=[10,11]")
    assert "no effect for [10]" in line
    assert call("resume", "r") == []


def test_a_chat_template_needs_samples(call):
    Path("t.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}")
    Path("rows.jsonl").write_text((json.dumps({"prompt": "a b", "completion": "c d"}) + "\n") * 200)
    run = "run", *SMALL, "launcher=manual", "data.chat_template=t.jinja"
    assert call(*run) == ["Warning: data.chat_template has no effect without fine-tuning samples in the data."]
    assert call(*run, "data.path=rows.jsonl") == []


def test_a_size_that_the_source_replaces_is_warned_of(tmp_path):
    LlamaConfig(hidden_size=128, num_attention_heads=8, num_hidden_layers=6).save_pretrained(tmp_path)
    args = [
        "model=pretrained",
        f"model.source={tmp_path}",
        "model.dim=128",
        f"model.n_layers={Config().model.n_layers}",
    ]
    ((given, _),) = compose.compose(args)
    assert ineffective.replaced_shape(given, pretrained.describe(given), set(map(key_of, args))) == [
        "model.n_layers=4 has no effect: model.source gives the shape, and it has 6."
    ]
